"""What a backend gives the pool: a way to start a `Host` somewhere, call it, and end it."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

# Left alone, glibc hands each large tensor back to the system, and a tenth of the time goes to page faults.
WORKER_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**30)}


class Lost(Exception):
    """A worker will never answer. The message completes "Worker 3 ..."."""


class Link(Protocol):
    """One worker, with at most one call under way."""

    def send(self, method: str, arguments: tuple[Any, ...]) -> None:
        """Start a call without waiting. If the worker has died, it is `receive` that raises."""

    def receive(self) -> Any:
        """The answer, once `Backend.wait` has named this link. Raises `Lost`."""

    def kill(self) -> None: ...


L = TypeVar("L", bound=Link)


class Backend(Protocol[L]):
    def launch(self, is_replacement: bool) -> L: ...

    def wait(self, links: Sequence[L], seconds: float) -> list[L]:
        """Wait up to `seconds` for a link to answer or die, and return those that have."""

    def close(self, links: Sequence[L], seconds: float) -> None:
        """Give each worker that long to close its envs, and then end it."""
