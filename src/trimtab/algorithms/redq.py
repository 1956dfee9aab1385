"""Randomized Ensembled Double Q-learning (Chen et al., 2021)."""

import numpy as np
import torch
from pydantic import Field, PositiveInt, model_validator

from trimtab.algorithms.base import Context
from trimtab.algorithms.off_policy import ActorCriticLearner
from trimtab.algorithms.temperature import MaximumEntropy, Temperature
from trimtab.compute.step import Tensors


class REDQ(MaximumEntropy):
    """For Box actions when steps are very dear: an ensemble of critics bears many updates for each."""

    updates_per_step: float = Field(default=20.0, gt=0)
    """Updates of the critics for each step, counting the steps of all environments."""
    critics: PositiveInt = Field(default=10, le=1000)
    """The size of the ensemble."""
    subset: PositiveInt = 2
    """Each target is the least value among so many critics, drawn afresh for each update."""
    policy_delay: PositiveInt = 20
    """Updates of the critics for each one of the actor."""

    @model_validator(mode="after")
    def _check_subset(self) -> "REDQ":
        if self.subset > self.critics:
            raise ValueError(f"subset ({self.subset}) cannot exceed critics ({self.critics})")
        return self

    def build(self, context: Context) -> "REDQLearner":
        self.require_actions(context, boxes=True)
        return REDQLearner(self, context)


class REDQLearner(ActorCriticLearner):
    settings: REDQ

    def __init__(self, settings: REDQ, context: Context) -> None:
        policy = settings.make_policy(context, continuous="tanh_normal", log_std=None, orthogonal=False)
        super().__init__(settings, context, policy, settings.critics)
        self.temperature = Temperature(settings, self.device)
        self.share_noise("#noise", "#next_noise")
        self.members = self.share("#members", np.arange(settings.subset))
        self.step = self.compiled("critic update", self.update_critics)
        self.actor_step = self.compiled("actor update", self.update_actor)

    def train_on_batch(self, number: int) -> None:
        self.members[:] = self.rng.permutation(self.settings.critics)[: self.settings.subset]
        self.run(self.step)
        if number % self.settings.policy_delay == 0:
            self.run(self.actor_step)

    def update_critics(self, batch: Tensors) -> Tensors:
        policy, distribution = self.policy, self.policy.distribution
        with torch.no_grad():
            next_fields = policy.transforms(self.successors(batch))
            outputs = policy.network(next_fields)[0]
            sample = distribution.sample(outputs, batch["#next_noise"])
            next_values = self.target_critics(next_fields, distribution.encode(sample), batch["#members"])
            next_values = next_values.amin(0) - self.temperature() * distribution.log_prob(outputs, sample)
        values = self.critics(policy.transforms(batch), distribution.encode(batch["#sample"]))
        results = self.fit_critics(values, next_values, batch)
        self.target_critics.follow(self.critics, self.settings.tau)
        return results

    def update_actor(self, batch: Tensors) -> Tensors:
        distribution, fields = self.policy.distribution, self.policy.transforms(batch)
        outputs = self.policy.network(fields)[0]
        sample = distribution.sample(outputs, batch["#noise"])
        entropy = -distribution.log_prob(outputs, sample).mean()
        value = self.critics(fields, distribution.encode(sample)).mean()
        results = self.fit_actor(-value - self.temperature() * entropy, batch)
        return results | self.temperature.tune(entropy, -distribution.sample_size, batch["#learning_rate"])
