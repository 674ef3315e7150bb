"""SAC for the fused engine: acting, its targets, and the gradient of `SAC.loss` at the networks' outputs."""

import math
from typing import Any

import numpy as np
from numpy import float32, ndarray

from corral.control.batches import Transitions
from corral.control.learn.engine import Gradient
from corral.control.learn.learner import Learner
from corral.fused import mlp
from corral.fused.jit import kernel
from corral.fused.mlp import FlatNetwork

METRICS = ("value_loss", "policy_loss", "entropy_coef_loss", "loss", "q", "entropy")

_LOWEST_LOG_STD, _HIGHEST_LOG_STD = -20.0, 2.0
_CONSTANT = 0.5 * math.log(math.tau) + math.log(4)


Twins = tuple[FlatNetwork, ...]


class SACKernel:
    def __init__(self, sac: Any, learner: Learner) -> None:
        self._sac = sac
        self._actor = learner.flat("actor", sac.policy.network.actor)
        self._critics = tuple(learner.flat("critics", twin) for twin in learner.networks["critics"].twins)
        self.gradient(sac.replay.no_transitions())  # So that compiling is not counted as training time.

    def sample(self, observations: ndarray, noise: ndarray) -> ndarray:
        return _act(self._actor, observations, noise)[0]

    def gradient(self, batch: Transitions[ndarray]) -> Gradient:
        sac, actor, rows = self._sac, self._actor, len(batch.weights)
        place = sac.log_entropy_coef.storage_offset()
        log_entropy_coef = float(actor.parameters[place])
        entropy_coef = math.exp(log_entropy_coef)
        noise = sac.policy.actions.noise(sac.rng, rows)
        next_actions, next_log_probs = _act(actor, batch.next_observations, noise)
        bonuses = -entropy_coef * next_log_probs
        value_loss, q, errors = _critics_gradient(self._critics, batch, next_actions, bonuses)
        noise = sac.policy.actions.noise(sac.rng, rows)
        policy_loss, entropy = _actor_gradient(actor, self._critics, batch.observations, noise, entropy_coef)
        excess_entropy = entropy - sac.target_entropy
        actor.gradients[place] = excess_entropy if sac.log_entropy_coef.requires_grad else 0
        terms = value_loss, policy_loss, log_entropy_coef * excess_entropy
        return Gradient(dict(zip(METRICS, (*terms, sum(terms), q, entropy), strict=True)), errors)


@kernel
def _act(actor: FlatNetwork, observations: ndarray, noise: ndarray) -> tuple[ndarray, ndarray]:
    """Sampled actions, and their log-probabilities."""
    return _squash(mlp.forward(actor, observations)[-1], noise)


@kernel
def _critics_gradient(
    critics: Twins, batch: Transitions, next_actions: ndarray, bonuses: ndarray
) -> tuple[float, float, ndarray]:
    """Write the critics' gradient. Gives their loss, their mean value and each row's error."""
    inputs = _beside(batch.observations, batch.actions)
    next_inputs = _beside(batch.next_observations, next_actions)
    first, second = mlp.target_outputs(critics[0], next_inputs), mlp.target_outputs(critics[1], next_inputs)
    errors, share = np.zeros(len(inputs), float32), 0.5 / max(len(inputs), 1)
    loss = total = 0.0
    for critic in critics:
        activations = mlp.forward(critic, inputs)
        values, upstream = activations[-1], np.empty((len(inputs), 1), float32)
        for row in range(len(inputs)):
            next_value = min(first[row, 0], second[row, 0]) + bonuses[row]
            error = values[row, 0] - batch.rewards[row] - batch.discounts[row] * next_value
            upstream[row, 0] = 2 * share * batch.weights[row] * error
            errors[row] += abs(error) / 2
            loss += batch.weights[row] * error * error
            total += values[row, 0]
        mlp.backward(critic, activations, upstream)
    return share * loss, share * total, errors


@kernel
def _actor_gradient(
    actor: FlatNetwork, critics: Twins, observations: ndarray, noise: ndarray, entropy_coef: float
) -> tuple[float, float]:
    """Write the actor's gradient. Gives its loss and its entropy."""
    activations = mlp.forward(actor, observations)
    outputs, (rows, width) = activations[-1], noise.shape
    actions, log_probs = _squash(outputs, noise)
    inputs = _beside(observations, actions)
    first, second = mlp.forward(critics[0], inputs), mlp.forward(critics[1], inputs)
    by_first, by_second = np.empty((rows, 1), float32), np.empty((rows, 1), float32)
    share = 1 / max(rows, 1)
    loss = entropy = 0.0
    for row in range(rows):
        one, other = first[-1][row, 0], second[-1][row, 0]
        by_first[row, 0] = 0.5 if one == other else (1.0 if one < other else 0.0)
        by_second[row, 0] = 1 - by_first[row, 0]
        loss += entropy_coef * log_probs[row] - min(one, other)
        entropy -= log_probs[row]
    through_first = mlp.backward_to_inputs(critics[0], first, by_first)
    through_second = mlp.backward_to_inputs(critics[1], second, by_second)

    upstream = np.zeros(outputs.shape, float32)
    for row in range(rows):
        for column in range(width):
            action, log_std = actions[row, column], outputs[row, width + column]
            place = observations.shape[1] + column
            by_action = through_first[row, place] + through_second[row, place]
            by_unsquashed = share * (2 * entropy_coef * action - by_action * (1 - action * action))
            upstream[row, column] = by_unsquashed
            if _LOWEST_LOG_STD <= log_std <= _HIGHEST_LOG_STD:
                by_log_std = by_unsquashed * np.exp(log_std) * noise[row, column]
                upstream[row, width + column] = by_log_std - share * entropy_coef
    mlp.backward(actor, activations, upstream)
    return share * loss, share * entropy


@kernel
def _squash(outputs: ndarray, noise: ndarray) -> tuple[ndarray, ndarray]:
    """As `SquashedGaussian.sample_with_log_prob`, from means and log stds side by side."""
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
