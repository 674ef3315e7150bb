"""SAC for the fused engine: acting, its targets, and the gradient of `SAC.loss` at the networks' outputs."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy import float32, ndarray

from corral.control.batches import Transitions
from corral.control.learn.learner import Learner
from corral.control.learn.sharded import ReplayKernel, Shard
from corral.fused import draws, layers, mlp
from corral.fused.envs import EnvTable
from corral.fused.jit import subkernel
from corral.fused.mlp import Chunk, Pass, Scaling
from corral.fused.native import aligned_zeros
from corral.fused.tasks import Task, in_order, run, task

_LOWEST_LOG_STD, _HIGHEST_LOG_STD = -20.0, 2.0
_CONSTANT = 0.5 * math.log(math.tau) + math.log(4)


class _Passes(NamedTuple):
    actor: Pass
    critics: tuple[Pass, ...]
    targets: tuple[Pass, ...]
    log_probs: ndarray
    """Of each lane's fresh action."""
    log_entropy_coef: ndarray
    by_log_entropy_coef: ndarray


class SACKernel(ReplayKernel[_Passes]):
    metric_names = ("value_loss", "policy_loss", "entropy_coef_loss", "loss", "q", "entropy")

    def __init__(self, sac: Any, learner: Learner) -> None:
        super().__init__(sac, learner)
        self._width, count = sac.policy.actions.width, sac.envs.count
        self._actor = self.acting_shard(count).through("actor", sac.policy.network.actor)
        self._noise, self._actions = np.zeros((2, count, self._width), np.float32)
        self._act = _act.bind(self._actor, self.observations, self.no_scaling, self._noise, self._actions)
        self.gradient(sac.replay.no_transitions())  # So that compiling is not counted as training time.

    def sample(self, observations: ndarray, noise: ndarray) -> ndarray:
        self.observations[:], self._noise[:] = observations, noise
        self._act()
        return self._actions.copy()

    def explore_task(self, envs: EnvTable, epsilon: ndarray) -> Task:
        act = _act.bind(self._actor, envs.observations, self.scaling, self._noise, envs.actions)
        return in_order(draws.normal_task(self.algorithm.rng, self._noise), act)

    def passes(self, shard: Shard) -> _Passes:
        sac, twins = self.algorithm, self._learner.networks["critics"].twins
        place = sac.log_entropy_coef.storage_offset()
        return _Passes(
            actor=shard.through("actor", sac.policy.network.actor),
            critics=tuple(shard.through("critics", twin) for twin in twins),
            targets=tuple(shard.through_target("critics", twin) for twin in twins),
            log_probs=aligned_zeros((shard.lanes,)),
            log_entropy_coef=self._learner.optimizers["actor"].parameters.numpy()[place:],
            by_log_entropy_coef=shard.gradients["actor"][place:],
        )

    def settings(self) -> tuple[float, bool]:
        return float(self.algorithm.target_entropy), self.algorithm.log_entropy_coef.requires_grad

    def gradient_task(self, batch: Transitions[ndarray], errors: ndarray) -> Task:
        """The noise of all rows is drawn first, so that it does not depend on the shards."""
        noises = np.zeros((2, len(errors), self._width), np.float32)
        return in_order(
            draws.normal_task(self.algorithm.rng, noises), super().gradient_task((batch, *noises), errors)
        )

    def chunk_task(self, term: int, passes: _Passes, chunk: Chunk, batch: Any, errors: ndarray) -> Task:
        transitions, next_noise, noise = batch
        if self.terms[term].network == "critics":
            return _critics_gradient.bind(passes, chunk, transitions, next_noise, errors)
        return _actor_gradient.bind(passes, chunk, transitions.observations, noise, *self.settings())


@task
def _act(
    _: int, actor: Pass, observations: ndarray, scaling: Scaling, noise: ndarray, actions: ndarray
) -> int:
    lanes, width = actor.inputs.shape[1], noise.shape[1]
    for first in range(0, len(noise), lanes):
        used = min(lanes, len(noise) - first)
        mlp.put_scaled(actor.inputs, observations, first, used, scaling)
        run(actor.forward, used)
        for row in range(first, first + used):
            for column in range(width):
                mean, log_std = actor.outputs[column, row - first], actor.outputs[width + column, row - first]
                actions[row, column] = _squash(mean, log_std, noise[row, column])[0]
    return 0


