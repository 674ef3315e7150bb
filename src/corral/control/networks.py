"""The torch modules of control policies."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from corral.control.actions import ActionCodec
from corral.control.config import ActorCriticConfig, ModelConfig
from corral.control.memory import Memory
from corral.control.observations import ObservationCodec
from corral.control.vision import Vision
from corral.core import references
from corral.core.errors import InputError, describe
from corral.functional.distributions import Categorical, Distribution, Gaussian


class MLP(nn.Module):
    def __init__(self, widths: Sequence[int], activation: str, output_gain: float) -> None:
        super().__init__()
        self.relu = activation == "relu"
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))
        for layer in self.linears():
            nn.init.orthogonal_(layer.weight, output_gain if layer is self.layers[-1] else math.sqrt(2))
            nn.init.zeros_(layer.bias)

    def linears(self) -> list[nn.Linear]:
        return [layer for layer in self.layers if isinstance(layer, nn.Linear)]

    def forward(self, inputs: Tensor) -> Tensor:
        *hidden, last = self.layers
        for layer in hidden:
            inputs = layer(inputs).relu() if self.relu else layer(inputs).tanh()
        return last(inputs)


class ActorCritic(nn.Module):
    """Separate networks for the distribution over actions and for the value, on features that they share."""

    def __init__(
        self, observations: ObservationCodec, actions: ActionCodec, model: ActorCriticConfig
    ) -> None:
        super().__init__()
        self.sizes = actions.sizes
        self.vision = Vision(observations, model)
        self.memory = Memory(self.vision.outputs, model.lstm)
        # A small last layer starts the policy near uniform.
        self.actor = build_network(model, self.memory.outputs, actions.outputs, output_gain=0.01)
        self.critic = build_network(model, self.memory.outputs, 1, output_gain=1.0)
        self.log_std = nn.Parameter(torch.full((0 if self.sizes else actions.outputs,), model.log_std))
        # With dropout or batch statistics, an update would not see the policy that acted.
        self.eval()

    def features(
        self, observations: Tensor, memory: Tensor, follows: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """What the actor and the critic read, and the memory after it. See `Memory.forward`."""
        return self.memory(self.vision(observations), memory, follows)

    def distribution(self, features: Tensor, masks: Tensor) -> Distribution:
        """`masks` is [batch, outputs], or [batch, 0] when every action is legal."""
        outputs = self.actor(features)
        if self.sizes:
            return Categorical(outputs, self.sizes, masks if masks.shape[1] else None)
        return Gaussian(outputs, self.log_std)

    def values(self, features: Tensor) -> Tensor:
        return self.critic(features).squeeze(-1)


def build_network(model: ModelConfig, inputs: int, outputs: int, output_gain: float) -> nn.Module:
    if model.network is None:
        return MLP([inputs, *model.hidden, outputs], model.activation, output_gain)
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
