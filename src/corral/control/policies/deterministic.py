"""A policy of one network, which explores by adding noise to what that network gives."""

import torch
from torch import Tensor

from corral.control.config.model import ModelConfig
from corral.control.networks.base import LOG_STD_RANGE, PolicyNetwork, masks_or_none
from corral.control.networks.mlp import build_network
from corral.control.policies.base import ControlPolicy
from corral.control.spaces.actions import ActionCodec, BoxActions, CompositeActions
from corral.control.spaces.observations import ObservationCodec
from corral.core.errors import InputError
from corral.functional.distributions import Categorical, Gaussian


class DeterministicActor(PolicyNetwork):
    """Gives a logit for each option, or one Box action. A sampled Box action has a std of `noise`."""

    noise: Tensor

    def __init__(self, observations: ObservationCodec, actions: ActionCodec, model: ModelConfig) -> None:
        super().__init__(observations, model)
        if isinstance(actions, CompositeActions):
            raise InputError(f"This algorithm takes no Dict or Tuple of actions: {actions.space}. Use ppo.")
        if isinstance(actions, BoxActions):
            actions.require_bounds()
        self.sizes = actions.sizes
        self.actor = build_network(model, self.vision.outputs, actions.outputs, output_gain=0.01)
        self.register_buffer("noise", torch.ones(()))

    def distribution(self, features: Tensor, masks: Tensor) -> Categorical | Gaussian:
        outputs = self.actor(features)
        if self.sizes:
            return Categorical(outputs, self.sizes, masks_or_none(masks))
        return Gaussian(outputs.tanh(), self.noise.log().clamp(*LOG_STD_RANGE))


class DeterministicPolicy(ControlPolicy[DeterministicActor]):
    """A policy of one network, which gives an action or a score for each option."""

    kind = "noisy_actor"
    network_class = DeterministicActor
    model_class = ModelConfig
