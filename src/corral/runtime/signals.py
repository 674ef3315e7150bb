"""Turning Ctrl-C, SIGTERM and SIGHUP into a request to stop at the next safe moment."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, Self

from corral.core.errors import Interrupted

SECONDS_OF_GRACE = 2.0


class StopSignals:
    """While entered, the first signal only sets `received`.

    A second one leaves the step a moment to end, since half an update cannot be saved, and then raises
    `Interrupted` in it. A third raises at once.
    """

    def __init__(self) -> None:
        self.received: int | None = None
        self._count = 0
        self._is_saving = False
        self._owner = os.getpid()
        self._previous: dict[int, Any] = {}
        self._timer: threading.Timer | None = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # Python allows handlers nowhere else.
            numbers = [signal.SIGINT, signal.SIGTERM]
            if (
                signal.getsignal(signal.SIGHUP) == signal.SIG_DFL
            ):  # nohup, or the caller, may have claimed it.
                numbers.append(signal.SIGHUP)
            self._previous = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self.saving():
            if self._timer:
                self._timer.cancel()
                self._timer.join()
            for number, handler in self._previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        # Compiled code turns an exception that it did not expect into another, such as SystemError.
        if self.received and self._count > 2 and isinstance(error, Exception):
            raise Interrupted(self.received) from None

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Wraps work that the end of the grace must not cut short."""
        self._is_saving = True
        try:
            yield
        finally:
            self._is_saving = False

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._owner:
            # A forked env shares the terminal's signals, and must live until the step is over.
            if number == signal.SIGTERM:
                os._exit(128 + number)
            return
        self.received = number
        self._count += 1
        if self._count == 1:
            # Straight to the descriptor: the signal may have come in the middle of a print.
            with suppress(OSError):
                os.write(2, b"\nStopping after this step, to save. Interrupt again to abandon the step.\n")
        elif self._count == 2:
            self._timer = threading.Timer(
                SECONDS_OF_GRACE, signal.pthread_kill, (threading.get_ident(), number)
            )
            self._timer.start()
        elif self._count > 3 or not self._is_saving:
            raise Interrupted(number)
