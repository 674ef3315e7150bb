"""Compiled envs, as the loops that collect from them see them."""

from typing import NamedTuple

from numpy import ndarray

from corral.fused.tasks import Task

# The first columns of `EnvTable.outcomes`.
REWARD, TERMINATED, ENDED = range(3)

FAILED = 1
"""What a loop gives if an env has failed, in whatever way."""


class EnvTable(NamedTuple):
    """A row for each env, in contiguous arrays that stay in place for as long as the envs live."""

    step: Task
    """Steps the env of that number with its row of `actions`, and resets it if its episode ends.

    It gives 0 unless the env failed. Different envs may step on different threads at once.
    """
    actions: ndarray
    """Floats, as the policy gives them. The step scales and clips them."""
    observations: ndarray
    """What to act on next."""
    masks: ndarray
    outcomes: ndarray
    """Of the latest step, in float64. Further columns sum up the episode, if it has ended.

    Rows are whole cache lines, or threads would slow each other down.
    """
    next_observations: ndarray
    """What the action led to, before any reset."""
    next_masks: ndarray
