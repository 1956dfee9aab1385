"""Losses as pure functions of tensors. Each gives a value for every row, for `Batch.mean` to average."""

import torch
from torch import Tensor


def td_error(values: Tensor, reward: Tensor, discount: Tensor, next_values: Tensor) -> Tensor:
    """values - (reward + discount × next_values), for values [B] or [critics, B]. The target is fixed."""
    return values - (reward + discount * next_values).detach()


def clipped_surrogate(ratio: Tensor, advantage: Tensor, clip: Tensor | float) -> Tensor:
    """-min(ratio × advantage, clamp(ratio, 1 - clip, 1 + clip) × advantage), all [B]: PPO's loss."""
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)  # type: ignore[arg-type]


def expectile_loss(errors: Tensor, expectile: Tensor | float) -> Tensor:
    """|expectile - [error < 0]| × error², for errors that are targets minus predictions."""
    return torch.where(errors > 0, expectile, 1 - expectile) * errors.square()


def standardized(values: Tensor, weight: Tensor) -> Tensor:
    """Values [B] with zero mean and unit variance under weights that sum to 1. A lone one is unchanged."""
    centred = values - torch.dot(weight, values)
    scaled = centred / (torch.dot(weight, centred * centred).sqrt() + 1e-8)
    return torch.where(weight.max() < 1, scaled, values)
