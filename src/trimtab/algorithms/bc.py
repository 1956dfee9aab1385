"""Behaviour cloning: maximum likelihood of the recorded actions."""

from torch import Tensor

from trimtab import Learner, kit


class BC(kit.Offline):
    """Imitates the data, good and bad alike. It takes any action, with masks, and needs no rewards."""

    learning_rate: kit.Scheduled = 1e-3
    """Adam's step size: a number or a schedule."""

    def build(self, context: kit.Context) -> "BCLearner":
        return BCLearner(self, context)


class BCLearner(Learner):
    def __init__(self, settings: BC, context: kit.Context) -> None:
        super().__init__(settings, context, settings.make_policy(context))
        self.replay = kit.Replay(self, rewards=False)
        self.adam = self.optimizer(self.policy, "policy")
        self.step = self.compiled("update", self.update)

    def learn(self, rollout: kit.Rollout, start: int, stop: int) -> None:
        for _, batch in self.replay.batches(rollout, start, stop):
            self.record(self.step(batch))

    def update(self, batch: kit.Batch) -> dict[str, Tensor]:
        distribution, (outputs, _) = self.policy.distribution, self.policy.outputs(batch.inputs)
        loss = -distribution.log_prob(outputs, batch.sample).mean()
        entropy = distribution.entropy(outputs).mean()
        return {"loss/policy": loss, "train/entropy": entropy, "train/gradient_norm": self.adam.step(loss)}
