"""`TD7.loss` for the fused engine: its targets, its value, and its gradient at the networks' outputs."""

from typing import Any, NamedTuple

import numpy as np
from numpy import float32, ndarray

from corral.algorithms.td7.policy import LEAST_SIZE, EmbeddingMLP, Encoders
from corral.control.batches import Transitions
from corral.control.learn.learner import Learner
from corral.control.learn.sharded import Shard, ShardedKernel
from corral.fused import draws, layers, mlp
from corral.fused.jit import subkernel
from corral.fused.mlp import Chunk, Pass
from corral.fused.native import aligned_zeros
from corral.fused.tasks import Task, in_order, run, task

NOISE_LIMIT = 2.5
_LEAST_SIZE = float32(LEAST_SIZE)


class _Normalizing(NamedTuple):
    """A pass whose outputs are then normalised where they lie."""

    network: Pass
    scales: ndarray
    """For each lane, 1 over the mean size that its outputs had."""
    room: ndarray


class _Encoders(NamedTuple):
    state: _Normalizing
    pair: Pass


class _EmbeddingMLP(NamedTuple):
    projection: _Normalizing
    body: Pass


class _Networks(NamedTuple):
    encoders: _Encoders
    actor: _EmbeddingMLP
    critics: tuple[_EmbeddingMLP, ...]
    actions: ndarray
    """Those of the pair's inputs. `_act` writes them, and `_value` reads them."""


class _Passes(NamedTuple):
    learned: _Encoders
    current: _Networks
    targets: _Networks
    value_range: ndarray
    target_range: ndarray


class TD7Kernel(ShardedKernel[_Passes]):
    metric_names = ("value_loss", "policy_loss", "encoder_loss", "loss", "q")

    def __init__(self, td7: Any, learner: Learner) -> None:
        super().__init__(td7, learner, td7.config.minibatch_size)
        self.gradient(td7.replay.no_transitions())  # So that compiling is not counted as training time.

    def passes(self, shard: Shard) -> _Passes:
        networks, periods = self._learner.networks, self.algorithm.periods

        def normalizing(network: Pass) -> _Normalizing:
            return _Normalizing(network, aligned_zeros((shard.lanes,)), aligned_zeros((shard.lanes,)))

        def encoders(through: Any) -> _Encoders:
            own: Encoders = networks["encoders"]
            return _Encoders(normalizing(through("encoders", own.state)), through("encoders", own.pair))

        def readers(through: Any, read: _Encoders) -> _Networks:
            def embedding_mlp(name: str, own: EmbeddingMLP) -> _EmbeddingMLP:
                return _EmbeddingMLP(normalizing(through(name, own.projection)), through(name, own.body))

            twins = tuple(embedding_mlp("critics", twin) for twin in networks["critics"].twins)
            actions = read.pair.inputs[len(read.pair.outputs) :]
            return _Networks(read, embedding_mlp("actor", networks["actor"]), twins, actions)

        def through_older(name: str, network: Any) -> Pass:
            flat = self._learner.flat(name, network)._replace(target=periods.older_weights.numpy())
            return mlp.target_pass(flat, shard.lanes)

        return _Passes(
            learned=encoders(shard.through),
            current=readers(shard.through, encoders(shard.through_target)),
            targets=readers(shard.through_target, encoders(through_older)),
            value_range=periods.value_range,
            target_range=periods.new_target_range(),
        )

    def settings(self) -> tuple[float, float]:
        return float(self.algorithm.config.target_noise), float(self.algorithm.config.actor_delay)

    def gradient_task(self, batch: Transitions[ndarray], errors: ndarray) -> Task:
        """The noise of all rows is drawn first, so that it does not depend on the shards."""
        noise = np.zeros(batch.actions.shape, np.float32)
        draw = draws.normal_task(self.algorithm.rng, noise)
        return in_order(draw, super().gradient_task((batch, noise), errors))

    def chunk_task(self, term: int, passes: _Passes, chunk: Chunk, batch: Any, errors: ndarray) -> Task:
        (transitions, noise), (target_noise, actor_delay) = batch, self.settings()
        if self.terms[term].network == "encoders":
            return _encoders_gradient.bind(passes.learned, chunk, transitions)
        if self.terms[term].network == "actor":
            return _actor_gradient.bind(passes.current, chunk, transitions.observations, actor_delay)
        networks, ranges = (passes.current, passes.targets), (passes.value_range, passes.target_range)
        return _critics_gradient.bind(*networks, *ranges, chunk, transitions, noise, target_noise, errors)


