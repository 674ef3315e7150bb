"""Drawing rows in proportion to their priorities (Schaul et al. 2016)."""

import numpy as np
from numpy import ndarray

_BRANCHES = 32  # A wide, shallow tree needs few NumPy calls.


class SumTree:
    """Each sum is worked out afresh from its children, so rounding errors never build up."""

    def __init__(self, size: int) -> None:
        self._levels: list[ndarray] = []
        while size > 1 or not self._levels:
            size = -(-size // _BRANCHES)
            self._levels.append(np.zeros((size, _BRANCHES)))
        self.leaves = self._levels[0].reshape(-1)

    def set(self, rows: ndarray, priorities: ndarray | float) -> None:
        self.leaves[rows] = priorities
        for children, parents in zip(self._levels, self._levels[1:], strict=False):
            rows = rows // _BRANCHES
            parents.reshape(-1)[rows] = children[rows].sum(axis=1)

    def set_all(self, priorities: ndarray) -> None:
        self.leaves[: len(priorities)] = priorities
        self.set(np.arange(0, len(self.leaves), _BRANCHES), self.leaves[::_BRANCHES].copy())

    def draw(self, rng: np.random.Generator, count: int) -> ndarray:
        """A fresh draw at each level can never be rounded onto a row of priority 0."""
        rows = np.zeros(count, np.int64)
        for level in reversed(self._levels):
            sums = level[rows].cumsum(axis=1)
            rows = rows * _BRANCHES + (sums < (1 - rng.random((count, 1))) * sums[:, -1:]).sum(axis=1)
        return rows
