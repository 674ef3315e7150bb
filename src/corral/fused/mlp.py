"""Forward and backward passes of an MLP whose parameters lie in one flat float32 vector."""

from typing import NamedTuple

import numpy as np
from numpy import float32, ndarray
from numpy.polynomial import Polynomial

from corral.fused.jit import kernel

# The columns of a table of operations: its kind, and the offset and the size of its weight and of its bias.
KIND, WEIGHT_AT, WEIGHTS, BIAS_AT, BIASES = range(5)
LINEAR, LAYER_NORM, TANH, RELU, ELU = range(5)
ACTIVATIONS = {"tanh": TANH, "relu": RELU, "elu": ELU}
LAYER_NORM_EPSILON = 1e-5


class FlatNetwork(NamedTuple):
    """An MLP as kernels see it: views of the flat vectors that hold it, and a table of what it does."""

    parameters: ndarray
    gradients: ndarray
    target: ndarray
    """The parameters of its target network."""
    operations: ndarray
    """A row for each, in order, of which the first and the last are LINEAR. Weights lie as in torch."""


def _tanh_fraction(depth: int) -> tuple[tuple[float32, ...], tuple[float32, ...]]:
    """Lambert's tanh x = x / (1 + x^2 / (3 + x^2 / (5 + ...))), cut off, as x P(x^2) / Q(x^2)."""
    top, bottom = Polynomial([0]), Polynomial([1])
    for term in range(2 * depth - 1, 0, -2):
        top, bottom = bottom, term * bottom + Polynomial([0, 1]) * top
    numerator, denominator = ((part.coef[::-1] / bottom.coef[0]).astype(float32) for part in (top, bottom))
    return tuple(numerator), tuple(denominator)


# libm's tanh does not vectorise, and would take most of the update. This is as accurate as float32 allows.
_TANH_TOP, _TANH_BOTTOM = _tanh_fraction(13)
_TANH_SATURATES = float32(8.5)


@kernel
def tanh(x: float32) -> float32:
    x = _TANH_SATURATES if x > _TANH_SATURATES else x
    x = -_TANH_SATURATES if x < -_TANH_SATURATES else x
    square, top, bottom = x * x, _TANH_TOP[0], _TANH_BOTTOM[0]
    for power in range(1, len(_TANH_TOP)):
        top = top * square + _TANH_TOP[power]
        bottom = bottom * square + _TANH_BOTTOM[power]
    return x * top / bottom


@kernel
def forward(network: FlatNetwork, inputs: ndarray) -> list[ndarray]:
    """The inputs and each operation's outputs, [batch, width]. An activation overwrites what it reads."""
    activations = [inputs]
    for operation in network.operations:
        values = activations[-1]
        if operation[KIND] == LINEAR:
            values = _linear(values, network.parameters, operation)
        elif operation[KIND] == LAYER_NORM:
            values = _layer_norm(values, network.parameters, operation)
        else:
            _activate(values.reshape(values.size), operation[KIND])
        activations.append(values)
    return activations


@kernel
def target_outputs(network: FlatNetwork, inputs: ndarray) -> ndarray:
    target = FlatNetwork(network.target, network.gradients, network.target, network.operations)
    return forward(target, inputs)[-1]


@kernel
def backward(network: FlatNetwork, activations: list[ndarray], upstream: ndarray) -> None:
    """From the loss's gradient at the outputs, `upstream`, write this network's share of the gradients."""
    for index in range(len(network.operations) - 1, -1, -1):
        operation = network.operations[index]
        if operation[WEIGHTS]:
            _write_gradients(network.gradients, operation, activations[index], upstream)
        if index > 0:
            upstream = _to_inputs(network.parameters, operation, activations[index], upstream)


@kernel
def backward_to_inputs(network: FlatNetwork, activations: list[ndarray], upstream: ndarray) -> ndarray:
    """The loss's gradient at the inputs, and at no parameter."""
    for index in range(len(network.operations) - 1, -1, -1):
        upstream = _to_inputs(network.parameters, network.operations[index], activations[index], upstream)
    return upstream


@kernel
def weight_and_bias(vector: ndarray, operation: ndarray) -> tuple[ndarray, ndarray]:
    """An operation's parts of a flat vector, both flat. An activation's are empty."""
    weight_at, bias_at = operation[WEIGHT_AT], operation[BIAS_AT]
    return vector[weight_at : weight_at + operation[WEIGHTS]], vector[bias_at : bias_at + operation[BIASES]]


