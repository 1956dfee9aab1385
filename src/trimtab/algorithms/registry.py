"""The built-in algorithms and their presets, by name."""

import importlib
import tomllib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trimtab.errors import TrimtabError, did_you_mean

if TYPE_CHECKING:
    from trimtab.algorithms.base import Algorithm

# The name is also the module's.
ALGORITHMS = {
    "ppo": "PPO",
    "a2c": "A2C",
    "reinforce": "Reinforce",
    "sarsa": "SARSA",
    "impala": "IMPALA",
    "dqn": "DQN",
    "ddpg": "DDPG",
    "td3": "TD3",
    "sac": "SAC",
    "redq": "REDQ",
    "bc": "BC",
    "cql": "CQL",
    "iql": "IQL",
}
PRESETS = Path(__file__).parent / "presets"


def algorithm_class(name: str) -> "type[Algorithm]":
    key = name.lower()
    if key not in ALGORITHMS:
        hint = did_you_mean(name, ALGORITHMS) or f" There are: {', '.join(ALGORITHMS)}."
        raise TrimtabError(f"No algorithm is named '{name}'.{hint}")
    return getattr(importlib.import_module(f"trimtab.algorithms.{key}"), ALGORITHMS[key])


def presets(algorithm: str) -> dict[str, dict[str, Any]]:
    """An algorithm's tuned run settings, by environment id."""
    path = PRESETS / f"{algorithm.lower()}.toml"
    tables = (
        tomllib.loads(path.read_text("utf-8")) if algorithm.lower() in ALGORITHMS and path.exists() else {}
    )
    return {
        env: {"env": env, "steps": table.pop("steps"), "algorithm": {"name": algorithm.lower()} | table}
        for env, table in tables.items()
    }


def preset(algorithm: str, env: str) -> dict[str, Any]:
    known = presets(algorithm)
    # A built-in batched environment has the dynamics of Gymnasium's.
    if (found := known.get(env.removeprefix("trimtab/"))) is None:
        hint = did_you_mean(env, known)
        raise TrimtabError(
            f"{algorithm} has no preset for '{env}'.{hint} It has: {', '.join(known) or 'none'}."
        )
    return found | {"env": env}