@task
def _critics_gradient(
    count: int, passes: _Passes, chunk: Chunk, batch: Transitions, next_noise: ndarray, errors: ndarray
) -> int:
    start, share = chunk.start[0], chunk.share[0]
    entropy_coef = math.exp(passes.log_entropy_coef[0])
    _value_fresh_actions(passes, passes.targets, batch.next_observations, next_noise, start, count)
    first, second = passes.targets[0].outputs, passes.targets[1].outputs
    loss = total = 0.0
    for row in range(start, start + count):
        errors[row] = 0
    for critic in passes.critics:
        mlp.put(critic.inputs, batch.observations, start, count)
        mlp.put(critic.inputs[batch.observations.shape[1] :], batch.actions, start, count)
        run(critic.forward, count)
        for lane in range(count):
            row, value = start + lane, critic.outputs[0, lane]
            next_value = min(first[0, lane], second[0, lane]) - entropy_coef * passes.log_probs[lane]
            error = value - batch.rewards[row] - batch.discounts[row] * next_value
            critic.by_outputs[0, lane] = share * batch.weights[row] * error
            errors[row] += abs(error) / 2
            loss += batch.weights[row] * error * error / 2
            total += value / 2
        run(critic.backward, count)
    mlp.add_metrics(chunk, (loss, 0.0, 0.0, loss, total, 0.0))
    return 0


@task
def _actor_gradient(
    count: int,
    passes: _Passes,
    chunk: Chunk,
    observations: ndarray,
    noise: ndarray,
    target_entropy: float,
    tunes_entropy_coef: bool,
) -> int:
    start, share, width = chunk.start[0], chunk.share[0], noise.shape[1]
    actor, first, second = passes.actor, passes.critics[0], passes.critics[1]
    entropy_coef = math.exp(passes.log_entropy_coef[0])
    _value_fresh_actions(passes, passes.critics, observations, noise, start, count)
    loss = entropy = 0.0
    for lane in range(count):
        one, other = first.outputs[0, lane], second.outputs[0, lane]
        first.by_outputs[0, lane] = 0.5 if one == other else (1.0 if one < other else 0.0)
        second.by_outputs[0, lane] = 1 - first.by_outputs[0, lane]
        loss += entropy_coef * passes.log_probs[lane] - min(one, other)
        entropy -= passes.log_probs[lane]
    run(first.backward_to_inputs, count)
    run(second.backward_to_inputs, count)

    for column in range(width):
        place = observations.shape[1] + column
        for lane in range(count):
            action, log_std = first.inputs[place, lane], actor.outputs[width + column, lane]
            by_action = first.by_inputs[place, lane] + second.by_inputs[place, lane]
            by_unsquashed = share * (2 * entropy_coef * action - by_action * (1 - action * action))
            by_log_std = by_unsquashed * np.exp(log_std) * noise[start + lane, column] - share * entropy_coef
            actor.by_outputs[column, lane] = by_unsquashed
            actor.by_outputs[width + column, lane] = (
                by_log_std if _LOWEST_LOG_STD <= log_std <= _HIGHEST_LOG_STD else 0
            )
    run(actor.backward, count)

    excess_entropy = entropy - count * target_entropy
    passes.by_log_entropy_coef[0] += share * excess_entropy if tunes_entropy_coef else 0
    coef_loss = passes.log_entropy_coef[0] * excess_entropy
    mlp.add_metrics(chunk, (0.0, loss, coef_loss, loss + coef_loss, 0.0, entropy))
    return 0


@subkernel
def _value_fresh_actions(
    passes: _Passes, critics: tuple[Pass, ...], observations: ndarray, noise: ndarray, start: int, count: int
) -> None:
    """Sample an action for each row, note its log-probability, and take it through both critics."""
    actor, width = passes.actor, noise.shape[1]
    mlp.put(actor.inputs, observations, start, count)
    run(actor.forward, count)
    for lane in range(count):
        passes.log_probs[lane] = 0
        for column in range(width):
            mean, log_std = actor.outputs[column, lane], actor.outputs[width + column, lane]
            action, log_prob = _squash(mean, log_std, noise[start + lane, column])
            place = observations.shape[1] + column
            critics[0].inputs[place, lane] = critics[1].inputs[place, lane] = action
            passes.log_probs[lane] += log_prob
    for critic in critics:
        mlp.put(critic.inputs, observations, start, count)
        run(critic.forward, count)


@subkernel
def _squash(mean: float32, log_std: float32, noise: float32) -> tuple[float32, float]:
    """As `SquashedGaussian.sample_with_log_prob`, for one number of an action."""
    clamped = min(max(float(log_std), _LOWEST_LOG_STD), _HIGHEST_LOG_STD)
    unsquashed = mean + np.exp(float32(clamped)) * noise
    small = np.exp(float32(-2) * abs(unsquashed))
    stretch = 2 * (abs(unsquashed) + np.log(float32(1) + small))
    return layers.tanh(unsquashed), stretch - 0.5 * noise * noise - clamped - _CONSTANT