@kernel
def _linear(inputs: ndarray, parameters: ndarray, operation: ndarray) -> ndarray:
    weight, bias = weight_and_bias(parameters, operation)
    outputs = np.dot(inputs, weight.reshape(len(bias), inputs.shape[1]).T)
    for row in range(len(outputs)):
        for column in range(len(bias)):
            outputs[row, column] += bias[column]
    return outputs


@kernel
def _layer_norm(inputs: ndarray, parameters: ndarray, operation: ndarray) -> ndarray:
    weight, bias = weight_and_bias(parameters, operation)
    outputs = np.empty(inputs.shape, float32)
    for row in range(len(inputs)):
        mean, inverse_std = _mean_and_inverse_std(inputs, row)
        for column in range(len(bias)):
            outputs[row, column] = (inputs[row, column] - mean) * inverse_std * weight[column] + bias[column]
    return outputs


@kernel
def _mean_and_inverse_std(values: ndarray, row: int) -> tuple[float32, float32]:
    width, total, squares = values.shape[1], float32(0), float32(0)
    for column in range(width):
        total += values[row, column]
    mean = total / float32(width)
    for column in range(width):
        squares += (values[row, column] - mean) * (values[row, column] - mean)
    return mean, float32(1) / np.sqrt(squares / float32(width) + float32(LAYER_NORM_EPSILON))


@kernel
def _activate(values: ndarray, kind: int) -> None:
    if kind == RELU:
        for i in range(len(values)):
            values[i] = float32(0) if values[i] < 0 else values[i]
    elif kind == ELU:
        for i in range(len(values)):
            half = tanh(float32(0.5) * values[i])  # This way to exp(x) - 1 vectorises.
            values[i] = float32(2) * half / (float32(1) - half) if values[i] < 0 else values[i]
    else:
        for i in range(len(values)):
            values[i] = tanh(values[i])


@kernel
def _write_gradients(gradients: ndarray, operation: ndarray, inputs: ndarray, upstream: ndarray) -> None:
    by_weight, by_bias = weight_and_bias(gradients, operation)
    by_bias[:] = 0
    for row in range(len(upstream)):
        for column in range(len(by_bias)):
            by_bias[column] += upstream[row, column]
    if operation[KIND] == LINEAR:
        np.dot(upstream.T, inputs, by_weight.reshape(len(by_bias), inputs.shape[1]))
        return
    by_weight[:] = 0
    for row in range(len(inputs)):
        mean, inverse_std = _mean_and_inverse_std(inputs, row)
        for column in range(len(by_weight)):
            by_weight[column] += upstream[row, column] * (inputs[row, column] - mean) * inverse_std


@kernel
def _to_inputs(parameters: ndarray, operation: ndarray, inputs: ndarray, upstream: ndarray) -> ndarray:
    """From the gradient at an operation's outputs to that at its inputs. Only LINEAR spares `upstream`."""
    weight, _ = weight_and_bias(parameters, operation)
    if operation[KIND] == LINEAR:
        return np.dot(upstream, weight.reshape(upstream.shape[1], inputs.shape[1]))
    if operation[KIND] == LAYER_NORM:
        _through_layer_norm(upstream, inputs, weight)
    else:
        _through_activation(upstream.reshape(upstream.size), inputs.reshape(inputs.size), operation[KIND])
    return upstream


@kernel
def _through_layer_norm(gradients: ndarray, inputs: ndarray, weight: ndarray) -> None:
    """With z the standardised inputs, and g the gradient at them: (g - mean(g) - z mean(g z)) / std."""
    width = float32(len(weight))
    for row in range(len(inputs)):
        mean, inverse_std = _mean_and_inverse_std(inputs, row)
        total = along = float32(0)
        for column in range(len(weight)):
            gradients[row, column] *= weight[column]
            total += gradients[row, column]
            along += gradients[row, column] * (inputs[row, column] - mean) * inverse_std
        for column in range(len(weight)):
            score = (inputs[row, column] - mean) * inverse_std
            gradients[row, column] = (gradients[row, column] - (total + score * along) / width) * inverse_std


@kernel
def _through_activation(gradients: ndarray, activated: ndarray, kind: int) -> None:
    if kind == RELU:
        for i in range(len(gradients)):
            gradients[i] = gradients[i] if activated[i] > 0 else float32(0)
    elif kind == ELU:
        for i in range(len(gradients)):
            gradients[i] *= float32(1) if activated[i] > 0 else float32(1) + activated[i]
    else:
        for i in range(len(gradients)):
            gradients[i] *= float32(1) - activated[i] * activated[i]
