"""One seed's training up to one stage, and the places where it can run."""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

import cloudpickle

from trimtab.errors import TrimtabError, import_extra
from trimtab.experiments.baseline import random_return
from trimtab.training.config import RunConfig
from trimtab.training.trainer import Trainer

# How long an interrupted run may take to end its iteration and save.
GRACE_SECONDS = 10


class Reply(NamedTuple):
    score: float = 0.0
    random_return: float | None = None
    error: str | None = None


@dataclass(frozen=True)
class Job:
    """Doing it again is harmless: the run resumes, finds its steps taken, and gives the same score."""

    config: RunConfig
    folder: Path
    episodes: int
    measure_random: bool

    def run(self) -> Reply:
        with Trainer.from_config(self.config, run_dir=self.folder, resume=True, progress=False) as trainer:
            task = trainer.task
            if task.splits and "val" not in task.splits:
                raise TrimtabError(
                    "A sweep scores on validation, never on test. Give the task a 'val' split."
                )
            trainer.fit()
            report = trainer.evaluate("val") if task.splits else trainer.evaluate(episodes=self.episodes)
        return Reply(report.mean_return, random_return(task, self.episodes) if self.measure_random else None)

    def pack(self) -> bytes:
        """With this process's import path and working folder, so that the user's code is found."""
        try:
            return pickle.dumps((sys.path, os.getcwd(), cloudpickle.dumps(self)))
        except (pickle.PicklingError, TypeError) as error:
            raise TrimtabError(
                f"The sweep's Python objects cannot be sent to another process: {error}. "
                "Open files and connections inside the function that makes the environment."
            ) from error


def run_packed(packed: bytes) -> Reply:
    try:
        import_path, working_folder, job = pickle.loads(packed)
        sys.path += [entry for entry in import_path if entry not in sys.path]
        if os.path.isdir(working_folder):
            os.chdir(working_folder)
        return pickle.loads(job).run()
    except TrimtabError as error:
        return Reply(error=str(error))
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return Reply(error=f"{type(error).__name__}: {error} ({place.filename}, line {place.lineno})")


class WorkerDied(Exception):
    """The process that had a job ended without an answer."""


class Pool(Protocol):
    cores: int

    def run(self, packed: bytes) -> Reply:
        """Blocks until the job ends. Several threads may call it at once."""

    def close(self) -> None:
        """Stop the jobs in progress, and leave no process behind."""


class LocalPool:
    """Processes on this machine. Each serves many jobs, to import PyTorch only once."""

    def __init__(self) -> None:
        self.cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._started: list[Any] = []
        self._idle: list[Any] = []
        self._lock = threading.Lock()
        self._closed = False

    def run(self, packed: bytes) -> Reply:
        worker = self._take()
        try:
            pickle.dump(packed, worker.stdin)
            worker.stdin.flush()
            reply = pickle.load(worker.stdout)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            code = worker.wait()
            raise WorkerDied(signal.strsignal(-code) if code < 0 else f"exit code {code}") from None
        self._idle.append(worker)
        return reply

    def _take(self) -> Any:
        with self._lock:
            if self._closed:
                raise WorkerDied("the sweep is stopping")
            if self._idle:
                return self._idle.pop()
            # Not multiprocessing, which would run the user's script again in each worker.
            worker = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={"OMP_NUM_THREADS": "1"} | dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)),
                start_new_session=True,
            )
            self._started.append(worker)
            return worker

    def close(self) -> None:
        with self._lock:
            self._closed = True
        try:
            for worker in self._started:
                worker.terminate()
            for worker in self._started:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    worker.wait(GRACE_SECONDS)
        finally:
            for worker in self._started:
                worker.kill()
                with contextlib.suppress(OSError), worker:  # Closes its pipes and waits for it.
                    pass


def serve() -> None:
    """A local worker's life: jobs come in on standard input, and replies leave on standard output."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # An environment that prints, or reads, must not touch those two.
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    jobs: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, jobs), daemon=True).start()
    while True:
        reply = run_packed(jobs.get())
        sys.stdout.flush()
        pickle.dump(reply, replies)
        replies.flush()


def _listen(requests: BinaryIO, jobs: queue.SimpleQueue[bytes]) -> None:
    """The pipe closes however the sweep ends, SIGKILL included. Then go too, with anything we started."""
    try:
        while True:
            jobs.put(pickle.load(requests))
    finally:
        if hasattr(os, "killpg"):
            os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(1)


class RayPool:
    """Ray tasks, which Ray ends if the sweep dies. Every node must see the sweep's folder at one path."""

    def __init__(self, address: str | None, cores_per_run: int) -> None:
        from trimtab.collect.ray_session import connect

        self._ray = ray = import_extra("ray", "ray")
        connect(address)
        self.cores = int(ray.cluster_resources().get("CPU", 1))
        largest = max(node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"])
        self._task = ray.remote(num_cpus=min(cores_per_run, max(largest, 1)), max_retries=0)(run_packed)
        self._running: set[Any] = set()
        self._lock = threading.Lock()
        self._closed = False

    def run(self, packed: bytes) -> Reply:
        with self._lock:
            if self._closed:
                raise WorkerDied("the sweep is stopping")
            self._running.add(task := self._task.remote(packed))
        try:
            return self._ray.get(task)
        except self._ray.exceptions.RayError as error:
            raise WorkerDied(type(error).__name__) from None
        finally:
            self._running.discard(task)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for task in list(self._running):
            self._ray.cancel(task, force=True)
