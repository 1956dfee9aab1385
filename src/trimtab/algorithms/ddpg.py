"""Deep Deterministic Policy Gradient (Lillicrap et al., 2016), with uncorrelated exploration noise."""

import torch

from trimtab.algorithms.base import Context
from trimtab.algorithms.off_policy import ActorCritic, ActorCriticLearner
from trimtab.collect.actor import Exploration
from trimtab.compute.schedules import Scheduled, value_at
from trimtab.compute.step import Tensors


class DDPG(ActorCritic):
    """A deterministic actor for Box actions, with one critic. TD3 is its steadier successor."""

    learning_rate: Scheduled = 1e-3
    """Adam's step size: a number or a schedule."""
    exploration_noise: Scheduled = 0.1
    """The standard deviation of the noise added when acting, where the action's bounds are -1 and 1."""

    def build(self, context: Context) -> "DDPGLearner":
        self.require_actions(context, boxes=True)
        return DDPGLearner(self, context)


class DDPGLearner(ActorCriticLearner):
    settings: DDPG

    def __init__(self, settings: DDPG, context: Context) -> None:
        policy = settings.make_policy(context, continuous="deterministic", orthogonal=False)
        super().__init__(settings, context, policy, critics=1)
        self.target_actor = self.policy_target()
        self.step = self.compiled("update", self.update)

    def exploration(self, steps: int) -> Exploration:
        return super().exploration(steps) | {"level": value_at(self.settings.exploration_noise, steps)}

    def update(self, batch: Tensors) -> Tensors:
        policy, distribution = self.policy, self.policy.distribution
        with torch.no_grad():
            next_fields = policy.transforms(self.successors(batch))
            next_actions = distribution.mode(self.target_actor(next_fields)[0])
            next_values = self.target_critics(next_fields, next_actions)[0]
        fields = policy.transforms(batch)
        results = self.fit_critics(self.critics(fields, batch["#sample"]), next_values, batch)

        actions = distribution.mode(policy.network(fields)[0])
        results |= self.fit_actor(-self.critics(fields, actions).mean(), batch)

        self.target_critics.follow(self.critics, self.settings.tau)
        self.target_actor.follow(policy.network, self.settings.tau)
        return results
