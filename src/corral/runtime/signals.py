"""Turning Ctrl-C and SIGTERM into a request to stop at the next safe moment."""

import os
import signal
import threading
from contextlib import suppress
from types import FrameType
from typing import Any, Self


class StopSignals:
    """While entered, the first signal only sets `received`. A second one acts as it normally would."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._owner = os.getpid()
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # Python allows handlers nowhere else.
            self._previous = {n: signal.signal(n, self._handle) for n in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._owner:
            # A forked env shares the terminal's Ctrl-C, and must live until the step is over.
            if number == signal.SIGTERM:
                os._exit(128 + number)
            return
        self.received = number
        self.__exit__()
        # Straight to the descriptor: the signal may have come in the middle of a print.
        with suppress(OSError):
            os.write(2, b"\nStopping after this step, to save. Interrupt again to abandon the step.\n")
