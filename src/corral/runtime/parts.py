"""What an algorithm is built from."""

import time
import weakref
from collections.abc import Callable
from typing import Any

from corral.core.protocols import State


class Part:
    """An object that an algorithm holds as an attribute, and then saves, restores and closes."""

    def state_dict(self) -> State:
        """This part's entries in the algorithm's state."""
        return {}

    def load_state_dict(self, state: State) -> None:
        """`state` is the whole algorithm's."""

    def take_from_init(self, training: Callable[[], State]) -> None:
        """`training` reads the state of the run that `init_from` names."""

    def close(self) -> None:
        """Release envs and workers."""


class AlgorithmPart(Part):
    """A part that uses its algorithm's counters, and follows its config even if that is replaced."""

    def __init__(self, algorithm: Any) -> None:
        self._algorithm = algorithm
        self._clock = Stopwatch()

    @property
    def config(self) -> Any:
        return self._algorithm.config


class WeakAlgorithmPart(AlgorithmPart):
    """For a large model, which a cycle of references would keep in memory after its run has finished."""

    def __init__(self, algorithm: Any) -> None:
        super().__init__(weakref.proxy(algorithm))


class Stopwatch:
    """Adds up the time spent inside its `with` blocks."""

    seconds = 0.0

    def __enter__(self) -> None:
        self._started = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.seconds += time.perf_counter() - self._started

    def lap(self) -> float:
        """The seconds since the last lap."""
        seconds, self.seconds = self.seconds, 0.0
        return seconds


def parts_of(algorithm: object, kind: type[Part] = Part) -> list[Any]:
    """Those among the algorithm's attributes, or in a list or a dict there, oldest first."""
    found: list[Any] = []
    for value in vars(algorithm).values():
        found += value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
    return list(dict.fromkeys(value for value in found if isinstance(value, kind)))
