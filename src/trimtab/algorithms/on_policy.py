"""What on-policy algorithms share: reward scaling, values, and minibatches of a rollout."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from trimtab.algorithms.base import Algorithm, Context, Learner
from trimtab.compute.schedules import Scheduled
from trimtab.compute.step import Tensors
from trimtab.envs.rollout import Rollout
from trimtab.functional.estimators import gae
from trimtab.functional.moments import Moments, running_returns
from trimtab.policies.joint import take
from trimtab.policies.pipeline import has_images
from trimtab.policies.policy import MEMORY, Policy
from trimtab.policies.transforms import Statistics
from trimtab.spaces.layout import Arrays

VALUE_CHUNK = 1024


class OnPolicy(Algorithm):
    default_num_envs: ClassVar[int] = 8

    rollout_steps: PositiveInt = 128
    """Steps in each environment for each iteration."""
    max_grad_norm: float | None = Field(default=0.5, gt=0)
    """Gradients with a larger norm are scaled down to this one."""
    normalize_observations: bool = True
    """Standardise Box observations by their running mean and standard deviation."""
    scale_rewards: bool = True
    """Divide rewards by the running standard deviation of the discounted return."""
    memory: Literal["gru", "lstm"] | None = None
    """A recurrent cell after the network, for tasks in which the past matters."""
    memory_size: PositiveInt = 64
    """The recurrent cell's width."""
    sequence_length: PositiveInt = 16
    """With a memory, how many steps gradients flow back through."""


class PolicyGradient(OnPolicy):
    """The settings of on-policy algorithms that learn a distribution over actions."""

    entropy_coef: Scheduled = 0.0
    """The weight of the entropy bonus."""
    value_coef: float = Field(default=0.5, ge=0)
    """The weight of the critic's squared error."""
    shared_network: bool | None = None
    """Whether actor and critic share their features. By default they do for images only."""
    distribution: Literal["normal", "tanh_normal", "beta"] = "normal"
    """The distribution for Box actions. A Normal's samples are clipped to the bounds."""
    initial_log_std: float = 0.0
    """The log standard deviation that Box actions start with, where bounds are -1 and 1."""

    def make_policy(self, context: Context, **architecture: Any) -> Policy:
        shared = self.shared_network
        if shared is None:
            shared = has_images(context.interface.observation_space, context.transforms)
        own = {
            "memory": self.memory,
            "memory_size": self.memory_size,
            "critic": "shared" if shared else "separate",
            "continuous": self.distribution,
            "log_std": self.initial_log_std,
        }
        return super().make_policy(context, **own | architecture)


