"""The tasks behind the optimiser and target networks, each a pass or two over memory."""

import math

import numpy as np
from numpy import float32, ndarray

from corral.fused.tasks import task

BETA1, BETA2 = 0.9, 0.999
# An optimiser's numbers: its steps so far, its settings, and the latest gradient's norm before clipping.
COUNT, LR, EPSILON, MAX_NORM, NORM = range(5)

# The moments of a dead ReLU unit decay to denormal numbers, on which a CPU is a hundred times slower.
_NEGLIGIBLE = float32(1e-30)


@task
def clipped_step(_: int, state: ndarray, numbers: ndarray) -> int:
    """Step, if the norm is finite. The rows of `state` are the parameters, gradients and two moments."""
    parameters, gradients, means, squares = state[0], state[1], state[2], state[3]
    total = float32(0)
    for i in range(len(gradients)):
        total += gradients[i] * gradients[i]
    numbers[NORM] = norm = math.sqrt(total)
    if not math.isfinite(norm):
        return 0
    numbers[COUNT] += 1
    shrink = float32(min(numbers[MAX_NORM] / (norm + 1e-6), 1.0))
    correction = math.sqrt(1 - BETA2 ** numbers[COUNT])
    size = float32(numbers[LR] * correction / (1 - BETA1 ** numbers[COUNT]))
    floor = float32(numbers[EPSILON] * correction)
    for i in range(len(parameters)):
        gradient = gradients[i] * shrink
        mean = float32(BETA1) * means[i] + float32(1 - BETA1) * gradient
        square = float32(BETA2) * squares[i] + float32(1 - BETA2) * gradient * gradient
        means[i] = mean if abs(mean) > _NEGLIGIBLE else float32(0)
        squares[i] = square if square > _NEGLIGIBLE else float32(0)
        parameters[i] -= size * mean / (np.sqrt(square) + floor)
    return 0


@task
def blend(_: int, target: ndarray, kept: float, source: ndarray, taken: float) -> int:
    """target = kept * target + taken * source. With nothing kept, not even a NaN stays."""
    for i in range(len(target)):
        own = float32(kept) * target[i] if kept else float32(0)
        target[i] = own + float32(taken) * source[i] if taken else own
    return 0
