"""`MADDPG.loss` for the fused engine, an agent at a time.

Gradients are added, because agents may share a network. `shares` is each row's weight in a mean of the loss.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import float32, ndarray

from corral.algorithms.maddpg.critics import seen_in_targets
from corral.control.batches import Transitions
from corral.control.envs.teams.spec import TeamMasks
from corral.control.learn.engine import Gradient
from corral.control.learn.learner import Learner
from corral.fused import mlp
from corral.fused.jit import kernel
from corral.fused.mlp import FlatNetwork


class Sampling(NamedTuple):
    """How one agent's outputs become actions."""

    sizes: ndarray
    """The options of each choice. Empty for a Box."""
    legal: ndarray
    noise: ndarray
    temperature: float


class MADDPGKernel:
    def __init__(self, maddpg: Any, learner: Learner) -> None:
        self._maddpg, self._learner, self._team = maddpg, learner, maddpg.envs.spec
        critics, agents = learner.networks["critics"], range(len(self._team.agents))
        self._sizes = [np.array(agent.action_codec.sizes, np.int64) for agent in self._team.agents]
        self._actors = [learner.flat("actors", actor) for actor in learner.networks["actors"]]
        self._critics = [[learner.flat("critics", twin[agent]) for twin in critics.twins] for agent in agents]
        self._owners = critics.owners.numpy()
        self._columns = [critics.columns(agent) for agent in agents]
        first_columns = critics.is_own_action[:, 0].numpy().argmax(1)
        self._action_at = [self._columns[agent].tolist().index(first_columns[agent]) for agent in agents]
        """Where each agent's own action starts in what its critic reads."""
        nothing = maddpg.replay.no_transitions().normalized(learner.policy.preprocessor)
        self._gradient(nothing, trains_actors=True)  # So that compiling is not counted as training time.

    def gradient(self, batch: Transitions[ndarray]) -> Gradient:
        return self._gradient(batch, self._learner.is_due("actors"))

    def _gradient(self, batch: Transitions[ndarray], trains_actors: bool) -> Gradient:
        targets, masks = self._targets(batch), self._team.split_masks(batch.masks)
        samplings = self._samplings(masks, 0) if trains_actors else []
        self._actors[0].gradients[:] = self._critics[0][0].gradients[:] = 0
        shares = np.ascontiguousarray(masks.present.T / max(masks.present.sum(), 1), np.float32)
        weighted = shares * batch.weights / len(self._critics[0])
        penalty = float(self._learner.config.output_penalty)
        values, losses = [], []
        for agent, view in enumerate(self._views(batch.observations, [batch.actions], masks.present[None])):
            twins = self._critics[agent]
            values.append([_critic_gradient(twin, view, targets[agent], weighted[agent]) for twin in twins])
            if trains_actors:
                actor, place = self._actors[agent], self._action_at[agent]
                rows = batch.observations[agent], view, shares[agent]
                losses.append(_actor_gradient(actor, twins[0], *rows, place, samplings[agent], penalty))
        by_twin = np.swapaxes(values, 0, 1)
        metrics = {"value_loss": float(np.sum(weighted * (by_twin - targets) ** 2))}
        if trains_actors:
            metrics["policy_loss"], metrics["penalty_loss"] = np.sum(losses, axis=0).tolist()
        metrics |= {"loss": sum(metrics.values()), "q": float(np.sum(shares * by_twin.mean(0)))}
        return Gradient(metrics, np.abs(by_twin - targets).mean(0).mean(axis=0, where=masks.present.T))

    def _targets(self, batch: Transitions[ndarray]) -> ndarray:
        """As `MADDPG._targets`."""
        masks = self._team.split_masks(batch.next_masks)
        samplings = self._samplings(masks, self._learner.config.target_noise)
        actions = list(map(_target_actions, self._actors, batch.next_observations, samplings))
        views = self._views(batch.next_observations, actions, seen_in_targets(masks))
        next_values = [
            [mlp.target_outputs(twin, view)[:, 0] for twin in twins]
            for twins, view in zip(self._critics, views, strict=True)
        ]
        return np.ascontiguousarray(batch.rewards.T + batch.discounts.T * np.min(next_values, axis=1))

    def _samplings(self, masks: TeamMasks, std: float) -> list[Sampling]:
        noises = self._learner.policy.noise(self._maddpg.rng, len(masks.present), std)
        temperature = float(self._learner.config.gumbel_temperature)
        parts = zip(self._sizes, map(np.ascontiguousarray, masks.legal), noises, strict=True)
        return [Sampling(sizes, legal, noise, temperature) for sizes, legal, noise in parts]

    def _views(
        self, observations: Sequence[ndarray], actions: Sequence[ndarray], seen: ndarray
    ) -> list[ndarray]:
        """What each agent's critic reads. See `TeamCritics.forward` and `TeamCritics.columns`."""
        ones = np.ones((len(actions[0]), len(self._columns)), np.float32)
        joint = np.concatenate([*observations, *actions, ones, 0 * ones[:, :1], ones[:, :1]], axis=1)
        rows = np.repeat(joint[None], len(self._columns), axis=0)
        if not seen.all():
            rows[..., :-2] *= np.pad(seen, ((0, 0), (0, 0), (0, 1)), constant_values=True)[..., self._owners]
        return [own.take(columns, axis=1) for own, columns in zip(rows, self._columns, strict=True)]


