"""Ensembles of action-value networks, evaluated in one batched matrix product for each layer."""

import dataclasses
from itertools import pairwise

import torch
from torch import Tensor, nn

from trimtab.policies.networks import ACTIVATIONS, Features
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
    """`count` critics with the policy's layer widths, and none of its weights.

    Convolutions, or the user's `network`, are made once and shared by the ensemble; the action joins after
    them. With `choices`, the critics take no action and give a value for each choice.
    """

    def __init__(self, policy: Policy, count: int, choices: int | None = None) -> None:
        super().__init__()
        architecture = policy.architecture
        self.features = Features(
            policy.transforms.output_spaces, dataclasses.replace(architecture, hidden=())
        )
        inputs = self.features.size + (0 if choices else policy.distribution.encoded_size)
        # Without a hidden layer, the best action could not depend on the observation.
        widths = (inputs, *(architecture.hidden or (256,)), choices or 1)
        self.layers = nn.ModuleList(BatchedLinear(count, *pair) for pair in pairwise(widths))
        self.activation = ACTIVATIONS[architecture.activation]()

    def forward(self, fields: Fields, actions: Tensor | None = None, members: Members = None) -> Tensor:
        """Values [count, B] of encoded actions, or [count, B, choices]."""
        hidden = self.features(fields)
        if actions is not None:
            hidden = torch.cat([hidden, actions], -1)
        for depth, layer in enumerate(self.layers):
            hidden = layer(self.activation(hidden) if depth else hidden, members)
        return hidden if actions is None else hidden.squeeze(-1)
