"""The kernels behind the optimiser and target networks, each a pass or two over memory."""

import math

import numpy as np
from numpy import float32, ndarray

from corral.fused.jit import kernel

# The moments of a dead ReLU unit decay to denormal numbers, on which a CPU is a hundred times slower.
_NEGLIGIBLE = float32(1e-30)


@kernel
def clipped_step(
    state: ndarray, count: int, lr: float, beta1: float, beta2: float, epsilon: float, max_norm: float
) -> float:
    """Return the gradient's norm, and take step number `count` if that is finite.

    The rows of `state` are the parameters, their gradients, and Adam's two moments.
    """
    parameters, gradients, means, squares = state[0], state[1], state[2], state[3]
    norm = math.sqrt(np.dot(gradients, gradients))
    if not math.isfinite(norm):
        return norm
    shrink = float32(min(max_norm / (norm + 1e-6), 1.0))
    correction = math.sqrt(1 - beta2 ** float(count))
    size, floor = float32(lr * correction / (1 - beta1 ** float(count))), float32(epsilon * correction)
    for i in range(len(parameters)):
        gradient = gradients[i] * shrink
        mean = float32(beta1) * means[i] + float32(1 - beta1) * gradient
        square = float32(beta2) * squares[i] + float32(1 - beta2) * gradient * gradient
        means[i] = mean if abs(mean) > _NEGLIGIBLE else float32(0)
        squares[i] = square if square > _NEGLIGIBLE else float32(0)
        parameters[i] -= size * mean / (np.sqrt(square) + floor)
    return norm


@kernel
def move_towards(target: ndarray, parameters: ndarray, tau: float) -> None:
    for i in range(len(target)):
        target[i] = float32(1 - tau) * target[i] + float32(tau) * parameters[i]
