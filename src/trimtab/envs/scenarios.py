"""Lists of scenarios: their order in training, and a fingerprint that notices when they change."""

import datetime
import hashlib
import math
import os
from collections.abc import Mapping, Sequence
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


def fingerprint(scenarios: Sequence[Any]) -> str:
    """The length, and a hash of evenly spaced members: 10,000 of a list, 3 of a lazy sequence."""
    size = len(scenarios)
    count = min(size, 10_000 if isinstance(scenarios, list | tuple | range | np.ndarray) else 3)
    digest = hashlib.sha256()
    for number in range(count):
        digest.update(_outline(scenarios[number * (size - 1) // max(count - 1, 1)], depth=4).encode())
    return f"{size}:{digest.hexdigest()[:16]}"


def _outline(value: Any, depth: int) -> str:
    """Text that is the same in every process, which `repr` and `hash` are not."""
    plain = int | float | str | bytes | datetime.date | datetime.time | datetime.timedelta | np.generic
    if value is None or isinstance(value, plain | os.PathLike):
        return str(value)
    if depth == 0:
        return type(value).__name__
    if hasattr(value, "__array__") and not getattr(value, "is_cuda", False):
        array = np.asarray(value.detach() if hasattr(value, "detach") else value)
        some = array.flat[:: array.size // 64 + 1]
        return (
            f"{array.shape}{_outline(list(some), depth) if array.dtype == object else some.tobytes().hex()}"
        )
    if isinstance(value, list | tuple):
        return f"{len(value)}{[_outline(item, depth - 1) for item in value[:: len(value) // 64 + 1]]}"
    if not isinstance(value, Mapping):
        names = getattr(value, "__dataclass_fields__", None) or getattr(value, "__dict__", ())
        value = {name: getattr(value, name, None) for name in names if not name.startswith("_")}
    return str(sorted((_outline(key, 1), _outline(item, depth - 1)) for key, item in value.items()))
