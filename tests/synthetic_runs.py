"""Run folders with made-up metrics, for testing what reads them."""

import json

import numpy as np
import tomli_w


def healthy_columns(rows, seed, final):
    rng = np.random.default_rng(seed)
    progress = np.arange(1, rows + 1) / rows
    noise = lambda scale: rng.normal(0, scale, rows)  # noqa: E731
    return {
        "steps": np.arange(1, rows + 1) * 100,
        "iteration": np.arange(1, rows + 1),
        "episodes": np.arange(1, rows + 1) * 3,
        "seconds": np.arange(1, rows + 1) * 0.1,
        "episode/return": 20
        + (final - 20) / (1 + np.exp(-(progress - rng.uniform(0.2, 0.4)) * 20))
        + noise(3),
        "episode/length": 100 + noise(5),
        "loss/policy": noise(0.01),
        "loss/value": 10 * np.exp(-3 * progress) + noise(0.1) + 1,
        "train/entropy": 0.69 - 0.3 * progress + noise(0.005),
        "train/kl": np.abs(noise(0.01)),
        "train/clip_fraction": np.abs(noise(0.1)),
        "train/explained_variance": 0.9 * progress + noise(0.02),
        "train/gradient_norm": 1 + np.abs(noise(0.3)),
        "train/learning_rate": np.full(rows, 3e-4),
        "time/collect": np.full(rows, 0.05),
        "time/env": np.full(rows, 0.03),
        "time/learn": np.full(rows, 0.045),
        "time/steps_per_second": 1000 + noise(30),
    }


def write_run(folder, *, seed=0, rows=100, final=400.0, columns=None, config=None, bare=False, **algorithm):
    """A healthy run, but for `columns`. NaN leaves a key out of a row, and None out of the run.

    A `bare` run logs only its steps besides.
    """
    folder.mkdir(parents=True)
    settings = {
        "env": "Made-up-v0",
        "steps": rows * 100,
        "seed": seed,
        "algorithm": {"name": "ppo"} | algorithm,
    }
    (folder / "config.toml").write_text(tomli_w.dumps(settings | (config or {})), encoding="utf-8")
    healthy = healthy_columns(rows, seed, final)
    columns = ({"steps": healthy["steps"]} if bare else healthy) | (columns or {})
    lists = {
        key: np.broadcast_to(values, rows).tolist() for key, values in columns.items() if values is not None
    }
    with open(folder / "metrics.jsonl", "w", encoding="utf-8") as file:
        for row in zip(*lists.values(), strict=True):
            file.write(json.dumps({key: x for key, x in zip(lists, row, strict=True) if x == x}) + "\n")
    return folder
