"""Proximal Policy Optimization (Schulman et al., 2017)."""

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from trimtab.algorithms.base import Context
from trimtab.algorithms.on_policy import OnPolicyLearner, PolicyGradient, standardized
from trimtab.compute.schedules import Scheduled
from trimtab.compute.step import Tensors
from trimtab.envs.rollout import Rollout


class PPO(PolicyGradient):
    """The first algorithm to try. It takes any observation and action, with masks and memory."""

    learning_rate: Scheduled = 5e-4
    """Adam's step size: a number or a schedule."""
    minibatch_size: PositiveInt = 128
    """Steps in each gradient update."""
    epochs: PositiveInt = 10
    """Passes over each rollout."""
    gae_lambda: float = Field(default=0.95, ge=0, le=1)
    """0 trusts the critic's next value; 1 uses whole returns."""
    clip_range: Scheduled | None = 0.2
    """How far the probability ratio may move from 1 and still be rewarded."""
    target_kl: float | None = Field(default=None, gt=0)
    """Skip the remaining epochs once an epoch's mean KL from the acting policy passes this."""
    adaptive_kl: float | None = Field(default=None, gt=0)
    """Penalise KL from the acting policy, with a weight that adapts to hold it near this value."""
    normalize_advantages: bool = True
    """Standardise the advantages in each minibatch."""

    def build(self, context: Context) -> "PPOLearner":
        # Imported late, as it builds on PPOLearner. It runs `update` itself wherever it has no kernel.
        from trimtab.algorithms.fused.learner import FusedPPOLearner

        return FusedPPOLearner(self, context)


class PPOLearner(OnPolicyLearner):
    settings: PPO
    kl_coef: Tensor

    def __init__(self, settings: PPO, context: Context) -> None:
        super().__init__(settings, context, settings.make_policy(context))
        self.register_buffer("kl_coef", torch.tensor(1.0))
        self.step = self.compiled("update", self.update)

    def learn(self, rollout: Rollout, start: int, stop: int) -> None:
        settings = self.settings
        advantages, targets = self.advantages(rollout, settings.gae_lambda)
        inputs = self.rows(rollout, advantage=advantages, target=targets, outputs=rollout.outputs)
        inputs["#log_prob"] = self.policy.distribution.log_prob(inputs["#outputs"], inputs["#sample"])
        inputs |= self.scheduled("learning_rate", "entropy_coef")
        if settings.clip_range is not None:
            inputs |= self.scheduled("clip_range")

        epochs = [self.minibatches(rollout, settings.minibatch_size) for _ in range(settings.epochs)]
        kl = self.optimize(inputs, epochs)
        if settings.adaptive_kl is not None:
            factor = (
                2.0 if kl > settings.adaptive_kl * 1.5 else 0.5 if kl < settings.adaptive_kl / 1.5 else 1.0
            )
            self.kl_coef.mul_(factor).clamp_(1e-4, 1e4)
            self.metrics.log("train/kl_coef", self.kl_coef, "last")

    def optimize(self, inputs: Tensors, epochs: list[Tensor]) -> Tensor | float:
        """Update on each epoch's minibatches, and return the mean KL of the last epoch that was run."""
        for minibatches in epochs:
            kls = []
            for rows in minibatches:
                results = self.step(inputs | {"#rows": rows})
                self.record(results)
                kls.append(results["train/kl"])
            kl = torch.stack(kls).mean()
            if self.settings.target_kl is not None and kl > self.settings.target_kl:
                break
        return kl

    def update(self, inputs: Tensors) -> Tensors:
        settings, distribution = self.settings, self.policy.distribution
        batch, outputs, values = self.gather(inputs)
        assert values is not None
        mean = batch["#weight"].dot

        advantage = batch["#advantage"]
        if settings.normalize_advantages:
            advantage = standardized(advantage, batch["#weight"])
        log_ratio = distribution.log_prob(outputs, batch["#sample"]) - batch["#log_prob"]
        ratio = clipped = log_ratio.exp()
        if settings.clip_range is not None:
            clipped = ratio.clamp(1 - batch["#clip_range"], 1 + batch["#clip_range"])
        policy_loss = -mean(torch.minimum(ratio * advantage, clipped * advantage))
        value_loss = mean((values - batch["#target"]).square())
        entropy = mean(distribution.entropy(outputs))
        loss = policy_loss + settings.value_coef * value_loss - batch["#entropy_coef"] * entropy
        if settings.adaptive_kl is None:
            kl = mean((ratio - 1 - log_ratio).detach())
        else:
            kl = mean(distribution.kl(batch["#outputs"], outputs))
            loss = loss + self.kl_coef * kl

        return {
            "loss/policy": policy_loss,
            "loss/value": value_loss,
            "train/entropy": entropy,
            "train/kl": kl,
            "train/clip_fraction": mean((ratio != clipped).float()),
            "train/gradient_norm": self.adam.step(loss, batch["#learning_rate"]),
        }
