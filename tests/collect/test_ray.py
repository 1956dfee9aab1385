"""Workers on real Ray."""

import importlib
import shutil
import signal
import sys
import threading
from functools import partial

import psutil
import pytest
from isolation import needs_loopback_only
from toy_envs import same_weights, timeless_rows, trainer
from typer.testing import CliRunner
from worker_envs import Troubled, order, wait_for

import trimtab as tt
from trimtab.cli.app import app


@pytest.fixture
def ray():
    ray = pytest.importorskip("ray")
    yield ray
    ray.shutdown()


@needs_loopback_only
def test_local_ray_matches_inline_and_shares_its_checkpoints(ray, tmp_path, monkeypatch):
    # An environment in a package whose files are gone when the worker that replaces a dead one starts.
    package = tmp_path / "code" / "only_here"
    package.mkdir(parents=True)
    (package / "envs.py").write_text("import worker_envs\nclass Env(worker_envs.Troubled): pass")
    monkeypatch.syspath_prepend(package.parent)
    task = partial(importlib.import_module("only_here.envs").Env, tmp_path)
    make = partial(trainer, task, workers=2, num_envs=4, validate_every=2, validation_episodes=3)
    handler = signal.getsignal(signal.SIGTERM)

    with make(backend="inline", run_dir=tmp_path / "whole") as whole:
        whole.fit(iterations=6)
    with make(backend="inline", run_dir=tmp_path / "parts") as first:
        first.fit(iterations=1)
    with make(backend="ray", run_dir=tmp_path / "parts", resume=True) as second:
        shutil.rmtree(package)
        order(tmp_path, "die")
        second.fit(iterations=4)
        order(tmp_path, "explode")
        with pytest.raises(tt.TrimtabError, match=r"(?s)In worker [01]: ZeroDivisionError.*in explode"):
            second.evaluate()
    with make(backend="inline", run_dir=tmp_path / "parts", resume=True) as third:
        third.fit(iterations=6)
    del sys.modules["only_here"], sys.modules["only_here.envs"]

    assert same_weights(whole, third)
    rows = timeless_rows(tmp_path / "parts")
    assert sum(row.pop("workers/restarts", 0) for row in rows) == 1
    assert rows == timeless_rows(tmp_path / "whole")
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    assert signal.getsignal(signal.SIGTERM) is handler
    with pytest.raises(tt.TrimtabError, match="2 workers need 2 of the resource 'robot'"):
        make(backend="ray", worker_resources={"robot": 1})
    with pytest.raises(tt.TrimtabError, match="connected to a local Ray"):
        make(ray_address="127.0.0.1:6379")


@needs_loopback_only
def test_losing_a_node_in_mid_rollout_changes_nothing(ray, tmp_path, caplog):
    from ray.cluster_utils import Cluster

    make = partial(trainer, partial(Troubled, tmp_path), workers=2, num_envs=4)
    with make(backend="inline") as calm:
        calm.fit(iterations=4)

    node = {"num_cpus": 0, "object_store_memory": 10**8, "include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"resources": {"slot": 2}})
    try:
        doomed = cluster.add_node(**node, resources={"slot": 2})
        raylet = psutil.Process(doomed.all_processes["raylet"][0].process.pid)

        def remove_node():
            wait_for((tmp_path / "hang.taken").exists)
            cluster.remove_node(doomed, allow_graceful=False)

        with make(ray_address=cluster.address, worker_resources={"slot": 1}) as run:
            run.fit(iterations=2)
            (actor,) = (child for child in raylet.children() if "ray::Host" in " ".join(child.cmdline()))
            order(tmp_path, "hang", actor.pid)
            threading.Thread(target=remove_node).start()
            run.fit(iterations=4)
        wait_for(lambda: sorted(node["Alive"] for node in ray.nodes()) == [False, True])
    finally:
        ray.shutdown()
        cluster.shutdown()
    assert "was lost" in caplog.text  # Twice, if Ray tries the dead node again before it notices.
    assert same_weights(calm, run)


def test_a_run_folder_alone_does_not_choose_a_cluster(tmp_path):
    with trainer(run_dir=tmp_path, backend="inline", ray_address="127.0.0.1:6379") as run:
        run.fit(32)
    refused = CliRunner().invoke(app, ["resume", str(tmp_path), "--steps", "96"])
    assert "--set ray_address=127.0.0.1:6379" in str(refused.exception)
    here = CliRunner().invoke(app, ["resume", str(tmp_path), "--steps", "96", "--backend", "auto"])
    assert here.exit_code == 0 and timeless_rows(tmp_path)[-1]["steps"] == 96
