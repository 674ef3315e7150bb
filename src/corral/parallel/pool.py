"""Handing jobs to as many processes as the cores allow. Each is used again, since importing torch is slow."""

import math
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

from corral.core.errors import Interrupted
from corral.parallel.jobs import Failure, Job, Result
from corral.parallel.messages import Evaluated, Started
from corral.runtime.signals import StopSignals
from corral.runtime.workers.links import Lost
from corral.runtime.workers.processes import ProcessBackend, ProcessLink

_CONTAINER_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_SECONDS_TO_CLOSE = 3
_MOST_SPARES = 8
_SIGNALS_TO_PASS_ON = 3


def core_count() -> int:
    """The cores that this process may use. A container may allow fewer than it shows."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = map(int, _CONTAINER_QUOTA.read_text().split())
        return min(cores, math.ceil(quota / period))
    return cores


class Pool(StopSignals):
    """While entered, it passes signals on to its runs, which save. Its processes never outlive this one.

    Only a run that is built knows its engine and its device. So the others wait until the first has started,
    which also spares them from compiling the same kernels.
    """

    def __init__(self, size: int | None, most: int | None) -> None:
        """With no `size`, as many train at once as the cores allow. More than `most` are never needed."""
        super().__init__()
        self.size = min(size or core_count(), most or sys.maxsize)
        self._is_size_given = size is not None
        self._has_started = False
        self._backend = ProcessBackend()
        self._idle: list[ProcessLink] = []
        self._busy: dict[ProcessLink, Job] = {}

    def __exit__(self, *details: Any) -> None:
        try:
            for link in self._busy:
                link.kill()
            self._backend.close(self._idle, _SECONDS_TO_CLOSE)
        finally:
            super().__exit__(*details)

    def train(
        self, jobs: Iterable[Job], should_stop: Callable[[Job, Evaluated], bool] | None = None
    ) -> Iterator[Result]:
        """Yield each result as it comes. A job is taken only once there is room for it.

        After a signal, this waits until every run has saved, and raises `Interrupted`.
        """
        waiting = iter(jobs)
        while True:
            while self._has_room() and (job := next(waiting, None)):
                self._start(job)
            if not self._busy:
                break
            for link in self._backend.wait(list(self._busy), seconds=60):
                result = self._attend(link, should_stop)
                if result and not (self.received and result.failure):
                    yield result
        if self.received:
            raise Interrupted(self.received)

    def _has_room(self) -> bool:
        return not self.received and len(self._busy) < (self.size if self._has_started else 1)

    def _start(self, job: Job) -> None:
        wanted = 1 if self._has_started else min(self.size, _MOST_SPARES)
        while len(self._idle) < wanted:
            self._idle.append(ProcessLink("corral.parallel.trainer"))
        link = self._idle.pop(0)
        self._busy[link] = job
        _send(link, (job, Path.cwd(), sys.path, sys.argv))
        if self.received:  # It came too early for this process to be told.
            link.process.terminate()

    def _attend(
        self, link: ProcessLink, should_stop: Callable[[Job, Evaluated], bool] | None
    ) -> Result | None:
        try:
            message = link.receive()
        except Lost as loss:
            link.kill()
            return Result(self._busy.pop(link), Failure(f"Its process {loss}."))
        if isinstance(message, Started):
            self._fit(message.cores)
            _send(link, max(core_count() // self.size, 1))
        elif isinstance(message, Evaluated):
            _send(link, should_stop is not None and should_stop(self._busy[link], message))
        else:
            del self._busy[link]
            self._idle.insert(0, link)
            return message
        return None

    def _fit(self, cores_per_run: int | None) -> None:
        if not self._has_started and not self._is_size_given:
            self.size = min(self.size, max(core_count() // (cores_per_run or core_count()), 1))
            while len(self._idle) >= self.size:
                self._idle.pop().kill()
        self._has_started = True

    def _handle(self, number: int, frame: FrameType | None) -> None:
        """The processes are in groups of their own, which the terminal's signals do not reach."""
        self.received = number
        self._count += 1
        if self._count > _SIGNALS_TO_PASS_ON:
            raise Interrupted(number)
        for link in list(self._busy):
            link.process.send_signal(signal.SIGTERM)  # Unlike SIGINT, it ends an import in silence.


def _send(link: ProcessLink, message: Any) -> None:
    with suppress(ConnectionError):  # If the process has died, the next `receive` says so.
        link.channel.send(message)
