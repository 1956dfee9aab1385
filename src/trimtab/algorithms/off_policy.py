"""What off-policy algorithms share: replay, the pace of updates, and fitting critics."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor

from trimtab.algorithms.base import Algorithm, Context, Learner
from trimtab.algorithms.critics import Critics
from trimtab.collect.actor import Exploration
from trimtab.compute.optimizer import Target
from trimtab.compute.schedules import Schedule, Scheduled, value_at
from trimtab.compute.step import Step, Tensors
from trimtab.envs.rollout import Rollout
from trimtab.errors import TrimtabError
from trimtab.policies.networks import Activation
from trimtab.policies.policy import Policy
from trimtab.policies.transforms import Fields
from trimtab.replay.core import Replay
from trimtab.replay.ring import Ring
from trimtab.replay.samplers import Prioritized, Uniform
from trimtab.spaces.layout import Layout

NEXT = "#next/"


class OffPolicy(Algorithm):
    synonyms: ClassVar[dict[str, str]] = Algorithm.synonyms | {
        "n_steps": "n_step",
        "train_freq": "update_every",
        "gradient_steps": "updates_per_step",
        "utd_ratio": "updates_per_step",
        "target_update_interval": "target_update_every",
        "n_critics": "critics",
        "prioritised": "prioritized",
    }

    activation: Activation = "relu"
    """The default network's non-linearity."""
    rollout_steps: PositiveInt = 200
    """Steps in each environment for each iteration. Several workers act with one policy for that long."""
    batch_size: PositiveInt = Field(default=256, le=1 << 20)
    """Transitions in each gradient update."""
    buffer_size: PositiveInt = 1_000_000
    """How many of the latest steps replay keeps, over all environments."""
    memmap_dir: Path | None = None
    """Keep replay memory-mapped on this folder's disk, not in memory."""
    learning_starts: NonNegativeInt = 1000
    """Steps of uniformly random legal actions before the first update."""
    updates_per_step: float = Field(default=1.0, gt=0)
    """Gradient updates for each step, counting the steps of all environments."""
    update_every: PositiveInt | None = None
    """Save updates up, and make them in a burst after so many steps. By default each is made when due."""
    n_step: PositiveInt = 1
    """How many rewards a target sums before it trusts a value."""
    prioritized: bool = False
    """Replay transitions with large errors more often (Schaul et al., 2016)."""
    priority_alpha: float = Field(default=0.6, ge=0, le=1)
    """With `prioritized`, the power of the error that a transition's chance is proportional to."""
    priority_beta: Scheduled = 0.4
    """With `prioritized`, how much of the resulting bias is corrected, from 0 to 1."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_memory(cls, values: Any) -> Any:
        if isinstance(values, Mapping) and "memory" in values:
            raise ValueError(
                "it replays single steps, so it cannot train a memory. Use PPO, or look back with "
                "transforms=[FrameStack(4)]"
            )
        return values

    @model_validator(mode="after")
    def _check_replay(self) -> "OffPolicy":
        require_fraction("priority_beta", self.priority_beta)
        return self

    def require_actions(self, context: Context, *, discrete: bool = False, boxes: bool = False) -> bool:
        """Refuse an action space other than those allowed. Returns whether it is one discrete choice."""
        space = context.interface.action_space
        leaves = [leaf.space for leaf in Layout(space, "action").leaves.values()]
        is_discrete = len(leaves) == 1 and isinstance(leaves[0], spaces.Discrete)
        is_boxes = all(isinstance(leaf, spaces.Box) for leaf in leaves)
        if (discrete and is_discrete) or (boxes and is_boxes):
            return is_discrete
        needs = " or ".join(["one Discrete action"] * discrete + ["Box actions"] * boxes)
        others = "DQN, SAC or PPO" if is_discrete else "SAC, TD3 or PPO" if is_boxes else "PPO"
        raise TrimtabError(
            f"{type(self).__name__} needs {needs}, but the action space is {space}. Use {others}."
        )


def require_fraction(name: str, setting: float | Schedule) -> None:
    if (highest := max(value_at(setting, 0), value_at(setting, 1 << 62))) > 1:
        raise ValueError(f"{name} must stay between 0 and 1, but reaches {highest:g}")


class OffPolicyLearner(Learner):
    """Stores what arrives, and calls `train_on_batch` with a fresh batch whenever an update is due.

    A batch holds the policy's inputs, the successors' inputs under NEXT, and "#sample", "#reward",
    "#discount" (0 after termination), "#weight" and "#learning_rate". Its arrays are allocated once.
    """

    settings: OffPolicy
    step: Step

    def __init__(self, settings: OffPolicy, context: Context, policy: Policy) -> None:
        super().__init__(settings, context, policy)
        every = settings.update_every or 1 / settings.updates_per_step
        self.stride = max(round(min(every / context.num_envs, settings.rollout_steps)), 1)
        ring = Ring(
            {name: np.empty(space.shape or (), space.dtype) for name, space in policy.input_spaces.items()},
            {"#sample": np.empty(policy.distribution.sample_size, np.float32)},
            settings.buffer_size,
            context.num_envs,
            policy.transforms.stacked,
            settings.memmap_dir and settings.memmap_dir.expanduser(),
        )
        self.priorities = Prioritized(settings.priority_alpha) if settings.prioritized else None
        self.replay = Replay(ring, self.priorities or Uniform(), settings.gamma, settings.n_step)
        self.batch = batch = ring.allocate(settings.batch_size)
        self.inputs: Tensors = {}
        for name, array in (batch.observations | batch.actions).items():
            self.share(name, array)
        for name, array in batch.next_observations.items():
            self.share(NEXT + name, array)
        self.share("#reward", batch.rewards)
        self.share("#discount", batch.discounts)
        self.share("#weight", batch.weights)
        self._learning_rate = self.share("#learning_rate", np.zeros((), np.float32))
        self._noises: list[np.ndarray] = []
        self._policy_targets: list[Target] = []

    def policy_target(self) -> Target:
        """A copy of the policy's network that is to trail it."""
        self._policy_targets.append(Target(self.policy.network))
        return self._policy_targets[-1]

    def begin(self, steps: int, iteration: int) -> None:
        super().begin(steps, iteration)
        if iteration == 1:  # The policy may have been given initial weights since it was copied.
            for target in self._policy_targets:
                target.follow(self.policy.network, 1.0)

    def share(self, name: str, array: np.ndarray) -> np.ndarray:
        """Make an array an input of every update: what is written to it, the update sees."""
        self.inputs[name] = torch.from_numpy(array)
        return array

    def share_noise(self, *names: str) -> None:
        """Add inputs that hold fresh standard Normal noise for each action of each batch."""
        shape = (self.settings.batch_size, self.policy.distribution.noise_size)
        self._noises += [self.share(name, np.zeros(shape, np.float32)) for name in names]

    def exploration(self, steps: int) -> Exploration:
        return {"random": float(steps < self.settings.learning_starts)}

    def updates_due(self) -> int:
        """How many updates the steps so far call for. As a function of them, it needs no checkpoint."""
        return int(max(self.steps - self.settings.learning_starts, 0) * self.settings.updates_per_step + 1e-6)

    def learn(self, rollout: Rollout, start: int, stop: int) -> None:
        made = self.updates_due()
        self.steps += self.replay.add(
            rollout.inputs, rollout.finals, {"#sample": rollout.samples}, rollout.rewards,
            rollout.terminated, rollout.truncated, rollout.valid, start, stop,
        )  # fmt: skip
        self._learning_rate[()] = value_at(self.settings.learning_rate, self.steps)
        if self.priorities:
            self.priorities.beta = value_at(self.settings.priority_beta, self.steps)
        for number in range(made + 1, self.updates_due() + 1):
            self.replay.sample(self.rng, self.batch)
            for noise in self._noises:
                self.rng.standard_normal(dtype=np.float32, out=noise)
            self.train_on_batch(number)

    def train_on_batch(self, number: int) -> None:
        """Make the run's update with this number, counted from 1."""
        self.run(self.step)

    def run(self, step: Step) -> None:
        """Call a step on the batch. Its "#errors" become priorities, and its other results metrics."""
        inputs = self.inputs
        if self.device.type != "cpu":
            inputs = {name: tensor.to(self.device) for name, tensor in inputs.items()}
        results = step(inputs)
        if self.priorities and "#errors" in results:
            self.priorities.update(self.batch.indices, results.pop("#errors").cpu().numpy())
        self.record(results)

    def successors(self, batch: Tensors) -> Fields:
        """Inside an update: the policy's inputs at the next observations."""
        return {name: batch[NEXT + name] for name in self.policy.input_spaces}

    def errors(self, differences: Tensor) -> Tensors:
        """Inside an update: the result that sets priorities, from values minus targets [B]."""
        # A NaN is reported at the iteration's end, with its likely causes.
        return {"#errors": differences.abs().nan_to_num(0.0).clamp(max=1e20)} if self.priorities else {}

    def episodes_cut(self, envs: Sequence[int]) -> None:
        self.replay.cut(envs)

    def save(self, folder: Path) -> dict[str, Any]:
        replay = self.replay.save(folder)
        return super().save(folder) | {"replay": replay, "files": Replay.files(replay)}

    def load(self, state: dict[str, Any], folder: Path) -> None:
        if state["replay"] is not None:
            self.replay.load(state["replay"], folder)
        super().load(state, folder)


