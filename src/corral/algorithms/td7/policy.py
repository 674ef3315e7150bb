"""TD7's networks. Each reads a state both as it is and as the encoders embed it."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from corral.algorithms.td7.config import TD7ModelConfig
from corral.control.networks.base import LOG_STD_RANGE, PolicyNetwork
from corral.control.networks.mlp import MLP, build_network
from corral.control.policies.base import ControlPolicy
from corral.control.spaces.actions import ActionCodec, BoxActions
from corral.control.spaces.observations import ObservationCodec
from corral.core.errors import InputError
from corral.functional.distributions import Gaussian

LEAST_SIZE = 1e-8


def normalized(values: Tensor) -> Tensor:
    """To a mean size of 1, so that embeddings can neither grow without end nor collapse."""
    return values / values.abs().mean(1, keepdim=True).clamp(min=LEAST_SIZE)


class Encoders(nn.Module):
    def __init__(self, state: nn.Module, action_width: int, model: TD7ModelConfig) -> None:
        """They start with a copy of the policy's encoder of states."""
        super().__init__()
        self.state = deepcopy(state)
        self.pair = build_network(model.for_encoders(), model.embedding + action_width, model.embedding)

    def of_state(self, observations: Tensor) -> Tensor:
        return normalized(self.state(observations))

    def of_pair(self, embedded: Tensor, actions: Tensor) -> Tensor:
        """Trained to predict the next state's embedding."""
        return self.pair(torch.cat([embedded, actions], 1))


class EmbeddingMLP(nn.Module):
    """An MLP over a normalised linear map of its raw inputs, and over embeddings."""

    def __init__(
        self, inputs: int, embeddings: int, outputs: int, model: TD7ModelConfig, gain: float
    ) -> None:
        super().__init__()
        self.projection = MLP([inputs, model.embedding], model.activation, output_gain=1.0)
        self.body = build_network(model, (1 + embeddings) * model.embedding, outputs, gain)

    def forward(self, inputs: Tensor, *embeddings: Tensor) -> Tensor:
        return self.body(torch.cat([normalized(self.projection(inputs)), *embeddings], 1))


class Critics(nn.Module):
    def __init__(self, inputs: int, model: TD7ModelConfig) -> None:
        super().__init__()
        self.twins = nn.ModuleList(
            EmbeddingMLP(inputs, 2, 1, model.for_critics().for_encoders(), 1.0) for _ in range(2)
        )

    def forward(self, observations: Tensor, actions: Tensor, encoders: Encoders, embedded: Tensor) -> Tensor:
        """[2, batch]. `embedded` is what `encoders` make of the observations."""
        inputs, pair = torch.cat([observations, actions], 1), encoders.of_pair(embedded, actions)
        return torch.stack([twin(inputs, pair, embedded)[:, 0] for twin in self.twins])


class EmbeddingActor(PolicyNetwork):
    """A sampled action has a std of `noise`."""

    noise: Tensor

    def __init__(self, observations: ObservationCodec, actions: ActionCodec, model: TD7ModelConfig) -> None:
        if not isinstance(actions, BoxActions):
            raise InputError(f"TD7 needs a Box of actions, not {actions.space}. Use dqn or ppo.")
        if observations.images:
            raise InputError("TD7 reads no images. Use sac or ppo.")
        actions.require_bounds()
        super().__init__(observations, model)
        self.encoder = build_network(model.for_encoders(), observations.size, model.embedding)
        self.actor = EmbeddingMLP(observations.size, 1, actions.outputs, model, gain=0.01)
        self.register_buffer("noise", torch.ones(()))

    def share_encoder(self, other: nn.Module) -> None:
        """From now on, its encoder lies in the memory of the `other`."""
        for own, theirs in zip(self.encoder.parameters(), other.parameters(), strict=True):
            own.data = theirs.data

    def distribution(self, features: Tensor, masks: Tensor) -> Gaussian:
        actions = self.actor(features, normalized(self.encoder(features))).tanh()
        return Gaussian(actions, self.noise.log().clamp(*LOG_STD_RANGE))


class EmbeddingPolicy(ControlPolicy[EmbeddingActor]):
    kind = "embedding_actor"
    network_class = EmbeddingActor
    model_class = TD7ModelConfig
