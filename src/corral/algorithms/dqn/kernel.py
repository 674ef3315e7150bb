"""DQN for the fused engine: acting, its targets, and the gradient of `DQN.loss` at the network's outputs."""

from typing import Any

import numpy as np
from numpy import float32, ndarray

from corral.control.batches import Transitions
from corral.control.learn.engine import Gradient
from corral.control.learn.learner import Learner
from corral.fused import mlp
from corral.fused.jit import kernel
from corral.fused.mlp import FlatNetwork

METRICS = ("value_loss", "loss", "q")


class DQNKernel:
    def __init__(self, dqn: Any, learner: Learner) -> None:
        network = learner.policy.network
        self._network = learner.flat("q", network.head)
        self._dueling, self._double = network.dueling, learner.config.double
        # Calls on no rows, so that compiling is not counted as training time.
        nothing = dqn.replay.no_transitions()
        self.best_actions(nothing.observations, nothing.masks)
        self.gradient(nothing)

    def best_actions(self, observations: ndarray, masks: ndarray) -> ndarray:
        return _act(self._network, self._dueling, observations, masks)

    def gradient(self, batch: Transitions[ndarray]) -> Gradient:
        values, errors = _gradient(self._network, self._dueling, self._double, batch)
        return Gradient(dict(zip(METRICS, values, strict=True)), errors)


@kernel
def _act(network: FlatNetwork, dueling: bool, observations: ndarray, masks: ndarray) -> ndarray:
    return _best(mlp.forward(network, observations)[-1], dueling, masks)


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
def _gradient(network: FlatNetwork, dueling: bool, double: bool, batch: Transitions) -> tuple[tuple, ndarray]:
    """Write the gradient of the mean loss into the network. Gives `METRICS`, and the errors."""
    later = mlp.target_outputs(network, batch.next_observations)
    ranking = mlp.forward(network, batch.next_observations)[-1] if double else later
    next_actions = _best(ranking, dueling, batch.next_masks)
    activations = mlp.forward(network, batch.observations)
    outputs = activations[-1]
    upstream, errors = np.zeros(outputs.shape, float32), np.empty(len(outputs), float32)
    share, options = 1 / max(len(outputs), 1), outputs.shape[1] - dueling
    loss = total = 0.0
    for row in range(len(outputs)):
        action = int(batch.actions[row, 0])
        value = _value(outputs, row, action, dueling)
        next_value = _value(later, row, int(next_actions[row, 0]), dueling)
        error = value - batch.rewards[row] - batch.discounts[row] * next_value
        errors[row] = error
        loss += batch.weights[row] * (abs(error) - 0.5 if abs(error) > 1 else 0.5 * error * error)
        total += value
        by_value = share * batch.weights[row] * min(max(error, -1.0), 1.0)
        if dueling:
            upstream[row, :options] = -by_value / options
            upstream[row, options] = by_value
        upstream[row, action] += by_value
    mlp.backward(network, activations, upstream)
    return (share * loss, share * loss, share * total), errors


@kernel
def _value(outputs: ndarray, row: int, action: int, dueling: bool) -> float:
    if not dueling:
        return outputs[row, action]
    options, total = outputs.shape[1] - 1, float32(0)
    for option in range(options):
        total += outputs[row, option]
    return outputs[row, action] + outputs[row, options] - total / float32(options)
