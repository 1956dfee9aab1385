"""Training on experience that workers collect: collect, learn, merge statistics."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

from trimtab.algorithms.base import Context
from trimtab.collect.actor import Exploration
from trimtab.collect.episodes import Plan
from trimtab.collect.processes import ProcessLink
from trimtab.collect.ray_actors import ray_launcher
from trimtab.collect.supervisor import Supervisor
from trimtab.collect.worker import Harvest, InlineWorkers, Request, Workers, WorkerSpec
from trimtab.compute.step import Compute
from trimtab.envs.base import Envs
from trimtab.envs.digests import fingerprint
from trimtab.envs.factory import open_envs
from trimtab.envs.rollout import Rollout
from trimtab.envs.task import Task
from trimtab.errors import TrimtabError, notify
from trimtab.metrics.metrics import Metrics
from trimtab.training import env_args
from trimtab.training.atari import task_as_stored, with_frame_stack
from trimtab.training.config import RunConfig

WARM_UP_STEPS = 32


class OnlineTraining:
    """Owns the learner and the workers. `steps` and `episodes` count what has been collected."""

    def __init__(
        self, config: RunConfig, task: Task, compute: Compute, metrics: Metrics, run_dir: Path | None
    ) -> None:
        self.task, self.metrics = task, metrics
        self.steps = self.episodes = 0
        self.rollout: Rollout | None = None
        self.rollout_steps: int = config.algorithm.rollout_steps  # type: ignore[attr-defined]
        self.fingerprints = {name: fingerprint(split) for name, split in task.splits.items() if run_dir}
        self.arguments = env_args.encode(task.env_args) if run_dir else {}
        wanted = config.num_envs or config.algorithm.default_num_envs
        task.scenarios("train" if task.splits else None)
        task = task_as_stored(task, config, run_dir)
        envs = open_envs(task, config.seed, wanted, config.workers, batched=True)
        try:
            self.num_envs = envs.total
            if config.num_envs not in (None, envs.total):
                raise TrimtabError(
                    f"num_envs is {config.num_envs}, but {config.workers} worker(s) with a VectorEnv of "
                    f"{envs.size} each make {envs.total}. Leave num_envs out, or make them agree."
                )
            interface = envs.interface()
            for notice in envs.notices(interface):
                notify(notice)
            transforms = with_frame_stack(envs, interface.observation_space, config, run_dir)
            context = Context(interface, transforms, compute, metrics, config.seed, self.num_envs, run_dir)
            self.learner = config.algorithm.build(context).to(compute.device)
            spec = WorkerSpec(
                *(task, interface, config.seed, self.num_envs, config.workers, config.threads),
                *(self.learner.make_actor, self.learner.exploration(0)),
            )
            self.interleaved = config.workers == 1 and self.learner.stride is not None
            self.workers = self._start_workers(config, spec, compute, envs)
        except BaseException:
            envs.close()
            raise
        if not isinstance(self.workers, InlineWorkers):
            envs.close()

    def _start_workers(self, config: RunConfig, spec: WorkerSpec, compute: Compute, envs: Envs) -> Workers:
        backend, policy = config.backend, self.learner.policy
        if backend == "auto":
            backend = "ray" if config.ray_address else "process" if config.workers > 1 else "inline"
        if self.interleaved and backend != "inline":
            notify(f"With one worker, {type(config.algorithm).__name__} runs inline, to learn between steps.")
        if self.interleaved or backend == "inline":
            return InlineWorkers(spec, policy, compute, envs)
        launch = (
            ray_launcher(config.ray_address, config.worker_resources, config.workers)
            if backend == "ray"
            else partial(ProcessLink, config.threads)
        )
        return Supervisor(
            spec, policy, compute, self.metrics, launch, config.worker_timeout, config.max_restarts
        )

    def iterate(self, iteration: int) -> None:
        """Train for the iteration with this number, counted from 1."""
        learner = self.learner
        if iteration == 1 and learner.policy.transforms.stateful:
            # Statistics are frozen within an iteration, so the first needs some to start from.
            request = Request(min(WARM_UP_STEPS, self.rollout_steps), 0, learner.exploration(0))
            self._absorb(self._collect([request]))
        learner.begin(self.steps, iteration)
        request = Request(self.rollout_steps, iteration, learner.exploration(self.steps))
        began, self._learning = perf_counter(), 0.0
        if self.interleaved:
            assert isinstance(self.workers, InlineWorkers) and learner.stride
            harvests = [self.workers.workers[0].collect(request, (learner.stride, self._learn))]
            self.rollout = harvests[0].rollout
        else:
            harvests = self._collect(
                [replace(request, number=iteration + i) for i in range(learner.max_lag + 1)]
            )
            self.rollout = Rollout.side_by_side([harvest.rollout for harvest in harvests])
            self._learn(self.rollout, 0, self.rollout_steps)
        self.metrics.log("time/collect", perf_counter() - began - self._learning, "sum")
        self.metrics.log("time/learn", self._learning, "sum")
        learner.end()
        self._absorb(harvests)
        learner.policy.exploration = learner.exploration(self.steps).get("level")

    def _collect(self, requests: list[Request]) -> list[Harvest]:
        harvests = self.workers.collect(requests)
        if len(requests) > 1:
            self.metrics.log("train/policy_lag", harvests[0].lag, "max")
        self._cut("Restarted", {i: reason for harvest in harvests for i, reason in harvest.fresh.items()})
        return harvests

    def _learn(self, rollout: Rollout, start: int, stop: int) -> Exploration:
        began = perf_counter()
        self.learner.learn(rollout, start, stop)
        self._learning += perf_counter() - began
        return self.learner.exploration(self.steps + stop * self.num_envs)

    def _absorb(self, harvests: list[Harvest]) -> None:
        for harvest in harvests:
            self.learner.policy.transforms.merge(harvest.summaries)
            self.metrics.merge(harvest.metrics)
            self.steps += int(harvest.rollout.valid.sum())
            self.episodes += harvest.episodes

    def evaluate(self, plan: Plan) -> list[dict[str, Any]]:
        return self.workers.evaluate(plan)

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "episodes": self.episodes,
            "splits": self.fingerprints,
            "env_args": self.arguments,
            "workers": self.workers.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in ("train", "val"):
            if state["splits"].get(name) != self.fingerprints.get(name):
                raise TrimtabError(
                    f"The '{name}' scenarios are not those that this run began with. Put them back, in the "
                    "same order, or start a new run from its weights with initial_weights."
                )
        for name in state["env_args"] | self.arguments:
            old, new = state["env_args"].get(name, "not set"), self.arguments.get(name, "not set")
            if repr(old) != repr(new):
                raise TrimtabError(
                    f"The task's argument '{name}' was {old!r} and is {new!r}. Put it back, or start a new "
                    "run from this one's weights with initial_weights."
                )
        self.steps, self.episodes = state["steps"], state["episodes"]
        self._cut("Resumed", self.workers.load_state_dict(state["workers"]))

    def _cut(self, event: str, fresh: dict[int, str]) -> None:
        if fresh:
            self.learner.episodes_cut(list(fresh))
            notify(
                f"{event} with fresh episodes in {len(fresh)} of {self.num_envs} environments, because "
                f"{next(iter(fresh.values()))}. All else is restored, but the run will not match an "
                "uninterrupted one bit for bit."
            )

    def close(self) -> None:
        self.workers.close()
