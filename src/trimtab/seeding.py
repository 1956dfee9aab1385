"""Random streams.

A stream is a pure function of the run's seed and a name such as ("noise", environment, iteration).
No stream has a position, so there is none to checkpoint, and none depends on where it is drawn.
"""

import hashlib

import numpy as np


def derive_seed(seed: int, *name: str | int) -> int:
    """A 63-bit seed for the named purpose."""
    text = "/".join(map(str, (seed, *name)))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


def stream(seed: int, *name: str | int) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(derive_seed(seed, *name)))
