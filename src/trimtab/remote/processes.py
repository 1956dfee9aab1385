"""Workers as processes on this machine.

Each is a new interpreter that never runs the user's script, so scripts need no `__main__` guard. Messages
lie in shared memory that has no name, so nothing can leave it behind; pipes carry only their sizes.
"""

import mmap
import os
import queue
import signal
import struct
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Sequence
from contextlib import closing, suppress
from time import monotonic
from typing import Any, BinaryIO

from trimtab.errors import TrimtabError
from trimtab.remote.link import WorkerLost

_BOOT = (
    "import sys; given = sys.argv[1:5]; sys.path[:] = sys.argv[5:]; del sys.argv[1:]; "
    "from trimtab.remote.processes import serve; serve(*map(int, given))"
)
_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_SIZES = struct.Struct("3Q")
_POLL_SECONDS = 0.1
# The driver holds one end of a pipe for each worker and never writes to it. It closes when the driver dies.
_lifelines: weakref.WeakSet[BinaryIO] = weakref.WeakSet()


class Channel:
    """Messages of up to three parts, between two sides that take turns."""

    def __init__(self, incoming: int, outgoing: int, memory: int) -> None:
        self.descriptors = self.incoming, self.outgoing, self.memory = incoming, outgoing, memory
        self.mapping: mmap.mmap | None = None

    def send(self, *parts: bytes) -> None:
        sizes = [len(part) for part in parts] + [0] * (3 - len(parts))
        mapping = self._mapped(sum(sizes))
        for part in parts:
            mapping.write(part)
        os.write(self.outgoing, _SIZES.pack(*sizes))

    def receive(self) -> list[bytes]:
        if not (header := os.read(self.incoming, _SIZES.size)):
            raise BrokenPipeError
        sizes = _SIZES.unpack(header)
        mapping = self._mapped(sum(sizes))
        return [mapping.read(size) for size in sizes]

    def _mapped(self, size: int) -> mmap.mmap:
        if self.mapping is None or len(self.mapping) < size:
            size = 1 << size.bit_length()
            if sys.platform != "win32" and os.fstat(self.memory).st_size < size:  # On Windows, mmap does it.
                os.ftruncate(self.memory, size)
            self.mapping = mmap.mmap(self.memory, size)
        self.mapping.seek(0)
        return self.mapping

    def close(self) -> None:
        self.mapping = None
        for descriptor in self.descriptors:
            os.close(descriptor)


class ProcessLink:
    def __init__(self, threads: int) -> None:
        try:
            (calls_in, calls_out), (answers_in, answers_out), lifeline = os.pipe(), os.pipe(), os.pipe()
            memory = _nameless_memory()
            self.lifeline = open(lifeline[1], "wb", buffering=0)  # noqa: SIM115
            _lifelines.add(self.lifeline)
            self.process = _spawn([calls_in, answers_out, memory, lifeline[0]], threads)
        except OSError as error:
            raise TrimtabError(f"A worker process could not start: {error}. Use fewer workers.") from error
        for descriptor in (calls_in, answers_out, lifeline[0]):
            os.close(descriptor)
        self.calls: queue.SimpleQueue[tuple[bytes, ...]] = queue.SimpleQueue()
        self.answers: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        channel = Channel(answers_in, calls_out, memory)
        threading.Thread(target=self._relay, args=(channel,), daemon=True).start()

    def _relay(self, channel: Channel) -> None:
        """In a thread, so that a worker gets its next call while the driver is learning."""
        with closing(channel), suppress(BrokenPipeError):
            while call := self.calls.get():
                channel.send(*call)
                self.answers.put(channel.receive()[0])

    def send(self, method: str, common: bytes, own: bytes) -> None:
        self.calls.put((method.encode(), common, own))

    def receive(self, seconds: float) -> bytes | None:
        until = monotonic() + seconds
        while True:
            with suppress(queue.Empty):
                return self.answers.get(timeout=_POLL_SECONDS)
            # A worker's own children may hold its pipe open, so the pipe cannot tell of its death.
            if (code := self.process.poll()) is not None:
                raise WorkerLost(f"died ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}")
            if monotonic() >= until:
                return None

    def kill(self) -> None:
        if self.lifeline.closed:
            return
        if sys.platform != "win32":
            with suppress(OSError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.wait()
        self.lifeline.close()
        self.calls.put(())


def _nameless_memory() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("trimtab")  # Unlike /dev/shm, it is not small in containers.
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _spawn(descriptors: Sequence[int], threads: int) -> subprocess.Popen:
    """Start `serve` in a group of its own: Ctrl-C passes it by, and what it starts can be ended with it."""
    options: dict[str, Any] = {"pass_fds": descriptors, "start_new_session": True}
    if sys.platform == "win32":
        import msvcrt

        descriptors = [msvcrt.get_osfhandle(descriptor) for descriptor in descriptors]
        for handle in descriptors:
            os.set_handle_inheritable(handle, True)
        options = {"startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": descriptors})}
    return subprocess.Popen(
        [sys.executable, "-u", "-c", _BOOT, *map(str, [*descriptors, *sys.path])],
        stdin=subprocess.DEVNULL,
        env=os.environ | dict.fromkeys(_THREAD_LIMITS, str(threads)),
        **options,
    )


def serve(*descriptors: int) -> None:
    """A worker process, from start to end."""
    signal.signal(signal.SIGINT, lambda *_: None)
    if sys.platform == "win32":
        import msvcrt

        descriptors = tuple(msvcrt.open_osfhandle(handle, 0) for handle in descriptors)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    incoming, outgoing, memory, lifeline = descriptors
    _die_with_driver(lifeline)
    from trimtab.remote.host import Host

    channel, host = Channel(incoming, outgoing, memory), Host()
    with suppress(BrokenPipeError):
        while True:
            method, common, own = channel.receive()
            channel.send(host.answer(method.decode(), common, own))
    _end_group()


def _die_with_driver(lifeline: int) -> None:
    if sys.platform == "linux":
        import fcntl

        # The kernel itself kills the group, even if an environment is stuck in code that holds the GIL.
        with suppress(OSError):
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
            fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)
        _end_group()

    threading.Thread(target=watch, daemon=True).start()


def _end_group() -> None:
    if sys.platform != "win32":
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def _drop_lifelines() -> None:
    """A fork of the driver must neither keep its workers alive nor kill them."""
    for lifeline in list(_lifelines):
        lifeline.close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_drop_lifelines)
