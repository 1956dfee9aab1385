"""For on-policy algorithms whose target for a step depends on steps of a later rollout."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trimtab.algorithms.base import Context
from trimtab.algorithms.on_policy import OnPolicy, OnPolicyLearner
from trimtab.compute.step import Tensors
from trimtab.envs.rollout import Rollout
from trimtab.policies.policy import Policy
from trimtab.spaces.layout import Arrays


class BacklogLearner(OnPolicyLearner):
    """Holds steps back until their targets are known, and then learns from each of them once."""

    def __init__(self, settings: OnPolicy, context: Context, policy: Policy) -> None:
        super().__init__(settings, context, policy)
        self.held: Arrays = {}  # [rows, N, ...] by field, oldest first.
        self.used = np.zeros(context.num_envs, np.int64)  # How many of each environment's rows are done with.

    def hold(self, rollout: Rollout, **columns: np.ndarray) -> Arrays:
        """Add a rollout and further columns [T, N], named with a "#". Returns all that is held."""
        columns |= {
            "sample": rollout.samples,
            "reward": self.rewards(rollout),
            "terminated": rollout.terminated,
            "truncated": rollout.truncated,
            "valid": rollout.valid,
        }
        new = {name: rollout.inputs[name][:-1] for name in self.policy.input_spaces}
        new |= {f"#{name}": column for name, column in columns.items()}
        self.held = {
            name: np.concatenate([self.held.get(name, rows[:0]), rows]) for name, rows in new.items()
        }
        return self.held

    def finished(self) -> np.ndarray:
        """[N]: how many of the held rows belong to episodes that have ended."""
        ended = self.held["#terminated"] | self.held["#truncated"]
        return (ended * np.arange(1, len(ended) + 1)[:, None]).max(0, initial=0)

    def take(self, rollout: Rollout, ready: np.ndarray | int, targets: np.ndarray) -> Tensors | None:
        """An update's inputs, with "#target": each environment's oldest rows, up to a rollout's length.

        Only its first `ready` rows count. None if there is nothing to learn from yet.
        """
        rows = self.used + np.arange(len(rollout.rewards))[:, None]
        columns = self.held | {"#target": targets}
        batch = {name: column[rows, np.arange(len(self.used))] for name, column in columns.items()}
        batch["#valid"] &= rows < ready
        batch["#ended"] = batch["#terminated"] | batch["#truncated"]

        used = self.used + (rows < ready).sum(0)
        self.held = {name: column[used.min() :] for name, column in self.held.items()}
        self.used = used - used.min()
        if not batch["#valid"].any():
            return None
        (every_row,) = self.minibatches(rollout)
        return {name: self.tensor(column) for name, column in batch.items()} | {"#rows": every_row}

    def episodes_cut(self, envs: Sequence[int]) -> None:
        super().episodes_cut(envs)
        if self.held:
            # The rest of these episodes will never come, so their steps have no target.
            lost = np.arange(len(self.held["#valid"]))[:, None] >= self.finished()
            lost &= np.isin(np.arange(len(self.used)), envs)
            self.held["#valid"] &= ~lost
            self.held["#terminated"] |= lost

    def save(self, folder: Path) -> dict[str, Any]:
        return super().save(folder) | {"held": self.held, "used": self.used}

    def load(self, state: dict[str, Any], folder: Path) -> None:
        super().load(state, folder)
        self.held, self.used = {name: rows.copy() for name, rows in state["held"].items()}, state["used"]
