"""A ring on disk: immutable files, each holding a stretch of steps and named after its contents.

A save adds files for new steps only, and never changes a file that an earlier save lists.
"""

import hashlib
import re
from pathlib import Path
from typing import Any

import numpy as np

from trimtab.errors import TrimtabError
from trimtab.replay.kernels import AGE, FINAL, TERMINATED, TRUNCATED
from trimtab.replay.ring import Ring
from trimtab.storage import DamagedFile, load_tree, save_tree

NAME = re.compile(r"replay-[0-9a-f]{32}\.safetensors")
SEGMENT_BYTES = 1 << 27
"""A file passes through memory whole, and the ring may be larger than memory."""

Entry = dict[str, Any]
"""A file's `name`; `stops`, each environment's step count at its end; and `open`, the number of
environments that were in mid-episode."""

_STORED_MARKS = [AGE, TERMINATED, TRUNCATED]  # Pool rows are handed out anew on loading.


def save(ring: Ring, listed: list[Entry], folder: Path) -> list[Entry]:
    """Write what `listed` lacks, and return the entries that now describe the ring."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise TrimtabError(f"Could not create {folder}: {error.strerror or error}.") from error
    oldest = np.maximum(ring.counts - ring.steps_per_env, 0)
    entries = [entry for entry in listed if (entry["stops"] > oldest).any()]
    if not all((folder / entry["name"]).is_file() for entry in entries):
        entries = []
    still_open = len(ring.open_ends()[0])
    saved, was_open = (entries[-1]["stops"], entries[-1]["open"]) if entries else (oldest, still_open)
    if (ring.counts == saved).all() and was_open == still_open:
        return entries
    # The last step saved is written again, because its episode may have been cut since.
    starts = np.maximum(np.subtract(saved, 1), oldest)
    stride = max(1, SEGMENT_BYTES * ring.slots // (ring.nbytes * ring.num_envs))
    while (starts < ring.counts).any():
        stops = np.minimum(starts + stride, ring.counts)
        entries.append(
            {"name": _write(ring, starts, stops, folder), "stops": stops.tolist(), "open": still_open}
        )
        starts = stops
    return entries


def _write(ring: Ring, starts: np.ndarray, stops: np.ndarray, folder: Path) -> str:
    slots = ring.between(starts, stops) % ring.slots
    frame_slots, rows = _frame_slots(ring, starts, stops), ring.marks[slots, FINAL]
    segment = {
        "steps": {
            "starts": starts,
            "stops": stops,
            "rewards": ring.rewards[slots],
            "marks": ring.marks[slots][:, _STORED_MARKS],
            "ended": rows > 0,
        },
        "actions": {name: column[slots] for name, column in ring.actions.items()},
        "frames": {name: column[frame_slots] for name, column in ring.frames.items()},
        "finals": {name: pool[rows[rows > 0]] for name, pool in ring.finals.items()},
    }
    digest = hashlib.sha256()
    for arrays in segment.values():
        for leaf, array in arrays.items():
            digest.update(f"{leaf}{array.dtype}{array.shape}".encode())
            digest.update(describe(array.tolist()).encode() if array.dtype.hasobject else array.tobytes())
    name = f"replay-{digest.hexdigest()[:32]}.safetensors"
    save_tree(folder / name, segment | {"name": name})
    return name


def describe(value: Any) -> str:
    """Text that tells non-tensor values apart, whatever arrays they hold."""
    with np.printoptions(threshold=1 << 62, floatmode="unique"):
        return ascii(value)


def _frame_slots(ring: Ring, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """A stretch needs the frames that its first stack reaches back to, and its last step's successor."""
    return ring.between(starts - (ring.depth - 1), stops + 1) % ring.slots


def load(ring: Ring, entries: list[Entry], folder: Path) -> None:
    """Replace the ring's contents. Later files overwrite earlier ones, as their steps once did."""
    ring.clear()
    if entries:
        ring.counts[:] = entries[-1]["stops"]
    try:
        for entry in entries:
            _read(ring, folder, entry["name"])
    except BaseException:
        ring.clear()
        raise


def _read(ring: Ring, folder: Path, name: str) -> None:
    if not NAME.fullmatch(name):
        raise DamagedFile(f"A checkpoint lists {name!r}, which is not the name of a replay file.")
    segment = load_tree(folder / name)
    if not isinstance(segment, dict) or segment.get("name") != name:
        raise DamagedFile(f"{folder / name} is damaged: it holds the contents of another file.")
    steps = segment["steps"]
    indices = ring.between(steps["starts"], steps["stops"])
    slots, frame_slots = indices % ring.slots, _frame_slots(ring, steps["starts"], steps["stops"])
    ring.rewards[slots] = steps["rewards"]
    ring.marks[slots[:, None], _STORED_MARKS] = steps["marks"]
    for leaf, column in ring.actions.items():
        column[slots] = segment["actions"][leaf]
    for leaf, column in ring.frames.items():
        column[frame_slots] = segment["frames"][leaf]
    ends = indices[steps["ended"]]
    wanted = ring.holds(ends) & (ring.marks[ends % ring.slots, FINAL] == 0)
    ring.set_finals(
        ends[wanted] % ring.slots, {leaf: pool[wanted] for leaf, pool in segment["finals"].items()}
    )
