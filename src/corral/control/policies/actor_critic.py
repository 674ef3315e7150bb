"""The policy of PPO and A3C."""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from corral.control.batches import RolloutBatch
from corral.control.config.base import ControlConfig
from corral.control.config.on_policy import ActorCriticConfig, OnPolicyConfig
from corral.control.envs.base import AgentSpec
from corral.control.networks.base import PolicyNetwork, masks_or_none
from corral.control.networks.graphs import Graphed
from corral.control.networks.mlp import MLP, build_network
from corral.control.policies.base import ControlPolicy
from corral.control.policies.greedy import GreedyPolicy, is_plain
from corral.control.spaces.actions import ActionCodec, BoxActions, DiscreteActions, checked_actions
from corral.control.spaces.observations import ObservationCodec
from corral.core.errors import InputError
from corral.core.log import warn_once
from corral.functional.arrays import Array, like, on_host
from corral.functional.distributions import Categorical, Gaussian, Hybrid


class ActorCriticPrediction(NamedTuple):
    """What the network, as it is now, makes of each row of a batch."""

    log_probs: Tensor
    entropies: Tensor
    values: Tensor


class ActorCritic(PolicyNetwork):
    """Separate networks for the distribution over actions and for the value, on features that they share."""

    def __init__(
        self,
        observations: ObservationCodec,
        actions: ActionCodec,
        model: ActorCriticConfig,
        central_width: int = 0,
    ) -> None:
        """A central critic reads `central_width` more numbers beside the features."""
        super().__init__(observations, model, model.lstm)
        self.sizes = actions.sizes
        # A small last layer starts the policy near uniform.
        self.actor = build_network(model, self.memory.outputs, actions.outputs, output_gain=0.01)
        self.critic = build_network(
            model.for_critics(), self.memory.outputs + central_width, 1, output_gain=1.0
        )
        self.log_std = nn.Parameter(torch.full((actions.outputs - sum(self.sizes),), model.log_std))

    def distribution(self, features: Tensor, masks: Tensor) -> Categorical | Gaussian | Hybrid:
        return self.distribution_of(self.actor(features), masks)

    def distribution_of(self, outputs: Tensor, masks: Tensor) -> Categorical | Gaussian | Hybrid:
        """The actor's `outputs` are the means of any Box, and then the logits of any choices."""
        width = len(self.log_std)
        if not width:
            return Categorical(outputs, self.sizes, masks_or_none(masks))
        if not self.sizes:
            return Gaussian(outputs, self.log_std)
        choices = Categorical(outputs[:, width:], self.sizes, masks_or_none(masks))
        return Hybrid(Gaussian(outputs[:, :width], self.log_std), choices)

    def values(self, features: Tensor, central: Tensor | None = None) -> Tensor:
        return self.critic(features if central is None else torch.cat([features, central], 1)).squeeze(-1)


