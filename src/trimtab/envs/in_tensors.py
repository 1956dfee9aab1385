"""What environments share that write their rows as tensors: rows are checked afterwards, many at a time."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from trimtab.data.rollout import Rollout
from trimtab.devices import Column, fetch, wide
from trimtab.envs import masks
from trimtab.envs.base import Envs
from trimtab.envs.interface import all_finite
from trimtab.envs.masks import MASK
from trimtab.errors import TrimtabError
from trimtab.seeding import stream
from trimtab.spaces.batches import first_fault


class InTensors(Envs):
    lost: Column
    """[2, T, N]: whether a last observation, or the next one, lost a value to its space's dtype."""

    def policy_noise(self, distribution: Any, steps: int, number: int) -> Column:
        """From one stream: one for each of many copies would cost more than stepping them."""
        rng = stream(self.seed, "noise", self.indices.start, number)
        return distribution.noise(rng, self.compute.device, steps, self.size)

    def step(self, rollout: Rollout, t: int) -> bool:
        self.write_step(rollout, t)
        return self.check_rows(rollout, t, t + 1)

    def converted(self, fields: Mapping[str, Tensor], like: Mapping[str, torch.dtype]) -> tuple[Any, Tensor]:
        """The fields in these dtypes, and for each column whether that lost a value."""
        if MASK in like and fields[MASK].shape != self.current[MASK].shape:
            found, choices = fields[MASK].shape[1], self.current[MASK].shape[1]
            raise TrimtabError(f"The action mask has {found} entries, but there are {choices} choices.")
        results = {name: fields[name].to(dtype) for name, dtype in like.items()}
        lost = next(iter(results.values())).new_zeros(self.size, dtype=torch.bool)
        for name, value in results.items():
            if not value.is_floating_point() and fields[name].dtype != value.dtype:
                lost = lost | (wide(value) != wide(fields[name])).reshape(self.size, -1).any(1)
        return results, lost

    def check_first(self, lost: Tensor) -> None:
        for (i,), problem in self._faults(self.current, fetch(lost)):
            self.fail(i, f"{problem}.")

    def check_rows(self, rollout: Rollout, start: int, stop: int) -> bool:
        rows = slice(start, stop)
        ended, lost = fetch(rollout.terminated[rows] | rollout.truncated[rows]), fetch(self.lost[:, rows])
        any_ended = bool(ended.any())
        if any_ended and MASK in rollout.finals:
            final_masks = rollout.finals[MASK][rows]
            final_masks[masks.stuck(fetch(final_masks), self.reader.choice_sizes)] = True
        following = {name: rollout.inputs[name][start + 1 : stop + 1] for name in self.current}
        faults = list(self._faults(following, lost[1]))
        if not all_finite(rewards := fetch(rollout.rewards[rows])):
            place = tuple(np.argwhere(~np.isfinite(rewards))[0])
            faults.insert(0, (place, f"reward is {rewards[place]}"))
        if any_ended:
            finals = {name: rollout.finals[name][rows][ended] for name in self.current}
            for (row,), problem in self._faults(finals, lost[0][ended]):
                faults.append((tuple(np.argwhere(ended)[row]), problem))
        if faults:
            (t, i), problem = min(faults, key=lambda fault: fault[0][0])
            self.steps_taken += t + 1
            self.fail(i, f"{problem}.")
        self.steps_taken += stop - start
        return any_ended

    def _faults(self, fields: Mapping[str, Column], lost: np.ndarray) -> Iterator[tuple[Any, str]]:
        if lost.any():
            yield tuple(np.argwhere(lost)[0]), "observation holds a value that does not fit its space's dtype"
        layout = self.reader.observations
        doubtful = {
            name: fetch(fields[name])
            for name, leaf in layout.leaves.items()
            if not (isinstance(leaf.space, spaces.Box) and _surely_finite(fields[name]))
        }
        if fault := first_fault(layout, doubtful):
            yield fault
        if MASK in fields and (stuck := masks.stuck(fetch(fields[MASK]), self.reader.choice_sizes)).any():
            yield (
                tuple(np.argwhere(stuck)[0]),
                "the action mask leaves no legal action, and the episode goes on",
            )


def _surely_finite(column: Column) -> bool:
    """Boxes may be large, so they are screened where they lie."""
    if isinstance(column, Tensor):
        return not column.is_floating_point() or bool(column.isfinite().all())
    return column.dtype.kind != "f" or all_finite(column)
