"""DQN for the fused engine: acting, its targets, and the slopes of `DQN.loss` at the network's outputs."""

import numpy as np
from numpy import float32, ndarray

from corral.fused import mlp
from corral.fused.jit import kernel

METRICS = ("value_loss", "loss", "q")


@kernel
def best_actions(
    parameters: ndarray, layers: ndarray, relu: bool, dueling: bool, observations: ndarray, masks: ndarray
) -> ndarray:
    return _best(mlp.forward(parameters, layers, relu, observations)[-1], dueling, masks)


@kernel
def _best(outputs: ndarray, dueling: bool, masks: ndarray) -> ndarray:
    """The legal action of the highest value. Dueling adds the same to every action, so it can be left out."""
    best = np.zeros((len(outputs), 1), float32)
    for row in range(len(outputs)):
        highest = -np.inf
        for action in range(outputs.shape[1] - dueling):
            if outputs[row, action] > highest and (masks.shape[1] == 0 or masks[row, action]):
                best[row, 0], highest = action, outputs[row, action]
    return best


@kernel
def gradient(
    network: tuple[ndarray, ...],
    layers: ndarray,
    relu: bool,
    dueling: bool,
    batch: tuple[ndarray, ...],
    double: bool,
) -> tuple[tuple[float, ...], ndarray]:
    """Write the gradient of the mean loss into the network. Gives `METRICS`, and the errors."""
    observations, _, actions, rewards, discounts, next_observations, next_masks, weights = batch
    parameters, gradients, target = network
    later = mlp.forward(target, layers, relu, next_observations)[-1]
    choosing = mlp.forward(parameters, layers, relu, next_observations)[-1] if double else later
    next_actions = _best(choosing, dueling, next_masks)
    activations = mlp.forward(parameters, layers, relu, observations)
    outputs = activations[-1]
    upstream, errors = np.zeros(outputs.shape, float32), np.empty(len(outputs), float32)
    share, options, loss, total = 1 / max(len(outputs), 1), outputs.shape[1] - dueling, 0.0, 0.0
    for row in range(len(outputs)):
        action = int(actions[row, 0])
        value = _value(outputs, row, action, dueling)
        error = value - rewards[row] - discounts[row] * _value(later, row, int(next_actions[row, 0]), dueling)
        errors[row] = error
        loss += weights[row] * (abs(error) - 0.5 if abs(error) > 1 else 0.5 * error * error)
        total += value
        slope = share * weights[row] * min(max(error, -1.0), 1.0)
        if dueling:
            upstream[row, :options] = -slope / options
            upstream[row, options] = slope
        upstream[row, action] += slope
    mlp.backward(parameters, gradients, layers, relu, activations, upstream)
    return (share * loss, share * loss, share * total), errors


@kernel
def _value(outputs: ndarray, row: int, action: int, dueling: bool) -> float:
    if not dueling:
        return outputs[row, action]
    options, total = outputs.shape[1] - 1, float32(0)
    for option in range(options):
        total += outputs[row, option]
    return outputs[row, action] + outputs[row, options] - total / float32(options)
