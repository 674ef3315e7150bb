"""Many slow calls at once, sync or async, from ordinary code."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from functools import cache, partial
from typing import Any, TypeVar

Result = TypeVar("Result")


@cache
def event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since a function's clients and locks belong to the loop that first used them."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def run_all(jobs: Iterable[Awaitable[Result]]) -> list[Result]:
    """Their results in order. The first to raise cancels the others."""

    async def together() -> list[Result]:
        tasks = [asyncio.ensure_future(job) for job in jobs]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    results = asyncio.run_coroutine_threadsafe(together(), event_loop())
    try:
        return results.result()
    finally:
        results.cancel()


class Caller:
    """Makes a bounded number of calls at a time, each within a time limit."""

    def __init__(self, concurrency: int, timeout_seconds: float) -> None:
        self._slots = asyncio.Semaphore(concurrency)
        self._timeout = timeout_seconds

    async def call(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        async with self._slots:
            task = asyncio.ensure_future(_outcome(partial(function, *arguments, **options)))
            try:  # Not wait_for, which would wait on for a function that ignores being cancelled.
                done, _ = await asyncio.wait([task], timeout=self._timeout)
            finally:
                task.cancel()
        if not done:
            raise TimeoutError(f"no answer within {self._timeout:g} seconds")
        return task.result()


async def _outcome(call: Callable[[], Any]) -> Any:
    returned: Future[tuple[Any, BaseException | None]] = Future()
    returned.set_running_or_notify_cancel()

    def run() -> None:
        try:
            returned.set_result((call(), None))
        except BaseException as error:
            returned.set_result((None, error))

    # A thread cannot be stopped. As a daemon, one that hangs does not keep the process from ending.
    threading.Thread(target=run, daemon=True).start()
    try:
        result, error = await asyncio.wrap_future(returned)
        if error:
            raise error
        return await result if inspect.isawaitable(result) else result
    except SystemExit as error:  # It would end the loop.
        raise RuntimeError("sys.exit was called") from error
