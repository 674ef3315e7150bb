"""DQN for the fused engine: acting, its targets, and the gradient of `DQN.loss` at the network's outputs."""

from typing import Any, NamedTuple

import numpy as np
from numpy import float32, ndarray

from corral.control.batches import Transitions
from corral.control.learn.learner import Learner
from corral.control.learn.sharded import ReplayKernel, Shard
from corral.fused import draws, mlp
from corral.fused.envs import EnvTable
from corral.fused.jit import subkernel
from corral.fused.mlp import Chunk, Pass, Scaling
from corral.fused.native import aligned_zeros
from corral.fused.tasks import Task, in_order, run, task


class _Passes(NamedTuple):
    learned: Pass
    target: Pass
    next_values: ndarray
    """Of each lane."""


class DQNKernel(ReplayKernel[_Passes]):
    metric_names = ("value_loss", "loss", "q")

    def __init__(self, dqn: Any, learner: Learner) -> None:
        super().__init__(dqn, learner)
        network = dqn.policy.network
        self._dueling, self._options = network.dueling, dqn.policy.actions.outputs
        self._acting = self.acting_shard(dqn.envs.count).through("q", network.head)
        self._masks, self._actions = dqn.envs.masks.copy(), np.zeros((dqn.envs.count, 1), np.float32)
        self._act = self._act_task(self.observations, self.no_scaling, self._masks, self._actions)
        self.gradient(dqn.replay.no_transitions())  # So that compiling is not counted as training time.

    def best_actions(self, observations: ndarray, masks: ndarray) -> ndarray:
        self.observations[:], self._masks[:] = observations, masks
        self._act()
        return self._actions.copy()

    def explore_task(self, envs: EnvTable, epsilon: ndarray) -> Task:
        source, is_random = draws.source_of(self.algorithm.rng), np.zeros(len(envs.actions), bool)
        stray = _stray.bind(source, epsilon, is_random, self._options, envs.masks, envs.actions)
        return in_order(self._act_task(envs.observations, self.scaling, envs.masks, envs.actions), stray)

    def passes(self, shard: Shard) -> _Passes:
        head = self.algorithm.policy.network.head
        return _Passes(
            shard.through("q", head), shard.through_target("q", head), aligned_zeros((shard.lanes,))
        )

    def settings(self) -> tuple[bool, bool]:
        return self._dueling, self.algorithm.config.double

    def chunk_task(
        self, term: int, passes: _Passes, chunk: Chunk, batch: Transitions[ndarray], errors: ndarray
    ) -> Task:
        return _gradient.bind(passes, chunk, batch, errors, *self.settings())

    def _act_task(self, observations: ndarray, scaling: Scaling, masks: ndarray, actions: ndarray) -> Task:
        return _act.bind(self._acting, self._dueling, observations, scaling, masks, actions)


@task
def _act(
    _: int,
    network: Pass,
    dueling: bool,
    observations: ndarray,
    scaling: Scaling,
    masks: ndarray,
    actions: ndarray,
) -> int:
    lanes = network.inputs.shape[1]
    for first in range(0, len(actions), lanes):
        used = min(lanes, len(actions) - first)
        mlp.put_scaled(network.inputs, observations, first, used, scaling)
        run(network.forward, used)
        for lane in range(used):
            actions[first + lane, 0] = _best(network.outputs, lane, dueling, masks[first + lane])
    return 0


@task
def _stray(
    _: int, source: int, epsilon: ndarray, is_random: ndarray, options: int, masks: ndarray, actions: ndarray
) -> int:
    """Replace that share of the actions with legal ones at random, by the draws of `DQN._explore`."""
    for env in range(len(actions)):
        is_random[env] = draws.random(source) < epsilon[0]
    for env in range(len(actions)):
        highest = 0.0
        for option in range(options if is_random[env] else 0):
            score = 1 + draws.random(source)
            if score > highest and (masks.shape[1] == 0 or masks[env, option]):
                actions[env, 0], highest = option, score
    return 0


@task
def _gradient(
    count: int,
    passes: _Passes,
    chunk: Chunk,
    batch: Transitions,
    errors: ndarray,
    dueling: bool,
    double: bool,
) -> int:
    learned, target, next_values = passes
    start, options = chunk.start[0], len(learned.outputs) - dueling
    mlp.put(target.inputs, batch.next_observations, start, count)
    run(target.forward, count)
    if double:
        mlp.put(learned.inputs, batch.next_observations, start, count)
        run(learned.forward, count)
    ranking = learned.outputs if double else target.outputs
    for lane in range(count):
        next_action = _best(ranking, lane, dueling, batch.next_masks[start + lane])
        next_values[lane] = _value(target.outputs, lane, next_action, dueling)

    mlp.put(learned.inputs, batch.observations, start, count)
    run(learned.forward, count)
    loss = total = 0.0
    for lane in range(count):
        row = start + lane
        action = int(batch.actions[row, 0])
        value = _value(learned.outputs, lane, action, dueling)
        errors[row] = error = value - batch.rewards[row] - batch.discounts[row] * next_values[lane]
        loss += batch.weights[row] * (abs(error) - 0.5 if abs(error) > 1 else 0.5 * error * error)
        total += float(value)
        by_value = chunk.share[0] * batch.weights[row] * min(max(error, -1.0), 1.0)
        for option in range(options):
            learned.by_outputs[option, lane] = -by_value / options if dueling else 0
        if dueling:
            learned.by_outputs[options, lane] = by_value
        learned.by_outputs[action, lane] += by_value
    run(learned.backward, count)
    mlp.add_metrics(chunk, (loss, loss, total))
    return 0


@subkernel
def _best(outputs: ndarray, lane: int, dueling: bool, mask: ndarray) -> int:
    """The legal action of the highest value. Dueling adds the same to every action, so it can be left out."""
    best, highest = 0, -np.inf
    for action in range(len(outputs) - dueling):
        if outputs[action, lane] > highest and (len(mask) == 0 or mask[action]):
            best, highest = action, outputs[action, lane]
    return best


@subkernel
def _value(outputs: ndarray, lane: int, action: int, dueling: bool) -> float32:
    if not dueling:
        return outputs[action, lane]
    options, total = len(outputs) - 1, float32(0)
    for option in range(options):
        total += outputs[option, lane]
    return outputs[action, lane] + outputs[options, lane] - total / float32(options)
