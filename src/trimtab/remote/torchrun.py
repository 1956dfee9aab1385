"""Under torchrun, the first process goes on with the user's script, and the others answer its calls."""

import functools
import json
import os
import queue
import secrets
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Client, Connection, Listener
from typing import Any, NoReturn

import torch.distributed as dist

from trimtab.errors import TrimtabError
from trimtab.peers import address_towards
from trimtab.remote.host import Host
from trimtab.remote.link import WorkerLost

_in_use: set[int] = set()


def processes() -> int:
    """How many torchrun has started; 1 without it."""
    return int(os.environ["WORLD_SIZE"]) if dist.is_torchelastic_launched() else 1


def own_address() -> str:
    return address_towards(os.environ["MASTER_ADDR"])


@functools.cache
def _store() -> Any:
    store, _, _ = next(dist.rendezvous("env://"))
    return dist.PrefixStore(f"trimtab/{os.environ['TORCHELASTIC_RESTART_COUNT']}", store)


def serve() -> NoReturn:
    """Answer for one trainer after another, and end when the first process does."""
    for request in (signal.SIGINT, signal.SIGTERM):  # The first needs the others, to save as it stops.
        signal.signal(request, signal.SIG_IGN)
    key, host = secrets.token_hex(), Host()
    with Listener((own_address(), 0), authkey=key.encode()) as listener:
        _store().set(os.environ["RANK"], json.dumps([*listener.address, key]))
        connection = listener.accept()
    with suppress(EOFError, ConnectionError):
        while True:
            connection.send_bytes(host.answer(*connection.recv()))
    sys.exit()


@functools.cache
def _connection(rank: int) -> Connection:
    host, port, key = json.loads(_store().get(str(rank)))
    return Client((host, port), authkey=key.encode())


class TorchrunLink:
    def __init__(self, rank: int) -> None:
        if rank in _in_use:
            raise TrimtabError(
                "Another trainer has torchrun's processes. Close it first; if one of them hung, start again."
            )
        self.rank, self.connection = rank, _connection(rank)
        self.calls: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self.answers: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self.relay = threading.Thread(target=self._relay, daemon=True)
        _in_use.add(rank)
        self.relay.start()

    def _relay(self) -> None:
        try:
            while call := self.calls.get():
                self.connection.send(call)
                self.answers.put(self.connection.recv_bytes())
        except (EOFError, ConnectionError):
            self.answers.put(b"")
        _in_use.remove(self.rank)

    def send(self, method: str, common: bytes, own: bytes) -> None:
        self.calls.put((method, common, own))

    def receive(self, seconds: float) -> bytes | None:
        with suppress(queue.Empty):
            if answer := self.answers.get(timeout=seconds):
                return answer
            self.answers.put(answer)
            raise WorkerLost("died")
        return None

    def kill(self) -> None:
        """The process is torchrun's to end. It stays for the next trainer."""
        self.calls.put(())
        self.relay.join(1)
