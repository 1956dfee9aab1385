"""Behaviour cloning: maximum likelihood of the recorded actions."""

from trimtab.algorithms.base import Context
from trimtab.algorithms.offline import Offline, OfflineLearner
from trimtab.compute.schedules import Scheduled
from trimtab.compute.step import Tensors


class BC(Offline):
    """Imitates the data, good and bad alike. It takes any action, with masks, and needs no rewards."""

    learning_rate: Scheduled = 1e-3
    """Adam's step size: a number or a schedule."""

    def build(self, context: Context) -> "BCLearner":
        return BCLearner(self, context)


class BCLearner(OfflineLearner):
    def __init__(self, settings: BC, context: Context) -> None:
        super().__init__(settings, context, settings.make_policy(context))
        self.adam = self.optimizer(self.policy, "policy")
        self.step = self.compiled("update", self.update)

    def update(self, batch: Tensors) -> Tensors:
        distribution, (outputs, _) = self.policy.distribution, self.policy.outputs(batch)
        loss = -distribution.log_prob(outputs, batch["#sample"]).mean()
        return {
            "loss/policy": loss,
            "train/entropy": distribution.entropy(outputs).mean(),
            "train/gradient_norm": self.adam.step(loss, batch["#learning_rate"]),
        }
