"""Activations and LayerNorm, forward and backward. Arrays are flat, and values are [features, lanes]."""

import numpy as np
from numpy import float32, ndarray
from numpy.polynomial import Polynomial

from corral.fused.jit import subkernel

LINEAR, LAYER_NORM, TANH, RELU, ELU = range(5)
ACTIVATIONS = {"tanh": TANH, "relu": RELU, "elu": ELU}
_EPSILON = float32(1e-5)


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


@subkernel
def tanh(x: float32) -> float32:
    x = _TANH_SATURATES if x > _TANH_SATURATES else x
    x = -_TANH_SATURATES if x < -_TANH_SATURATES else x
    square, top, bottom = x * x, _TANH_TOP[0], _TANH_BOTTOM[0]
    for power in range(1, len(_TANH_TOP)):
        top = top * square + _TANH_TOP[power]
        bottom = bottom * square + _TANH_BOTTOM[power]
    return x * top / bottom


@subkernel
def activate(values: ndarray, kind: int) -> None:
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


@subkernel
def through_activation(gradients: ndarray, activated: ndarray, kind: int) -> None:
    if kind == RELU:
        for i in range(len(gradients)):
            gradients[i] *= float32(activated[i] > 0)
    elif kind == ELU:
        for i in range(len(gradients)):
            gradients[i] *= float32(1) if activated[i] > 0 else float32(1) + activated[i]
    else:
        for i in range(len(gradients)):
            gradients[i] *= float32(1) - activated[i] * activated[i]


@subkernel
def add_bias_gradient(gradient: ndarray, by_outputs: ndarray, lanes: int, rows: int) -> None:
    for feature in range(len(gradient)):
        upstream, total = by_outputs[feature * lanes :], float32(0)
        for lane in range(rows):
            total += upstream[lane]
        gradient[feature] += total


@subkernel
def layer_norm(
    outputs: ndarray, weight: ndarray, bias: ndarray, inputs: ndarray, inverse_stds: ndarray
) -> None:
    """For the way back, it standardises `inputs` in place, and writes each lane's `inverse_stds`."""
    lanes, share = len(inverse_stds), float32(1 / len(weight))
    means, squares = outputs[:lanes], inverse_stds  # Neither is needed yet.
    for lane in range(lanes):
        means[lane] = squares[lane] = 0
    for feature in range(len(weight)):
        values = inputs[feature * lanes :]
        for lane in range(lanes):
            means[lane] += values[lane]
    for feature in range(len(weight)):
        values = inputs[feature * lanes :]
        for lane in range(lanes):
            values[lane] -= share * means[lane]
            squares[lane] += values[lane] * values[lane]
    for lane in range(lanes):
        inverse_stds[lane] = float32(1) / np.sqrt(share * squares[lane] + _EPSILON)
    for feature in range(len(weight)):
        values, results = inputs[feature * lanes :], outputs[feature * lanes :]
        gain, offset = weight[feature], bias[feature]
        for lane in range(lanes):
            values[lane] *= inverse_stds[lane]
            results[lane] = values[lane] * gain + offset


@subkernel
def add_gain_gradient(gradient: ndarray, by_outputs: ndarray, scores: ndarray, lanes: int, rows: int) -> None:
    """That of LayerNorm's weight. `scores` are the standardised inputs."""
    for feature in range(len(gradient)):
        upstream, own, total = by_outputs[feature * lanes :], scores[feature * lanes :], float32(0)
        for lane in range(rows):
            total += upstream[lane] * own[lane]
        gradient[feature] += total


@subkernel
def through_layer_norm(
    by_inputs: ndarray,
    weight: ndarray,
    by_outputs: ndarray,
    scores: ndarray,
    inverse_stds: ndarray,
    room: ndarray,
) -> None:
    """With z the `scores`, and g the gradient at them: (g - mean(g) - z mean(g z)) / std."""
    lanes, share = len(inverse_stds), float32(1 / len(weight))
    totals, along = room[:lanes], room[lanes:]
    for lane in range(lanes):
        totals[lane] = along[lane] = 0
    for feature in range(len(weight)):
        upstream, own, gain = by_outputs[feature * lanes :], scores[feature * lanes :], weight[feature]
        for lane in range(lanes):
            totals[lane] += gain * upstream[lane]
            along[lane] += gain * upstream[lane] * own[lane]
    for feature in range(len(weight)):
        upstream, own, gain = by_outputs[feature * lanes :], scores[feature * lanes :], weight[feature]
        results = by_inputs[feature * lanes :]
        for lane in range(lanes):
            centered = gain * upstream[lane] - share * (totals[lane] + own[lane] * along[lane])
            results[lane] = centered * inverse_stds[lane]
