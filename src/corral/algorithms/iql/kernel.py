"""`IQL.loss` for the fused engine: its targets, its value, and its gradient at the networks' outputs."""

import math
from typing import Any, NamedTuple

from numpy import ndarray

from corral.control.batches import Transitions
from corral.control.learn.actor_critic import actor_pass
from corral.control.learn.learner import Learner
from corral.control.learn.sharded import Shard, ShardedKernel
from corral.fused import distributions, mlp
from corral.fused.actor_critic import Actor
from corral.fused.jit import subkernel
from corral.fused.mlp import Chunk, Pass
from corral.fused.tasks import Task, run, task


class _Passes(NamedTuple):
    actor: Actor
    value: Pass
    critics: tuple[Pass, ...]
    targets: tuple[Pass, ...]


class IQLKernel(ShardedKernel[_Passes]):
    metric_names = ("value_loss", "expectile_loss", "policy_loss", "loss", "q", "squared_advantage")

    def __init__(self, iql: Any, learner: Learner) -> None:
        super().__init__(iql, learner, iql.config.minibatch_size)
        self.gradient(iql.logs.replay.no_transitions())  # So that compiling is not counted as training time.

    def passes(self, shard: Shard) -> _Passes:
        network, twins = self.algorithm.policy.network, self._learner.networks["critics"].twins
        return _Passes(
            actor=actor_pass(shard, "policy", network),
            value=shard.through("policy", network.critic),
            critics=tuple(shard.through("critics", twin) for twin in twins),
            targets=tuple(shard.through_target("critics", twin) for twin in twins),
        )

    def settings(self) -> tuple[float, float, float]:
        config = self.algorithm.config
        sharpness = config.inverse_temperature / self.algorithm.advantage_scale
        return float(config.expectile), sharpness, math.log(config.max_weight)

    def chunk_task(self, term: int, passes: _Passes, chunk: Chunk, batch: Any, errors: ndarray) -> Task:
        if self.terms[term].network == "critics":
            return _critics_gradient.bind(passes, chunk, batch)
        return _policy_gradient.bind(passes, chunk, batch, *self.settings())


@task
def _critics_gradient(count: int, passes: _Passes, chunk: Chunk, batch: Transitions) -> int:
    start, share, loss, total = chunk.start[0], chunk.share[0], 0.0, 0.0
    mlp.put(passes.value.inputs, batch.next_observations, start, count)
    run(passes.value.forward, count)
    for critic in passes.critics:
        _value_actions(critic, passes.actor.head.sizes, batch, start, count)
        for lane in range(count):
            row, value = start + lane, critic.outputs[0, lane]
            error = value - batch.rewards[row] - batch.discounts[row] * passes.value.outputs[0, lane]
            critic.by_outputs[0, lane] = share * error
            loss += error * error / 2
            total += value / 2
        run(critic.backward, count)
    mlp.add_metrics(chunk, (loss, 0.0, 0.0, loss, total, 0.0))
    return 0


@task
def _policy_gradient(
    count: int,
    passes: _Passes,
    chunk: Chunk,
    batch: Transitions,
    expectile: float,
    sharpness: float,
    log_max_weight: float,
) -> int:
    """Of the actor, and of the states' values."""
    start, share, value = chunk.start[0], chunk.share[0], passes.value
    actor, head = passes.actor
    for target in passes.targets:
        _value_actions(target, head.sizes, batch, start, count)
    for network in (actor, value):
        mlp.put(network.inputs, batch.observations, start, count)
        run(network.forward, count)
    distributions.refresh(head)
    first, second = passes.targets[0].outputs, passes.targets[1].outputs
    expectile_loss = policy_loss = squares = 0.0
    for lane in range(count):
        advantage = min(first[0, lane], second[0, lane]) - value.outputs[0, lane]
        side = expectile if advantage > 0 else 1 - expectile
        value.by_outputs[0, lane] = -2 * share * side * advantage
        expectile_loss += side * advantage * advantage
        squares += advantage * advantage

        # A smaller weight counts for nothing, and would lead to denormal numbers, which are slow.
        weight = math.exp(min(max(sharpness * advantage, -30.0), log_max_weight))
        action = batch.actions[start + lane]
        distributions.normalize(head, lane, batch.masks[start + lane])
        policy_loss -= weight * float(distributions.log_prob(head, lane, action))
        distributions.backward(head, lane, action, -share * weight, 0.0)
    run(value.backward, count)
    run(actor.backward, count)
    mlp.add_metrics(chunk, (0.0, expectile_loss, policy_loss, expectile_loss + policy_loss, 0.0, squares))
    return 0


@subkernel
def _value_actions(critic: Pass, sizes: ndarray, batch: Transitions, start: int, count: int) -> None:
    """Take each row's state and action through a critic, with the choices one-hot."""
    mlp.put(critic.inputs, batch.observations, start, count)
    inputs, width = critic.inputs[batch.observations.shape[1] :], batch.actions.shape[1] - len(sizes)
    for option in range(width, len(inputs)):
        for lane in range(count):
            inputs[option, lane] = 0
    for lane in range(count):
        action, first = batch.actions[start + lane], width
        for column in range(width):
            inputs[column, lane] = action[column]
        for choice in range(len(sizes)):
            inputs[first + int(action[width + choice]), lane] = 1
            first += sizes[choice]
    run(critic.forward, count)
