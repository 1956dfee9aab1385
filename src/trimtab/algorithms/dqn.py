"""Deep Q-learning (Mnih et al., 2015), with double (van Hasselt, 2016) and dueling (Wang, 2016) forms."""

from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt, model_validator

from trimtab.algorithms.base import Context
from trimtab.algorithms.off_policy import OffPolicy, OffPolicyLearner, require_fraction
from trimtab.collect.actor import Exploration
from trimtab.compute.schedules import Linear, Scheduled, value_at
from trimtab.compute.step import Tensors


class DQN(OffPolicy):
    """Learns the value of each choice of one Discrete action. All its options combine, and with masks."""

    learning_rate: Scheduled = 1e-3
    """Adam's step size: a number or a schedule."""
    max_grad_norm: float | None = Field(default=10.0, gt=0)
    """Gradients with a larger norm are scaled down to this one."""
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
    epsilon: Scheduled = Linear(1.0, 0.05, 10_000)
    """With epsilon-greedy exploration, the chance of a random legal action."""
    temperature: Scheduled = Linear(1.0, 0.05, 10_000)
    """With Boltzmann exploration, the softmax's temperature, in units of return."""

    @model_validator(mode="after")
    def _check_epsilon(self) -> "DQN":
        require_fraction("epsilon", self.epsilon)
        return self

    def build(self, context: Context) -> "DQNLearner":
        self.require_actions(context, discrete=True)
        return DQNLearner(self, context)


class DQNLearner(OffPolicyLearner):
    settings: DQN

    def __init__(self, settings: DQN, context: Context) -> None:
        architecture = {"discrete": settings.exploration, "dueling": settings.dueling, "orthogonal": False}
        super().__init__(settings, context, settings.make_policy(context, **architecture))
        self.target = self.policy_target()
        self.adam = self.optimizer(self.policy, "policy")
        self.level = "epsilon" if settings.exploration == "epsilon_greedy" else "temperature"
        self.step = self.compiled("update", self.update)

    def exploration(self, steps: int) -> Exploration:
        return super().exploration(steps) | {"level": value_at(getattr(self.settings, self.level), steps)}

    def train_on_batch(self, number: int) -> None:
        self.run(self.step)
        if number % self.settings.target_update_every == 0:
            self.target.follow(self.policy.network, self.settings.tau)

    def update(self, batch: Tensors) -> Tensors:
        policy, successors = self.policy, self.successors(batch)
        with torch.no_grad():
            next_fields = policy.transforms(successors)
            next_values = self.target(next_fields)[0]
            ranking = policy.network(next_fields)[0] if self.settings.double else next_values
            best = policy.masked(ranking, successors).argmax(-1, keepdim=True)
            targets = batch["#reward"] + batch["#discount"] * next_values.gather(-1, best).squeeze(-1)

        taken = policy.distribution.encode(batch["#sample"])
        values = (policy.network(policy.transforms(batch))[0] * taken).sum(-1)
        loss = (batch["#weight"] * F.huber_loss(values, targets, reduction="none")).mean()
        return self.errors(values - targets) | {
            "loss/value": loss,
            "train/value": values.mean(),
            "train/gradient_norm": self.adam.step(loss, batch["#learning_rate"]),
        }

    def end(self) -> None:
        self.metrics.log(f"train/{self.level}", self.exploration(self.steps)["level"], "last")
        super().end()
