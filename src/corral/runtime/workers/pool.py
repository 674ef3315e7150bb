"""Calling workers, and replacing those that die or hang."""

import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import cloudpickle

from corral.core import references
from corral.core.config import WorkersConfig
from corral.core.errors import CorralError, InputError, describe, require_extra
from corral.core.log import log
from corral.core.protocols import Metrics
from corral.runtime.workers.host import START, Failure
from corral.runtime.workers.links import Backend, Lost
from corral.runtime.workers.sources import Sources

_SECONDS_TO_START = 120  # On top of the timeout, to import torch and compile on a busy machine.
_SECONDS_TO_CLOSE = 3
_SECONDS_TO_FETCH = 5


class Workers:
    """Each holds what `build(settings, worker, restarts)` returns, and runs one of its methods at a time."""

    def __init__(self, config: WorkersConfig, build: Callable[..., Any], settings: Mapping[str, Any]) -> None:
        self._config = config
        settings = {key: _resolve_if_in_script(value) for key, value in settings.items()}
        self._sources = Sources.gather(settings.values())
        try:
            self._pickled_build = cloudpickle.dumps((build, settings))
        except Exception as error:
            raise InputError(
                f"The run's code cannot be sent to workers ({describe(error)}). Define the env, the network "
                "and the algorithm at the top level of a file."
            ) from error
        self._backend = _open_backend(config)
        self._links: dict[int, Any] = {}
        self._restarts = [0] * config.count
        self._deadlines: dict[int, float] = {}
        """For each busy worker, when its call times out. The oldest call comes first."""
        self._starting: set[int] = set()
        self._first_calls: dict[str, tuple[str, tuple[Any, ...]]] = {}
        log.info(f"Starting {config.count} {config.backend} {'workers' if config.count > 1 else 'worker'}")
        try:
            for worker in range(config.count):
                self._launch(worker)
            self.drain()
        except BaseException:
            self.close()
            raise

    def idle(self) -> list[int]:
        return [worker for worker in self._links if worker not in self._deadlines]

    def submit(self, worker: int, method: str, *arguments: Any) -> None:
        """Start a call on an idle worker."""
        self._links[worker].send(method, arguments)
        self._deadlines[worker] = time.monotonic() + self._config.timeout_seconds

    def next_done(self) -> tuple[int, Any]:
        """The next worker to fall idle, and its result: None if it was replaced, and the call was lost."""
        timeout = self._config.timeout_seconds
        while True:
            earliest = min(self._deadlines, key=self._deadlines.__getitem__)
            seconds_left = self._deadlines[earliest] - time.monotonic()
            if seconds_left > 0:
                ready = self._backend.wait([self._links[w] for w in self._deadlines], seconds_left)
            else:  # Its answer may have been waiting, perhaps on another node, while the run was busy.
                ready = self._backend.wait([self._links[earliest]], min(timeout, _SECONDS_TO_FETCH))
            if ready:
                worker = next(worker for worker in self._deadlines if self._links[worker] in ready)
                try:
                    return worker, self._receive(worker)
                except Lost as loss:
                    self._replace(worker, str(loss))
            elif seconds_left <= 0:
                no_answer = f"gave no answer within workers.timeout_seconds={timeout:g}"
                self._replace(earliest, "did not start in time" if earliest in self._starting else no_answer)

    def map(self, method: str, *arguments: Any) -> list[Any]:
        """Make the same call on every worker, and again on one that had to be replaced."""
        self.drain()
        results: dict[int, Any] = {}
        asked_at = list(self._restarts)
        while len(results) < len(self._links):
            for worker in set(self.idle()) - results.keys():
                self.submit(worker, method, *arguments)
                asked_at[worker] = self._restarts[worker]
            worker, result = self.next_done()
            if self._restarts[worker] == asked_at[worker]:
                results[worker] = result
        return [results[worker] for worker in self._links]

    def map_and_keep(self, key: str, method: str, *arguments: Any) -> None:
        """As `map`. A replacement also starts with the latest such call of each `key`."""
        self.map(method, *arguments)
        self._first_calls[key] = method, arguments

    def drain(self) -> None:
        """Wait for the calls under way, and drop their results."""
        while self._deadlines:
            self.next_done()

    def metrics(self) -> Metrics:
        return {"worker_restarts": sum(self._restarts)}

    def close(self) -> None:
        links, self._links = list(self._links.values()), {}
        self._backend.close(links, _SECONDS_TO_CLOSE)

    def _launch(self, worker: int) -> None:
        self._links[worker] = self._backend.launch(is_replacement=self._restarts[worker] > 0)
        calls = list(self._first_calls.values())
        self.submit(worker, START, self._sources, self._pickled_build, worker, self._restarts[worker], calls)
        self._deadlines[worker] += _SECONDS_TO_START
        self._starting.add(worker)

    def _receive(self, worker: int) -> Any:
        del self._deadlines[worker]
        self._starting.discard(worker)
        result = self._links[worker].receive()
        if isinstance(result, Failure):
            raise result.kind(f"In worker {worker}: {result.text}")
        return result

    def _replace(self, worker: int, cause: str) -> None:
        self._deadlines.pop(worker, None)
        self._links[worker].kill()
        limit = self._config.max_restarts
        if self._restarts[worker] >= limit:
            raise CorralError(
                f"Worker {worker} {cause}, and has used up workers.max_restarts={limit}. "
                f"To see the fault in this process, set {self._config.how_to_go_without()}."
            )
        self._restarts[worker] += 1
        log.warning(f"Worker {worker} {cause}. Replacing it ({self._restarts[worker]} of {limit} times).")
        self._launch(worker)


def _resolve_if_in_script(value: Any) -> Any:
    """Resolve a reference into the running script, to pickle it by value: an import would run it anew."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    is_in_script = script and isinstance(value, str) and references.file_of(value) == Path(script).resolve()
    return references.resolve(value, "workers") if is_in_script else value


def _open_backend(config: WorkersConfig) -> Backend[Any]:
    if config.backend == "ray":
        require_extra("ray", "workers.backend=ray")
        from corral.runtime.workers.cluster import RayBackend

        return RayBackend(config.address, config.count)
    from corral.runtime.workers.processes import ProcessBackend

    return ProcessBackend()
