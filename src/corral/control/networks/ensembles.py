"""Running several networks at once."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from corral.control.networks.mlp import MLP

_IN_PLACE = {"tanh": torch.tanh_, "relu": torch.relu_, "elu": nn.functional.elu_}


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
        if depth and mlps[0].norms:
            values = _normalize([mlp.layer_norms()[depth - 1] for mlp in mlps], values)
        if depth:
            values = _IN_PLACE[mlps[0].activation](values)
        weights = torch.stack([layer.weight for layer in layers])
        values = torch.baddbmm(torch.stack([layer.bias for layer in layers]).unsqueeze(2), weights, values)
    return values.mT


def _normalize(norms: Sequence[nn.LayerNorm], values: Tensor) -> Tensor:
    """`values` is [networks, width, rows]."""
    scores = nn.functional.layer_norm(values.mT, norms[0].normalized_shape, eps=norms[0].eps).mT
    weights = torch.stack([norm.weight for norm in norms]).unsqueeze(2)
    return scores * weights + torch.stack([norm.bias for norm in norms]).unsqueeze(2)
