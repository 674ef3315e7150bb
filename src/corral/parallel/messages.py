"""What a trainer's process tells the pool during a job. It waits for the answer to each."""

from typing import NamedTuple


class Started(NamedTuple):
    """The answer is the number of threads that its kernels may use."""

    cores: int | None
    """How many the run keeps busy. None if it wants the machine, or a GPU, to itself."""


class Evaluated(NamedTuple):
    """The answer is whether to end the run."""

    steps: int
    score: float
    is_last: bool
    """Whether a stop rule ends the run here in any case."""
