"""What the trainer gives an algorithm to build its learner with."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trimtab.compute.step import Compute
from trimtab.envs.interface import Interface
from trimtab.metrics.metrics import Metrics
from trimtab.policies.transforms import Transform
from trimtab.replay.datasets import Dataset


@dataclass(frozen=True)
class Context:
    interface: Interface
    transforms: Sequence[Transform]
    compute: Compute
    metrics: Metrics
    seed: int
    num_envs: int
    run_dir: Path | None
    dataset: Dataset | None = None
    env: Any = None
    """One of the task's environments, to ask questions of. Never step it."""
