"""What every batch of training environments does."""

from typing import Any, NoReturn

import numpy as np

from trimtab.envs.interface import Reader
from trimtab.envs.logs import EpisodeLog
from trimtab.envs.rollout import Rollout
from trimtab.envs.task import Task
from trimtab.errors import TrimtabError
from trimtab.spaces.layout import Arrays


class EnvBatch:
    """Environments `indices` of a run, stepped together. `current` holds their latest observations."""

    def __init__(self, task: Task, reader: Reader, seed: int, indices: range) -> None:
        self.task, self.reader, self.seed, self.indices = task, reader, seed, indices
        self.size = len(indices)
        self.current = reader.allocate(self.size)
        self.steps_taken = 0
        self.logs = [EpisodeLog() for _ in indices]
        self.finished_logs: list[dict[str, Any]] = []

    def start(self) -> None:
        """Begin an episode in every environment."""
        raise NotImplementedError

    def step(self, rollout: Rollout, t: int) -> bool:
        """Take the actions of row t and fill in what follows from them. True if an episode ended."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def finish(self, rollout: Rollout) -> None:
        """Take note of a whole rollout."""
        for name, array in self.current.items():
            array[...] = rollout.inputs[name][-1]

    def state_dict(self) -> dict[str, Any]:
        return {
            "current": {name: array.copy() for name, array in self.current.items()},
            "steps_taken": self.steps_taken,
            "logs": [{key: list(entry) for key, entry in log.entries.items()} for log in self.logs],
        }

    def load_state_dict(self, state: dict[str, Any]) -> dict[int, str]:
        """Returns the environments that had to start a fresh episode, each with the reason."""
        for name, array in self.current.items():
            array[...] = state["current"][name]
        self.steps_taken = state["steps_taken"]
        self.logs = [EpisodeLog({k: list(v) for k, v in entries.items()}) for entries in state["logs"]]
        return {}

    def check(self, arrays: Arrays, index: Any, i: int | None = None) -> None:
        """Check a row of all environments, or the entry of environment i."""
        if fault := self.reader.fault(arrays, index):
            self.fail(fault[0][0] if i is None else i, f"{fault[1]}.")

    def fail(self, i: int | np.integer | None, problem: object) -> NoReturn:
        who = "The VectorEnv" if i is None else f"Environment {self.indices[i]}"
        raise TrimtabError(f"{who}, at its step {self.steps_taken}: {problem}") from None