class OnPolicyLearner(Learner):
    settings: OnPolicy
    discounted: Tensor

    def __init__(self, settings: OnPolicy, context: Context, policy: Policy) -> None:
        super().__init__(settings, context, policy)
        self.adam = self.optimizer(policy, "policy", eps=1e-5)
        self.returns = Statistics(())
        self.register_buffer("discounted", torch.zeros(context.num_envs, dtype=torch.float64))

    def episodes_cut(self, envs: Sequence[int]) -> None:
        self.discounted[list(envs)] = 0

    def rewards(self, rollout: Rollout) -> np.ndarray:
        """The rewards to learn from, in float32. Call it once for each rollout."""
        if not self.settings.scale_rewards:
            return rollout.rewards.astype(np.float32)
        carry = self.discounted.cpu().numpy()
        returns = running_returns(rollout.rewards, rollout.ended, carry, self.settings.gamma)
        self.discounted.copy_(torch.from_numpy(carry))
        self.returns.add(Moments.of(returns[rollout.valid]))
        moments = self.returns.moments
        # Returns that have never varied have no spread to go by, so their size stands in for it.
        scale = max(float(moments.variance) ** 0.5, 0.01 * abs(float(moments.mean)), 1e-8)
        return (rollout.rewards / scale).astype(np.float32)

    def tensor(self, array: np.ndarray) -> Tensor:
        """[T, N, ...] as [T × N, ...], on the device."""
        return torch.from_numpy(array).flatten(0, 1).to(self.device)

    def state_values(self, inputs: Arrays) -> np.ndarray:
        """The critic's value for each row."""
        policy = self.policy.eval()
        values = np.empty(len(inputs[next(iter(policy.input_spaces))]), np.float32)
        with torch.no_grad():
            for start in range(0, len(values), VALUE_CHUNK):
                rows = slice(start, start + VALUE_CHUNK)
                chunk = {
                    name: torch.from_numpy(inputs[name][rows]).to(self.device) for name in policy.input_spaces
                }
                values[rows] = (
                    policy.network.values(policy.transforms(chunk), chunk.get(MEMORY)).cpu().numpy()
                )
        return values

    def values(self, rollout: Rollout) -> tuple[np.ndarray, np.ndarray]:
        """[T, N] each: the value of every step's observation, and of the one it really led to."""
        cut = rollout.truncated
        rows = {
            name: np.concatenate([array.reshape(-1, *array.shape[2:]), rollout.finals[name][cut]])
            for name, array in rollout.inputs.items()
            if name in self.policy.input_spaces
        }
        every, finals = np.split(self.state_values(rows), [cut.size + cut.shape[1]])
        every = every.reshape(-1, cut.shape[1])
        next_values = every[1:].copy()
        next_values[cut] = finals
        return every[:-1], next_values

    def advantages(self, rollout: Rollout, lam: float) -> tuple[np.ndarray, np.ndarray]:
        """[T, N] each: generalised advantages, and the critic's targets. Call it once for each rollout."""
        values, next_values = self.values(rollout)
        ends = rollout.terminated, rollout.truncated
        advantages = gae(
            self.rewards(rollout), values, next_values, *ends, gamma=self.settings.gamma, lam=lam
        )
        targets = values + advantages
        self.log_explained_variance(values, targets, rollout)
        return advantages, targets

    def log_explained_variance(self, values: np.ndarray, targets: np.ndarray, rollout: Rollout) -> None:
        values, targets = values[rollout.valid], targets[rollout.valid]
        if targets.size and (spread := targets.var()) > 0:
            self.metrics.log("train/explained_variance", float(1 - (targets - values).var() / spread))

    def rows(self, rollout: Rollout, **columns: np.ndarray) -> Tensors:
        """The rollout with a row for each step, and further columns [T, N, ...], named with a "#"."""
        columns |= {"sample": rollout.samples, "valid": rollout.valid, "ended": rollout.ended}
        inputs = {name: self.tensor(rollout.inputs[name][:-1]) for name in self.policy.input_spaces}
        return inputs | {f"#{name}": self.tensor(column) for name, column in columns.items()}

    def minibatches(self, rollout: Rollout, size: int | None = None) -> Tensor:
        """One epoch's row numbers, [minibatches, sequence length, sequences]; -1 pads."""
        steps, envs = rollout.rewards.shape
        length = min(self.settings.sequence_length, steps) if self.policy.recurrent else 1
        numbers = np.full((-(-steps // length) * length, envs), -1)
        numbers[:steps] = np.arange(steps * envs).reshape(steps, envs)
        sequences = numbers.reshape(-1, length, envs).transpose(0, 2, 1).reshape(-1, length)
        count = len(sequences) if size is None else min(max(size // length, 1), len(sequences))
        padding = np.full((-len(sequences) % count, length), -1)
        shuffled = np.concatenate([sequences[self.rng.permutation(len(sequences))], padding])
        batches = np.ascontiguousarray(shuffled.reshape(-1, count, length).transpose(0, 2, 1))
        return torch.from_numpy(batches).to(self.device)

    def gather(self, inputs: Tensors) -> tuple[Tensors, Tensor, Tensor | None]:
        """Inside an update: the rows in inputs["#rows"], and the policy's outputs and values for them.

        The batch's "#weight" sums to 1 and is 0 for padding and reset steps. Scalars pass through.
        """
        policy, rows = self.policy, inputs["#rows"]
        flat = rows.flatten().clamp(min=0)
        batch = {
            name: take(value, flat) if value.ndim and name != "#rows" else value
            for name, value in inputs.items()
        }
        counted = (batch["#valid"] & (rows.flatten() >= 0)).float()
        batch["#weight"] = counted / counted.sum().clamp(min=1)
        memory = batch[MEMORY][: rows.shape[1]] if policy.recurrent else None
        outputs, values = policy.network.evaluate(
            policy.transforms(batch), memory, batch["#ended"].view_as(rows)
        )
        return batch, policy.masked(outputs, batch), values


def standardized(values: Tensor, weight: Tensor) -> Tensor:
    """Zero mean and unit variance under weights that sum to 1. A lone sample is left as it is."""
    centred = values - torch.dot(weight, values)
    scaled = centred / (torch.dot(weight, centred * centred).sqrt() + 1e-8)
    return torch.where(weight.max() < 1, scaled, values)
