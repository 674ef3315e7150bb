"""A Q-network as a policy."""

import math
from typing import Self

import torch
from gymnasium import spaces
from numpy import ndarray
from torch import Tensor

from corral.algorithms.dqn.config import QNetworkConfig
from corral.control.config.base import ControlConfig
from corral.control.envs.base import AgentSpec
from corral.control.networks.base import PolicyNetwork, masks_or_none
from corral.control.networks.mlp import build_network
from corral.control.policies.base import ControlPolicy
from corral.control.spaces.actions import ActionCodec
from corral.control.spaces.observations import ObservationCodec
from corral.core.errors import InputError
from corral.functional.distributions import EpsilonGreedy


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
        outputs = actions.outputs + 1 if model.dueling else actions.outputs
        self.head = build_network(model, self.vision.outputs, outputs, output_gain=0.1)
        self.register_buffer("epsilon", torch.ones(()))

    def values(self, features: Tensor) -> Tensor:
        """With dueling, the last output is the state's value: Q = V + A - mean(A) (Wang et al. 2016)."""
        outputs = self.head(features)
        if not self.dueling:
            return outputs
        advantages = outputs[:, :-1]
        return advantages + (outputs[:, -1:] - advantages.mean(1, keepdim=True))

    def distribution(self, features: Tensor, masks: Tensor) -> EpsilonGreedy:
        return EpsilonGreedy(self.values(features), self.epsilon, masks_or_none(masks))


class QPolicy(ControlPolicy[QNetwork]):
    kind = "q_network"
    network_class = QNetwork
    model_class = QNetworkConfig

    @classmethod
    def for_envs(cls, spec: AgentSpec, config: ControlConfig) -> Self:
        """Settles the two keys that may be null, since they depend on the network."""
        model, normalize = config.model, config.normalize_observations
        is_mlp = model.network is None
        if model.layer_norm is None:
            model = model.model_copy(update={"layer_norm": is_mlp and min(model.hidden, default=0) > 1})
        settled = {"model": model, "normalize_observations": is_mlp if normalize is None else normalize}
        return super().for_envs(spec, config.model_copy(update=settled))

    @torch.no_grad()
    def best_actions(self, observations: ndarray, masks: ndarray) -> ndarray:
        """For normalised observations."""
        values = self.network.values(self.network.vision(self.preprocessor.to_tensor(observations)))
        return best_legal(values, self._tensor(masks)).float().cpu().numpy()


def best_legal(values: Tensor, masks: Tensor) -> Tensor:
    """[batch, 1]: the legal action of the highest value."""
    legal_values = values.masked_fill(~masks, -math.inf) if masks.shape[1] else values
    return legal_values.argmax(1, keepdim=True)
