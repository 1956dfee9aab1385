"""Deep Q-learning (Mnih et al., 2015), with double (van Hasselt, 2016) and dueling (Wang, 2016) forms."""

from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor

from trimtab import Learner, Linear, kit


class DQN(kit.OffPolicy):
    """Learns the value of each choice of one Discrete action. All its options combine, and with masks."""

    learning_rate: kit.Scheduled = 1e-3
    """Adam's step size: a number or a schedule."""
    max_grad_norm: float | None = Field(default=10.0, gt=0)
    """Gradients with a larger norm are scaled down to this one."""
    hidden: tuple[PositiveInt, ...] = (64, 64)
    """The widths of the default network's layers."""
    rollout_steps: PositiveInt = 500
    """Steps in each environment for each iteration. Several workers act with one policy for that long."""
    batch_size: PositiveInt = Field(default=64, le=1 << 20)
    """Transitions in each gradient update."""
    buffer_size: PositiveInt = 100_000
    """How many of the latest steps replay keeps, over all environments."""
    updates_per_step: float = Field(default=0.25, gt=0)
    """Gradient updates for each step, counting the steps of all environments."""
    target_update_every: PositiveInt = 100
    """Gradient updates between two updates of the target network."""
    tau: float = Field(default=1.0, gt=0, le=1)
    """How far the target network then moves towards the trained one; 1 copies it."""
    double: bool = True
    """Let the trained network choose the next action and the target network value it."""
    dueling: bool = False
    """Learn a value for the observation, and each action's advantage over it."""
    exploration: Literal["epsilon_greedy", "boltzmann"] = "epsilon_greedy"
    """Explore with a random action now and then, or by a softmax over the values."""
    epsilon: kit.Fraction = Linear(1.0, 0.05, 10_000)
    """With epsilon-greedy exploration, the chance of a random legal action."""
    temperature: kit.Scheduled = Linear(1.0, 0.05, 10_000)
    """With Boltzmann exploration, the softmax's temperature, in units of return."""

    def build(self, context: kit.Context) -> "DQNLearner":
        self.require_actions(context, discrete=True)
        return DQNLearner(self, context)


class DQNLearner(Learner):
    settings: DQN

    def __init__(self, settings: DQN, context: kit.Context) -> None:
        policy = settings.make_policy(context, discrete=settings.exploration, dueling=settings.dueling)
        super().__init__(settings, context, policy)
        self.level = "epsilon" if settings.exploration == "epsilon_greedy" else "temperature"
        self.replay = kit.Replay(self)
        self.target = kit.Target(policy.network)
        self.adam = self.optimizer(policy, "policy")
        self.step = self.compiled("update", self.update)

    def exploration(self, steps: int) -> dict[str, float]:
        return {"level": self.settings.at(self.level, steps)}

    def learn(self, rollout: kit.Rollout, start: int, stop: int) -> None:
        for number, batch in self.replay.batches(rollout, start, stop):
            self.record(self.step(batch))
            if number % self.settings.target_update_every == 0:
                self.target.follow(self.floats.tau)

    def update(self, batch: kit.Batch) -> dict[str, Tensor]:
        policy = self.policy
        with torch.no_grad():
            next_fields = policy.transforms(batch.next_inputs)
            next_values = self.target(next_fields)[0]
            ranking = policy.network(next_fields)[0] if self.settings.double else next_values
            best = policy.masked(ranking, batch.next_inputs).argmax(-1, keepdim=True)
            targets = batch.reward + batch.discount * next_values.gather(-1, best).squeeze(-1)

        taken = policy.distribution.encode(batch.sample)
        values = (policy.network(policy.transforms(batch.inputs))[0] * taken).sum(-1)
        self.replay.prioritize(values - targets)
        loss = batch.mean(F.huber_loss(values, targets, reduction="none"))
        return {"loss/value": loss, "train/value": values.mean(), "train/gradient_norm": self.adam.step(loss)}

    def end(self) -> None:
        self.metrics.log(f"train/{self.level}", self.settings.at(self.level, self.steps), "last")
        super().end()
