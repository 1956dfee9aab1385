"""trimtab export and watch."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from trimtab.cli.runs import Checkpoint, EnvAgain, RunDir, say, stored_task


def export(
    run_dir: RunDir,
    onnx: Annotated[Path, Option(metavar="FILE", help="The ONNX file to write.")],
    checkpoint: Checkpoint = "last",
    env: Annotated[
        str | None, Option(help="Not needed: exporting imports no environment.", hidden=True)
    ] = None,
) -> None:
    """Write a run's policy as one ONNX file, checked against the policy."""
    from trimtab.policies.export import signature
    from trimtab.training.run_folder import load_policy

    load_policy(run_dir, checkpoint=checkpoint).export_onnx(onnx)
    say(f"Wrote {onnx}. Under onnxruntime it acts as the policy does.")
    say(signature(onnx))


def watch(
    run_dir: RunDir,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Record a .gif, .mp4 or .webm instead of opening a window.")
    ] = None,
    episodes: Annotated[int, Option(help="How many.")] = 1,
    max_steps: Annotated[int | None, Option(metavar="N", help="Cut each episode at this length.")] = None,
    split: Annotated[str | None, Option(metavar="train|val|test", help="For a task with scenarios.")] = None,
    seed: Annotated[int, Option(help="The episodes' seed.")] = 0,
    checkpoint: Checkpoint = "last",
    env: EnvAgain = None,
) -> None:
    """Show a run's agent in a window, or record it."""
    from trimtab.training.run_folder import load_policy
    from trimtab.training.watching import record, show

    task = stored_task(run_dir, env)
    policy = load_policy(run_dir, checkpoint=checkpoint)
    plan: dict[str, Any] = {"episodes": episodes, "max_steps": max_steps, "split": split, "seed": seed}
    print(show(policy, task, **plan) if out is None else record(policy, task, out, **plan))
    if out is not None:
        say(f"Wrote {out}.")
