"""The learners after the first: starting them, calling them, and finding out which one failed."""

import logging
import pickle
import socket
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any

import torch
from torch.distributed import TCPStore

from trimtab.errors import TrimtabError, logger, notify
from trimtab.peers import PeerLost, Peers
from trimtab.remote.link import Link, WorkerLost
from trimtab.remote.shipping import UserCode, pack
from trimtab.remote.supervisor import CLOSING_SECONDS, START_UP_SECONDS
from trimtab.storage import DamagedFile

_WAY_OUT = "The other learners were stopped. Checkpoints are intact: resume the run."


class Followers:
    """Each is an object at the far end of a link, with `peers` and `close`."""

    def __init__(self, count: int, launch: Callable[[int], Link], patience: float) -> None:
        self.peers, self.patience = Peers(0, count + 1), patience
        self.links: list[Link] = []
        self.stop = weakref.finalize(self, _stop, self.links, self.peers)
        self.links += map(launch, range(1, count + 1))

    def start(self, own: Callable[[], None], make: Callable[..., Any], **parts: Any) -> None:
        """Call `own` here, while each makes its object from its `Peers` and these parts."""
        arguments = make, self.peers.count, UserCode(), pack(parts)
        self.call(own, "start", *arguments, together=True, extra_seconds=START_UP_SECONDS)

    def join(self, address: str, device: torch.device) -> None:
        """They meet at this machine's `address`, and PyTorch's own server would listen on all."""
        server = socket.create_server((address, 0))
        place = address, server.getsockname()[1]
        store = TCPStore(*place, is_master=True, master_listen_fd=server.detach())
        self.call(lambda: self.peers.join(store, self.patience, device), "join", place, self.patience)

    def call(
        self,
        own: Callable[[], Any],
        method: str,
        *args: Any,
        together: bool = False,
        extra_seconds: float = 0,
    ) -> list[Any]:
        """Call `own` here and `method` there. If they work `together`, a failure of any stops them all."""
        if not self.stop.alive:
            raise TrimtabError("This run's other learners have stopped. Resume it with a new trainer.")
        packed = pack({"arguments": args})
        for rank, link in enumerate(self.links, 1):
            link.send("call", pickle.dumps(_answer), pickle.dumps((rank, method, packed)))
        with _notices(shown=True) as said:
            try:
                result = own()
            except PeerLost as lost:
                self.peers.leave()
                self._results(CLOSING_SECONDS, said, together, lost)
            except BaseException as error:
                if together or not isinstance(error, Exception):
                    self.stop()
                else:  # They will have met the same fault.
                    with suppress(TrimtabError):
                        self._results(self.patience, said, together)
                raise
        return [result, *self._results(self.patience + extra_seconds, said, together)]

    def _results(self, seconds: float, said: list[str], together: bool, lost: Any = None) -> list[Any]:
        results, faults, ended, hung, until = [], [], [], [], monotonic() + seconds
        for rank, link in enumerate(self.links, 1):
            try:
                answer = link.receive(max(until - monotonic(), 0))
            except WorkerLost as loss:
                ended.append(f"Learner {rank} {loss}.")
                continue
            if answer is None:
                hung.append(
                    f"Learner {rank} gave no answer in {self.patience:g} seconds (see worker_timeout)."
                )
            elif (reply := pickle.loads(answer)).error is not None:
                faults.append(TrimtabError(f"In learner {rank}: {reply.error}"))
            else:
                result, notices = reply.value
                results.append(result)
                faults += [result] if isinstance(result, DamagedFile) else []
                lost = result if isinstance(result, PeerLost) else lost
                for notice in (notice for notice in notices if notice not in said):
                    notify(f"Learner {rank}: {notice}")
        if ended or hung or lost or (faults and together):
            self.stop()
        if faults and not ended:
            raise faults[0] from None
        if ended or hung or lost:
            slow = f"A learner kept the others waiting, or made other updates than they did ({lost})."
            raise TrimtabError(f"{(ended or hung or [slow])[0]} {_WAY_OUT}") from None
        return results

    def close(self) -> None:
        """Give them a moment to close their environments."""
        self.patience = CLOSING_SECONDS
        with suppress(TrimtabError):
            self.call(lambda: None, "close")
        self.stop()


def _stop(links: list[Link], peers: Peers) -> None:
    peers.leave()
    for link in links:
        link.kill()


@contextmanager
def _notices(shown: bool) -> Iterator[list[str]]:
    said: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        said.append(record.getMessage())
        return shown

    logger.addFilter(note)
    try:
        yield said
    finally:
        logger.removeFilter(note)


_follower: Any = None


def _answer(rank: int, method: str, packed: bytes) -> tuple[Any, list[str]]:
    """In a follower's process."""
    global _follower
    arguments, result = pickle.loads(packed)["arguments"], None
    with _notices(shown=False) as said:
        try:
            if method == "start":
                make, count, code, parts = arguments
                code.install()
                _follower = make(Peers(rank, count), **pickle.loads(parts))
            elif method == "join":
                _follower.peers.join(TCPStore(*arguments[0]), arguments[1], _follower.learner.device)
            else:
                result = getattr(_follower, method)(*arguments)
        except (PeerLost, DamagedFile) as error:
            result = error
    if isinstance(result, PeerLost) and "Timed out" in str(result):  # The first may be unable to say so.
        notify(f"Learner {rank} has stopped: another kept it waiting for longer than worker_timeout.")
    return result, said
