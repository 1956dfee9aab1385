"""What an on-policy learner does with each rollout: scaled rewards, values, and minibatches."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from trimtab.data.batch import Batch
from trimtab.data.rollout import Rollout
from trimtab.functional.estimators import gae
from trimtab.functional.moments import Moments, running_returns
from trimtab.kit.learner import Learner, Part
from trimtab.policies.policy import MEMORY
from trimtab.policies.transforms import Statistics
from trimtab.spaces.layout import Arrays

VALUE_CHUNK = 1024


class Rollouts(Part):
    """It follows the settings of `OnPolicy`."""

    discounted: Tensor

    def __init__(self, learner: Learner) -> None:
        super().__init__(learner)
        self.returns = Statistics(())
        self.register_buffer("discounted", torch.zeros(learner.context.num_envs, dtype=torch.float64))
        self.faster_values: Callable[[Arrays], np.ndarray] | None = None

    def episodes_cut(self, envs: Sequence[int]) -> None:
        self.discounted[list(envs)] = 0

    def rewards(self, rollout: Rollout) -> np.ndarray:
        """The rewards to learn from, in float32. Call it once for each rollout."""
        if not self.learner.settings.scale_rewards:
            self.learner.policy.reward_scale = 1.0
            return rollout.rewards.astype(np.float32)
        carry = self.discounted.cpu().numpy()
        returns = running_returns(rollout.rewards, rollout.ended, carry, self.learner.settings.gamma)
        self.discounted.copy_(torch.from_numpy(carry))
        self.returns.add(Moments.of(returns[rollout.valid]))
        moments = self.returns.moments
        # Returns that have never varied have no spread to go by, so their size stands in for it.
        scale = max(float(moments.variance) ** 0.5, 0.01 * abs(float(moments.mean)), 1e-8)
        self.learner.policy.reward_scale = scale
        return (rollout.rewards / scale).astype(np.float32)

    def state_values(self, inputs: Arrays) -> np.ndarray:
        """The critic's value for each row."""
        policy = self.learner.policy.eval()
        values = np.empty(len(inputs[next(iter(policy.input_spaces))]), np.float32)
        with torch.no_grad():
            for start in range(0, len(values), VALUE_CHUNK):
                rows = slice(start, start + VALUE_CHUNK)
                chunk = {
                    name: torch.from_numpy(inputs[name][rows]).to(self.learner.device)
                    for name in policy.input_spaces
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
            if name in self.learner.policy.input_spaces
        }
        every, finals = np.split((self.faster_values or self.state_values)(rows), [cut.size + cut.shape[1]])
        every = every.reshape(-1, cut.shape[1])
        next_values = every[1:].copy()
        next_values[cut] = finals
        return every[:-1], next_values

    def advantages(self, rollout: Rollout, lam: float) -> tuple[np.ndarray, np.ndarray]:
        """[T, N] each: generalised advantages, and the critic's targets. Call it once for each rollout."""
        values, next_values = self.values(rollout)
        ends = rollout.terminated, rollout.truncated
        advantages = gae(
            self.rewards(rollout), values, next_values, *ends, gamma=self.learner.settings.gamma, lam=lam
        )
        targets = values + advantages
        self.log_explained_variance(values, targets, rollout)
        return advantages, targets

    def log_explained_variance(self, values: np.ndarray, targets: np.ndarray, rollout: Rollout) -> None:
        values, targets = values[rollout.valid], targets[rollout.valid]
        if targets.size and (spread := targets.var()) > 0:
            self.learner.metrics.log("train/explained_variance", float(1 - (targets - values).var() / spread))

    def batch(self, rollout: Rollout, rows: Tensor | None = None, **columns: np.ndarray) -> Batch:
        """The rollout, with further columns [T, N, ...]. An update sees the `rows` of it: by default, all."""
        columns |= {"sample": rollout.samples, "valid": rollout.valid, "ended": rollout.ended}
        inputs = {name: rollout.inputs[name][:-1] for name in self.learner.policy.input_spaces}
        return self.table(inputs, columns, rows)

    def table(self, inputs: Arrays, columns: Arrays, rows: Tensor | None = None) -> Batch:
        def tensors(arrays: Arrays) -> dict[str, Tensor]:
            return {k: torch.from_numpy(a).flatten(0, 1).to(self.learner.device) for k, a in arrays.items()}

        rows = self.minibatches(columns["valid"].shape)[0] if rows is None else rows
        return Batch.of(inputs=tensors(inputs), rows=rows, **tensors(columns))

    def minibatches(self, shape: tuple[int, ...], size: int | None = None) -> Tensor:
        """One epoch's row numbers, [minibatches, sequence length, sequences]; -1 pads."""
        steps, envs = shape
        length = min(self.learner.settings.sequence_length, steps) if self.learner.policy.recurrent else 1
        numbers = np.full((-(-steps // length) * length, envs), -1)
        numbers[:steps] = np.arange(steps * envs).reshape(steps, envs)
        sequences = numbers.reshape(-1, length, envs).transpose(0, 2, 1).reshape(-1, length)
        count = len(sequences) if size is None else min(max(size // length, 1), len(sequences))
        padding = np.full((-len(sequences) % count, length), -1)
        shuffled = np.concatenate([sequences[self.learner.rng.permutation(len(sequences))], padding])
        batches = np.ascontiguousarray(shuffled.reshape(-1, count, length).transpose(0, 2, 1))
        return torch.from_numpy(batches).to(self.learner.device)
