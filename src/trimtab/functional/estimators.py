"""Returns and advantages.

Inputs are time-major, [T] or [T, ...], and all of one shape; `gamma` may also be a number. They are arrays
or tensors, and results have the kind, device and precision of the inputs and carry no gradient.

`next_values[t]` is the value of the state that step t really led to, even where an episode ended there.
A terminated step never reads it. A truncated step, and the last row, bootstrap from it.
Nothing flows back across the end of an episode.
"""

import functools
import math
import sys
from typing import Any, TypeVar

import numpy as np

from trimtab.errors import TrimtabError
from trimtab.functional.jit import kernel

Steps = TypeVar("Steps")
_ZERO = object()  # Stands for the values that an estimator does without.


def discounted_return(rewards: Steps, terminated: Any, truncated: Any, *, gamma: Any) -> Steps:
    """G[t] = r[t] + γ G[t+1], to the end of the episode or of the data, with no bootstrap."""
    steps = _steps(rewards, _ZERO, _ZERO, terminated, truncated, gamma)
    return steps.like_inputs(steps.summed_errors(decay=1.0))


def td0(rewards: Steps, next_values: Steps, terminated: Any, *, gamma: Any) -> Steps:
    """One-step value targets: G[t] = r[t] + γ V'[t]."""
    steps = _steps(rewards, _ZERO, next_values, terminated, terminated, gamma)
    return steps.like_inputs(steps.summed_errors(decay=0.0))


def td1(rewards: Steps, next_values: Steps, terminated: Any, truncated: Any, *, gamma: Any) -> Steps:
    """Discounted returns that bootstrap only where an episode or the data is cut short."""
    return td_lambda(rewards, next_values, terminated, truncated, gamma=gamma, lam=1.0)


def td_lambda(
    rewards: Steps, next_values: Steps, terminated: Any, truncated: Any, *, gamma: Any, lam: float
) -> Steps:
    """λ-returns: G[t] = r[t] + γ ((1 - λ) V'[t] + λ G[t+1])."""
    steps = _steps(rewards, _ZERO, next_values, terminated, truncated, gamma)
    # The bootstrap gives up the share λ to the rest of the episode, wherever there is a rest.
    continues = ~(steps.terminated | steps.truncated)
    continues[-1:] = False
    values = steps.where(steps.terminated, 0, steps.next_values)
    steps.next_values = steps.where(continues, values * float(1 - _fraction("lam", lam)), values)
    return steps.like_inputs(steps.summed_errors(decay=lam))


def gae(
    rewards: Steps,
    values: Steps,
    next_values: Steps,
    terminated: Any,
    truncated: Any,
    *,
    gamma: Any,
    lam: float,
) -> Steps:
    """Generalised advantages: A[t] = δ[t] + γ λ A[t+1], where δ[t] = r[t] + γ V'[t] - V[t]."""
    steps = _steps(rewards, values, next_values, terminated, truncated, gamma)
    return steps.like_inputs(steps.summed_errors(decay=_fraction("lam", lam)))


def vtrace(
    rewards: Steps,
    values: Steps,
    next_values: Steps,
    terminated: Any,
    truncated: Any,
    ratios: Steps,
    *,
    gamma: Any,
    lam: float = 1.0,
    rho_max: float = 1.0,
    c_max: float = 1.0,
) -> tuple[Steps, Steps]:
    """V-trace value targets v and policy-gradient advantages (Espeholt et al., 2018).

    `ratios` are the learner's probabilities of the actions over the actor's. With ρ = min(ratio, rho_max)
    and c = λ min(ratio, c_max):

        v[t] = V[t] + ρ[t] δ[t] + γ c[t] (v[t+1] - V[t+1])
        A[t] = ρ[t] (r[t] + γ v[t+1] - V[t])
    """
    if not (rho_max > 0 and c_max >= 0):
        raise TrimtabError(f"rho_max must be positive and c_max not negative; got {rho_max} and {c_max}.")
    steps = _steps(rewards, values, next_values, terminated, truncated, gamma)
    weights = steps.table("ratios", ratios, steps.dtype)
    rho, c = weights.clip(max=float(rho_max)), weights.clip(max=float(c_max))
    errors = steps.summed_errors(decay=0.0)
    corrections = steps.sum_backwards(rho * errors, c * steps.gamma, _fraction("lam", lam))
    gammas = steps.gamma[:-1] if len(steps.gamma) > 1 else steps.gamma
    errors[:-1] += steps.where((steps.terminated | steps.truncated)[:-1], 0, gammas * corrections[1:])
    errors *= rho
    corrections += steps.values
    return steps.like_inputs(corrections), steps.like_inputs(errors)


def _steps(*inputs: Any) -> Any:
    """With a tensor on an accelerator, the work is done there."""
    there = next((x for x in inputs if _is_tensor(x) and not x.is_cpu), None)
    if there is None:
        return _Steps(*inputs)
    from trimtab.functional.scans import DeviceSteps  # This module does without PyTorch until here.

    rewards, values, next_values, terminated, truncated = [None if x is _ZERO else x for x in inputs[:-1]]
    gamma = inputs[-1]
    gamma = gamma if _is_tensor(gamma) and not gamma.is_cpu else _fraction("gamma", _as_array("gamma", gamma))
    return DeviceSteps(there.device, rewards, values, next_values, terminated, truncated, gamma)


