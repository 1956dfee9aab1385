"""Two ways to bring an environment back in mid-episode: replay, or its own `state_dict`.

Pickling an environment is no third way: it is silently wrong for MuJoCo and Atari.
"""

import copy
import zlib
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from trimtab.envs.digests import digest
from trimtab.envs.interface import Reader, unpack_step
from trimtab.errors import TrimtabError
from trimtab.spaces.layout import Arrays

LONGEST_REPLAY = 100_000


class Recording:
    """The actions of an episode so far, and a digest of each field that it has shown."""

    def __init__(
        self, chunks: list[Arrays] | None = None, length: int = 0, digests: dict[str, int] | None = None
    ) -> None:
        self.chunks, self.length, self.digests = list(chunks or []), length, dict(digests or {})

    def see(self, fields: Arrays) -> None:
        # A running CRC does not depend on how the steps are grouped into rollouts.
        for name, values in fields.items():
            if isinstance(values, np.ndarray | np.generic) and values.dtype != object and values.size:
                self.digests[name] = zlib.crc32(values.tobytes(), self.digests.get(name, 0))

    def add(self, actions: Arrays) -> None:
        self.length += len(next(iter(actions.values())))
        self.chunks.append({name: array.copy() for name, array in actions.items()})
        if self.length > LONGEST_REPLAY:
            self.chunks.clear()

    def state_dict(self) -> dict[str, Any]:
        if len(self.chunks) > 1:
            self.chunks = [{name: np.concatenate([c[name] for c in self.chunks]) for name in self.chunks[0]}]
        return {"chunks": list(self.chunks), "length": self.length, "digests": dict(self.digests)}

    def replay(self, env: gym.Env, reader: Reader, observation: Any, info: dict[str, Any]) -> str | None:
        """Repeat the episode after its reset. Returns None if it went the same way, and otherwise why not."""
        if self.length > LONGEST_REPLAY:
            return f"an episode is longer than the {LONGEST_REPLAY:,} steps that are recorded"
        differs = "the environment does not reproduce an episode from its seed and actions"
        again, row = Recording(), reader.allocate(1)
        reader.write(row, 0, observation, reader.mask_of(env, info))
        again.see(row)
        try:
            for action in self._actions(reader):
                observation, reward, terminated, truncated, info = unpack_step(env.step(action))
                if terminated or truncated:
                    return differs
                reader.write(row, 0, observation, reader.mask_of(env, info))
                again.see(row | {"#reward": np.array([reward])})
        except Exception as error:  # Once it strays, a recorded action may well be illegal.
            return f"{differs} ({type(error).__name__}: {error})"
        return None if again.digests == self.digests else differs

    def _actions(self, reader: Reader) -> Iterator[Any]:
        for chunk in self.chunks:
            for step in range(len(next(iter(chunk.values())))):
                yield reader.actions.item(chunk, step)


def _layers(env: Any) -> Iterator[Any]:
    yield env
    if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        yield from _layers(env.env)


def hidden_statistics(env: Any) -> str | None:
    """The name of a Gymnasium wrapper whose running statistics nothing saves."""
    running = (layer for layer in _layers(env) if hasattr(layer, "update_running_mean"))
    return next((type(layer).__name__ for layer in running if layer.update_running_mean), None)


def _has_state(layer: Any) -> bool:
    if hasattr(layer, "state_dict") != hasattr(layer, "load_state_dict"):
        raise TrimtabError(f"{type(layer).__name__} needs both state_dict and load_state_dict, or neither.")
    return hasattr(layer, "state_dict")


def saves_itself(env: gym.Env) -> bool:
    return any(map(_has_state, _layers(env)))


def wrappers_are_known(env: gym.Env) -> bool:
    """Whether `own_state` captures every layer."""
    known = gym.wrappers.TimeLimit | gym.wrappers.OrderEnforcing | gym.wrappers.PassiveEnvChecker
    return all(_has_state(layer) or isinstance(layer, known) for layer in _layers(env))


def own_state(env: gym.Env) -> list[dict[str, Any]]:
    """What each layer saves, with what Gymnasium keeps on its behalf."""
    layers = [
        {"state": copy.deepcopy(layer.state_dict())}
        if _has_state(layer)
        else {"elapsed": getattr(layer, "_elapsed_steps", None)}
        for layer in _layers(env)
    ]
    layers[-1]["generator"] = env.unwrapped.np_random.bit_generator.state if _has_generator(env) else None
    return layers


def same_state(first: list[dict[str, Any]], second: list[dict[str, Any]]) -> bool:
    """Whether the layers' `state_dict`s gave the same."""
    return len({digest([layer.get("state") for layer in state]) for state in (first, second)}) == 1


def load_own_state(env: gym.Env, saved: list[dict[str, Any]]) -> None:
    if saved[-1]["generator"] and _has_generator(env):
        env.unwrapped.np_random.bit_generator.state = saved[-1]["generator"]
    for layer, entry in zip(_layers(env), saved, strict=True):
        if "state" in entry:
            layer.load_state_dict(copy.deepcopy(entry["state"]))
        elif entry["elapsed"] is not None:
            layer._elapsed_steps = entry["elapsed"]


def _has_generator(env: gym.Env) -> bool:
    return isinstance(env.unwrapped.np_random, np.random.Generator)