class ActorCriticPolicy(ControlPolicy[ActorCritic]):
    """The policy of PPO and A3C: an actor that gives a distribution over actions, and a critic.

    `sample` and `values` take normalised observations. Given NumPy arrays, they return NumPy arrays.
    """

    kind = "actor_critic"
    holds_critic = True
    network_class = ActorCritic
    model_class = ActorCriticConfig
    _graphed_sample: Graphed | None = None

    @classmethod
    def for_envs(cls, spec: AgentSpec, config: ControlConfig) -> Self:
        assert isinstance(config, OnPolicyConfig)
        policy = super().for_envs(spec, config)
        # A stored run of PPO may hold the base's default, which was once its own.
        is_set = config.model.changed_keys("log_std") and config.model.log_std != ActorCriticConfig().log_std
        if is_set and not policy.actions.box:
            warn_once("model.log_std has no effect: it is for Box actions, and these are discrete.")
        # Running statistics need float64, which MPS lacks. There, rollouts pass through NumPy.
        if (
            spec.device
            and spec.device.type != "mps"
            and not config.workers.count
            and config.engine != "fused"
        ):
            if config.device == "auto":
                policy.network.to(spec.device)
            policy.takes_tensors = policy.network.device == spec.device
        if config.cuda_graphs:
            if policy.network.device.type != "cuda":
                raise InputError(
                    f"cuda_graphs needs device=cuda, and this run is on {policy.network.device}."
                )
            policy._graphed_sample = Graphed(policy._sample)
        return policy

    def _new_network(self, model: Any) -> ActorCritic:
        if not self.spec.central_width:
            return super()._new_network(model)
        return ActorCritic(self.spec.observation_codec, self.actions, model, self.spec.central_width)

    def _parts(self, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """The agent's own observation, and what follows it for a central critic."""
        width = self.spec.central_width
        return (inputs[:, :-width], inputs[:, -width:]) if width else (inputs, None)

    def greedy(self) -> Any:
        network = self.network
        is_built_in = type(self) is ActorCriticPolicy and type(network) is ActorCritic
        if is_built_in and isinstance(network.actor, MLP) and is_plain(network):
            return GreedyPolicy(self, network.actor, self._modes)
        return self

    def _modes(self, outputs: Tensor, masks: ndarray) -> ndarray:
        """The mode of the distribution that the actor's `outputs` stand for."""
        codec = self.actions
        if isinstance(codec, BoxActions):
            return outputs.numpy()
        if isinstance(codec, DiscreteActions) and codec.width == 1 and not masks.size:
            return codec.best(outputs.log_softmax(-1).numpy())  # Its rounding decides near ties.
        return self.network.distribution_of(outputs, torch.from_numpy(masks)).mode().numpy()

    def predict(self, batch: RolloutBatch[Tensor]) -> ActorCriticPrediction:
        """Each row's `log_probs`, `entropies` and `values`, from the network as it is now."""
        own, central = self._parts(batch.observations)
        features, _ = self.network.features(own, batch.recurrent_states, batch.follows)
        distribution = self.network.distribution(features, batch.masks)
        log_probs = distribution.log_prob(batch.actions)
        return ActorCriticPrediction(
            log_probs, distribution.entropy(), self.network.values(features, central)
        )

    def sample(self, observations: Array, masks: Array, noise: Array, state: Array) -> tuple[Array, ...]:
        """Sampled actions, their log-probabilities, the values, and the next recurrent state."""
        sample = self._graphed_sample or self._sample
        results = sample(self.preprocessor.to_tensor(observations), *map(self._tensor, (masks, noise, state)))
        return tuple(like(observations, result) for result in results)

    def sample_raw(self, raw: ndarray, masks: ndarray, noise: ndarray, state: ndarray) -> tuple[ndarray, ...]:
        """As `sample`, for observations that are not yet normalised. The actions are sure to be finite."""
        actions, *others = self.sample(self.preprocessor.normalize(raw), masks, noise, state)
        return checked_actions(actions), *others

    @torch.no_grad()
    def values(self, observations: Array, state: Array) -> Array:
        own, central = self._parts(self.preprocessor.to_tensor(observations))
        features, _ = self.network.features(own, self._tensor(state))
        return like(observations, self.network.values(features, central))

    # In a team, a critic may need what the others see, so acting and valuing are apart.

    @torch.no_grad()
    def sample_actions(
        self, raw: ndarray, masks: ndarray, noise: ndarray, state: ndarray
    ) -> tuple[ndarray, ...]:
        """As `sample_raw`, without the values."""
        features, next_state = self.network.features(self.preprocessor.read(raw), self._tensor(state))
        distribution = self.network.distribution(features, self._tensor(masks))
        actions = distribution.sample(self._tensor(noise))
        return checked_actions(on_host(actions)), on_host(distribution.log_prob(actions)), on_host(next_state)

    def values_by_step(self, inputs: ndarray, states: ndarray) -> ndarray:
        """Of normalised [time, rows, ...]. A step at a time bounds the memory that images take."""
        return np.array(list(map(self.values, inputs, states)))

    @torch.no_grad()
    def _sample(self, inputs: Tensor, masks: Tensor, noise: Tensor, state: Tensor) -> tuple[Tensor, ...]:
        features, next_state = self.network.features(inputs, state)
        distribution = self.network.distribution(features, masks)
        actions = distribution.sample(noise)
        return actions, distribution.log_prob(actions), self.network.values(features), next_state
