"""Brings what an earlier release stored up to today's format, in memory. Files are never rewritten.

A migration sees every stored tree: a checkpoint, a policy, a replay file. It works on plain data and
imports nothing of trimtab's, so that it keeps its meaning when the code changes.
"""

from collections.abc import Callable
from typing import Any


def _from_1(tree: dict[str, Any]) -> None:
    if "policy" in tree:
        tree["policy"] |= {"attributes": {}, "witness": None}
    if "learner" in tree:
        tree["learner"] |= {"attributes": {}, "membership": {}}


MIGRATIONS: dict[int, Callable[[dict[str, Any]], None]] = {1: _from_1}
"""By format number: what changes a tree of that format, in place, into one of the next."""
FORMAT = max(MIGRATIONS) + 1


def migrated(tree: Any, version: int) -> Any:
    for number in range(version, FORMAT) if isinstance(tree, dict) else ():
        MIGRATIONS[number](tree)
    return tree