@kernel
def _target_actions(actor: FlatNetwork, observations: ndarray, sampling: Sampling) -> ndarray:
    return _actions(mlp.target_outputs(actor, observations), sampling)[0]


@kernel
def _critic_gradient(critic: FlatNetwork, inputs: ndarray, targets: ndarray, shares: ndarray) -> ndarray:
    """Gives each row's value."""
    activations = mlp.forward(critic, inputs)
    upstream = np.empty((len(inputs), 1), float32)
    for row in range(len(inputs)):
        upstream[row, 0] = 2 * shares[row] * (activations[-1][row, 0] - targets[row])
    _add_gradient(critic, activations, upstream)
    return activations[-1][:, 0]


@kernel
def _actor_gradient(
    actor: FlatNetwork,
    critic: FlatNetwork,
    observations: ndarray,
    inputs: ndarray,
    shares: ndarray,
    action_at: int,
    sampling: Sampling,
    penalty: float,
) -> tuple[float, float]:
    """Gives the actor's and the penalty's losses. Its fresh action goes into `inputs`, from `action_at`."""
    sizes, activations = sampling.sizes, mlp.forward(actor, observations)
    outputs, width = activations[-1], activations[-1].shape[1]
    actions, soft = _actions(outputs, sampling)
    upstream = np.empty((len(inputs), 1), float32)
    for row in range(len(inputs)):
        upstream[row, 0] = -shares[row]
        for column in range(width):
            inputs[row, action_at + column] = actions[row, column]
    valued = mlp.forward(critic, inputs)
    by_input = mlp.backward_to_inputs(critic, valued, upstream)

    by_output = np.empty(outputs.shape, float32)
    loss = squares = 0.0
    for row in range(len(inputs)):
        start = 0
        for size in sizes:
            mean = 0.0
            for column in range(start, start + size):
                mean += soft[row, column] * by_input[row, action_at + column]
            for column in range(start, start + size):
                centered = by_input[row, action_at + column] - mean
                by_output[row, column] = soft[row, column] * centered / sampling.temperature
            start += size
        for column in range(width):
            if not len(sizes):
                by_output[row, column] = by_input[row, action_at + column] * (1 - actions[row, column] ** 2)
            by_output[row, column] += 2 * penalty * shares[row] * outputs[row, column] / width
            squares += shares[row] * outputs[row, column] ** 2 / width
        loss -= shares[row] * valued[-1][row, 0]
    _add_gradient(actor, activations, by_output)
    return loss, penalty * squares


@kernel
def _actions(outputs: ndarray, sampling: Sampling) -> tuple[ndarray, ndarray]:
    """As `MADDPG._actions`, and the Gumbel-softmax of each choice."""
    sizes, legal, noise, temperature = sampling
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
def _add_gradient(network: FlatNetwork, activations: list[ndarray], upstream: ndarray) -> None:
    own = np.empty(len(network.gradients), float32)
    mlp.backward(FlatNetwork(network.parameters, own, own, network.operations), activations, upstream)
    for operation in network.operations:
        totals, parts = mlp.weight_and_bias(network.gradients, operation), mlp.weight_and_bias(own, operation)
        for which in range(2):
            total, part = totals[which], parts[which]
            for index in range(len(part)):
                total[index] += part[index]
