"""What users stored with any release still opens whole.

`python tests/stored_runs/test_stored_runs.py` adds the archive of the present format. Old ones never change.
"""

import json
import shutil
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import trimtab as tt
from trimtab import experiments
from trimtab.algorithms import registry
from trimtab.execution import ExecutionProblem, synthetic_bars
from trimtab.execution.runs import load_agent, train_agent
from trimtab.storage import FORMAT
from trimtab.training.config import RunConfig, read_toml

HERE = Path(__file__).parent
TINY = {
    **{"hidden": (4,), "memory_size": 3, "rollout_steps": 16, "epochs": 1, "updates_per_iteration": 4},
    **{"batch_size": 8, "learning_starts": 8, "buffer_size": 48, "prioritized": True, "critics": 2},
    "learning_rate": tt.Linear(1e-2, 1e-3, 1000),
}
WITH_BOXES = {"sac", "td3", "ddpg", "redq", "cql"}


def behaviour(policy, env):
    """Its actions on three observations in a row, and the sum of its weights."""
    observation, _ = gym.make(env).reset(seed=0)
    policy.reset()
    actions = [np.asarray(policy.act(observation * scale)).tolist() for scale in (1, -3, 9)]
    sums = [tensor.double().sum().item() for tensor in policy.parameters()]
    return [*np.ravel(actions).tolist(), sum(sums)]


def last_row(run):
    return json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])


def resumed(run):
    config = RunConfig.from_dict(read_toml(run / "config.toml"))
    data = {"dataset": run.parent / f"{config.env}.npz"} if config.dataset else {}
    return tt.Trainer.from_config(config, run_dir=run, resume=True, **data)


def next_losses(run):
    """One more iteration's losses depend on all that was stored: optimisers, replay, episodes, streams."""
    with resumed(run) as trainer:
        trainer.fit(iterations=trainer.iteration + 1)
    return {key: value for key, value in last_row(run).items() if key.startswith(("loss/", "steps"))}


@pytest.fixture(params=range(1, FORMAT), scope="module")
def stored(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(HERE / f"format-{request.param}.zip", folder)
    return folder, json.loads((folder / "expected.json").read_text())


def test_policies_act_as_they_did(stored):
    folder, expected = stored
    for name, run in expected["runs"].items():
        for source in (
            folder / name / "policy.safetensors",
            folder / name / "checkpoints/00000004.safetensors",
        ):
            assert behaviour(tt.load_policy(source), run["env"]) == pytest.approx(run["behaviour"], abs=1e-4)


def test_runs_go_on_as_they_would_have(stored, tmp_path):
    folder, expected = stored
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    for name, run in expected["runs"].items():
        assert next_losses(tmp_path / name) == pytest.approx(run["next"], rel=1e-2, abs=1e-3), name


def test_a_sweep_reports_its_scores(stored):
    folder, expected = stored
    (result,) = experiments.report(folder / "sweep", quiet=True)
    assert list(result.scores.values()) == expected["scores"]


def test_an_execution_run_backtests_as_it_did(stored):
    folder, expected = stored
    problem, policy = load_agent(folder / "execution")
    assert problem.backtest(policy).summary()["agent_cost_bp"] == pytest.approx(expected["cost"])


def store_run(folder, name):
    env, kind = "Pendulum-v1" if name in WITH_BOXES else "CartPole-v1", registry.algorithm_class(name)
    settings = TINY | ({"memory": "lstm"} if name == "ppo" else {})
    algorithm = kind(**{key: value for key, value in settings.items() if key in kind.model_fields})
    options = {"compile": "off", "progress": False, "num_envs": 2, "keep_checkpoints": 1}
    if name in ("bc", "cql", "iql"):
        options["dataset"] = f"{env}.npz"
    if name in ("ppo", "dqn"):
        options |= {"transforms": [tt.FrameStack(2), tt.PreviousAction()], "writers": ["csv"]}
        options |= {"validate_every": 2, "validation_episodes": 1, "callbacks": [tt.EarlyStopping()]}
    with tt.Trainer(env, algorithm, run_dir=folder / name, **options) as trainer:
        return {"env": env, "behaviour": behaviour(trainer.fit(iterations=4).policy, env)}


def store(folder):
    rng = np.random.default_rng(0)
    for env in map(gym.make, ("CartPole-v1", "Pendulum-v1")):
        np.savez(
            f"{env.spec.id}.npz",
            observations=rng.uniform(-0.3, 0.3, (32, *env.observation_space.shape)),
            actions=[env.action_space.sample() for _ in range(32)],
            rewards=rng.random(32),
            terminated=rng.random(32) < 0.2,
        )
    expected = {"runs": {name: store_run(folder, name) for name in registry.ALGORITHMS}}
    with tempfile.TemporaryDirectory() as copy:
        shutil.copytree(folder, copy, dirs_exist_ok=True)
        for name, run in expected["runs"].items():
            run["next"] = next_losses(Path(copy, name))

    plan = {"env": "CartPole-v1", "steps": 1, "compile": "off", "algorithm": tt.A2C(hidden=(4,))}
    (result,) = experiments.sweep(plan | {"sweep": {"seeds": 2, "episodes": 2}}, folder / "sweep")
    expected["scores"] = list(result.scores.values())
    (folder / "sweep/report.html").unlink()

    problem = ExecutionProblem.from_bars(
        synthetic_bars(days=26), val_from="2024-01-31", test_from="2024-02-02"
    )
    train_agent(problem, folder / "execution", steps=1, compile="off", validate_every=1, num_envs=1)
    shutil.rmtree(folder / "execution/checkpoints")  # They are large, and the other runs cover them.
    (folder / "execution/policy.safetensors").unlink()
    expected["cost"] = problem.backtest(load_agent(folder / "execution")[1]).summary()["agent_cost_bp"]
    (folder / "expected.json").write_text(json.dumps(expected, indent=1))


if __name__ == "__main__":
    from contextlib import chdir

    archive = HERE.absolute() / f"format-{FORMAT}"
    assert not archive.with_suffix(".zip").exists(), "this format has its archive already"
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        store(Path(scratch))
        shutil.make_archive(str(archive), "zip", scratch)
