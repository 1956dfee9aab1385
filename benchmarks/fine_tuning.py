"""How far a competent policy's return falls while it is fine-tuned on the task that it already solves.

    python benchmarks/fine_tuning.py [--only sac:sac bc:ppo] [--seed 0] [--keep DIR]

Each source is trained with its preset; BC and IQL learn from 50 episodes that SAC's policy plays while it
explores. The new run has the same preset, but for the settings that fine-tuning fills in. It is validated
about 30 times, on the same 20 episodes. Exits non-zero if any validation falls by over a fifth of the
source's gain over random play.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import trimtab as tt
from trimtab import presets
from trimtab.algorithms.registry import algorithm_class
from trimtab.experiments.baseline import random_return

POLE, PENDULUM = "trimtab/CartPole-v1", "trimtab/Pendulum-v1"
# Source, target, task, and steps of fine-tuning.
CASES = [
    *((name, name, POLE, 100_000) for name in ("a2c", "reinforce", "sarsa", "impala")),
    ("ppo", "ppo", PENDULUM, 100_000),
    ("dqn", "dqn", POLE, 50_000),
    *((name, name, PENDULUM, 10_000) for name in ("ddpg", "td3", "sac")),
    ("redq", "redq", PENDULUM, 3_000),
    *((name, "ppo", PENDULUM, 100_000) for name in ("bc", "iql")),
    *((name, "sac", PENDULUM, 15_000) for name in ("bc", "iql")),
]
TAKEN = ("hidden", "normalize_observations", "epsilon")
EPISODES, VALIDATIONS, MOST_LOST = 20, 30, 0.2


class Scores(tt.Callback):
    def __init__(self, every: int) -> None:
        self.every, self.returns = every, []

    def on_fit_start(self, trainer: tt.Trainer) -> None:
        self.on_iteration_end(trainer)

    def on_iteration_end(self, trainer: tt.Trainer) -> None:
        if trainer.steps >= self.every * len(self.returns):
            self.returns.append(
                tt.evaluate(trainer.policy, trainer.task, episodes=EPISODES, num_envs=16).mean_return
            )


def trained(name: str, task: str, folder: Path, seed: int) -> Path:
    run_dir, settings = folder / f"{name}-{seed}", {}
    if name in ("bc", "iql"):
        settings["dataset"] = data = folder / f"data-{seed}"
        if not data.exists():
            expert = tt.load_policy(trained("sac", task, folder, seed))
            tt.record_dataset(expert, task, data, episodes=50, seed=seed + 1, deterministic=False)
    algorithm = algorithm_class(name).preset(task)
    with tt.Trainer(
        task, algorithm, run_dir=run_dir, resume=True, seed=seed, progress=False, **settings
    ) as run:
        if run.steps < (budget := presets.preset(name, task)["steps"]):
            run.fit(budget)
    return run_dir


def main(only: list[str] | None, folder: Path, seed: int) -> int:
    print("| From | To | Task | Steps | Random | Before | Lowest | After | Gain lost |")
    print("|---|---|---|--:|--:|--:|--:|--:|--:|")
    worst = 0.0
    for source, target, task, steps in CASES:
        if only and f"{source}:{target}" not in only:
            continue
        kind, scores = algorithm_class(target), Scores(steps // VALIDATIONS)
        settings = {
            k: v for k, v in presets.preset(target, task)["algorithm"].items() if k not in ("name", *TAKEN)
        }
        if target in ("dqn", "sarsa"):
            del settings["learning_rate"]
        start = {"initial_weights": trained(source, task, folder, seed), "seed": seed + 1, "progress": False}
        with tt.Trainer(task, kind(**settings), callbacks=[scores], **start) as trainer:
            trainer.fit(steps)
        random, lowest = random_return(trainer.task), min(scores.returns)
        before = tt.evaluate(tt.load_policy(start["initial_weights"]), task, episodes=EPISODES).mean_return
        worst = max(worst, lost := max(before - lowest, 0) / (before - random))
        returns = " | ".join(f"{value:,.0f}" for value in (steps, random, before, lowest, scores.returns[-1]))
        names = f"{algorithm_class(source).__name__} | {kind.__name__} | {task.removeprefix('trimtab/')}"
        print(f"| {names} | {returns} | {lost:.0%} |", flush=True)
        print(*(f"{value:.0f}" for value in scores.returns), file=sys.stderr)
    return int(worst > MOST_LOST)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", metavar="FROM:TO")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="Keep the sources in this folder, and use those it has.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(arguments.only, arguments.keep or Path(scratch), arguments.seed))
