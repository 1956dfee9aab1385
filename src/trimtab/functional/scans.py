"""The estimators' backward sums on an accelerator: log₂ T passes over all rows, and nothing read back."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trimtab.devices import put
from trimtab.errors import TrimtabError


class DeviceSteps:
    """An estimator's inputs as [T, N] tensors. `values` and `next_values` may be None, for zeros."""

    where = staticmethod(torch.where)

    def __init__(
        self,
        device: torch.device,
        rewards: Any,
        values: Any,
        next_values: Any,
        terminated: Any,
        truncated: Any,
        gamma: Any,
    ) -> None:
        self.device, self._shape = device, tuple(np.shape(rewards))
        if not self._shape:
            raise TrimtabError("rewards needs a time axis: give it the shape [T] or [T, ...].")
        floats = [
            x.dtype for x in (rewards, values, next_values) if torch.is_tensor(x) and x.is_floating_point()
        ]
        self._result_dtype = functools.reduce(torch.promote_types, floats or [torch.get_default_dtype()])
        self.dtype = torch.promote_types(self._result_dtype, torch.float32)
        self.rewards = self.table("rewards", rewards, self.dtype)
        self.values, self.next_values = (
            torch.zeros_like(self.rewards) if x is None else self.table(name, x, self.dtype)
            for name, x in (("values", values), ("next_values", next_values))
        )
        self.terminated = self.table("terminated", terminated, torch.bool)
        self.truncated = self.table("truncated", truncated, torch.bool)
        if gamma.ndim:
            self.gamma = self.table("gamma", gamma, self.dtype)
        else:
            self.gamma = torch.ones_like(self.rewards) * (gamma if torch.is_tensor(gamma) else float(gamma))

    def table(self, name: str, data: Any, dtype: torch.dtype) -> Tensor:
        if (shape := tuple(np.shape(data))) != self._shape:
            raise TrimtabError(
                f"{name} has shape {shape}, and rewards has {self._shape}. They must be equal."
            )
        tensor = put(data.detach() if torch.is_tensor(data) else np.array(data), self.device)
        return tensor.to(dtype).reshape(shape[0], math.prod(shape[1:]))

    def summed_errors(self, decay: float) -> Tensor:
        errors = self.rewards - self.values + torch.where(self.terminated, 0, self.gamma * self.next_values)
        return self.sum_backwards(errors, self.gamma, decay)

    def sum_backwards(self, terms: Tensor, discounts: Tensor, decay: float) -> Tensor:
        """After each pass, a row sums twice as many rows, and `carry` is the weight of the rest."""
        sums, carry = terms.clone(), torch.where(self.terminated | self.truncated, 0, discounts * decay)
        span = 1
        while span < len(sums) and decay:
            linked = carry[:-span]
            # Selecting, where a product with zero would let a NaN through.
            sums[:-span] += torch.where(linked != 0, linked * sums[span:], 0)
            carry[:-span] = linked * carry[span:]
            span *= 2
        return sums

    def like_inputs(self, table: Tensor) -> Tensor:
        return table.reshape(self._shape).to(self._result_dtype)