class ActorCritic(OffPolicy):
    hidden: tuple[PositiveInt, ...] = (256, 256)
    """The layer widths of the actor and of each critic. With `network`, of the critics' layers after it."""
    tau: float = Field(default=0.005, gt=0, le=1)
    """How far target networks move towards the trained ones at each of their updates."""


class ActorCriticLearner(OffPolicyLearner):
    settings: ActorCritic

    def __init__(
        self,
        settings: ActorCritic,
        context: Context,
        policy: Policy,
        critics: int,
        choices: int | None = None,
    ) -> None:
        super().__init__(settings, context, policy)
        self.critics = Critics(policy, critics, choices).to(self.device)
        self.target_critics = Target(self.critics)
        self.critic_adam = self.optimizer(self.critics, "critics")
        self.actor_adam = self.optimizer(policy, "policy")

    def fit_critics(self, values: Tensor, next_values: Tensor, batch: Tensors) -> Tensors:
        """Inside an update: move values [critics, B] towards reward + discount × next_values [B]."""
        differences = values - (batch["#reward"] + batch["#discount"] * next_values)
        loss = (batch["#weight"] * differences.square()).mean()
        return self.errors(differences.abs().mean(0)) | {
            "loss/value": loss,
            "train/value": values.mean(),
            "train/gradient_norm": self.critic_adam.step(loss, batch["#learning_rate"]),
        }

    def fit_actor(self, loss: Tensor, batch: Tensors) -> Tensors:
        norm = self.actor_adam.step(loss, batch["#learning_rate"])
        return {"loss/policy": loss, "train/policy_gradient_norm": norm}
