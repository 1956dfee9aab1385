"""A worker: a collector with its environments and a policy. It computes the same wherever it runs."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from gymnasium.vector import VectorEnv

from trimtab.collect.actor import ActorFactory, Exploration
from trimtab.collect.collector import Collector, Interleaved
from trimtab.collect.episodes import Plan, play
from trimtab.compute.scope import torch_scope
from trimtab.compute.step import Compute
from trimtab.envs.interface import Interface, Reader
from trimtab.envs.plain import PlainEnvs
from trimtab.envs.rollout import Rollout
from trimtab.envs.task import Task
from trimtab.envs.vector import VectorEnvs
from trimtab.metrics.metrics import Metrics
from trimtab.policies.policy import Policy
from trimtab.seeding import derive_seed


@dataclass(frozen=True)
class WorkerSpec:
    """What all of a run's workers have in common."""

    task: Task
    interface: Interface
    seed: int
    num_envs: int
    workers: int
    threads: int
    make_actor: ActorFactory
    exploration: Exploration


@dataclass(frozen=True)
class Request:
    steps: int
    number: int
    exploration: Exploration


@dataclass
class Harvest:
    rollout: Rollout
    summaries: list[Any]
    """For each stateful transform, what it saw in this rollout."""
    metrics: Any


class Worker:
    def __init__(
        self, spec: WorkerSpec, index: int, policy: Policy, compute: Compute, env: Any = None
    ) -> None:
        """`env` is an environment already made, to use as the first."""
        self.spec, self.index, self.policy = spec, index, policy
        size = spec.num_envs // spec.workers
        indices = range(index * size, (index + 1) * size)
        reader = Reader(spec.interface, policy.distribution.choice_sizes())
        with self._scope("build"):
            env = spec.task.make(size) if env is None else env
            envs = (
                VectorEnvs(spec.task, reader, spec.seed, indices, env)
                if isinstance(env, VectorEnv)
                else PlainEnvs(spec.task, reader, spec.seed, indices, spec.num_envs, env)
            )
            self.collector = Collector(
                envs, policy, spec.make_actor(policy, compute, size, spec.exploration), Metrics()
            )

    def _scope(self, *name: str | int) -> Any:
        seed = derive_seed(self.spec.seed, "worker", self.index, *name)
        return torch_scope(seed, self.spec.threads, self.policy.device)

    def collect(self, request: Request, interleaved: Interleaved | None = None) -> Harvest:
        with self._scope(request.number):
            rollout = self.collector.collect(request.steps, request.number, request.exploration, interleaved)
            summaries = []
            if self.policy.transforms.stateful:
                valid = np.flatnonzero(rollout.valid)
                seen = {
                    name: torch.from_numpy(array.reshape(-1, *array.shape[2:])[valid]).to(self.policy.device)
                    for name, array in rollout.inputs.items()
                    if name in self.policy.transforms.stored_spaces
                }
                summaries = self.policy.transforms.eval().summarize(seen)
        return Harvest(rollout, summaries, self.collector.metrics.drain())

    def evaluate(self, plan: Plan) -> list[dict[str, Any]]:
        with torch_scope(plan.seed, self.spec.threads, self.policy.device):
            return play(self.policy, self.spec.task, plan)

    def state_dict(self) -> Any:
        return self.collector.state_dict()

    def load_state_dict(self, state: Any) -> dict[int, str]:
        with self._scope("restore"):
            return self.collector.load_state_dict(state)

    def close(self) -> None:
        self.collector.envs.close()


class Workers(Protocol):
    """A run's workers on some backend. They always act with the driver's current policy."""

    def collect(self, request: Request) -> list[Harvest]:
        """One rollout from each worker, in worker order."""

    def evaluate(self, plan: Plan) -> list[dict[str, Any]]: ...

    def state_dict(self) -> list[Any]: ...

    def load_state_dict(self, states: list[Any]) -> dict[int, str]:
        """Returns the environments that had to start a fresh episode, each with the reason."""

    def close(self) -> None: ...


class InlineWorkers:
    """Workers that take turns in the driver's process, and share its policy."""

    def __init__(self, spec: WorkerSpec, policy: Policy, compute: Compute, env: Any) -> None:
        self.workers = [Worker(spec, i, policy, compute, None if i else env) for i in range(spec.workers)]

    def collect(self, request: Request) -> list[Harvest]:
        return [worker.collect(request) for worker in self.workers]

    def evaluate(self, plan: Plan) -> list[dict[str, Any]]:
        return self.workers[0].evaluate(plan)

    def state_dict(self) -> list[Any]:
        return [worker.state_dict() for worker in self.workers]

    def load_state_dict(self, states: list[Any]) -> dict[int, str]:
        results = [worker.load_state_dict(state) for worker, state in zip(self.workers, states, strict=True)]
        return {index: reason for fresh in results for index, reason in fresh.items()}

    def close(self) -> None:
        for worker in self.workers:
            worker.close()