@task
def _encoders_gradient(count: int, encoders: _Encoders, chunk: Chunk, batch: Transitions) -> int:
    start, (state, pair) = chunk.start[0], encoders
    width = len(pair.outputs)
    _embed(state, batch.next_observations, start, count)
    _copy(state.network.outputs, pair.by_outputs)  # It waits there for the prediction.
    _embed(state, batch.observations, start, count)
    _copy(state.network.outputs, pair.inputs)
    mlp.put(pair.inputs[width:], batch.actions, start, count)
    run(pair.forward, count)
    loss, share = float32(0), float32(2 * chunk.share[0] / width)
    for feature in range(width):
        for lane in range(count):
            error = pair.outputs[feature, lane] - pair.by_outputs[feature, lane]
            pair.by_outputs[feature, lane] = share * error
            loss += error * error
    run(pair.backward_to_both, count)
    _back_through_norm(state, pair.by_inputs, count)
    run(state.network.backward, count)
    mlp.add_metrics(chunk, (0.0, 0.0, float(loss / width), float(loss / width), 0.0))
    return 0


@task
def _critics_gradient(
    count: int,
    current: _Networks,
    targets: _Networks,
    value_range: ndarray,
    target_range: ndarray,
    chunk: Chunk,
    batch: Transitions,
    noise: ndarray,
    target_noise: float,
    errors: ndarray,
) -> int:
    start, share = chunk.start[0], chunk.share[0]
    actions = targets.actions
    _act(targets, batch.next_observations, start, count)
    for column in range(len(actions)):
        for lane in range(count):
            jitter = target_noise * min(max(noise[start + lane, column], -NOISE_LIMIT), NOISE_LIMIT)
            actions[column, lane] = min(max(actions[column, lane] + jitter, -1.0), 1.0)
    _value(targets, batch.next_observations, start, count)
    _embed(current.encoders.state, batch.observations, start, count)
    mlp.put(current.actions, batch.actions, start, count)
    _value(current, batch.observations, start, count)

    first, second = targets.critics[0].body.outputs, targets.critics[1].body.outputs
    loss = total = 0.0
    for lane in range(count):
        row, next_value = start + lane, min(first[0, lane], second[0, lane])
        target = batch.rewards[row] + batch.discounts[row] * min(
            max(next_value, value_range[0]), value_range[1]
        )
        target_range[0] = min(target_range[0], target)
        target_range[1] = max(target_range[1], target)
        errors[row] = 1
        for critic in current.critics:
            error = critic.body.outputs[0, lane] - target
            derivative = min(max(error, -1.0), 1.0)
            critic.body.by_outputs[0, lane] = share * batch.weights[row] * derivative / 2
            errors[row] = max(errors[row], abs(error))
            loss += batch.weights[row] * derivative * (error - derivative / 2) / 2
            total += critic.body.outputs[0, lane] / 2
    for critic in current.critics:
        _train(critic, count)
    mlp.add_metrics(chunk, (loss, 0.0, 0.0, loss, total))
    return 0


