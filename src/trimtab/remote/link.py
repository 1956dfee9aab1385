"""What the supervisor needs from a transport."""

from typing import Protocol


class WorkerLost(Exception):
    """Its text says what the worker did, as in "exited with 1"."""


class Link(Protocol):
    """The way to one `Host`, which answers calls in the order they were sent."""

    def send(self, method: str, common: bytes, own: bytes) -> None:
        """Never waits, and never fails: `receive` tells of a loss."""

    def receive(self, seconds: float) -> bytes | None:
        """The next answer, or None if it takes longer. Raises `WorkerLost`."""

    def kill(self) -> None: ...
