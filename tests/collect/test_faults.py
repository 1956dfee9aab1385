"""Workers that die, hang or raise, and drivers that are killed or interrupted."""

import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest
from toy_envs import same_weights, timeless_rows, trainer
from worker_envs import Troubled, order, wait_for

import trimtab as tt

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals")


def test_deaths_and_hangs_change_nothing_and_errors_arrive_whole(tmp_path, caplog):
    make = partial(trainer, partial(Troubled, tmp_path), workers=2, num_envs=4)
    with make(backend="inline", run_dir=tmp_path / "calm") as calm:
        expected = calm.fit(iterations=5).evaluate(episodes=6)
    others = set(psutil.Process().children())

    with make(backend="process", run_dir=tmp_path / "troubled", worker_timeout=8, max_restarts=1) as run:
        run.fit(iterations=2)
        order(tmp_path, "die")
        run.fit(iterations=3)
        order(tmp_path, "hang")
        run.fit(iterations=5)
        order(tmp_path, "die")
        assert run.evaluate(episodes=6) == expected
        assert same_weights(calm, run)
        rows = timeless_rows(tmp_path / "troubled")
        assert [row.pop("workers/restarts", 0) for row in rows] == [0, 0, 1, 1, 0]
        assert rows == timeless_rows(tmp_path / "calm")
        assert caplog.text.count("died (Killed") == 2 and "no answer within 8 seconds" in caplog.text

        order(tmp_path, "explode")
        traceback = r"(?s)In worker [01]: ZeroDivisionError: the pole broke.*in explode\n *raise ZeroDiv"
        with pytest.raises(tt.TrimtabError, match=traceback):
            run.fit(iterations=6)
    assert set(psutil.Process().children()) <= others


def test_restarts_are_bounded(linked_workers, monkeypatch):
    with trainer(workers=2, max_restarts=2) as run:
        run.fit(iterations=1)
        link = type(linked_workers[0])
        monkeypatch.setattr(link, "send", lambda self, *call: self.kill())
        with pytest.raises(tt.TrimtabError, match="Worker 0 was unplugged, after 2 restarts in a row"):
            run.fit(iterations=2)


def test_a_task_that_cannot_be_replayed_restarts_with_fresh_episodes(linked_workers, caplog):
    with trainer(tt.Task("Pendulum-v1", replayable=False), workers=2) as run:
        before = run.fit(iterations=1).rollout.inputs["observation"][-1].copy()
        linked_workers[1].kill()
        after = run.fit(iterations=2).rollout.inputs["observation"][0]
    assert (before == after).all(1).tolist() == [True, False]
    assert "Restarted with fresh episodes in 1 of 2 environments" in caplog.text


def test_an_evaluation_may_outlast_the_timeout(linked_workers):
    with trainer(workers=2, worker_timeout=1e-9) as run:  # So each call plays a single step.
        assert run.evaluate(episodes=3) == tt.evaluate(run.policy, "CartPole-v1", episodes=3)


def test_rollouts_collected_ahead_are_redone_with_the_policy_they_had(linked_workers):
    make = partial(trainer, algorithm=tt.IMPALA(rollout_steps=8, max_lag=3), workers=2)
    with make(backend="inline") as calm, make() as run:
        run.fit(iterations=4).evaluate(episodes=2)
        run.fit(iterations=5)
        linked_workers[0].kill()
        assert same_weights(calm.fit(iterations=10), run.fit(iterations=10))
    assert len(linked_workers) == 3


DRIVER = """
import sys
from functools import partial
from toy_envs import trainer
from worker_envs import Troubled

run = trainer(partial(Troubled, sys.argv[1]), backend="process", run_dir=sys.argv[1] + "/run")
try:
    run.fit(iterations=10**9)
except KeyboardInterrupt:
    print("interrupted after", run.iteration, flush=True)
    input()
run.fit(iterations=10**9)
"""


def test_ctrl_c_spares_workers_and_sigkill_leaves_nothing(tmp_path):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    driver = subprocess.Popen(
        [sys.executable, "-c", DRIVER, tmp_path],
        cwd=Path(__file__).parents[1],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    try:
        metrics = tmp_path / "run" / "metrics.jsonl"
        wait_for(lambda: metrics.exists() and metrics.stat().st_size)
        (worker,) = psutil.Process(driver.pid).children()
        os.killpg(driver.pid, signal.SIGINT)
        worker.send_signal(signal.SIGINT)
        assert driver.stdout.readline() == f"interrupted after {len(timeless_rows(tmp_path / 'run'))}\n"

        order(tmp_path, "hold_the_gil" if sys.platform == "linux" else "hang")
        print(file=driver.stdin, flush=True)
        wait_for(lambda: (tmp_path / ("held" if sys.platform == "linux" else "hang.taken")).exists())
        family = psutil.Process(driver.pid).children(recursive=True)
        assert worker in family
        if sys.platform == "linux":
            shared = {
                part.path for part in worker.memory_maps() if part.path.startswith(("/memfd", "/dev/shm"))
            }
            assert len(family) == 2 and {path.split()[0] for path in shared} == {"/memfd:trimtab"}
    finally:
        driver.kill()
        driver.communicate()
    wait_for(lambda: not any(map(alive, family)), seconds=60)
