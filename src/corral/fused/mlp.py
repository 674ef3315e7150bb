"""Forward and backward passes of an MLP whose parameters lie in one flat float32 vector.

A pass takes a few rows of a batch at a time, so that its values stay in the cache. They lie as
[features, lanes], with a lane for each row. Vectors then run along the rows, and any layer fills them.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32, ndarray

from corral.fused import layers
from corral.fused.jit import subkernel
from corral.fused.layers import LAYER_NORM, LINEAR
from corral.fused.native import aligned_zeros, prefetch
from corral.fused.products import blas, tiles
from corral.fused.tasks import Task, task

# The columns of a table of operations: its kind, and the offset and the size of its weight and of its bias.
KIND, WEIGHT_AT, WEIGHTS, BIAS_AT, BIASES = range(5)
# Those that a pass adds: where its inputs and its outputs start and end among the values.
_INPUTS_AT, _INPUTS_END, _OUTPUTS_AT, _OUTPUTS_END = range(5, 9)

_MOST_TILED_WEIGHTS = 2**17  # In one layer. Beyond the L2 cache, it pays that BLAS repacks them.
_MOST_TILED_LANES, _MOST_BLAS_LANES = 128, 512


class FlatNetwork(NamedTuple):
    """An MLP as kernels see it: views of the flat vectors that hold it, and a table of what it does."""

    parameters: ndarray
    gradients: ndarray
    target: ndarray
    """The parameters of its target network."""
    operations: ndarray
    """A row for each, in order, of which the first and the last are LINEAR. Weights lie as in torch."""


class Pass(NamedTuple):
    """Room for some rows to pass through an MLP, and the tasks that take them through.

    Arrays are [features, lanes]. A task's number is how many of the lanes hold rows.
    """

    inputs: ndarray
    forward: Task
    outputs: ndarray
    by_outputs: ndarray
    """The loss's gradient at the outputs, which the next three start from."""
    backward: Task
    """Adds to the gradients of the parameters."""
    backward_to_inputs: Task
    backward_to_both: Task
    by_inputs: ndarray


class Scaling(NamedTuple):
    """How observations are normalised on their way in."""

    shift: ndarray
    scale: ndarray
    limit: float32


class Chunk(NamedTuple):
    """The rows of a minibatch that are now in the lanes of some passes."""

    start: ndarray
    """One number: the first of them."""
    share: ndarray
    """One number: the weight of a row in the minibatch's mean."""
    metrics: ndarray


class _Memory(NamedTuple):
    operations: ndarray
    parameters: ndarray
    gradients: ndarray
    values: ndarray
    by_values: ndarray
    lanes: int
    is_tiled: bool
    room: ndarray
    blas_room: ndarray


def is_tiled(operations: ndarray) -> bool:
    return tiles.IS_SUPPORTED and bool(operations[:, WEIGHTS].max() <= _MOST_TILED_WEIGHTS)


