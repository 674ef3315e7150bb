"""What the fused engine can run, and the check that a kernel gives the gradient of the loss."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray
from torch import Tensor, nn

from corral.control.config.base import ControlConfig
from corral.control.networks.mlp import MLP
from corral.control.networks.vision import Vision
from corral.core.errors import InputError
from corral.fused import layers


class Gradient(NamedTuple):
    """What computing a gradient gives back. The gradient itself is left in the parameters."""

    metrics: dict[str, float]
    errors: ndarray | None = None
    """Of each transition, for prioritised replay."""


def why_not_fused(config: ControlConfig, network: nn.Module, takes_tensors: bool) -> str | None:
    if config.engine == "torch":
        return "engine=torch"
    has_images = any(isinstance(part, Vision) and part.has_images for part in network.modules())
    if has_images and config.engine == "fused":
        raise InputError("engine=fused reads no images, and this env gives some. Use engine=auto.")
    reasons = {
        "model.network is not the built-in MLP": config.model.network is not None,
        "the env gives images": has_images,
        "the model has an LSTM": any(isinstance(part, nn.LSTM) for part in network.modules()),
        "the fused engine runs only on a CPU": not next(network.parameters()).is_cpu,
        "the env gives tensors": takes_tensors,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def gradients_agree(module: nn.Module, expected: Tensor, found: Tensor) -> bool:
    """Whether two flat gradients of `module` agree to float32 rounding, in every layer."""
    networks = [part for part in module.modules() if isinstance(part, MLP)]
    others = set(module.parameters()).difference(*(network.parameters() for network in networks))
    tolerances: list[tuple[Sequence[Tensor], float]] = [([parameter], 1e-3) for parameter in others]
    for network in networks:
        *hidden, last = (list(layer.parameters()) for layer in (*network.norms, *network.layers))
        # A ReLU unit within rounding of 0 may be on in one engine and off in the other.
        tolerance = 5e-2 if network.activation == "relu" else 1e-3
        tolerances += [(last, 1e-3), *((layer, tolerance) for layer in hidden)]
    for parameters, tolerance in tolerances:
        span = slice(parameters[0].storage_offset(), parameters[-1].storage_offset() + parameters[-1].numel())
        if (expected[span] - found[span]).norm() > tolerance * expected[span].norm() + 1e-6:
            return False
    return True


def operation_table(network: MLP) -> ndarray:
    """What the network does, and where its weights lie in the flat parameters, as `fused.mlp` takes it."""
    *hidden, last = network.linears()
    rows = []
    for depth, layer in enumerate(hidden):
        rows.append(_with_weights(layers.LINEAR, layer))
        if network.norms:
            rows.append(_with_weights(layers.LAYER_NORM, network.layer_norms()[depth]))
        rows.append((layers.ACTIVATIONS[network.activation], 0, 0, 0, 0))
    return np.array([*rows, _with_weights(layers.LINEAR, last)], np.int64)


def _with_weights(kind: int, layer: nn.Linear | nn.LayerNorm) -> tuple[int, ...]:
    weight, bias = layer.weight, layer.bias
    return kind, int(weight.storage_offset()), weight.numel(), int(bias.storage_offset()), bias.numel()
