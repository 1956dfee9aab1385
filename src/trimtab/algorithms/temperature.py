"""The weight of entropy in maximum-entropy algorithms, and its tuning (Haarnoja et al., 2018)."""

import math
from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from trimtab.algorithms.off_policy import ActorCritic
from trimtab.compute.optimizer import Adam
from trimtab.compute.step import Tensors


class MaximumEntropy(ActorCritic):
    entropy_coef: NonNegativeFloat | Literal["auto"] = "auto"
    """The weight of entropy beside reward. "auto" tunes it to hold the entropy at `target_entropy`."""
    initial_entropy_coef: PositiveFloat = 1.0
    """Where "auto" starts."""
    target_entropy: float | None = None
    """By default, minus the number of Box elements; for a choice, half the entropy of a random one."""


class Temperature(nn.Module):
    def __init__(self, settings: MaximumEntropy, device: torch.device) -> None:
        super().__init__()
        self.fixed = None if settings.entropy_coef == "auto" else settings.entropy_coef
        self.target = settings.target_entropy
        if self.fixed is None:
            self.log_value = nn.Parameter(
                torch.tensor(math.log(settings.initial_entropy_coef), device=device)
            )
            self.adam = Adam(self.named_parameters("temperature"))

    def forward(self) -> Tensor | float:
        return self.log_value.detach().exp() if self.fixed is None else self.fixed

    def tune(self, entropy: Tensor, default_target: Tensor | float, learning_rate: Tensor) -> Tensors:
        """Raise the weight while the entropy is below its target, and lower it while above."""
        if self.fixed is not None:
            return {"train/entropy": entropy}
        surplus = entropy.detach() - (default_target if self.target is None else self.target)
        self.adam.step(self.log_value * surplus, learning_rate)
        return {"train/entropy": entropy, "train/entropy_coef": self.log_value.exp()}