@task
def _actor_gradient(
    count: int, networks: _Networks, chunk: Chunk, observations: ndarray, weight: float
) -> int:
    start, pair, by_actions = chunk.start[0], networks.encoders.pair, networks.actor.body.by_outputs
    actions, width, loss = networks.actions, len(pair.outputs), 0.0
    _act(networks, observations, start, count)
    _value(networks, observations, start, count)
    for critic in networks.critics:
        for lane in range(count):
            critic.body.by_outputs[0, lane] = -weight * chunk.share[0] / 2
            loss -= weight * critic.body.outputs[0, lane] / 2
        run(critic.body.backward_to_inputs, count)
        _back_through_norm(critic.projection, critic.body.by_inputs, count)
        run(critic.projection.network.backward_to_inputs, count)

    # An action reaches each critic twice: as it is, and through the embedding of the pair.
    first, second = networks.critics
    for feature in range(width):
        at = width + feature
        for lane in range(count):
            pair.by_outputs[feature, lane] = first.body.by_inputs[at, lane] + second.body.by_inputs[at, lane]
    run(pair.backward_to_inputs, count)
    for column in range(len(actions)):
        at = observations.shape[1] + column
        for lane in range(count):
            direct = (
                first.projection.network.by_inputs[at, lane] + second.projection.network.by_inputs[at, lane]
            )
            derivative = 1 - actions[column, lane] * actions[column, lane]
            by_actions[column, lane] = (direct + pair.by_inputs[width + column, lane]) * derivative
    _train(networks.actor, count)
    mlp.add_metrics(chunk, (0.0, loss, 0.0, loss, 0.0))
    return 0


@subkernel
def _act(networks: _Networks, observations: ndarray, start: int, count: int) -> None:
    state, (projection, body), actions = networks.encoders.state, networks.actor, networks.actions
    _embed(state, observations, start, count)
    _embed(projection, observations, start, count)
    _copy(projection.network.outputs, body.inputs)
    _copy(state.network.outputs, body.inputs[len(projection.network.outputs) :])
    run(body.forward, count)
    for column in range(len(actions)):
        for lane in range(count):
            actions[column, lane] = layers.tanh(body.outputs[column, lane])


@subkernel
def _value(networks: _Networks, observations: ndarray, start: int, count: int) -> None:
    """Once the states are embedded, and the actions are in place."""
    embedded, pair = networks.encoders.state.network.outputs, networks.encoders.pair
    _copy(embedded, pair.inputs)
    run(pair.forward, count)
    for projection, body in networks.critics:
        _copy(networks.actions, projection.network.inputs[observations.shape[1] :])
        _embed(projection, observations, start, count)
        _copy(projection.network.outputs, body.inputs)
        _copy(pair.outputs, body.inputs[len(embedded) :])
        _copy(embedded, body.inputs[2 * len(embedded) :])
        run(body.forward, count)


@subkernel
def _train(mlp: _EmbeddingMLP, count: int) -> None:
    run(mlp.body.backward_to_both, count)
    _back_through_norm(mlp.projection, mlp.body.by_inputs, count)
    run(mlp.projection.network.backward, count)


@subkernel
def _embed(normalizing: _Normalizing, observations: ndarray, start: int, count: int) -> None:
    network, scales, _ = normalizing
    mlp.put(network.inputs, observations, start, count)
    run(network.forward, count)
    outputs = network.outputs
    for lane in range(count):
        scales[lane] = 0
    for feature in range(len(outputs)):
        for lane in range(count):
            scales[lane] += abs(outputs[feature, lane])
    for lane in range(count):
        scales[lane] = 1 / max(scales[lane] / len(outputs), _LEAST_SIZE)
    for feature in range(len(outputs)):
        for lane in range(count):
            outputs[feature, lane] *= scales[lane]


@subkernel
def _back_through_norm(normalizing: _Normalizing, by_normalized: ndarray, count: int) -> None:
    """With y = x / mean|x|, the gradient at x is (g - sign(y) mean(g y)) / mean|x|."""
    network, scales, means = normalizing
    outputs, share = network.outputs, float32(1 / len(network.outputs))
    for lane in range(count):
        means[lane] = 0
    for feature in range(len(outputs)):
        for lane in range(count):
            means[lane] += share * by_normalized[feature, lane] * outputs[feature, lane]
    for feature in range(len(outputs)):
        for lane in range(count):
            pull = means[lane] if outputs[feature, lane] > 0 else -means[lane]
            network.by_outputs[feature, lane] = (by_normalized[feature, lane] - pull) * scales[lane]


@subkernel
def _copy(source: ndarray, target: ndarray) -> None:
    """Into the first features of `target`."""
    for feature in range(len(source)):
        for lane in range(source.shape[1]):
            target[feature, lane] = source[feature, lane]