def lanes_for(rows: int, operations: ndarray) -> int:
    """As few as take `rows` rows in the fewest passes."""
    passes = -(-rows // (_MOST_TILED_LANES if is_tiled(operations) else _MOST_BLAS_LANES))
    return -(-rows // (passes * tiles.VECTOR)) * tiles.VECTOR


def new_pass(network: FlatNetwork, lanes: int) -> Pass:
    parameters, gradients, _, operations = network
    assert lanes % tiles.VECTOR == 0
    inputs = operations[0, WEIGHTS] // operations[0, BIASES]
    spans, span, end = [], (0, inputs), inputs
    for kind, width in operations[:, [KIND, BIASES]]:
        before = span
        if width:  # An activation works in place.
            span = end, end + width
            end = span[1] + (kind == LAYER_NORM)  # One more feature holds each lane's inverse std.
        spans.append((*before, *span))
    values, by_values = (aligned_zeros((end + tiles.VECTOR, lanes)) for _ in range(2))
    room = aligned_zeros(((max(inputs, *operations[:, BIASES]) + tiles.VECTOR) * lanes,))
    table = np.concatenate([operations, lanes * np.array(spans)], axis=1)
    flat = parameters, gradients, values.reshape(-1), by_values.reshape(-1)
    memory = _Memory(table, *flat, int(lanes), is_tiled(operations), room, blas.new_room())
    return Pass(
        inputs=values[:inputs],
        forward=_forward.bind(memory),
        outputs=values[slice(*span)],
        by_outputs=by_values[slice(*span)],
        backward=_backward.bind(memory, True, False),
        backward_to_inputs=_backward.bind(memory, False, True),
        backward_to_both=_backward.bind(memory, True, True),
        by_inputs=by_values[:inputs],
    )


def target_pass(network: FlatNetwork, lanes: int) -> Pass:
    """Through its target network."""
    return new_pass(network._replace(parameters=network.target), lanes)


@subkernel
def copy_row(source: ndarray, source_row: int, target: ndarray, target_row: int) -> None:
    for column in range(source.shape[1]):
        target[target_row, column] = source[source_row, column]


@subkernel
def put(features: ndarray, table: ndarray, start: int, rows: int) -> None:
    """Copy that many rows of `table` into the first lanes of the first `features`."""
    for lane in range(rows):
        for feature in range(table.shape[1]):
            features[feature, lane] = table[start + lane, feature]


@subkernel
def put_scaled(features: ndarray, table: ndarray, start: int, rows: int, scaling: Scaling) -> None:
    for lane in range(rows):
        for feature in range(table.shape[1]):
            features[feature, lane] = scaled(table[start + lane, feature], feature, scaling)


@subkernel
def scaled(value: float32, feature: int, scaling: Scaling) -> float32:
    score, limit = (value - scaling.shift[feature]) * scaling.scale[feature], scaling.limit
    return limit if score > limit else (-limit if score < -limit else score)


@subkernel
def add_metrics(chunk: Chunk, sums: tuple[float, ...]) -> None:
    """Add the chunk's part to the minibatch's means."""
    for index in range(len(sums)):
        chunk.metrics[index] += chunk.share[0] * sums[index]


@task
def _forward(rows: int, memory: _Memory) -> int:
    lanes = memory.lanes
    for index in range(len(memory.operations)):
        operation = memory.operations[index]
        inputs, outputs = _inputs_and_outputs(memory.values, operation)
        weight, bias = _weight_and_bias(memory.parameters, operation)
        if operation[KIND] == LINEAR and memory.is_tiled:
            prefetch(weight)
            tiles.forward(outputs, weight, bias, inputs, lanes)
        elif operation[KIND] == LINEAR:
            blas.forward(outputs, weight, bias, inputs, lanes, memory.blas_room)
        elif operation[KIND] == LAYER_NORM:
            layers.layer_norm(outputs, weight, bias, inputs, memory.values[operation[_OUTPUTS_END] :][:lanes])
        else:
            layers.activate(outputs, operation[KIND])
    return 0


@task
def _backward(rows: int, memory: _Memory, is_to_weights: bool, is_to_inputs: bool) -> int:
    lanes = memory.lanes
    for index in range(len(memory.operations) - 1, -1, -1):
        operation = memory.operations[index]
        inputs, outputs = _inputs_and_outputs(memory.values, operation)
        by_inputs, by_outputs = _inputs_and_outputs(memory.by_values, operation)
        if is_to_weights:
            by_weight, by_bias = _weight_and_bias(memory.gradients, operation)
            layers.add_bias_gradient(by_bias, by_outputs, lanes, rows)
            if operation[KIND] == LINEAR and memory.is_tiled:
                tiles.add_weight_gradient(by_weight, by_outputs, inputs, lanes, rows, memory.room)
            elif operation[KIND] == LINEAR:
                blas.add_weight_gradient(by_weight, by_outputs, inputs, lanes, rows, memory.blas_room)
            elif operation[KIND] == LAYER_NORM:
                layers.add_gain_gradient(by_weight, by_outputs, inputs, lanes, rows)
        if index == 0 and not is_to_inputs:
            break

        weight, _ = _weight_and_bias(memory.parameters, operation)
        if operation[KIND] == LINEAR and memory.is_tiled:
            tiles.to_inputs(by_inputs, weight, by_outputs, lanes)
        elif operation[KIND] == LINEAR:
            blas.to_inputs(by_inputs, weight, by_outputs, lanes, memory.blas_room)
        elif operation[KIND] == LAYER_NORM:
            inverse_stds = memory.values[operation[_OUTPUTS_END] :][:lanes]
            layers.through_layer_norm(by_inputs, weight, by_outputs, inputs, inverse_stds, memory.room)
        else:
            layers.through_activation(by_outputs, outputs, operation[KIND])
    return 0


@subkernel
def _inputs_and_outputs(values: ndarray, operation: ndarray) -> tuple[ndarray, ndarray]:
    inputs = values[operation[_INPUTS_AT] : operation[_INPUTS_END]]
    return inputs, values[operation[_OUTPUTS_AT] : operation[_OUTPUTS_END]]


@subkernel
def _weight_and_bias(vector: ndarray, operation: ndarray) -> tuple[ndarray, ndarray]:
    """An operation's parts of a flat vector. An activation's are empty."""
    weight_at, bias_at = operation[WEIGHT_AT], operation[BIAS_AT]
    return vector[weight_at : weight_at + operation[WEIGHTS]], vector[bias_at : bias_at + operation[BIASES]]
