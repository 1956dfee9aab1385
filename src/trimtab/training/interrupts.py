"""Ctrl-C and SIGTERM, held back until the iteration is done and saved."""

import os
import signal
import threading
from contextlib import suppress
from typing import Any, Self


class Interrupts:
    """Notes the first signal; a second one leaves at once. On exit, the noted signal takes its course."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._note)
        return self

    def _note(self, number: int, frame: Any) -> None:
        if self.received is None:
            self.received = number
            with suppress(OSError):  # Unbuffered, as the signal may have come in the middle of a print.
                os.write(2, b"\nStopping after this iteration. Press Ctrl-C again to leave at once.\n")
        elif number == signal.SIGINT:
            raise KeyboardInterrupt

    def __exit__(self, kind: Any, *_: Any) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if kind is None and self.received is not None:
            if callable(handler := self._previous[self.received]):
                handler(self.received, None)
            else:
                raise SystemExit(128 + self.received)
