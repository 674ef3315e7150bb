"""Forward and backward passes of an MLP whose parameters lie in one flat float32 vector."""

from typing import NamedTuple

import numpy as np
from numpy import float32, ndarray
from numpy.polynomial import Polynomial

from corral.fused.jit import kernel


class FlatNetwork(NamedTuple):
    """An MLP as kernels see it: views of the flat vectors that hold it, and where its layers lie in them."""

    parameters: ndarray
    gradients: ndarray
    target: ndarray
    """The parameters of its target network."""
    layers: ndarray
    """For each: the offsets of its weight and bias, its inputs and its outputs. Weights lie as in torch."""
    relu: bool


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
def _weight_and_bias(vector: ndarray, layer: ndarray) -> tuple[ndarray, ndarray]:
    weight_at, bias_at, inputs, outputs = layer[0], layer[1], layer[2], layer[3]
    weight = vector[weight_at : weight_at + outputs * inputs].reshape(outputs, inputs)
    return weight, vector[bias_at : bias_at + outputs]


@kernel
def forward(network: FlatNetwork, inputs: ndarray) -> list[ndarray]:
    """The inputs and each layer's activations, [batch, width]. The last are the network's outputs."""
    parameters, layers, relu = network.parameters, network.layers, network.relu
    activations = [inputs]
    for index in range(len(layers)):
        weight, bias = _weight_and_bias(parameters, layers[index])
        outputs = np.dot(activations[index], weight.T)
        for row in range(len(outputs)):
            for column in range(len(bias)):
                outputs[row, column] += bias[column]
        if index < len(layers) - 1:
            _activate(outputs.reshape(outputs.size), relu)
        activations.append(outputs)
    return activations


@kernel
def target_outputs(network: FlatNetwork, inputs: ndarray) -> ndarray:
    target = FlatNetwork(network.target, network.gradients, network.target, network.layers, network.relu)
    return forward(target, inputs)[-1]


@kernel
def backward(network: FlatNetwork, activations: list[ndarray], upstream: ndarray) -> None:
    """From the loss's gradient at the outputs, `upstream`, write the layers' share of the gradients."""
    parameters, gradients, layers, relu = network.parameters, network.gradients, network.layers, network.relu
    for index in range(len(layers) - 1, -1, -1):
        inputs = activations[index]
        weight_gradient, bias_gradient = _weight_and_bias(gradients, layers[index])
        np.dot(upstream.T, inputs, weight_gradient)
        bias_gradient[:] = 0
        for row in range(len(upstream)):
            for column in range(len(bias_gradient)):
                bias_gradient[column] += upstream[row, column]
        if index > 0:
            upstream = np.dot(upstream, _weight_and_bias(parameters, layers[index])[0])
            _scale_by_derivative(upstream, inputs, relu)


@kernel
def backward_to_inputs(network: FlatNetwork, activations: list[ndarray], upstream: ndarray) -> ndarray:
    """The loss's gradient at the inputs, and at no parameter."""
    parameters, layers, relu = network.parameters, network.layers, network.relu
    for index in range(len(layers) - 1, -1, -1):
        upstream = np.dot(upstream, _weight_and_bias(parameters, layers[index])[0])
        if index > 0:
            _scale_by_derivative(upstream, activations[index], relu)
    return upstream


@kernel
def _activate(values: ndarray, relu: bool) -> None:
    if relu:
        for i in range(len(values)):
            values[i] = float32(0) if values[i] < 0 else values[i]
    else:
        for i in range(len(values)):
            values[i] = tanh(values[i])


@kernel
def _scale_by_derivative(upstream: ndarray, outputs: ndarray, relu: bool) -> None:
    gradients, activated = upstream.reshape(upstream.size), outputs.reshape(outputs.size)
    if relu:
        for i in range(len(gradients)):
            gradients[i] = gradients[i] if activated[i] > 0 else float32(0)
    else:
        for i in range(len(gradients)):
            gradients[i] *= float32(1) - activated[i] * activated[i]
