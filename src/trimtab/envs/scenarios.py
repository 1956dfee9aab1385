"""Lists of scenarios, and their order in training."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trimtab.seeding import stream

LARGEST_SHUFFLE = 10_000_000


class Head(Sequence[Any]):
    """The first scenarios of a list, read only when asked for."""

    def __init__(self, scenarios: Sequence[Any], count: int) -> None:
        self.scenarios, self.indices = scenarios, range(min(count, len(scenarios)))

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        return self.scenarios[self.indices[index]]


class Shuffled:
    """An endless series of passes over a list, each in its own order.

    Episode k of environment i takes position k × num_envs + i, so episode counts are the only state.
    """

    def __init__(self, scenarios: Sequence[Any], seed: int) -> None:
        self.scenarios, self.seed = scenarios, seed
        self._orders: dict[int, np.ndarray] = {}

    def __getitem__(self, position: int) -> Any:
        size = len(self.scenarios)
        round_, place = divmod(position, size)
        if size > LARGEST_SHUFFLE:  # Too long to hold an order for: stride through it instead.
            stride, start = stream(self.seed, "scenarios", round_).integers(1, size, 2).tolist()
            while math.gcd(stride, size) != 1:
                stride += 1
            return self.scenarios[(start + place * stride) % size]
        if round_ not in self._orders:
            if len(self._orders) > 2:
                self._orders.clear()
            self._orders[round_] = stream(self.seed, "scenarios", round_).permutation(size)
        return self.scenarios[int(self._orders[round_][place])]
