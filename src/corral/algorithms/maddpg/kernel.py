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
from corral.fused import layers, mlp
from corral.fused.jit import kernel, subkernel
from corral.fused.mlp import Pass
from corral.fused.tasks import run


class ActionSampling(NamedTuple):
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
        actors = [learner.flat("actors", actor) for actor in learner.networks["actors"]]
        twins = [[learner.flat("critics", twin[agent]) for twin in critics.twins] for agent in agents]
        self._gradients = actors[0].gradients, twins[0][0].gradients
        lanes = max(mlp.lanes_for(learner.config.minibatch_size, own[0].operations) for own in twins)
        self._actors = [mlp.new_pass(actor, lanes) for actor in actors]
        acting_lanes = mlp.lanes_for(maddpg.envs.count, actors[0].operations)
        self._acting = [mlp.new_pass(actor, acting_lanes) for actor in actors]
        self._target_actors = [mlp.target_pass(actor, lanes) for actor in actors]
        self._critics = [[mlp.new_pass(twin, lanes) for twin in own] for own in twins]
        self._target_critics = [[mlp.target_pass(twin, lanes) for twin in own] for own in twins]
        self._owners = critics.owners.numpy()
        self._columns = [critics.columns(agent) for agent in agents]
        first_columns = critics.is_own_action[:, 0].numpy().argmax(1)
        self._action_at = [self._columns[agent].tolist().index(first_columns[agent]) for agent in agents]
        """Where each agent's own action starts in what its critic reads."""
        nothing = maddpg.replay.no_transitions().normalized(learner.policy.preprocessor)
        self._gradient(nothing, trains_actors=True)  # So that compiling is not counted as training time.
        self.outputs(nothing.observations)

    def outputs(self, observations: Sequence[ndarray]) -> list[ndarray]:
        return list(map(_outputs, self._acting, observations))

    def gradient(self, batch: Transitions[ndarray]) -> Gradient:
        return self._gradient(batch, self._learner.is_due("actors"))

    def _gradient(self, batch: Transitions[ndarray], trains_actors: bool) -> Gradient:
        targets, masks = self._targets(batch), self._team.split_masks(batch.masks)
        samplings = self._samplings(masks, 0) if trains_actors else []
        for gradients in self._gradients:
            gradients[:] = 0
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
        actions = list(map(_target_actions, self._target_actors, batch.next_observations, samplings))
        views = self._views(batch.next_observations, actions, seen_in_targets(masks))
        next_values = [
            [_values(twin, view) for twin in twins]
            for twins, view in zip(self._target_critics, views, strict=True)
        ]
        return np.ascontiguousarray(batch.rewards.T + batch.discounts.T * np.min(next_values, axis=1))

    def _samplings(self, masks: TeamMasks, std: float) -> list[ActionSampling]:
        noises = self._learner.policy.noise(self._maddpg.rng, len(masks.present), std)
        temperature = float(self._learner.config.gumbel_temperature)
        parts = zip(self._sizes, map(np.ascontiguousarray, masks.legal), noises, strict=True)
        return [ActionSampling(sizes, legal, noise, temperature) for sizes, legal, noise in parts]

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
def _target_actions(actor: Pass, observations: ndarray, sampling: ActionSampling) -> ndarray:
    actions, lanes = np.empty((len(observations), len(actor.outputs)), float32), actor.inputs.shape[1]
    for first in range(0, len(actions), lanes):
        for lane in range(_forward(actor, observations, first)):
            _act(actor, lane, sampling, first + lane, actions[first + lane])
    return actions


@kernel
def _outputs(actor: Pass, observations: ndarray) -> ndarray:
    outputs = np.empty((len(observations), len(actor.outputs)), float32)
    for first in range(0, len(outputs), actor.inputs.shape[1]):
        for lane in range(_forward(actor, observations, first)):
            for column in range(outputs.shape[1]):
                outputs[first + lane, column] = actor.outputs[column, lane]
    return outputs


