"""What offline algorithms share: batches drawn from a data set, in place of rollouts."""

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from trimtab.algorithms.base import Algorithm, Context, Learner
from trimtab.algorithms.off_policy import NEXT
from trimtab.compute.step import Step, Tensors
from trimtab.errors import TrimtabError, notify
from trimtab.policies.joint import take
from trimtab.policies.networks import Activation
from trimtab.policies.transforms import Fields
from trimtab.replay.recorded import Recorded


class Offline(Algorithm):
    """A run's `steps`, and so its schedules, count gradient updates."""

    hidden: tuple[PositiveInt, ...] = (256, 256)
    """The widths of the default networks' layers."""
    activation: Activation = "relu"
    """The default network's non-linearity."""
    normalize_observations: bool = True
    """Standardise Box observations by their mean and standard deviation in the data set."""
    batch_size: PositiveInt = Field(default=256, le=1 << 20)
    """Steps of the data set in each gradient update."""
    updates_per_iteration: PositiveInt = 100
    """Gradient updates between two rows of metrics."""

    def build(self, context: Context) -> "OfflineLearner":
        raise NotImplementedError


class OfflineLearner(Learner):
    """Calls `step` on batches of the policy's inputs, with "#sample" and each of the `schedules`."""

    settings: Offline
    step: Step
    schedules: tuple[str, ...] = ("learning_rate",)

    def use(self, data: Recorded) -> None:
        """Called once, before any update."""
        self.data = data
        self.usable = np.arange(len(data.rows))

    def learn_offline(self) -> None:
        """One iteration's updates."""
        for _ in range(self.settings.updates_per_iteration):
            steps = self.usable[self.rng.integers(len(self.usable), size=self.settings.batch_size)]
            batch = {name: value.to(self.device) for name, value in self.batch(torch.tensor(steps)).items()}
            self.record(self.step(batch | self.scheduled(*self.schedules)))
            self.steps += 1

    def batch(self, steps: Tensor) -> Tensors:
        rows = self.data.rows[steps]
        inputs = {name: take(value, rows) for name, value in self.data.inputs.items()}
        return inputs | {"#sample": self.data.samples[steps]}


class OfflineValues(Offline):
    """The settings of offline algorithms that learn values from rewards."""

    tau: float = Field(default=0.005, gt=0, le=1)
    """How far target networks move towards the trained ones at each update."""
    scale_rewards: bool = True
    """Divide rewards by their root mean square in the data set, so that other settings fit any unit."""


class OfflineValuesLearner(OfflineLearner):
    """Batches also hold the successors' inputs under NEXT, "#reward" and "#discount" (0 at termination)."""

    settings: OfflineValues

    def use(self, data: Recorded) -> None:
        super().use(data)
        dataset, name = data.dataset, type(self.settings).__name__
        if dataset.rewards is None:
            raise TrimtabError(f"{name} needs a data set with 'rewards' and 'terminated'. BC needs neither.")
        self.usable = np.flatnonzero(dataset.complete)
        if not len(self.usable):
            raise TrimtabError(f"{name} needs each step's successor: give the data set 'next_observations'.")
        if left_out := len(dataset.complete) - len(self.usable):
            notify(f"{left_out:,} truncated steps are left out, as the data set has no 'next_observations'.")
        scale = (
            np.sqrt(np.mean(dataset.rewards.astype(np.float64) ** 2)) if self.settings.scale_rewards else 1
        )
        self.rewards = torch.from_numpy(dataset.rewards / (scale or 1)).float()
        self.discounts = torch.from_numpy(~dataset.terminated) * self.settings.gamma

    def batch(self, steps: Tensor) -> Tensors:
        rows = self.data.rows[steps] + 1
        successors = {NEXT + name: take(value, rows) for name, value in self.data.inputs.items()}
        outcomes = {"#reward": self.rewards[steps], "#discount": self.discounts[steps]}
        return super().batch(steps) | successors | outcomes

    def successors(self, batch: Tensors) -> Fields:
        """Inside an update: the policy's inputs at the next observations."""
        return {name: batch[NEXT + name] for name in self.policy.input_spaces}
