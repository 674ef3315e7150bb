"""The kernels behind `functional.distributions`, with their gradients, for one lane at a time.

A `mask` and an `action` are rows of a batch. A mask is empty when every action is legal.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import float32, ndarray

from corral.fused.jit import subkernel

_HALF_LOG_TAU = 0.5 * math.log(math.tau)


class Head(NamedTuple):
    """The end of an actor's pass: the means of a Gaussian, and then logits. Either may be missing."""

    outputs: ndarray
    by_outputs: ndarray
    """From `normalize` until `backward`, it holds the probability of each option."""
    sizes: ndarray
    """The options of each categorical choice."""
    log_std: ndarray
    log_std_gradient: ndarray
    std: ndarray


@subkernel
def refresh(head: Head) -> None:
    """Follow a change of `log_std`."""
    for column in range(len(head.std)):
        head.std[column] = np.exp(head.log_std[column])


@subkernel
def normalize(head: Head, lane: int, mask: ndarray) -> None:
    """Turn logits into log-probabilities in place, as the other kernels expect. Means stay as they are."""
    outputs, probabilities = head.outputs, head.by_outputs
    for option in range(len(mask)):
        if not mask[option]:
            outputs[len(head.std) + option, lane] = -np.inf
    start = len(head.std)
    for size in head.sizes:
        largest, total = outputs[start, lane], float32(0)
        for option in range(start + 1, start + size):
            largest = outputs[option, lane] if outputs[option, lane] > largest else largest
        for option in range(start, start + size):
            outputs[option, lane] -= largest
            probabilities[option, lane] = np.exp(outputs[option, lane])
            total += probabilities[option, lane]
        log_total = np.log(total)
        for option in range(start, start + size):
            outputs[option, lane] -= log_total
            probabilities[option, lane] /= total
        start += size


@subkernel
def sample(head: Head, lane: int, noise: ndarray, action: ndarray) -> None:
    outputs = head.outputs
    for column in range(len(head.std)):
        action[column] = outputs[column, lane] + head.std[column] * noise[column]
    start = len(head.std)
    for choice in range(len(head.sizes)):
        best = start
        for option in range(start + 1, start + head.sizes[choice]):
            if outputs[option, lane] + noise[option] > outputs[best, lane] + noise[best]:
                best = option
        action[len(head.std) + choice] = best - start
        start += head.sizes[choice]


@subkernel
def log_prob(head: Head, lane: int, action: ndarray) -> float32:
    total = 0.0
    for column in range(len(head.std)):
        score = (action[column] - head.outputs[column, lane]) / head.std[column]
        total -= 0.5 * score * score + head.log_std[column] + _HALF_LOG_TAU
    start = len(head.std)
    for choice in range(len(head.sizes)):
        total += head.outputs[start + int(action[len(head.std) + choice]), lane]
        start += head.sizes[choice]
    return float32(total)


@subkernel
def backward(head: Head, lane: int, action: ndarray, by_log_prob: float, by_entropy: float) -> float:
    """Pass the gradients at the log-probability and the entropy on to the outputs. Gives the entropy."""
    outputs, by_outputs, total_entropy = head.outputs, head.by_outputs, 0.0
    for column in range(len(head.std)):
        score = (action[column] - outputs[column, lane]) / head.std[column]
        by_outputs[column, lane] = by_log_prob * score / head.std[column]
        head.log_std_gradient[column] += by_log_prob * (score * score - 1) + by_entropy
        total_entropy += 0.5 + head.log_std[column] + _HALF_LOG_TAU
    start = len(head.std)
    for choice in range(len(head.sizes)):
        end, entropy = start + head.sizes[choice], 0.0
        for option in range(start, end):
            if outputs[option, lane] != -np.inf:
                entropy -= by_outputs[option, lane] * outputs[option, lane]
        for option in range(start, end):
            if outputs[option, lane] != -np.inf:
                by_outputs[option, lane] *= -by_log_prob - by_entropy * (outputs[option, lane] + entropy)
        by_outputs[start + int(action[len(head.std) + choice]), lane] += by_log_prob
        total_entropy += entropy
        start = end
    return total_entropy
