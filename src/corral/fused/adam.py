"""The tasks behind the optimiser and target networks, each a pass or two over memory."""

import math

import numpy as np
from numpy import float32, ndarray

from corral.fused.native import prefetch_to_write
from corral.fused.tasks import task

BETA1, BETA2 = 0.9, 0.999
# An optimiser's numbers: its steps so far, its settings, the latest gradient's norm before clipping, and what
# `plan` makes of those.
COUNT, LR, EPSILON, MAX_NORM, NORM, _SHRINK, _SIZE, _FLOOR = range(8)
NUMBERS = 8

# The moments of a dead ReLU unit decay to denormal numbers, on which a CPU is a hundred times slower.
_NEGLIGIBLE = float32(1e-30)


@task
def measure(_: int, gradients: ndarray, square: ndarray) -> int:
    """Write the square of the norm of a piece of the gradient."""
    total = float32(0)
    for i in range(len(gradients)):
        total += gradients[i] * gradients[i]
    square[0] = total
    return 0


@task
def plan(_: int, squares: ndarray, numbers: ndarray) -> int:
    """Count a step and work out its size, if the norm is finite. `squares` has a row for each piece."""
    total = 0.0
    for piece in range(len(squares)):
        total += squares[piece, 0]
    numbers[NORM] = norm = math.sqrt(total)
    if math.isfinite(norm):
        numbers[COUNT] += 1
        correction = math.sqrt(1 - BETA2 ** numbers[COUNT])
        numbers[_SHRINK] = min(numbers[MAX_NORM] / (norm + 1e-6), 1.0)
        numbers[_SIZE] = numbers[LR] * correction / (1 - BETA1 ** numbers[COUNT])
        numbers[_FLOOR] = numbers[EPSILON] * correction
    return 0


@task
def step(
    _: int, parameters: ndarray, gradients: ndarray, means: ndarray, squares: ndarray, numbers: ndarray
) -> int:
    """Step a piece of the parameters as planned."""
    if not math.isfinite(numbers[NORM]):
        return 0
    shrink, size, floor = float32(numbers[_SHRINK]), float32(numbers[_SIZE]), float32(numbers[_FLOOR])
    prefetch_to_write(parameters)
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
