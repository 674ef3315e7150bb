"""One agent's part of an update in the fused engine: the slopes of `MADDPG.loss` at the networks' outputs.

Gradients are added, because agents may share a network. `shares` is each row's weight in a mean of the loss.
"""

import numpy as np
from numpy import float32, ndarray

from corral.fused import mlp
from corral.fused.jit import kernel


@kernel
def target_actions(
    parameters: ndarray, layers: ndarray, relu: bool, observations: ndarray, choice: tuple[ndarray, ...]
) -> ndarray:
    """`choice` is the sizes of the agent's choices, its masks, and the noise to add."""
    return _actions(mlp.forward(parameters, layers, relu, observations)[-1], choice, 1.0)[0]


@kernel
def values(parameters: ndarray, layers: ndarray, relu: bool, inputs: ndarray) -> ndarray:
    return mlp.forward(parameters, layers, relu, inputs)[-1][:, 0]


@kernel
def critic_gradient(
    critic: tuple[ndarray, ...], relu: bool, inputs: ndarray, targets: ndarray, shares: ndarray
) -> ndarray:
    """`critic` is its parameters, gradients and layers. Gives each row's value."""
    parameters, gradients, layers = critic
    activations = mlp.forward(parameters, layers, relu, inputs)
    upstream = np.empty((len(inputs), 1), float32)
    for row in range(len(inputs)):
        upstream[row, 0] = 2 * shares[row] * (activations[-1][row, 0] - targets[row])
    _add_gradient(parameters, gradients, layers, relu, activations, upstream)
    return activations[-1][:, 0]


@kernel
def actor_gradient(
    actor: tuple[ndarray, ...],
    critic: tuple[ndarray, ...],
    relu: bool,
    rows: tuple[ndarray, ...],
    action_at: int,
    choice: tuple[ndarray, ...],
    settings: tuple[float, float],
) -> tuple[float, float]:
    """Gives the actor's and the penalty's losses. Its fresh action goes into `inputs`, from `action_at`."""
    (parameters, gradients, layers), (weights, _, critic_layers) = actor, critic
    (observations, inputs, shares), (temperature, penalty), sizes = rows, settings, choice[0]
    activations = mlp.forward(parameters, layers, relu, observations)
    outputs, width = activations[-1], activations[-1].shape[1]
    actions, soft = _actions(outputs, choice, temperature)
    upstream = np.empty((len(inputs), 1), float32)
    for row in range(len(inputs)):
        upstream[row, 0] = -shares[row]
        for column in range(width):
            inputs[row, action_at + column] = actions[row, column]
    valued = mlp.forward(weights, critic_layers, relu, inputs)
    by_input = mlp.backward_to_inputs(weights, critic_layers, relu, valued, upstream)

    slopes, loss, squares = np.empty(outputs.shape, float32), 0.0, 0.0
    for row in range(len(inputs)):
        start = 0
        for size in sizes:
            mean = 0.0
            for column in range(start, start + size):
                mean += soft[row, column] * by_input[row, action_at + column]
            for column in range(start, start + size):
                slopes[row, column] = (
                    soft[row, column] * (by_input[row, action_at + column] - mean) / temperature
                )
            start += size
        for column in range(width):
            if not len(sizes):
                slopes[row, column] = by_input[row, action_at + column] * (1 - actions[row, column] ** 2)
            slopes[row, column] += 2 * penalty * shares[row] * outputs[row, column] / width
            squares += shares[row] * outputs[row, column] ** 2 / width
        loss -= shares[row] * valued[-1][row, 0]
    _add_gradient(parameters, gradients, layers, relu, activations, slopes)
    return loss, penalty * squares


@kernel
def _actions(outputs: ndarray, choice: tuple[ndarray, ...], temperature: float) -> tuple[ndarray, ndarray]:
    """As `MADDPG._actions`, and the Gumbel-softmax of each choice."""
    sizes, legal, noise = choice
    actions, soft = np.zeros(outputs.shape, float32), np.zeros(outputs.shape, float32)
    for row in range(len(outputs)):
        for column in range(0 if len(sizes) else outputs.shape[1]):
            actions[row, column] = min(max(mlp.tanh(outputs[row, column]) + noise[row, column], -1.0), 1.0)
        start = 0
        for size in sizes:
            best, total = start, 0.0
            for column in range(start, start + size):
                is_legal = not legal.shape[1] or legal[row, column]
                soft[row, column] = outputs[row, column] + noise[row, column] if is_legal else -np.inf
                best = column if soft[row, column] > soft[row, best] else best
            highest, actions[row, best] = soft[row, best], 1.0
            for column in range(start, start + size):
                soft[row, column] = np.exp((soft[row, column] - highest) / temperature)
                total += soft[row, column]
            for column in range(start, start + size):
                soft[row, column] /= total
            start += size
    return actions, soft


@kernel
def _add_gradient(
    parameters: ndarray,
    gradients: ndarray,
    layers: ndarray,
    relu: bool,
    activations: list[ndarray],
    upstream: ndarray,
) -> None:
    own = np.empty(len(gradients), float32)
    mlp.backward(parameters, own, layers, relu, activations, upstream)
    for layer in layers:
        for start, size in ((layer[0], layer[2] * layer[3]), (layer[1], layer[3])):
            for index in range(start, start + size):
                gradients[index] += own[index]