class _Steps:
    """An estimator's inputs, checked and laid out as [T, N] tables."""

    where = staticmethod(np.where)

    def __init__(
        self, rewards: Any, values: Any, next_values: Any, terminated: Any, truncated: Any, gamma: Any
    ) -> None:
        given = [x for x in (values, next_values, rewards) if x is not _ZERO]
        self._tensors = [x for x in given if _is_tensor(x)]
        arrays = [_as_array("rewards and values", x) for x in given]
        self._shape = arrays[-1].shape
        if not self._shape:
            raise TrimtabError("rewards needs a time axis: give it the shape [T] or [T, ...].")
        floats = [x.dtype for x in arrays if x.dtype.kind == "f"] or [np.dtype(np.float64)]
        self._result_dtype = np.result_type(*floats)
        self.dtype = np.dtype(np.float32 if self._result_dtype.itemsize <= 4 else np.float64)

        self.rewards = self.table("rewards", rewards, self.dtype)
        # A table of one row stands for all its rows: filling a whole one takes as long as the estimate.
        self._zeros = np.zeros((1, self.rewards.shape[1]), self.dtype)
        self.values, self.next_values = (
            self._zeros if x is _ZERO else self.table(name, x, self.dtype)
            for name, x in (("values", values), ("next_values", next_values))
        )
        self.terminated = self.table("terminated", terminated, np.bool_)
        self.truncated = self.table("truncated", truncated, np.bool_)
        gamma = _fraction("gamma", _as_array("gamma", gamma))
        self.gamma = (
            self.table("gamma", gamma, self.dtype) if gamma.ndim else np.full_like(self._zeros, gamma)
        )

    def table(self, name: str, data: Any, dtype: Any) -> np.ndarray:
        array = _as_array(name, data)
        if array.shape != self._shape:
            raise TrimtabError(
                f"{name} has shape {array.shape}, and rewards has {self._shape}. They must be equal."
            )
        return np.ascontiguousarray(array, dtype).reshape(self._shape[0], math.prod(self._shape[1:]))

    def summed_errors(self, decay: float) -> np.ndarray:
        return self._sum(self.rewards, self.values, self.next_values, self.gamma, decay)

    def sum_backwards(self, terms: np.ndarray, discounts: np.ndarray, decay: float) -> np.ndarray:
        return self._sum(terms, self._zeros, self._zeros, discounts, decay)

    def _sum(
        self,
        rewards: np.ndarray,
        values: np.ndarray,
        next_values: np.ndarray,
        gamma: np.ndarray,
        decay: float,
    ) -> np.ndarray:
        sums = np.empty_like(rewards)
        flags = self.terminated, self.truncated
        _sum_errors(rewards, values, next_values, *flags, gamma, self.dtype.type(decay), sums)
        return sums

    def like_inputs(self, table: np.ndarray) -> Any:
        array = table.reshape(self._shape).astype(self._result_dtype, copy=False)
        if not self._tensors:
            return array
        torch = sys.modules["torch"]
        floats = [x.dtype for x in self._tensors if x.is_floating_point()] or [torch.get_default_dtype()]
        return torch.from_numpy(array).to(functools.reduce(torch.promote_types, floats))


@kernel
def _sum_errors(
    rewards: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    gamma: np.ndarray,
    decay: float,
    sums: np.ndarray,
) -> None:
    """sums[t] = r[t] + γ V'[t] - V[t] + γ decay sums[t+1], within each episode."""
    steps, width = rewards.shape
    for done in range(steps):
        # LLVM leaves the inner loop scalar if it can see that the outer one walks backwards.
        t = (-1 - done) % steps
        cut = (t == steps - 1) | (decay == 0)
        value, next_value = values[t % len(values)], next_values[t % len(next_values)]
        reward, discount = rewards[t], gamma[t % len(gamma)]
        row, later = sums[t], sums[min(t + 1, steps - 1)]
        stopped, cut_short = terminated[t], truncated[t]
        for n in range(width):
            # Selecting, where a product with zero would let a NaN through.
            own = reward[n] - value[n]
            bootstrapped = own + discount[n] * next_value[n]
            error = own if stopped[n] else bootstrapped
            continued = error + discount[n] * decay * later[n]
            row[n] = error if cut | stopped[n] | cut_short[n] else continued


def _is_tensor(data: Any) -> bool:
    return hasattr(data, "detach")


def _as_array(name: str, data: Any) -> np.ndarray:
    if _is_tensor(data):
        data = data.detach()
        # NumPy has no bfloat16.
        data = (data.float() if data.is_floating_point() and data.element_size() < 4 else data).numpy()
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise TrimtabError(f"{name} must be a rectangular array of numbers: {error}") from error
    if array.dtype.kind not in "biuf":
        raise TrimtabError(f"{name} must hold real numbers, not {array.dtype}.")
    return array


def _fraction(name: str, value: Any) -> Any:
    if not np.all((value >= 0) & (value <= 1)):
        raise TrimtabError(f"{name} must lie between 0 and 1; got {value}.")
    return value
