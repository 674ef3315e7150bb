"""The kernels behind `functional.distributions`, with their gradients.

`sizes` holds the options of each categorical choice, and is empty for a Gaussian.
`masks` is [batch, outputs], or [batch, 0] when every action is legal.
"""

import math

import numpy as np
from numpy import float32, ndarray

from corral.fused.jit import kernel

_HALF_LOG_TAU = 0.5 * math.log(math.tau)


@kernel
def normalize(outputs: ndarray, sizes: ndarray, masks: ndarray) -> None:
    """Turn logits into log-probabilities in place, as the other kernels expect. Means stay as they are."""
    for row in range(len(outputs)):
        for option in range(masks.shape[1]):
            if not masks[row, option]:
                outputs[row, option] = -np.inf
        start = 0
        for size in sizes:
            largest, total = outputs[row, start], float32(0)
            for option in range(start + 1, start + size):
                largest = max(largest, outputs[row, option])
            for option in range(start, start + size):
                outputs[row, option] -= largest
                total += np.exp(outputs[row, option])
            log_total = np.log(total)
            for option in range(start, start + size):
                outputs[row, option] -= log_total
            start += size


@kernel
def sample(outputs: ndarray, sizes: ndarray, log_std: ndarray, noise: ndarray) -> ndarray:
    actions = np.empty((len(outputs), len(sizes) + len(log_std)), float32)
    for row in range(len(outputs)):
        for column in range(len(log_std)):
            actions[row, column] = outputs[row, column] + np.exp(log_std[column]) * noise[row, column]
        start = 0
        for choice in range(len(sizes)):
            best = start
            for option in range(start + 1, start + sizes[choice]):
                if outputs[row, option] + noise[row, option] > outputs[row, best] + noise[row, best]:
                    best = option
            actions[row, choice] = best - start
            start += sizes[choice]
    return actions


@kernel
def log_probs_and_entropies(
    outputs: ndarray, sizes: ndarray, log_std: ndarray, actions: ndarray
) -> tuple[ndarray, ndarray]:
    log_probs, entropies = np.empty(len(outputs), float32), np.empty(len(outputs), float32)
    inverse_std = _inverse_std(log_std)
    for row in range(len(outputs)):
        log_prob = entropy = 0.0
        for column in range(len(log_std)):
            score = (actions[row, column] - outputs[row, column]) * inverse_std[column]
            log_prob -= 0.5 * score * score + log_std[column] + _HALF_LOG_TAU
            entropy += 0.5 + log_std[column] + _HALF_LOG_TAU
        start = 0
        for choice in range(len(sizes)):
            log_prob += outputs[row, start + int(actions[row, choice])]
            entropy += _entropy(outputs, row, start, sizes[choice])
            start += sizes[choice]
        log_probs[row], entropies[row] = log_prob, entropy
    return log_probs, entropies


@kernel
def backward(
    outputs: ndarray,
    sizes: ndarray,
    log_std: ndarray,
    actions: ndarray,
    by_log_prob: ndarray,
    by_entropy: float,
    log_std_gradient: ndarray,
) -> ndarray:
    """The loss's gradient at the outputs, from that at each row's log-probability and entropy."""
    gradient = np.zeros(outputs.shape, float32)
    inverse_std = _inverse_std(log_std)
    log_std_gradient[:] = by_entropy * len(outputs)
    for row in range(len(outputs)):
        upstream = by_log_prob[row]
        for column in range(len(log_std)):
            score = (actions[row, column] - outputs[row, column]) * inverse_std[column]
            gradient[row, column] = upstream * score * inverse_std[column]
            log_std_gradient[column] += upstream * (score * score - 1)
        start = 0
        for choice in range(len(sizes)):
            entropy = _entropy(outputs, row, start, sizes[choice]) if by_entropy else 0.0
            for option in range(start, start + sizes[choice]):
                log_prob = outputs[row, option]
                if log_prob != -np.inf:
                    gradient[row, option] = -np.exp(log_prob) * (upstream + by_entropy * (log_prob + entropy))
            gradient[row, start + int(actions[row, choice])] += upstream
            start += sizes[choice]
    return gradient


@kernel
def _entropy(log_probs: ndarray, row: int, start: int, size: int) -> float:
    entropy = 0.0
    for option in range(start, start + size):
        if log_probs[row, option] != -np.inf:
            entropy -= np.exp(log_probs[row, option]) * log_probs[row, option]
    return entropy


@kernel
def _inverse_std(log_std: ndarray) -> ndarray:
    inverse = np.empty(len(log_std), float32)
    for column in range(len(log_std)):
        inverse[column] = np.exp(-log_std[column])
    return inverse
