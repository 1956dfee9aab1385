"""Twin Delayed DDPG (Fujimoto et al., 2018)."""

import torch
from pydantic import NonNegativeFloat, PositiveInt

from trimtab.algorithms.base import Context
from trimtab.algorithms.off_policy import ActorCritic, ActorCriticLearner
from trimtab.collect.actor import Exploration
from trimtab.compute.schedules import Scheduled, value_at
from trimtab.compute.step import Tensors


class TD3(ActorCritic):
    """A deterministic actor for Box actions, with two critics to hold overestimation back."""

    learning_rate: Scheduled = 1e-3
    """Adam's step size: a number or a schedule."""
    exploration_noise: Scheduled = 0.1
    """The standard deviation of the noise added when acting, where the action's bounds are -1 and 1."""
    target_noise: NonNegativeFloat = 0.2
    """The standard deviation of the noise that smooths the next action in a target."""
    target_noise_clip: NonNegativeFloat = 0.5
    """The largest size of that noise."""
    policy_delay: PositiveInt = 2
    """Updates of the critics for each one of the actor and the target networks."""

    def build(self, context: Context) -> "TD3Learner":
        self.require_actions(context, boxes=True)
        return TD3Learner(self, context)


class TD3Learner(ActorCriticLearner):
    settings: TD3

    def __init__(self, settings: TD3, context: Context) -> None:
        policy = settings.make_policy(context, continuous="deterministic", orthogonal=False)
        super().__init__(settings, context, policy, critics=2)
        self.target_actor = self.policy_target()
        self.share_noise("#next_noise")
        self.step = self.compiled("critic update", self.update_critics)
        self.actor_step = self.compiled("actor update", self.update_actor)

    def exploration(self, steps: int) -> Exploration:
        return super().exploration(steps) | {"level": value_at(self.settings.exploration_noise, steps)}

    def train_on_batch(self, number: int) -> None:
        self.run(self.step)
        if number % self.settings.policy_delay == 0:
            self.run(self.actor_step)

    def update_critics(self, batch: Tensors) -> Tensors:
        policy, limit = self.policy, self.settings.target_noise_clip
        with torch.no_grad():
            next_fields = policy.transforms(self.successors(batch))
            noise = (self.settings.target_noise * batch["#next_noise"]).clamp(-limit, limit)
            outputs = self.target_actor(next_fields)[0]
            next_actions = policy.distribution.sample(outputs, noise, level=noise.new_ones(()))
            next_values = self.target_critics(next_fields, next_actions).amin(0)
        return self.fit_critics(self.critics(policy.transforms(batch), batch["#sample"]), next_values, batch)

    def update_actor(self, batch: Tensors) -> Tensors:
        policy, fields = self.policy, self.policy.transforms(batch)
        actions = policy.distribution.mode(policy.network(fields)[0])
        results = self.fit_actor(-self.critics(fields, actions, slice(1)).mean(), batch)
        self.target_critics.follow(self.critics, self.settings.tau)
        self.target_actor.follow(policy.network, self.settings.tau)
        return results
