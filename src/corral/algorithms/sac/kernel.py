"""SAC for the fused engine: acting, its targets, and the slopes of `SAC.loss` at the networks' outputs."""

import math

import numpy as np
from numpy import float32, ndarray

from corral.fused import mlp
from corral.fused.jit import kernel

METRICS = ("value_loss", "policy_loss", "entropy_coef_loss", "loss", "q", "entropy")

_LOWEST_LOG_STD, _HIGHEST_LOG_STD = -20.0, 2.0
_CONSTANT = 0.5 * math.log(math.tau) + math.log(4)


@kernel
def act(
    actor: ndarray, layers: ndarray, relu: bool, observations: ndarray, noise: ndarray
) -> tuple[ndarray, ndarray]:
    """Sampled actions, and their log-probabilities."""
    return _squash(mlp.forward(actor, layers, relu, observations)[-1], noise)


@kernel
def critics_gradient(
    critics: tuple[ndarray, ...],
    relu: bool,
    batch: tuple[ndarray, ...],
    next_actions: ndarray,
    bonuses: ndarray,
) -> tuple[float, float, ndarray]:
    """Write the critics' gradient. Gives their loss, their mean value and each row's error.

    `critics` is their parameters, gradients, target parameters, and a table of layers for each twin.
    """
    parameters, gradients, target, twins = critics
    observations, _, actions, rewards, discounts, next_observations, _, weights = batch
    inputs, next_inputs = _beside(observations, actions), _beside(next_observations, next_actions)
    first = mlp.forward(target, twins[0], relu, next_inputs)[-1]
    second = mlp.forward(target, twins[1], relu, next_inputs)[-1]
    errors, share, loss, total = np.zeros(len(inputs), float32), 0.5 / max(len(inputs), 1), 0.0, 0.0
    for twin in range(2):
        activations = mlp.forward(parameters, twins[twin], relu, inputs)
        values, upstream = activations[-1], np.empty((len(inputs), 1), float32)
        for row in range(len(inputs)):
            later = min(first[row, 0], second[row, 0]) + bonuses[row]
            error = values[row, 0] - rewards[row] - discounts[row] * later
            upstream[row, 0] = 2 * share * weights[row] * error
            errors[row] += abs(error) / 2
            loss += weights[row] * error * error
            total += values[row, 0]
        mlp.backward(parameters, gradients, twins[twin], relu, activations, upstream)
    return share * loss, share * total, errors


@kernel
def actor_gradient(
    actor: tuple[ndarray, ...],
    critics: tuple[ndarray, ...],
    relu: bool,
    observations: ndarray,
    noise: ndarray,
    entropy_coef: float,
) -> tuple[float, float]:
    """Write the gradient of `actor`: its parameters, gradients and layers. Gives its loss and entropy."""
    parameters, gradients, layers = actor
    weights, _, _, twins = critics
    activations = mlp.forward(parameters, layers, relu, observations)
    outputs, (rows, width) = activations[-1], noise.shape
    actions, log_probs = _squash(outputs, noise)
    inputs = _beside(observations, actions)
    first, second = mlp.forward(weights, twins[0], relu, inputs), mlp.forward(weights, twins[1], relu, inputs)
    by_first, by_second = np.empty((rows, 1), float32), np.empty((rows, 1), float32)
    share, loss, entropy = 1 / max(rows, 1), 0.0, 0.0
    for row in range(rows):
        one, other = first[-1][row, 0], second[-1][row, 0]
        by_first[row, 0] = 0.5 if one == other else 1.0 * (one < other)
        by_second[row, 0] = 1 - by_first[row, 0]
        loss += entropy_coef * log_probs[row] - min(one, other)
        entropy -= log_probs[row]
    first_slopes = mlp.backward_to_inputs(weights, twins[0], relu, first, by_first)
    second_slopes = mlp.backward_to_inputs(weights, twins[1], relu, second, by_second)

    upstream = np.zeros(outputs.shape, float32)
    for row in range(rows):
        for column in range(width):
            action, log_std, at = (
                actions[row, column],
                outputs[row, width + column],
                observations.shape[1] + column,
            )
            by_action = first_slopes[row, at] + second_slopes[row, at]
            by_unsquashed = share * (2 * entropy_coef * action - by_action * (1 - action * action))
            upstream[row, column] = by_unsquashed
            if _LOWEST_LOG_STD <= log_std <= _HIGHEST_LOG_STD:
                upstream[row, width + column] = (
                    by_unsquashed * np.exp(log_std) * noise[row, column] - share * entropy_coef
                )
    mlp.backward(parameters, gradients, layers, relu, activations, upstream)
    return share * loss, share * entropy


@kernel
def _squash(outputs: ndarray, noise: ndarray) -> tuple[ndarray, ndarray]:
    """As `SquashedGaussian.sample_with_log_prob`, from means and log deviations side by side."""
    actions, log_probs, width = np.empty(noise.shape, float32), np.zeros(len(noise), float32), noise.shape[1]
    for row in range(len(noise)):
        for column in range(width):
            log_std = min(max(outputs[row, width + column], _LOWEST_LOG_STD), _HIGHEST_LOG_STD)
            unsquashed = outputs[row, column] + math.exp(log_std) * noise[row, column]
            actions[row, column] = math.tanh(unsquashed)
            stretch = 2 * (abs(unsquashed) + math.log1p(math.exp(-2 * abs(unsquashed))))
            log_probs[row] += stretch - 0.5 * noise[row, column] ** 2 - log_std - _CONSTANT
    return actions, log_probs


@kernel
def _beside(left: ndarray, right: ndarray) -> ndarray:
    joined = np.empty((len(left), left.shape[1] + right.shape[1]), float32)
    for row in range(len(left)):
        for column in range(left.shape[1]):
            joined[row, column] = left[row, column]
        for column in range(right.shape[1]):
            joined[row, left.shape[1] + column] = right[row, column]
    return joined
