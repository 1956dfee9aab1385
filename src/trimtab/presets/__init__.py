"""Tuned settings: a TOML file for each algorithm, with a table for each environment."""

import tomllib
from pathlib import Path
from typing import Any

from trimtab.errors import TrimtabError, did_you_mean

__all__: list[str] = []


def presets(algorithm: str) -> dict[str, dict[str, Any]]:
    """An algorithm's tuned run settings, by environment id."""
    path = Path(__file__).parent / f"{algorithm.lower()}.toml"
    tables = tomllib.loads(path.read_text("utf-8")) if algorithm.isalnum() and path.exists() else {}
    for env, table in tables.items():  # `like` names an earlier table to start from.
        tables[env] = tables.get(table.pop("like", None), {}) | table
    return {
        env: {
            "env": env,
            "steps": table.pop("steps"),
            **table.pop("trainer", {}),
            "algorithm": {"name": algorithm.lower()} | table,
        }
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
