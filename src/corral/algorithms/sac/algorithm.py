"""Soft Actor-Critic (Haarnoja et al. 2018), with a learned weight of entropy: its temperature."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from corral.algorithms.sac import kernel
from corral.algorithms.sac.config import SACConfig
from corral.control.config import ModelConfig
from corral.control.envs import Envs
from corral.control.learn.engine import control_device, layer_table
from corral.control.networks.ensembles import run_together
from corral.control.networks.mlp import build_network
from corral.control.networks.vision import Vision
from corral.control.off_policy import Gradient, OffPolicy
from corral.control.policies.base import SquashedPolicy, checked_actions
from corral.control.replay import Transitions
from corral.control.trainee import Trainee
from corral.core.errors import InputError
from corral.core.protocols import Metrics


class Prediction(NamedTuple):
    values: Tensor
    """[2, batch]: each critic's value of the action that was taken."""
    targets: Tensor
    policy_values: Tensor
    """The lower of the critics' values of a fresh action. Its gradient reaches only the actor."""
    log_probs: Tensor
    """Of that action."""


class TwinCritics(nn.Module):
    """They also own the policy's convolutions: trained by the actor too, features tend to collapse."""

    def __init__(self, vision: Vision, action_width: int, model: ModelConfig) -> None:
        super().__init__()
        self.vision = vision
        self.twins = nn.ModuleList(
            build_network(model, vision.outputs + action_width, 1, 1.0) for _ in range(2)
        )

    def forward(self, features: Tensor, actions: Tensor) -> Tensor:
        return torch.stack(run_together(list(self.twins), [torch.cat([features, actions], 1)] * 2))[..., 0]


class SAC(OffPolicy):
    config_class = SACConfig
    config: SACConfig
    policy: SquashedPolicy

    def loss(self, batch: Transitions[Tensor], prediction: Prediction) -> Mapping[str, Tensor] | Tensor:
        """Named terms, whose means are summed and logged. Override this to change what SAC optimises."""
        return {
            "value": batch.weights * (prediction.values - prediction.targets).square(),
            "policy": self.entropy_coef * prediction.log_probs - prediction.policy_values,
            "entropy_coef": -self.log_entropy_coef * (prediction.log_probs.detach() + self.target_entropy),
        }

    _built_in_loss = loss

    @property
    def entropy_coef(self) -> Tensor:
        return self.log_entropy_coef.detach().exp()

    def _build(self, envs: Envs) -> None:
        config = self.config
        self.policy = SquashedPolicy.for_envs(envs, config)
        network, self._action_width = self.policy.network, envs.action_codec.width
        self.target_entropy = -self._action_width if config.target_entropy is None else config.target_entropy
        if self.target_entropy >= (most := self._action_width * math.log(2)):
            raise InputError(
                f"target_entropy must be below {most:.3g}, that of uniform actions. It is usually negative."
            )
        device, is_fused = control_device(config, network), config.engine != "torch"
        critics = TwinCritics(network.vision, self._action_width, config.model).to(device)
        self.log_entropy_coef = nn.Parameter(torch.tensor(math.log(config.entropy_coef), device=device))
        actor = nn.ModuleList([network.to(device).actor, nn.ParameterList([self.log_entropy_coef])])
        self._critics = Trainee(critics, config.max_grad_norm, is_fused)
        self._actor = Trainee(actor, config.max_grad_norm, is_fused)
        self._trainees = {"critics": self._critics, "actor": self._actor}
        self.log_entropy_coef.requires_grad_(config.tune_entropy_coef)
        self._choose_engine(envs, critics)

    def _explore(self, observations: ndarray, masks: ndarray, is_warm_up: bool) -> tuple[ndarray, Any]:
        reader = self.policy.reader
        if is_warm_up:
            actions = self.rng.uniform(-1, 1, (len(masks), self._action_width)).astype(np.float32)
        elif self._choice.is_fused:
            actions, _ = self._fused_sample(reader.normalize(observations))
        else:
            with torch.no_grad():
                actions = self._sample(self.policy.network.vision(reader.read(observations)))[0].cpu().numpy()
        return actions, self.policy.actions.to_env(checked_actions(actions))

    def _torch_gradient(self, arrays: Transitions[ndarray]) -> Gradient:
        batch = self._tensors(arrays)
        vision, target = self.policy.network.vision, self._critics.target
        with torch.no_grad():
            next_actions, next_log_probs = self._sample(vision(batch.next_observations))
            later = target(target.vision(batch.next_observations), next_actions).amin(0)
            targets = batch.rewards + batch.discounts * (later - self.entropy_coef * next_log_probs)
        features = vision(batch.observations)
        values = self._critics.network(features, batch.actions)
        actions, log_probs = self._sample(features.detach())
        policy_values = self._critics.frozen(features.detach(), actions).amin(0)
        terms = self.loss(batch, Prediction(values, targets, policy_values, log_probs))
        metrics = self._backward(terms, q=values, entropy=-log_probs)
        return metrics, (values.detach() - targets).abs().mean(0).cpu().numpy()

    def _sample(self, features: Tensor) -> tuple[Tensor, Tensor]:
        noise = self._tensor(self.policy.actions.noise(self.rng, len(features)))
        return self.policy.network.distribution(features, features[:, :0]).sample_with_log_prob(noise)

    def _apply(self) -> float:
        norm = math.hypot(self._critics.step(self.lr), self._actor.step(self.lr))
        self._critics.move_target(self.config.tau)
        return norm

    def _settings(self) -> Metrics:
        return {**super()._settings(), "entropy_coef": self.entropy_coef.item()}

    # The fused engine

    def _prepare_kernels(self) -> None:
        self._relu = self.config.model.activation == "relu"
        self._fused_actor = *self._actor.arrays()[:2], layer_table(self.policy.network.actor)
        self._fused_critics = (
            *self._critics.arrays(),
            np.stack(list(map(layer_table, self._critics.network.twins))),
        )

    def _fused_sample(self, observations: ndarray) -> tuple[ndarray, ndarray]:
        parameters, _, layers = self._fused_actor
        noise = self.policy.actions.noise(self.rng, len(observations))
        return kernel.act(parameters, layers, self._relu, observations, noise)

    def _fused_gradient(self, batch: Transitions[ndarray]) -> Gradient:
        (parameters, gradients, _), at = self._fused_actor, self.log_entropy_coef.storage_offset()
        critics, entropy_coef = self._fused_critics, math.exp(parameters[at])
        next_actions, next_log_probs = self._fused_sample(batch.next_observations)
        value_loss, q, errors = kernel.critics_gradient(
            critics, self._relu, tuple(batch), next_actions, -entropy_coef * next_log_probs
        )
        noise = self.policy.actions.noise(self.rng, len(errors))
        policy_loss, entropy = kernel.actor_gradient(
            self._fused_actor, critics, self._relu, batch.observations, noise, entropy_coef
        )
        gradients[at] = (entropy - self.target_entropy) * self.log_entropy_coef.requires_grad
        terms = value_loss, policy_loss, float(parameters[at]) * (entropy - self.target_entropy)
        return dict(zip(kernel.METRICS, (*terms, sum(terms), q, entropy), strict=True)), errors
