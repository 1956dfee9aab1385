"""Advantage actor-critic: the synchronous form of A3C (Mnih et al., 2016)."""

from pydantic import Field, PositiveInt
from torch import Tensor

from trimtab import Learner, kit


class A2C(kit.PolicyGradient, kit.OnPolicy):
    """One gradient step on each short rollout. It takes any observation and action, with masks and memory."""

    learning_rate: kit.Scheduled = 7e-4
    """Adam's step size: a number or a schedule."""
    rollout_steps: PositiveInt = 16
    """Steps in each environment for each iteration, and so for each update."""
    gae_lambda: float = Field(default=1.0, ge=0, le=1)
    """0 trusts the critic's next value; 1 uses the rewards up to the rollout's end."""
    normalize_advantages: bool = False
    """Standardise the advantages in each rollout."""

    def build(self, context: kit.Context) -> "A2CLearner":
        return A2CLearner(self, context)


class A2CLearner(Learner):
    settings: A2C

    def __init__(self, settings: A2C, context: kit.Context) -> None:
        super().__init__(settings, context, settings.make_policy(context))
        self.rollouts = kit.Rollouts(self)
        self.adam = self.optimizer(self.policy, "policy")
        self.step = self.compiled("update", self.update)

    def learn(self, rollout: kit.Rollout, start: int, stop: int) -> None:
        advantages, targets = self.rollouts.advantages(rollout, self.settings.gae_lambda)
        self.record(self.step(self.rollouts.batch(rollout, advantage=advantages, target=targets)))

    def update(self, batch: kit.Batch) -> dict[str, Tensor]:
        distribution, advantage = self.policy.distribution, batch.advantage
        outputs, values = self.policy.evaluate(batch.inputs, batch.ended)
        if self.settings.normalize_advantages:
            advantage = kit.standardized(advantage, batch.weight)
        policy_loss = -batch.mean(advantage * distribution.log_prob(outputs, batch.sample))
        value_loss = batch.mean((values - batch.target).square())
        entropy = batch.mean(distribution.entropy(outputs))
        loss = policy_loss + self.floats.value_coef * value_loss - self.floats.entropy_coef * entropy
        return {
            "loss/policy": policy_loss,
            "loss/value": value_loss,
            "train/entropy": entropy,
            "train/gradient_norm": self.adam.step(loss),
        }
