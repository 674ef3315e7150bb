"""Deep Q-Networks (Mnih et al. 2015), with double targets (van Hasselt et al. 2016)."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.nn.functional import huber_loss

from corral.algorithms.dqn import kernel
from corral.algorithms.dqn.config import DQNConfig
from corral.control.envs import Envs
from corral.control.learn.engine import control_device, layer_table
from corral.control.networks.mlp import MLP
from corral.control.off_policy import Gradient, OffPolicy
from corral.control.policies.base import QPolicy
from corral.control.replay import Transitions
from corral.control.trainee import Trainee
from corral.core.protocols import Metrics


class Prediction(NamedTuple):
    values: Tensor
    """Of the action that was taken."""
    targets: Tensor


class DQN(OffPolicy):
    config_class = DQNConfig
    config: DQNConfig
    policy: QPolicy

    def loss(self, batch: Transitions[Tensor], prediction: Prediction) -> Mapping[str, Tensor] | Tensor:
        """Named terms, whose means are summed and logged. Override this to change what DQN optimises."""
        return {"value": batch.weights * huber_loss(prediction.values, prediction.targets, reduction="none")}

    _built_in_loss = loss

    def _build(self, envs: Envs) -> None:
        config = self.config
        self.policy = QPolicy.for_envs(envs, config)
        network = self.policy.network.to(control_device(config, self.policy.network))
        self._q = Trainee(network, config.max_grad_norm, is_fused=config.engine != "torch")
        self._trainees, self._action_width = {"q": self._q}, 1
        self._choose_engine(envs)

    def _explore(self, observations: ndarray, masks: ndarray, is_warm_up: bool) -> tuple[ndarray, Any]:
        reader = self.policy.reader
        if self._choice.is_fused:
            actions = kernel.best_actions(
                self._arrays[0], *self._shape, reader.normalize(observations), masks
            )
        elif is_warm_up:
            actions = np.zeros((len(masks), 1), np.float32)
        else:
            with torch.no_grad():
                values = self._q.network.values(self._q.network.vision(reader.read(observations)))
            actions = _best(values, self._tensor(masks)).float().cpu().numpy()
        envs = (self.rng.random(len(masks)) < (1 if is_warm_up else self.epsilon)).nonzero()[0]
        if len(envs):
            draws = 1 + self.rng.random((len(envs), self.policy.actions.outputs))
            actions[envs, 0] = (draws * masks[envs] if masks.size else draws).argmax(axis=1)
        return actions, self.policy.actions.to_env(actions)

    def _torch_gradient(self, arrays: Transitions[ndarray]) -> Gradient:
        batch = self._tensors(arrays)
        network, target = self._q.network, self._q.target
        with torch.no_grad():
            later = target.values(target.vision(batch.next_observations))
            choosing = (
                network.values(network.vision(batch.next_observations)) if self.config.double else later
            )
            targets = (
                batch.rewards + batch.discounts * later.gather(1, _best(choosing, batch.next_masks))[:, 0]
            )
        values = network.values(network.vision(batch.observations)).gather(1, batch.actions.long())[:, 0]
        metrics = self._backward(self.loss(batch, Prediction(values, targets)), q=values)
        return metrics, (values.detach() - targets).cpu().numpy()

    def _apply(self) -> float:
        norm = self._q.step(self.lr)
        if self._q.optimizer.count % self.config.target_every_updates == 0:
            self._q.move_target(self.config.tau)
        return norm

    def _follow_schedules(self) -> None:
        super()._follow_schedules()
        self.epsilon = self.config.scheduled(self.config.epsilon, self.steps)

    def _settings(self) -> Metrics:
        self.policy.network.epsilon.fill_(self.epsilon)  # The policy samples as training last did.
        return {**super()._settings(), "epsilon": self.epsilon}

    def _prepare_kernels(self) -> None:
        network = self.policy.network
        assert isinstance(network.head, MLP)
        self._arrays = self._q.arrays()
        self._shape = layer_table(network.head), network.head.relu, network.dueling

    def _fused_gradient(self, batch: Transitions[ndarray]) -> Gradient:
        values, errors = kernel.gradient(self._arrays, *self._shape, tuple(batch), self.config.double)
        return dict(zip(kernel.METRICS, values, strict=True)), errors


def _best(values: Tensor, masks: Tensor) -> Tensor:
    return (values.masked_fill(~masks, -math.inf) if masks.shape[1] else values).argmax(1, keepdim=True)
