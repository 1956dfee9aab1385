"""Soft Actor-Critic (Haarnoja et al., 2018), and its discrete form (Christodoulou, 2019)."""

import torch

from trimtab.algorithms.base import Context
from trimtab.algorithms.off_policy import ActorCriticLearner
from trimtab.algorithms.temperature import MaximumEntropy, Temperature
from trimtab.compute.step import Tensors
from trimtab.policies.distributions import MASKED


class SAC(MaximumEntropy):
    """The first to try when steps are dear. It takes Box actions, or one Discrete action with masks."""

    def build(self, context: Context) -> "SACLearner":
        return SACLearner(self, context, self.require_actions(context, discrete=True, boxes=True))


class SACLearner(ActorCriticLearner):
    settings: SAC

    def __init__(self, settings: SAC, context: Context, discrete: bool) -> None:
        policy = settings.make_policy(context, continuous="tanh_normal", log_std=None, orthogonal=False)
        super().__init__(settings, context, policy, 2, policy.distribution.output_size if discrete else None)
        self.temperature = Temperature(settings, self.device)
        if not discrete:
            self.share_noise("#noise", "#next_noise")
        self.step = self.compiled("update", self.update_discrete if discrete else self.update)

    def update(self, batch: Tensors) -> Tensors:
        policy, distribution, alpha = self.policy, self.policy.distribution, self.temperature()
        with torch.no_grad():
            next_fields = policy.transforms(self.successors(batch))
            outputs = policy.network(next_fields)[0]
            sample = distribution.sample(outputs, batch["#next_noise"])
            next_values = self.target_critics(next_fields, distribution.encode(sample)).amin(0)
            next_values = next_values - alpha * distribution.log_prob(outputs, sample)
        fields = policy.transforms(batch)
        values = self.critics(fields, distribution.encode(batch["#sample"]))
        results = self.fit_critics(values, next_values, batch)

        outputs = policy.network(fields)[0]
        sample = distribution.sample(outputs, batch["#noise"])
        entropy = -distribution.log_prob(outputs, sample).mean()
        value = self.critics(fields, distribution.encode(sample)).amin(0).mean()
        results |= self.fit_actor(-value - alpha * entropy, batch)

        self.target_critics.follow(self.critics, self.settings.tau)
        return results | self.temperature.tune(entropy, -distribution.sample_size, batch["#learning_rate"])

    def update_discrete(self, batch: Tensors) -> Tensors:
        """As `update`, with sums over the choices in place of samples."""
        policy, distribution, alpha = self.policy, self.policy.distribution, self.temperature()
        with torch.no_grad():
            successors = self.successors(batch)
            next_fields = policy.transforms(successors)
            logits = policy.masked(policy.network(next_fields)[0], successors)
            next_values = (logits.softmax(-1) * self.target_critics(next_fields).amin(0)).sum(-1)
            next_values = next_values + alpha * distribution.entropy(logits)
        fields = policy.transforms(batch)
        values = self.critics(fields)
        results = self.fit_critics(
            (values * distribution.encode(batch["#sample"])).sum(-1), next_values, batch
        )

        logits = policy.masked(policy.network(fields)[0], batch)
        entropy = distribution.entropy(logits).mean()
        # The values from before the critics' step serve as well as new ones, and save a pass.
        value = (logits.softmax(-1) * values.detach().amin(0)).sum(-1).mean()
        results |= self.fit_actor(-value - alpha * entropy, batch)

        self.target_critics.follow(self.critics, self.settings.tau)
        most_entropy = (logits > MASKED).sum(-1).log().mean()
        return results | self.temperature.tune(entropy, 0.5 * most_entropy, batch["#learning_rate"])
