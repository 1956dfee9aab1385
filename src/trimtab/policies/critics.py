"""Ensembles of action-value networks, evaluated in one batched matrix product for each layer."""

import dataclasses
from itertools import pairwise

import torch
from torch import Tensor, nn

from trimtab.policies.networks import Features, require_modest
from trimtab.policies.policy import Policy
from trimtab.policies.transforms import Fields

Members = Tensor | slice | None
"""Which critics of an ensemble to evaluate; None is all."""


class BatchedLinear(nn.Module):
    """`count` independent linear layers, each initialised as `nn.Linear` is."""

    def __init__(self, count: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5
        self.weight = nn.Parameter(torch.empty(count, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(count, 1, outputs).uniform_(-bound, bound))

    def forward(self, inputs: Tensor, members: Members = None) -> Tensor:
        """[count, B, inputs] or, for the same inputs to all, [B, inputs]; gives [count, B, outputs]."""
        weight, bias = (
            (self.weight, self.bias) if members is None else (self.weight[members], self.bias[members])
        )
        return torch.baddbmm(bias, inputs.expand(len(weight), -1, -1), weight)


class Critics(nn.Module):
    """`count` critics as the policy's architecture describes them, with none of its weights.

    Convolutions, or the user's `network`, are made once and shared by the ensemble; the action joins after
    them. With `for_each_choice`, they take no action and give a value for each choice. With a `width`,
    they give so many values for an action, such as quantiles.
    """

    def __init__(self, policy: Policy, count: int, *, for_each_choice: bool = False, width: int = 1) -> None:
        super().__init__()
        architecture, distribution = policy.architecture.of_critic(), policy.distribution
        bare = dataclasses.replace(architecture, hidden=())
        self.features = Features(policy.transforms.output_spaces, bare, policy.network.private)
        inputs = self.features.size + (0 if for_each_choice else distribution.encoded_size)
        # Without a hidden layer, the best action could not depend on the observation.
        widths = (
            inputs,
            *(architecture.hidden or (256,)),
            distribution.output_size if for_each_choice else width,
        )
        require_modest(widths, count)
        self.layers = nn.ModuleList(BatchedLinear(count, *pair) for pair in pairwise(widths))
        self.activations = nn.ModuleList(architecture.make_activation() for _ in widths[2:])
        self.to(policy.device)

    def forward(self, fields: Fields, actions: Tensor | None = None, members: Members = None) -> Tensor:
        """Values [count, B] of encoded actions; or [count, B, width], or [count, B, choices]."""
        hidden = self.features(fields)
        if actions is not None:
            hidden = torch.cat([hidden, actions], -1)
        hidden = self.layers[0](hidden, members)
        for depth, activation in enumerate(self.activations, 1):
            hidden = self.layers[depth](activation(hidden), members)
        return hidden if actions is None else hidden.squeeze(-1)
