"""Drawing rows in proportion to their priorities (Schaul et al. 2016)."""

from itertools import accumulate

import numpy as np
from numpy import ndarray

from corral.control.replay import kernels
from corral.control.replay.kernels import BRANCHES, Tree

NO_TREE = Tree(np.zeros(0), np.zeros(0, np.int64), np.ones(1))


class SumTree:
    """Each sum is worked out afresh from its children, so rounding errors never build up."""

    def __init__(self, size: int) -> None:
        widths: list[int] = []
        while size > 1 or not widths:
            size = -(-size // BRANCHES)
            widths.append(size * BRANCHES)
        *starts, total = accumulate(widths, initial=0)
        self.tree = Tree(np.zeros(total), np.array(starts), np.ones(1))
        self.leaves = self.tree.sums[: widths[0]]

    def set(self, rows: ndarray, priorities: ndarray | float) -> None:
        kernels.set_priorities(self.tree, rows, np.full(len(rows), priorities, np.float64))
