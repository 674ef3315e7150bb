"""A policy's deterministic actions for an evaluation, without the cost of calling torch's modules."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from numpy import ndarray
from torch import Tensor, nn

from corral.control.networks.base import PolicyNetwork
from corral.control.networks.lstm import OptionalLSTM
from corral.control.networks.mlp import ACTIVATIONS, MLP
from corral.control.networks.vision import Vision
from corral.control.spaces.actions import checked_actions

_PLAIN_MODULES = (Vision, OptionalLSTM, MLP, nn.ModuleList, nn.Linear, nn.LayerNorm)


def is_plain(network: PolicyNetwork) -> bool:
    """Whether it holds only built-in MLPs on the CPU, which read the observations and have no hooks."""
    parts = list(network.modules())[1:]
    is_unedited = all(
        type(part) in _PLAIN_MODULES and not (part._forward_hooks or part._forward_pre_hooks)
        for part in parts
    )
    return is_unedited and network.device.type == "cpu" and not network.vision.has_images


class GreedyPolicy:
    """Runs the MLP's own torch operations in their order, so its actions are the policy's, bit for bit."""

    def __init__(self, policy: Any, mlp: MLP, choose: Callable[[Tensor, ndarray], ndarray]) -> None:
        """`choose` takes the MLP's outputs and the masks, and gives a row of floats for each action."""
        self.initial_state = policy.initial_state
        self._normalize, self._to_env = policy.preprocessor.normalize, policy.actions.to_env
        self._choose = choose
        *hidden, last = mlp.linears()
        self._operations: list[Callable[[Tensor], Tensor]] = []
        for depth, layer in enumerate(hidden):
            self._operations.append(_linear(layer))
            if mlp.norms:
                self._operations.append(_layer_norm(mlp.layer_norms()[depth]))
            self._operations.append(ACTIVATIONS[mlp.activation])
        self._operations.append(_linear(last))

    def act_flat(
        self, observations: ndarray, masks: ndarray, state: ndarray, rng: None
    ) -> tuple[ndarray, ndarray]:
        numbers = torch.from_numpy(self._normalize(observations))
        for operation in self._operations:
            numbers = operation(numbers)
        return self._to_env(checked_actions(self._choose(numbers, masks))), state


def _linear(layer: nn.Linear) -> Callable[[Tensor], Tensor]:
    bias, weight = layer.bias.detach(), layer.weight.detach().T
    return lambda inputs: torch.addmm(bias, inputs, weight)


def _layer_norm(norm: nn.LayerNorm) -> Callable[[Tensor], Tensor]:
    weight, bias, shape = norm.weight.detach(), norm.bias.detach(), norm.normalized_shape
    return partial(nn.functional.layer_norm, normalized_shape=shape, weight=weight, bias=bias, eps=norm.eps)
