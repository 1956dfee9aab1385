"""Implicit Q-learning (Kostrikov et al., 2022)."""

import torch
from pydantic import Field

from trimtab.algorithms.base import Context
from trimtab.algorithms.critics import Critics
from trimtab.algorithms.offline import OfflineValues, OfflineValuesLearner
from trimtab.compute.optimizer import Target
from trimtab.compute.step import Tensors

MAX_WEIGHT = 100.0


class IQL(OfflineValues):
    """Imitates the data's better actions, and values no others. It takes any action, with masks."""

    expectile: float = Field(default=0.7, gt=0, lt=1)
    """0.5 learns the value of the data's own policy; nearer 1, that of its best actions."""
    inverse_temperature: float = Field(default=3.0, ge=0)
    """An action is imitated with weight exp(this × its advantage). 0 is behaviour cloning."""

    def build(self, context: Context) -> "IQLLearner":
        return IQLLearner(self, context)


class IQLLearner(OfflineValuesLearner):
    settings: IQL

    def __init__(self, settings: IQL, context: Context) -> None:
        super().__init__(settings, context, settings.make_policy(context, critic="separate"))
        self.critics = Critics(self.policy, 2).to(self.device)
        self.target_critics = Target(self.critics)
        self.critic_adam = self.optimizer(self.critics, "critics")
        self.adam = self.optimizer(self.policy, "policy")
        self.step = self.compiled("update", self.update)

    def update(self, batch: Tensors) -> Tensors:
        settings, policy, distribution = self.settings, self.policy, self.policy.distribution
        fields, actions = policy.transforms(batch), distribution.encode(batch["#sample"])
        with torch.no_grad():
            next_values = policy.network.values(policy.transforms(self.successors(batch)))
            action_values = self.target_critics(fields, actions).amin(0)

        outputs, values = policy.network.evaluate(fields)
        advantage = action_values - values
        side = torch.where(advantage > 0, settings.expectile, 1 - settings.expectile)
        expectile_loss = (side * advantage.square()).mean()
        weight = (settings.inverse_temperature * advantage.detach()).exp().clamp(max=MAX_WEIGHT)
        policy_loss = -(
            weight * distribution.log_prob(policy.masked(outputs, batch), batch["#sample"])
        ).mean()
        targets = batch["#reward"] + batch["#discount"] * next_values
        value_loss = (self.critics(fields, actions) - targets).square().mean()

        rate = batch["#learning_rate"]
        results = {
            "loss/policy": policy_loss,
            "loss/value": value_loss,
            "loss/expectile": expectile_loss,
            "train/value": action_values.mean(),
            "train/gradient_norm": self.critic_adam.step(value_loss, rate),
            "train/policy_gradient_norm": self.adam.step(policy_loss + expectile_loss, rate),
        }
        self.target_critics.follow(self.critics, settings.tau)
        return results
