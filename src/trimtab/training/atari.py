"""What a run on an Atari game gets unasked. One that starts from a stored policy gets what that had."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import gymnasium as gym

from trimtab.envs import atari
from trimtab.envs.base import Envs
from trimtab.envs.task import Task
from trimtab.errors import TrimtabError, notify
from trimtab.policies.history import FrameStack
from trimtab.spaces.batches import space_from_data
from trimtab.training.config import RunConfig
from trimtab.training.run_folder import stored_policy


def task_as_stored(task: Task, config: RunConfig, run_dir: Path | None) -> Task:
    stored = _stored(config, run_dir) if task.atari else None
    return task.showing(space_from_data(stored["observation_space"])) if stored else task


def with_frame_stack(envs: Envs, space: gym.Space, config: RunConfig, run_dir: Path | None) -> list[Any]:
    """The run's transforms, for observations in `space`."""
    transforms = list(config.transforms)
    if not atari.is_emulator(envs.layers[-1]) or any(isinstance(each, FrameStack) for each in transforms):
        return transforms
    if atari.shows_one_frame(envs.layers, space):
        stored = _stored(config, run_dir)
        if not stored or "FrameStack" in str(stored["transforms"]):
            return [FrameStack(4), *transforms]
    elif (atari.is_screen(space) or space.shape is None) and not envs.task.atari:
        notify(
            "This Atari game gets no FrameStack, as it shows raw screens or several fields. For the usual "
            "frames, give trimtab the game's id, or make it with trimtab.make_env; or add a FrameStack."
        )
    return transforms


def _stored(config: RunConfig, run_dir: Path | None) -> dict[str, Any] | None:
    for path in filter(None, (run_dir, config.initial_weights)):
        with suppress(TrimtabError):
            return stored_policy(str(path))
    return None
