"""Running tasks for a long time, and on several cores.

A gradient may take less time than waking a thread does. So helpers stay awake while compiled code runs, and
watch a board for tasks. Whoever is free takes the next one, so a helper that gets no core holds nothing up.
"""

import ctypes
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from numpy import ndarray

from corral.fused.jit import IS_COMPILING, kernel, subkernel
from corral.fused.native import (
    ADDRESS,
    address_of,
    aligned_zeros,
    atomic_decrement,
    atomic_load,
    atomic_store,
    exported,
)
from corral.fused.tasks import RAISED, Task, addresses, in_order, run, task

# The places on the board. Those that only the calling thread uses lie on another cache line.
_UNCLAIMED, _UNFINISHED, _TASKS, _NUMBER, _STATUS, _IS_BUSY = range(6)
_RESULT, _CLOCK = 8, 9

_MOST_THREADS = 1024
_SLICE_NANOSECONDS = 50_000_000  # Python sees a Ctrl-C only between two calls.
# Between two offers of the core to other threads. A helper that misses its task in one costs far more than
# the offer does, since the task's weights then have to change cores.
_SPINS = 200_000
_IDLE_LOOKS = 50  # A few milliseconds: long enough for the Python between two jobs.
_MONOTONIC = time.CLOCK_MONOTONIC

_give_way = exported(None, "sched_yield", ctypes.c_int)
_read_clock = exported(None, "clock_gettime", ctypes.c_int, ctypes.c_int, ADDRESS)


class Threads:
    def __init__(self, count: int) -> None:
        self.count = count
        """The most that work at once, with the caller's own."""
        self._board = aligned_zeros((16,), np.int64)
        self._pool = ThreadPoolExecutor(_MOST_THREADS, "corral-kernels")
        self._helpers: dict[int, Future[None]] = {}
        # Calls that do nothing, so that compiling is not counted as training time.
        _repeat(0, 0, 0, self._board)
        _help(self._board, 0)

    def spans(self, size: int) -> list[range]:
        """An even share of that many things for each thread."""
        count = min(self.count, size)
        return [range(index * size // count, (index + 1) * size // count) for index in range(count)]

    def together(self, tasks: Sequence[Task]) -> Task:
        """A task that runs them all with its number, side by side. It gives 0 if they all do."""
        if len(tasks) == 1 or not IS_COMPILING:
            return in_order(*tasks)
        return _together.bind(addresses(tasks[::-1]), self._board)  # They are claimed from the end.

    def repeat(self, job: Task, numbers: range, width: int) -> int:
        """Run `job` with each of the numbers, until it gives something other than 0, and return that.

        `width` is the most tasks that it runs together.
        """
        board, done, status = self._board, numbers.start, 0
        try:
            board[_IS_BUSY] = 1
            self._wake(min(self.count, width) - 1)
            while done < numbers.stop and not status:
                done, status = _repeat(job.address, done, numbers.stop, board), int(board[_RESULT])
        finally:
            board[_IS_BUSY] = 0
        assert status != RAISED, "a kernel raised an exception"
        return status

    def _wake(self, helpers: int) -> None:
        for helper in range(helpers if IS_COMPILING else 0):
            if helper not in self._helpers or self._helpers[helper].done():
                self._helpers[helper] = self._pool.submit(_help, self._board, _IDLE_LOOKS)


@kernel
def _repeat(job: int, start: int, stop: int, board: ndarray) -> int:
    """Gives the number to go on from, if the slice of time is over first."""
    deadline = nanoseconds(board[_CLOCK:]) + _SLICE_NANOSECONDS
    for number in range(start, stop):
        board[_RESULT] = run(job, number)
        if board[_RESULT] or nanoseconds(board[_CLOCK:]) > deadline:
            return number + 1
    return stop


@subkernel
def nanoseconds(room: ndarray) -> int:
    """Read the clock, by way of two int64s."""
    _read_clock(_MONOTONIC, address_of(room))
    return room[0] * 10**9 + room[1]


@task
def _together(number: int, tasks: ndarray, board: ndarray) -> int:
    board[_TASKS], board[_NUMBER], board[_STATUS] = address_of(tasks), number, 0
    board[_UNFINISHED] = len(tasks)
    atomic_store(_at(board, _UNCLAIMED), len(tasks))
    _work(board)
    spins = 0
    while atomic_load(_at(board, _UNFINISHED)):
        spins += 1
        if spins % _SPINS == 0:
            _give_way()
    return board[_STATUS]


@kernel
def _help(board: ndarray, idle_looks: int) -> None:
    looks = 0
    while looks < idle_looks:
        spins = 0
        while spins < _SPINS:
            spins += 1
            if atomic_load(_at(board, _UNCLAIMED)) > 0:
                _work(board)
                spins = 0
        _give_way()
        looks = 0 if atomic_load(_at(board, _IS_BUSY)) else looks + 1


@subkernel
def _work(board: ndarray) -> None:
    while atomic_load(_at(board, _UNCLAIMED)) > 0:
        index = atomic_decrement(_at(board, _UNCLAIMED))
        if index >= 0:  # Otherwise another thread took the last one first.
            status = run(atomic_load(board[_TASKS] + 8 * index), board[_NUMBER])
            if status:
                atomic_store(_at(board, _STATUS), status)
            atomic_decrement(_at(board, _UNFINISHED))


@subkernel
def _at(board: ndarray, place: int) -> int:
    return address_of(board) + 8 * place
