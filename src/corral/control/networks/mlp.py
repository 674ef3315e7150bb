"""The torch modules of control policies."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from itertools import pairwise

import torch
from gymnasium import spaces
from torch import Tensor, nn

from corral.control.config import ActorCriticConfig, ModelConfig, QNetworkConfig
from corral.control.networks.lstm import Memory
from corral.control.networks.vision import Vision
from corral.control.spaces.actions import ActionCodec, BoxActions
from corral.control.spaces.observations import ObservationCodec
from corral.core import references
from corral.core.errors import InputError, describe
from corral.functional.distributions import (
    Categorical,
    Distribution,
    EpsilonGreedy,
    Gaussian,
    SquashedGaussian,
)

_LOG_STD_RANGE = (-20.0, 2.0)


class MLP(nn.Module):
    def __init__(self, widths: Sequence[int], activation: str, output_gain: float) -> None:
        super().__init__()
        self.relu = activation == "relu"
        self.shape = (*widths, activation)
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


class PolicyNetwork(nn.Module):
    """From a row of inputs to features, and from those to a distribution over actions."""

    _marker: Tensor

    def __init__(self, observations: ObservationCodec, model: ModelConfig, lstm: int | None = None) -> None:
        super().__init__()
        self.vision = Vision(observations, model)
        self.memory = Memory(self.vision.outputs, lstm)
        # It moves with the network, and is far quicker to reach than a parameter.
        self.register_buffer("_marker", torch.empty(0), persistent=False)

    @property
    def device(self) -> torch.device:
        return self._marker.device

    def features(
        self, observations: Tensor, memory: Tensor, follows: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """What the last networks read, and the memory after it. See `Memory.forward`."""
        return self.memory(self.vision(observations), memory, follows)

    @abstractmethod
    def distribution(self, features: Tensor, masks: Tensor) -> Distribution:
        """`masks` is [batch, outputs], or [batch, 0] when every action is legal."""


class ActorCritic(PolicyNetwork):
    """Separate networks for the distribution over actions and for the value, on features that they share."""

    def __init__(
        self, observations: ObservationCodec, actions: ActionCodec, model: ActorCriticConfig
    ) -> None:
        super().__init__(observations, model, model.lstm)
        self.sizes = actions.sizes
        # A small last layer starts the policy near uniform.
        self.actor = build_network(model, self.memory.outputs, actions.outputs, output_gain=0.01)
        self.critic = build_network(model, self.memory.outputs, 1, output_gain=1.0)
        self.log_std = nn.Parameter(torch.full((0 if self.sizes else actions.outputs,), model.log_std))

    def distribution(self, features: Tensor, masks: Tensor) -> Categorical | Gaussian:
        outputs = self.actor(features)
        if self.sizes:
            return Categorical(outputs, self.sizes, given(masks))
        return Gaussian(outputs, self.log_std)

    def values(self, features: Tensor) -> Tensor:
        return self.critic(features).squeeze(-1)


class QNetwork(PolicyNetwork):
    """The value of each action. It acts epsilon-greedily."""

    epsilon: Tensor

    def __init__(self, observations: ObservationCodec, actions: ActionCodec, model: QNetworkConfig) -> None:
        super().__init__(observations, model)
        if not isinstance(actions.space, spaces.Discrete):
            raise InputError(
                f"DQN needs one Discrete action, not {actions.space}. Use ppo, or sac for a Box."
            )
        self.dueling = model.dueling
        self.head = build_network(
            model, self.vision.outputs, actions.outputs + model.dueling, output_gain=0.1
        )
        self.register_buffer("epsilon", torch.ones(()))

    def values(self, features: Tensor) -> Tensor:
        """With dueling, the last output is the state's value: Q = V + A - mean(A) (Wang et al. 2016)."""
        outputs = self.head(features)
        if not self.dueling:
            return outputs
        advantages = outputs[:, :-1]
        return advantages + (outputs[:, -1:] - advantages.mean(1, keepdim=True))

    def distribution(self, features: Tensor, masks: Tensor) -> EpsilonGreedy:
        return EpsilonGreedy(self.values(features), self.epsilon, given(masks))


class SquashedActor(PolicyNetwork):
    """A mean and a deviation for each state, squashed into the bounds."""

    def __init__(self, observations: ObservationCodec, actions: ActionCodec, model: ModelConfig) -> None:
        super().__init__(observations, model)
        if not isinstance(actions, BoxActions):
            raise InputError(f"SAC needs a Box of actions, not {actions.space}. Use dqn or ppo.")
        actions.require_bounds()
        self.actor = build_network(model, self.vision.outputs, 2 * actions.outputs, output_gain=0.01)

    def distribution(self, features: Tensor, masks: Tensor) -> SquashedGaussian:
        mean, log_std = self.actor(features).chunk(2, 1)
        return SquashedGaussian(mean, log_std.clamp(*_LOG_STD_RANGE))


class NoisyActor(PolicyNetwork):
    """Logits for choices, or for a Box one action, around which it explores with a deviation of `noise`."""

    noise: Tensor

    def __init__(self, observations: ObservationCodec, actions: ActionCodec, model: ModelConfig) -> None:
        super().__init__(observations, model)
        if isinstance(actions, BoxActions):
            actions.require_bounds()
        self.sizes = actions.sizes
        self.actor = build_network(model, self.vision.outputs, actions.outputs, output_gain=0.01)
        self.register_buffer("noise", torch.ones(()))

    def distribution(self, features: Tensor, masks: Tensor) -> Categorical | Gaussian:
        outputs = self.actor(features)
        if self.sizes:
            return Categorical(outputs, self.sizes, given(masks))
        return Gaussian(outputs.tanh(), self.noise.log().clamp(*_LOG_STD_RANGE))


def given(masks: Tensor) -> Tensor | None:
    return masks if masks.shape[1] else None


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