@kernel
def _values(critic: Pass, inputs: ndarray) -> ndarray:
    values = np.empty(len(inputs), float32)
    for first in range(0, len(values), critic.inputs.shape[1]):
        for lane in range(_forward(critic, inputs, first)):
            values[first + lane] = critic.outputs[0, lane]
    return values


@kernel
def _critic_gradient(critic: Pass, inputs: ndarray, targets: ndarray, shares: ndarray) -> ndarray:
    """Gives each row's value."""
    values = np.empty(len(inputs), float32)
    for first in range(0, len(values), critic.inputs.shape[1]):
        count = _forward(critic, inputs, first)
        for row in range(first, first + count):
            values[row] = critic.outputs[0, row - first]
            critic.by_outputs[0, row - first] = 2 * shares[row] * (values[row] - targets[row])
        run(critic.backward, count)
    return values


@kernel
def _actor_gradient(
    actor: Pass,
    critic: Pass,
    observations: ndarray,
    inputs: ndarray,
    shares: ndarray,
    action_at: int,
    sampling: ActionSampling,
    penalty: float,
) -> tuple[float, float]:
    """Gives the actor's and the penalty's losses. Its fresh action goes into `inputs`, from `action_at`."""
    outputs, by_outputs, by_actions = actor.outputs, actor.by_outputs, critic.by_inputs[action_at:]
    sizes, width = sampling.sizes, len(outputs)
    loss = squares = 0.0
    for first in range(0, len(inputs), actor.inputs.shape[1]):
        count = _forward(actor, observations, first)
        for lane in range(count):
            _act(actor, lane, sampling, first + lane, inputs[first + lane, action_at:])
            critic.by_outputs[0, lane] = -shares[first + lane]
        _forward(critic, inputs, first)
        run(critic.backward_to_inputs, count)

        for lane in range(count):
            start, share = 0, shares[first + lane]
            for size in sizes:
                mean = 0.0
                for column in range(start, start + size):
                    mean += by_outputs[column, lane] * by_actions[column, lane]
                for column in range(start, start + size):
                    by_outputs[column, lane] *= (by_actions[column, lane] - mean) / sampling.temperature
                start += size
            for column in range(width):
                if not len(sizes):
                    action = inputs[first + lane, action_at + column]
                    by_outputs[column, lane] = by_actions[column, lane] * (1 - action * action)
                by_outputs[column, lane] += 2 * penalty * share * outputs[column, lane] / width
                squares += share * outputs[column, lane] ** 2 / width
            loss -= share * critic.outputs[0, lane]
        run(actor.backward, count)
    return loss, penalty * squares


@subkernel
def _forward(network: Pass, inputs: ndarray, first: int) -> int:
    """Over as many rows from `first` as there are lanes. Gives their count."""
    count = min(network.inputs.shape[1], len(inputs) - first)
    mlp.put(network.inputs, inputs, first, count)
    run(network.forward, count)
    return count


@subkernel
def _act(actor: Pass, lane: int, sampling: ActionSampling, row: int, action: ndarray) -> None:
    """As `MADDPG._actions`. The Gumbel-softmax of each choice is left in `by_outputs`."""
    sizes, legal, noise, temperature = sampling
    outputs, soft = actor.outputs, actor.by_outputs
    for column in range(0 if len(sizes) else len(outputs)):
        action[column] = min(max(layers.tanh(outputs[column, lane]) + noise[row, column], -1.0), 1.0)
    start = 0
    for size in sizes:
        best, total = start, 0.0
        for column in range(start, start + size):
            is_legal = not legal.shape[1] or legal[row, column]
            soft[column, lane] = outputs[column, lane] + noise[row, column] if is_legal else -np.inf
            best = column if soft[column, lane] > soft[best, lane] else best
        highest = soft[best, lane]
        for column in range(start, start + size):
            action[column] = column == best
            soft[column, lane] = np.exp((soft[column, lane] - highest) / temperature)
            total += soft[column, lane]
        for column in range(start, start + size):
            soft[column, lane] /= total
        start += size
