"""Conservative Q-learning, in its CQL(H) form (Kumar et al., 2020)."""

import math
from typing import Literal

import numpy as np
import torch
from gymnasium import spaces
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from trimtab.algorithms.base import Context
from trimtab.algorithms.critics import Critics
from trimtab.algorithms.offline import OfflineValues, OfflineValuesLearner
from trimtab.algorithms.temperature import MaximumEntropy, Temperature
from trimtab.compute.optimizer import Target
from trimtab.compute.schedules import Scheduled
from trimtab.compute.step import Tensors
from trimtab.errors import TrimtabError
from trimtab.policies.distributions import finite_range
from trimtab.spaces.layout import Layout


class CQL(OfflineValues):
    """Lowers the values of actions that the data lacks. It takes bounded Boxes, or one Discrete action."""

    conservative_coef: Scheduled = 0.1
    """The weight of the gap between the values of all actions (their log-sum-exp) and of the data's."""
    action_samples: PositiveInt = Field(default=10, le=1000)
    """For Boxes: how many actions each of three proposals draws to estimate that log-sum-exp."""
    entropy_coef: NonNegativeFloat | Literal["auto"] = "auto"
    """For Boxes: the weight of entropy in the actor's loss. "auto" tunes it as SAC does."""

    def build(self, context: Context) -> OfflineValuesLearner:
        actions = context.interface.action_space
        leaves = [leaf.space for leaf in Layout(actions, "action").leaves.values()]
        if len(leaves) == 1 and isinstance(leaves[0], spaces.Discrete):
            return DiscreteCQLLearner(self, context)
        if all(isinstance(box, spaces.Box) and finite_range(box.low, box.high)[0].all() for box in leaves):
            return CQLLearner(self, context)
        raise TrimtabError(
            f"CQL needs one Discrete action or bounded Boxes, not {actions}. IQL and BC take any."
        )


class CQLLearner(OfflineValuesLearner):
    settings: CQL
    schedules = ("learning_rate", "conservative_coef")

    def __init__(self, settings: CQL, context: Context) -> None:
        policy = settings.make_policy(context, continuous="tanh_normal", log_std=None, orthogonal=False)
        super().__init__(settings, context, policy)
        self.critics = Critics(policy, 2).to(self.device)
        self.target_critics = Target(self.critics)
        self.critic_adam = self.optimizer(self.critics, "critics")
        self.actor_adam = self.optimizer(policy, "policy")
        as_in_sac = MaximumEntropy(**settings.model_dump(include={"entropy_coef"}))
        self.temperature = Temperature(as_in_sac, self.device)
        self.step = self.compiled("update", self.update)

    def batch(self, steps: Tensor) -> Tensors:
        """Noise for the proposals, [samples, B, actions]. The actor and the target each use one row more."""
        count, shape = self.settings.action_samples, (len(steps), self.policy.distribution.noise_size)
        noise, next_noise = self.rng.standard_normal((2, count + 1, *shape), np.float32)
        uniform = 2 * self.rng.random((count, *shape), np.float32) - 1
        drawn = {"#noise": noise, "#next_noise": next_noise, "#uniform": uniform}
        return super().batch(steps) | {name: torch.tensor(array) for name, array in drawn.items()}

    def update(self, batch: Tensors) -> Tensors:
        policy, distribution, rate = self.policy, self.policy.distribution, batch["#learning_rate"]
        fields, next_fields = policy.transforms(batch), policy.transforms(self.successors(batch))
        outputs = policy.network(fields)[0]
        with torch.no_grad():
            own, own_density = self.propose(outputs, batch["#noise"][1:])
            following, following_density = self.propose(policy.network(next_fields)[0], batch["#next_noise"])
            next_values = self.target_critics(next_fields, following[0]).amin(0)
            targets = batch["#reward"] + batch["#discount"] * next_values

        # log ∫ exp Q(s, a) da, by importance sampling from the policy here, the policy next, and a uniform.
        uniform_density = torch.full_like(own_density, -distribution.sample_size * math.log(2))
        log_density = torch.cat([own_density, following_density[1:], uniform_density])
        actions = torch.cat(
            [distribution.encode(batch["#sample"])[None], own, following[1:], batch["#uniform"]]
        )
        repeated = {name: torch.cat([value] * len(actions)) for name, value in fields.items()}
        every = self.critics(repeated, actions.flatten(0, 1)).unflatten(1, actions.shape[:2])
        values, proposed = every[:, 0], every[:, 1:]
        gap = ((proposed - log_density).logsumexp(1) - math.log(len(log_density)) - values).mean()
        value_loss = (values - targets).square().mean()
        norm = self.critic_adam.step(value_loss / 2 + batch["#conservative_coef"] * gap, rate)

        action, density = self.propose(outputs, batch["#noise"][0])
        entropy = -density.mean()
        policy_loss = -self.critics(fields, action).amin(0).mean() - self.temperature() * entropy
        results = {
            "loss/policy": policy_loss,
            "loss/value": value_loss,
            "loss/conservative": gap,
            "train/value": values.mean(),
            "train/gradient_norm": norm,
            "train/policy_gradient_norm": self.actor_adam.step(policy_loss, rate),
        }
        self.target_critics.follow(self.critics, self.settings.tau)
        return results | self.temperature.tune(entropy, -distribution.sample_size, rate)

    def propose(self, outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The policy's actions for this noise, within [-1, 1], and their log densities."""
        distribution = self.policy.distribution
        samples = distribution.sample(outputs, noise)
        return distribution.encode(samples), distribution.log_prob(outputs, samples)


class DiscreteCQLLearner(OfflineValuesLearner):
    """Double DQN, with the log-sum-exp taken exactly over the legal choices."""

    settings: CQL
    schedules = ("learning_rate", "conservative_coef")

    def __init__(self, settings: CQL, context: Context) -> None:
        super().__init__(
            settings, context, settings.make_policy(context, discrete="argmax", orthogonal=False)
        )
        self.target = Target(self.policy.network)
        self.adam = self.optimizer(self.policy, "policy")
        self.step = self.compiled("update", self.update)

    def update(self, batch: Tensors) -> Tensors:
        policy, successors = self.policy, self.successors(batch)
        with torch.no_grad():
            best = policy.outputs(successors)[0].argmax(-1, keepdim=True)
            next_values = self.target(policy.transforms(successors))[0].gather(-1, best).squeeze(-1)
            targets = batch["#reward"] + batch["#discount"] * next_values

        every = policy.outputs(batch)[0]
        values = every.gather(-1, batch["#sample"].long()).squeeze(-1)
        gap = (every.logsumexp(-1) - values).mean()
        value_loss = (values - targets).square().mean()
        norm = self.adam.step(value_loss / 2 + batch["#conservative_coef"] * gap, batch["#learning_rate"])
        self.target.follow(policy.network, self.settings.tau)
        return {
            "loss/value": value_loss,
            "loss/conservative": gap,
            "train/value": values.mean(),
            "train/gradient_norm": norm,
        }
