"""Advantage actor-critic: the synchronous form of A3C (Mnih et al., 2016)."""

from pydantic import Field, PositiveInt

from trimtab.algorithms.base import Context
from trimtab.algorithms.fused.actor import FusedActor
from trimtab.algorithms.on_policy import OnPolicyLearner, PolicyGradient, standardized
from trimtab.compute.schedules import Scheduled
from trimtab.compute.step import Tensors
from trimtab.envs.rollout import Rollout


class A2C(PolicyGradient):
    """One gradient step on each short rollout. It takes any observation and action, with masks and memory."""

    learning_rate: Scheduled = 7e-4
    """Adam's step size: a number or a schedule."""
    rollout_steps: PositiveInt = 16
    """Steps in each environment for each iteration, and so for each update."""
    gae_lambda: float = Field(default=1.0, ge=0, le=1)
    """0 trusts the critic's next value; 1 uses the rewards up to the rollout's end."""
    normalize_advantages: bool = False
    """Standardise the advantages in each rollout."""

    def build(self, context: Context) -> "A2CLearner":
        return A2CLearner(self, context)


class A2CLearner(OnPolicyLearner):
    settings: A2C

    def __init__(self, settings: A2C, context: Context) -> None:
        super().__init__(settings, context, settings.make_policy(context))
        self.make_actor = FusedActor
        self.step = self.compiled("update", self.update)

    def learn(self, rollout: Rollout, start: int, stop: int) -> None:
        advantages, targets = self.advantages(rollout, self.settings.gae_lambda)
        inputs = self.rows(rollout, advantage=advantages, target=targets)
        inputs |= self.scheduled("learning_rate", "entropy_coef")
        (every_row,) = self.minibatches(rollout)
        self.record(self.step(inputs | {"#rows": every_row}))

    def update(self, inputs: Tensors) -> Tensors:
        settings, distribution = self.settings, self.policy.distribution
        batch, outputs, values = self.gather(inputs)
        assert values is not None
        mean = batch["#weight"].dot

        advantage = batch["#advantage"]
        if settings.normalize_advantages:
            advantage = standardized(advantage, batch["#weight"])
        policy_loss = -mean(advantage * distribution.log_prob(outputs, batch["#sample"]))
        value_loss = mean((values - batch["#target"]).square())
        entropy = mean(distribution.entropy(outputs))
        loss = policy_loss + settings.value_coef * value_loss - batch["#entropy_coef"] * entropy

        return {
            "loss/policy": policy_loss,
            "loss/value": value_loss,
            "train/entropy": entropy,
            "train/gradient_norm": self.adam.step(loss, batch["#learning_rate"]),
        }
