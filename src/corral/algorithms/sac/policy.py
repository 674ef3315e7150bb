"""A Gaussian actor, squashed into the bounds of the actions."""

import torch
from numpy import ndarray
from torch import Tensor

from corral.algorithms.sac.config import WideModelConfig
from corral.control.config.model import ModelConfig
from corral.control.networks.base import LOG_STD_RANGE, PolicyNetwork
from corral.control.networks.mlp import build_network
from corral.control.policies.base import ControlPolicy
from corral.control.spaces.actions import ActionCodec, BoxActions
from corral.control.spaces.observations import ObservationCodec
from corral.core.errors import InputError
from corral.functional.distributions import SquashedGaussian


class SquashedActor(PolicyNetwork):
    """Gives a mean and a log std for each state."""

    def __init__(self, observations: ObservationCodec, actions: ActionCodec, model: ModelConfig) -> None:
        super().__init__(observations, model)
        if not isinstance(actions, BoxActions):
            raise InputError(f"SAC needs a Box of actions, not {actions.space}. Use dqn or ppo.")
        actions.require_bounds()
        self.actor = build_network(model, self.vision.outputs, 2 * actions.outputs, output_gain=0.01)

    def distribution(self, features: Tensor, masks: Tensor | None = None) -> SquashedGaussian:
        mean, log_std = self.actor(features).chunk(2, 1)
        return SquashedGaussian(mean, log_std.clamp(*LOG_STD_RANGE))


class SquashedPolicy(ControlPolicy[SquashedActor]):
    kind = "squashed_actor"
    network_class = SquashedActor
    model_class = WideModelConfig

    @torch.no_grad()
    def sample(self, observations: ndarray, noise: ndarray) -> ndarray:
        """For normalised observations."""
        features = self.network.vision(self.preprocessor.to_tensor(observations))
        return self.network.distribution(features).sample(self._tensor(noise)).cpu().numpy()
