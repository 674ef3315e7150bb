"""Acting with an actor and a critic, and passing a loss's gradient back through both."""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from corral.fused import distributions, mlp
from corral.fused.jit import kernel
from corral.fused.mlp import FlatNetwork


class Network(NamedTuple):
    """Views of a torch network's own memory."""

    actor: FlatNetwork
    critic: FlatNetwork
    sizes: ndarray
    log_std: ndarray
    log_std_gradient: ndarray


class Pass(NamedTuple):
    """What a forward pass predicts, and the activations that its backward pass needs."""

    actions: ndarray
    log_probs: ndarray
    entropies: ndarray
    values: ndarray
    actor: list[ndarray]
    critic: list[ndarray]


@kernel
def act(
    network: Network,
    raw: ndarray,
    shift: ndarray,
    scale: ndarray,
    limit: float,
    masks: ndarray,
    noise: ndarray,
    results: ndarray,
) -> bool:
    """Write each row's sampled action, its log-probability and the value. False if an action is not finite.

    Observations are first normalised, unless `shift` is empty. Python gives the room for the `results`,
    because handing it a new array would take longer than a small network does.
    """
    observations = _normalized(raw, shift, scale, np.float32(limit)) if len(shift) else raw
    outputs = mlp.forward(network.actor, observations)[-1]
    distributions.normalize(outputs, network.sizes, masks)
    actions = distributions.sample(outputs, network.sizes, network.log_std, noise)
    log_probs, _ = distributions.log_probs_and_entropies(outputs, network.sizes, network.log_std, actions)
    values = mlp.forward(network.critic, observations)[-1]
    is_finite, width = True, actions.shape[1]
    for row in range(len(actions)):
        for column in range(width):
            results[row, column] = actions[row, column]
            is_finite &= math.isfinite(actions[row, column])
        results[row, width], results[row, width + 1] = log_probs[row], values[row, 0]
    return is_finite


@kernel
def _normalized(raw: ndarray, shift: ndarray, scale: ndarray, limit: np.float32) -> ndarray:
    """As `ObservationNormalizer`."""
    observations = np.empty(raw.shape, np.float32)
    for row in range(len(raw)):
        for column in range(raw.shape[1]):
            score = (raw[row, column] - shift[column]) * scale[column]
            observations[row, column] = limit if score > limit else (-limit if score < -limit else score)
    return observations


@kernel
def forward(network: Network, observations: ndarray, masks: ndarray, actions: ndarray, rows: ndarray) -> Pass:
    """The pass over those `rows` of a batch."""
    observations, masks, actions = _take(observations, rows), _take(masks, rows), _take(actions, rows)
    actor = mlp.forward(network.actor, observations)
    critic = mlp.forward(network.critic, observations)
    outputs, sizes = actor[-1], network.sizes
    distributions.normalize(outputs, sizes, masks)
    log_probs, entropies = distributions.log_probs_and_entropies(outputs, sizes, network.log_std, actions)
    return Pass(actions, log_probs, entropies, critic[-1].reshape(len(actions)), actor, critic)


@kernel
def backward(
    network: Network, seen: Pass, by_log_prob: ndarray, by_entropy: float, by_value: ndarray
) -> None:
    """Write `network.gradients`, from the gradient at each row's log-probability, entropy and value."""
    log_std_gradient = network.log_std_gradient
    at_actor = distributions.backward(
        seen.actor[-1],
        network.sizes,
        network.log_std,
        seen.actions,
        by_log_prob,
        by_entropy,
        log_std_gradient,
    )
    at_critic = by_value.reshape(len(by_value), 1)
    mlp.backward(network.actor, seen.actor, at_actor)
    mlp.backward(network.critic, seen.critic, at_critic)


@kernel
def _take(table: ndarray, rows: ndarray) -> ndarray:
    """`table[rows]`, which as a loop compiles and runs several times faster."""
    taken = np.empty((len(rows), table.shape[1]), table.dtype)
    for index in range(len(rows)):
        for column in range(table.shape[1]):
            taken[index, column] = table[rows[index], column]
    return taken
