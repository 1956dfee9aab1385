"""Training on a data set. An environment, if there is one, serves only to evaluate."""

from pathlib import Path
from typing import Any

from gymnasium import spaces

from trimtab.algorithms.base import Context
from trimtab.algorithms.offline import Offline
from trimtab.collect.episodes import Plan, play
from trimtab.compute.scope import torch_scope
from trimtab.compute.step import Compute
from trimtab.envs.factory import open_envs
from trimtab.envs.interface import Interface
from trimtab.envs.masks import MASK, MaskSource, mask_leaves
from trimtab.envs.task import Task
from trimtab.errors import TrimtabError
from trimtab.metrics.metrics import Metrics
from trimtab.replay.datasets import Dataset, load_dataset
from trimtab.replay.recorded import Recorded
from trimtab.spaces.layout import Layout
from trimtab.training.atari import task_as_stored, with_frame_stack
from trimtab.training.config import RunConfig

EVALUATION_ENVS = 8


class OfflineTraining:
    """Owns the learner and its data. `steps` counts updates; nothing is collected."""

    episodes = 0
    rollout = None

    def __init__(
        self, config: RunConfig, task: Task | None, compute: Compute, metrics: Metrics, run_dir: Path | None
    ) -> None:
        algorithm, name = config.algorithm, type(config.algorithm).__name__
        if not isinstance(algorithm, Offline):
            raise TrimtabError(f"{name} learns by acting, not from a data set. Use BC, IQL or CQL.")
        if config.dataset is None:
            raise TrimtabError(f"{name} learns from a data set: pass dataset=..., or --dataset.")
        if config.workers > 1 or config.backend in ("process", "ray"):
            raise TrimtabError(
                f"{name} collects nothing, so it has no workers. Leave workers and backend out."
            )
        self.task, self.metrics, self.threads = task, metrics, config.threads
        self.steps, self.num_envs = 0, config.num_envs or EVALUATION_ENVS
        interface, transforms = None, list(config.transforms)
        if task is not None:
            with open_envs(task_as_stored(task, config, run_dir)) as envs:
                interface = envs.interface()
                transforms = with_frame_stack(envs, interface.observation_space, config, run_dir)
        dataset = load_dataset(config.dataset, interface)
        interface = interface or _interface_of_data(dataset)
        self.fingerprint = dataset.fingerprint() if run_dir else None
        context = Context(interface, transforms, compute, metrics, config.seed, self.num_envs, run_dir)
        self.learner = algorithm.build(context).to(compute.device)
        self.learner.use(Recorded(dataset, self.learner.policy))

    def iterate(self, iteration: int) -> None:
        """Train for the iteration with this number, counted from 1."""
        if iteration == 1:
            self.learner.data.fit_statistics()
        self.learner.begin(self.steps, iteration)
        with self.metrics.timer("time/learn"):
            self.learner.learn_offline()
        self.learner.end()
        self.steps = self.learner.steps

    def evaluate(self, plan: Plan) -> list[dict[str, Any]]:
        assert self.task
        with torch_scope(plan.seed, self.threads, self.learner.device):
            return play(self.learner.policy, self.task, plan)

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "dataset": self.fingerprint}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["dataset"] != self.fingerprint:
            raise TrimtabError(
                "The data set is not the one that this run began with. Put that back, or start a new run "
                "from its weights with initial_weights."
            )
        self.steps = state["steps"]

    def close(self) -> None:
        pass


def _interface_of_data(dataset: Dataset) -> Interface:
    source: MaskSource | None = None
    actions = Layout(dataset.action_space, "action")
    if not all(isinstance(leaf.space, spaces.Box) for leaf in actions.leaves.values()):
        if mask_leaves(Layout(dataset.observation_space)):
            source = "observation"
        elif MASK in dataset.observations:
            source = "info"
    return Interface(dataset.observation_space, dataset.action_space, source)
