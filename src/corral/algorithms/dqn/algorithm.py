"""Deep Q-Networks (Mnih et al. 2015), with double targets (van Hasselt et al. 2016)."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.nn.functional import huber_loss

from corral.algorithms.dqn import kernel
from corral.algorithms.dqn.config import DQNConfig
from corral.control.engines import control_device, edit_of, kernel_mismatch, layer_table, why_not_fused
from corral.control.envs import Envs
from corral.control.networks import MLP
from corral.control.off_policy import OffPolicy
from corral.control.policy import QPolicy
from corral.control.replay import Transitions
from corral.control.trainee import Trainee
from corral.core.log import log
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
        return {"q": batch.weights * huber_loss(prediction.values, prediction.targets, reduction="none")}

    _kernel_loss = loss

    def _build(self, envs: Envs) -> None:
        config = self.config
        self.policy = QPolicy.for_envs(envs, config)
        network = self.policy.network.to(control_device(config, self.policy.network))
        self._q = Trainee(network, config.max_grad_norm, is_fused=config.engine != "torch")
        self._trainees, self._action_width = {"q": self._q}, 1
        if reason := why_not_fused(config, self.policy) or edit_of(self, DQN._kernel_loss):
            log.info(f"Engine: torch on {network.device} ({reason})")
        else:
            log.info("Engine: fused")
            self._fuse(envs)

    def _explore(self, observations: ndarray, masks: ndarray, is_warm_up: bool) -> tuple[ndarray, Any]:
        reader, options = self.policy.reader, self.policy.actions.outputs
        draws = self.rng.random((len(masks), 1 + options))
        is_random = draws[:, 0] < (1 if is_warm_up else self.epsilon)
        actions = ((1 + draws[:, 1:]) * masks if masks.shape[1] else draws[:, 1:]).argmax(axis=1)
        if not is_random.all():
            if self.engine == "fused":
                best = kernel.best_actions(
                    self._state[0], *self._shape, reader.normalize(observations), masks
                )
            else:
                with torch.no_grad():
                    values = self._q.network.values(self._q.network.vision(reader.read(observations)))
                best = _best(values, self._tensor(masks))[:, 0].cpu().numpy()
            actions = np.where(is_random, actions, best)
        return actions[:, None], self.policy.actions.to_env(actions[:, None])

    def _gradient(self, batch: Transitions[ndarray]) -> tuple[dict[str, float], ndarray]:
        normalize, next_masks = self.policy.reader.normalize, batch.next_masks
        if next_masks.size:  # A final state may allow nothing. Its value counts only after a time limit.
            next_masks = next_masks | ~next_masks.any(axis=1, keepdims=True)
        batch = batch._replace(
            observations=normalize(batch.observations),
            next_observations=normalize(batch.next_observations),
            next_masks=next_masks,
        )
        if self.engine == "fused" and not self._is_kernel_checked:
            self._check_kernel(batch)
        return self._fused_gradient(batch) if self.engine == "fused" else self._torch_gradient(batch)

    def _torch_gradient(self, arrays: Transitions[ndarray]) -> tuple[dict[str, float], ndarray]:
        network, target, inputs = self._q.network, self._q.target, self.policy.reader.inputs
        batch = Transitions(*map(self._tensor, arrays))._replace(
            observations=inputs(arrays.observations), next_observations=inputs(arrays.next_observations)
        )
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
        if self._q.optimizer.count % self.config.target_every == 0:
            self._q.move_target(self.config.tau)
        return norm

    def _follow_schedules(self) -> None:
        super()._follow_schedules()
        self.epsilon = self.config.scheduled(self.config.epsilon, self.steps)

    def _settings(self) -> Metrics:
        self.policy.network.epsilon.fill_(self.epsilon)  # The policy samples as training last did.
        return {**super()._settings(), "epsilon": self.epsilon}

    # The fused engine

    def _fuse(self, envs: Envs) -> None:
        network = self.policy.network
        assert isinstance(network.head, MLP)
        self.engine, self._is_kernel_checked = "fused", False
        self._state, self._target = self._q.optimizer.state.numpy(), self._q.target_parameters.numpy()
        self._shape = layer_table(network.head), network.head.relu, network.dueling
        # Calls on no rows, so that compiling is not counted as training time.
        observations, masks, column = envs.observations[:0], envs.masks[:0], np.zeros(0, np.float32)
        kernel.best_actions(self._state[0], *self._shape, observations, masks)
        self._fused_gradient(
            Transitions(
                observations, masks, column.reshape(0, 1), column, column, observations, masks, column
            )
        )

    def _fused_gradient(self, batch: Transitions[ndarray]) -> tuple[dict[str, float], ndarray]:
        values, errors = kernel.gradient(
            self._state, self._target, *self._shape, tuple(batch), self.config.double
        )
        return dict(zip(kernel.METRICS, values, strict=True)), errors

    def _check_kernel(self, batch: Transitions[ndarray]) -> None:
        """Once, to catch an edit to the loss's source. Jitter brings in uneven weights and large errors."""
        self._is_kernel_checked = True
        jitter = np.random.default_rng(0).random((2, len(batch.weights)), np.float32)
        probe = batch._replace(rewards=4 * jitter[0] - 2, weights=jitter[1])
        reference, fused = partial(self._torch_gradient, probe), partial(self._fused_gradient, probe)
        self._leave_fused_if(kernel_mismatch(self._q.optimizer, reference, fused, [self.policy.network.head]))

    def _review(self) -> None:
        super()._review()
        self._leave_fused_if(edit_of(self, DQN._kernel_loss))

    def _leave_fused_if(self, reason: str | None) -> None:
        if reason and self.engine == "fused":
            log.warning(f"Engine: torch from here on ({reason})")
            self.engine = "torch"


def _best(values: Tensor, masks: Tensor) -> Tensor:
    return (values.masked_fill(~masks, -math.inf) if masks.shape[1] else values).argmax(1, keepdim=True)
