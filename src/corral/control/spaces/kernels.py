"""Loops for the normalisers. NumPy is slow on long, narrow arrays.

Only training imports this file, so that a saved policy loads and acts without Numba.
"""

import numpy as np
from numpy import ndarray

from corral.fused.jit import Function, cached, digest_of


def exact_kernel(function: Function) -> Function:
    """It rounds as NumPy does. With fast maths, an entry that never varies could get a variance above 0."""
    return cached(function, digest_of(function), fastmath=False)


@exact_kernel
def find_moments(rows: ndarray, valid: ndarray, mean: ndarray, variance: ndarray) -> int:
    """Fill `mean` and `variance`, which start as zeros, from the `valid` rows. Returns how many those are."""
    count, width = 0, rows.shape[1]
    for row in range(len(rows)):
        if valid[row]:
            count += 1
            for entry in range(width):
                mean[entry] += rows[row, entry]
    for entry in range(width):
        mean[entry] /= max(count, 1)
    for row in range(len(rows)):
        if valid[row]:
            for entry in range(width):
                deviation = rows[row, entry] - mean[entry]
                variance[entry] += deviation * deviation
    for entry in range(width):
        variance[entry] /= max(count, 1)
    return count


@exact_kernel
def normalize(rows: ndarray, shift: ndarray, scale: ndarray, limit: np.float32, results: ndarray) -> None:
    for row in range(len(rows)):
        for entry in range(rows.shape[1]):
            value = (rows[row, entry] - shift[entry]) * scale[entry]
            results[row, entry] = limit if value > limit else -limit if value < -limit else value


@exact_kernel
def discounted_sums(rewards: ndarray, ended: ndarray, gamma: float, carried: ndarray, sums: ndarray) -> None:
    """Fill `sums` with each episode's discounted rewards so far. `carried` links a rollout to the next."""
    for t in range(len(rewards)):
        for env in range(len(carried)):
            sums[t, env] = carried[env] + rewards[t, env]
            carried[env] = 0.0 if ended[t, env] else sums[t, env] * gamma


def load() -> None:
    """Call each kernel on no rows, so that compiling is not counted as training time."""
    singles, doubles, flags = np.zeros((1, 0), np.float32), np.zeros((1, 0)), np.zeros((1, 0), bool)
    for rows in singles, doubles:
        find_moments(rows[:0], flags[0], doubles[0], doubles[0])
    normalize(singles, singles[0], singles[0], np.float32(1), singles)
    discounted_sums(doubles, flags, 1.0, doubles[0], doubles)
