"""REINFORCE (Williams, 1992): the policy gradient with Monte Carlo returns."""

import numpy as np
from pydantic import PositiveInt

from trimtab.algorithms.backlog import BacklogLearner
from trimtab.algorithms.base import Context
from trimtab.algorithms.fused.actor import FusedActor
from trimtab.algorithms.on_policy import PolicyGradient
from trimtab.compute.schedules import Scheduled
from trimtab.compute.step import Tensors
from trimtab.envs.rollout import Rollout
from trimtab.errors import notify
from trimtab.functional.estimators import td1

NEGLIGIBLE_DISCOUNT = 1e-3


class Reinforce(PolicyGradient):
    """Learns from a step once its episode has ended, however many rollouts that takes."""

    learning_rate: Scheduled = 2e-3
    """Adam's step size: a number or a schedule."""
    baseline: bool = True
    """Subtract a learnt state value from the return. It also completes the returns of truncated episodes."""
    horizon: PositiveInt = 1000
    """The most steps to wait for an episode's end. After that, a return is treated as truncated."""

    def build(self, context: Context) -> "ReinforceLearner":
        return ReinforceLearner(self, context)


class ReinforceLearner(BacklogLearner):
    settings: Reinforce

    def __init__(self, settings: Reinforce, context: Context) -> None:
        architecture = {} if settings.baseline else {"critic": None}
        super().__init__(settings, context, settings.make_policy(context, **architecture))
        self.make_actor = FusedActor
        self.step = self.compiled("update", self.update)
        self.cut_matters = settings.gamma**settings.horizon > NEGLIGIBLE_DISCOUNT

    def learn(self, rollout: Rollout, start: int, stop: int) -> None:
        settings = self.settings
        next_values = self.values(rollout)[1] if settings.baseline else np.zeros_like(rollout.rewards, "f4")
        held = self.hold(rollout, next_value=next_values)
        returns = td1(
            held["#reward"],
            held["#next_value"],
            held["#terminated"],
            held["#truncated"],
            gamma=settings.gamma,
        )
        finished, overdue = self.finished(), len(returns) - settings.horizon
        if self.cut_matters and (overdue > np.maximum(finished, self.used)).any():
            self.cut_matters = False
            notify(
                f"An episode has run for over {settings.horizon:,} steps, so its returns are cut short. "
                "Raise horizon, lower gamma, or use an algorithm that bootstraps, such as PPO."
            )
        if inputs := self.take(rollout, np.maximum(finished, overdue), returns):
            self.record(self.step(inputs | self.scheduled("learning_rate", "entropy_coef")))

    def update(self, inputs: Tensors) -> Tensors:
        distribution = self.policy.distribution
        batch, outputs, values = self.gather(inputs)
        mean = batch["#weight"].dot

        advantage = batch["#target"] if values is None else batch["#target"] - values.detach()
        policy_loss = -mean(advantage * distribution.log_prob(outputs, batch["#sample"]))
        entropy = mean(distribution.entropy(outputs))
        loss = policy_loss - batch["#entropy_coef"] * entropy
        results = {"loss/policy": policy_loss, "train/entropy": entropy}
        if values is not None:
            results["loss/value"] = mean((values - batch["#target"]).square())
            loss = loss + self.settings.value_coef * results["loss/value"]
        return results | {"train/gradient_norm": self.adam.step(loss, batch["#learning_rate"])}
