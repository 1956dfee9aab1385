"""IMPALA: an actor-critic whose workers collect while it learns (Espeholt et al., 2018)."""

import numpy as np
import torch
from pydantic import Field, PositiveInt

from trimtab.algorithms.base import Context
from trimtab.algorithms.fused.actor import FusedActor
from trimtab.algorithms.on_policy import OnPolicyLearner, PolicyGradient
from trimtab.compute.schedules import Scheduled
from trimtab.compute.step import Tensors
from trimtab.envs.rollout import Rollout
from trimtab.functional.estimators import vtrace


class IMPALA(PolicyGradient):
    """Workers do not wait for the learner, and V-trace corrects for the older policy that they act with."""

    learning_rate: Scheduled = 7e-4
    """Adam's step size: a number or a schedule."""
    rollout_steps: PositiveInt = 32
    """Steps in each environment for each iteration, and so for each update."""
    entropy_coef: Scheduled = 0.01
    """The weight of the entropy bonus."""
    max_lag: int = Field(default=2, ge=0, le=100)
    """How many updates the acting policy may be behind. With 0, workers wait for each update."""
    rho_max: float = Field(default=1.0, gt=0)
    """The cap on the probability ratio that weighs each step's error."""
    c_max: float = Field(default=1.0, ge=0)
    """The cap on the probability ratios that carry errors back in time."""
    vtrace_lambda: float = Field(default=1.0, ge=0, le=1)
    """0 trusts the critic's next value; 1 uses the rewards up to the rollout's end."""

    def build(self, context: Context) -> "IMPALALearner":
        return IMPALALearner(self, context)


class IMPALALearner(OnPolicyLearner):
    settings: IMPALA

    def __init__(self, settings: IMPALA, context: Context) -> None:
        super().__init__(settings, context, settings.make_policy(context))
        self.max_lag, self.make_actor = settings.max_lag, FusedActor
        self.step = self.compiled("update", self.update)

    def learn(self, rollout: Rollout, start: int, stop: int) -> None:
        settings = self.settings
        (every_row,) = self.minibatches(rollout)
        log_ratios = self.log_ratios(rollout, every_row)
        values, next_values = self.values(rollout)
        targets, advantages = vtrace(
            self.rewards(rollout),
            values,
            next_values,
            rollout.terminated,
            rollout.truncated,
            np.exp(log_ratios.clip(max=50)),
            gamma=settings.gamma,
            lam=settings.vtrace_lambda,
            rho_max=settings.rho_max,
            c_max=settings.c_max,
        )
        self.log_explained_variance(values, targets, rollout)
        counted = log_ratios[rollout.valid].astype(np.float64)
        self.metrics.log_many("train/kl", np.expm1(counted) - counted)
        inputs = self.rows(rollout, advantage=advantages, target=targets)
        inputs |= self.scheduled("learning_rate", "entropy_coef")
        self.record(self.step(inputs | {"#rows": every_row}))

    def log_ratios(self, rollout: Rollout, every_row: torch.Tensor) -> np.ndarray:
        """[T, N]: how much likelier each action is now than when it was taken."""
        log_prob = self.policy.eval().distribution.log_prob
        with torch.no_grad():
            batch, outputs, _ = self.gather(self.rows(rollout, acted=rollout.outputs) | {"#rows": every_row})
            shuffled = log_prob(outputs, batch["#sample"]) - log_prob(batch["#acted"], batch["#sample"])
        rows = every_row.flatten().cpu().numpy()
        log_ratios = np.empty(rollout.rewards.shape, np.float32)
        log_ratios.flat[rows[rows >= 0]] = shuffled.cpu().numpy()[rows >= 0]
        return log_ratios

    def update(self, inputs: Tensors) -> Tensors:
        distribution = self.policy.distribution
        batch, outputs, values = self.gather(inputs)
        assert values is not None
        mean = batch["#weight"].dot

        policy_loss = -mean(batch["#advantage"] * distribution.log_prob(outputs, batch["#sample"]))
        value_loss = mean((values - batch["#target"]).square())
        entropy = mean(distribution.entropy(outputs))
        loss = policy_loss + self.settings.value_coef * value_loss - batch["#entropy_coef"] * entropy

        return {
            "loss/policy": policy_loss,
            "loss/value": value_loss,
            "train/entropy": entropy,
            "train/gradient_norm": self.adam.step(loss, batch["#learning_rate"]),
        }
