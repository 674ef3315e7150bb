"""The built-in MLP, and the user's own network in its place."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from corral.control.config.model import ModelConfig
from corral.core import references
from corral.core.errors import InputError, describe

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "relu": torch.relu,
    "elu": nn.functional.elu,
}


class MLP(nn.Module):
    def __init__(
        self, widths: Sequence[int], activation: str, output_gain: float, layer_norm: bool = False
    ) -> None:
        super().__init__()
        self.activation = activation
        self.shape = (*widths, activation, layer_norm)
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))
        self.norms = nn.ModuleList(map(nn.LayerNorm, widths[1:-1] if layer_norm else ()))
        for layer in self.linears():
            nn.init.orthogonal_(layer.weight, output_gain if layer is self.layers[-1] else math.sqrt(2))
            nn.init.zeros_(layer.bias)

    def linears(self) -> list[nn.Linear]:
        return [layer for layer in self.layers if isinstance(layer, nn.Linear)]

    def layer_norms(self) -> list[nn.LayerNorm]:
        return [norm for norm in self.norms if isinstance(norm, nn.LayerNorm)]

    def forward(self, inputs: Tensor) -> Tensor:
        *hidden, last = self.layers
        activate, norms = ACTIVATIONS[self.activation], self.norms
        for depth, layer in enumerate(hidden):
            inputs = activate(norms[depth](layer(inputs)) if norms else layer(inputs))
        return last(inputs)


def build_network(model: ModelConfig, inputs: int, outputs: int, output_gain: float = 1.0) -> nn.Module:
    """The MLP of `model`, whose last layer starts scaled by `output_gain`, or the user's own network."""
    if model.network is None:
        return MLP([inputs, *model.hidden, outputs], model.activation, output_gain, model.layer_norm)
    build = references.resolve(model.network, "model.network")
    contract = (
        f"model.network is called as network({inputs}, {outputs}, **model.kwargs), and must return "
        f"a torch module that maps [batch, {inputs}] to [batch, {outputs}]."
    )
    try:
        network = build(inputs, outputs, **model.kwargs).to("cpu").eval()
        with torch.no_grad():
            shape = tuple(network(torch.zeros(2, inputs)).shape)
    except Exception as error:
        raise InputError(f"{contract} It failed with {describe(error)}") from error
    if shape != (2, outputs):
        raise InputError(f"{contract} For a batch of 2 it gave {list(shape)}.")
    return network
