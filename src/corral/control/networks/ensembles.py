"""Running several networks at once."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from corral.control.networks.mlp import MLP


def run_together(networks: Sequence[nn.Module], inputs: Sequence[Tensor]) -> list[Tensor]:
    """The outputs of `networks[i]` for `inputs[i]`. MLPs of one shape run as one batched product."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, network in enumerate(networks):
        groups[network.shape if isinstance(network, MLP) else index].append(index)
    outputs: dict[int, Tensor] = {}
    for members in groups.values():
        if len(members) == 1:
            outputs[members[0]] = networks[members[0]](inputs[members[0]])
        else:
            mlps = cast(list[MLP], [networks[index] for index in members])
            together = _run_mlps(mlps, torch.stack([inputs[index] for index in members]))
            outputs |= zip(members, together.unbind(), strict=True)
    return [outputs[index] for index in range(len(networks))]


def _run_mlps(mlps: Sequence[MLP], values: Tensor) -> Tensor:
    values = values.mT  # With rows last, each weight's gradient comes out in the weight's own layout.
    for depth, layers in enumerate(zip(*(mlp.linears() for mlp in mlps), strict=True)):
        if depth:
            values = values.relu_() if mlps[0].relu else values.tanh_()
        weights = torch.stack([layer.weight for layer in layers])
        values = torch.baddbmm(torch.stack([layer.bias for layer in layers]).unsqueeze(2), weights, values)
    return values.mT
