"""Proximal Policy Optimization (Schulman et al. 2017)."""

import math
import time
from collections.abc import Mapping
from functools import partial

import numpy as np
from numpy import ndarray
from torch import Tensor

from corral.algorithms.ppo import kernel
from corral.algorithms.ppo.config import PPOConfig
from corral.control.collect.batches import Batch, Prediction
from corral.control.collect.rollouts import Rollout, Sightings, side_by_side
from corral.control.on_policy import OnPolicy, Snapshot
from corral.core.protocols import Metrics
from corral.functional.arrays import on_host
from corral.functional.losses import approximate_kl, clipped_surrogate_loss, is_clipped, value_loss
from corral.functional.returns import explained_variance
from corral.runtime.updates import shuffled_minibatches, take_updates


class PPO(OnPolicy):
    config_class = PPOConfig
    config: PPOConfig

    def loss(self, batch: Batch[Tensor], prediction: Prediction) -> Mapping[str, Tensor] | Tensor:
        """Named terms, whose means are summed and logged. Override this to change what PPO optimises."""
        config = self.config
        log_ratios = prediction.log_probs - batch.log_probs
        value_errors = value_loss(prediction.values, batch.values, batch.returns, config.value_clip)
        return {
            "policy": clipped_surrogate_loss(log_ratios, batch.advantages, self.clip, self.clip),
            "value": config.value_coef * value_errors,
            "entropy": -self.entropy_coef * prediction.entropies,
        }

    _built_in_loss = loss

    def step(self) -> Metrics:
        """Collect a batch and learn from it."""
        self._follow_schedules()
        with self._threads(self.config.minibatch_size):
            started = time.perf_counter()
            with self.collecting():
                rollout = self._gather()
            collected = time.perf_counter()
            batch = self._to_batch(rollout, self.config.sequence_steps)
            learning = self._update(batch)
        self.steps += len(batch.returns)
        return {
            "steps": self.steps,
            "updates": self.updates,
            **self._episodes.metrics(),
            **learning,
            "lr": self.lr,
            **self._loss_settings(),
            "engine": self._choice.name,
            "rollout_seconds": collected - started,
            "update_seconds": time.perf_counter() - collected,
            **(self._workers.metrics() if self._workers else {}),
        }

    def _gather(self) -> Rollout:
        results = self._workers.map("_collect_for", self._snapshot()) if self._workers else [self._collect()]
        for _, sightings in results:
            self._note(sightings)
        return side_by_side([rollout for rollout, _ in results])

    def _collect_for(self, learner: Snapshot) -> tuple[Rollout, Sightings]:
        """Runs in a worker."""
        self._adopt(learner)
        rollout, sightings = self._collect()
        return Rollout._make(map(on_host, rollout)), sightings

    def _update(self, batch: Batch) -> Metrics:
        config, size = self.config, self.config.minibatch_size
        gradient = partial(self._gradient_function(batch, size), batch)
        follows = np.array(batch.follows.tolist()) if self.policy.is_recurrent else None
        minibatches = shuffled_minibatches(self.rng, len(batch.returns), size, config.epochs, follows)
        learning = take_updates(
            self, minibatches, gradient, partial(self._optimizer.step, self.lr), config.target_kl
        )
        return {**learning, "explained_variance": explained_variance(batch.values, batch.returns)}

    def _follow_schedules(self) -> None:
        super()._follow_schedules()
        self.clip = self.config.scheduled(self.config.clip, self.steps)

    def _loss_settings(self) -> Metrics:
        return {"clip": self.clip, **super()._loss_settings()}

    def _diagnostics(self, batch: Batch[Tensor], prediction: Prediction) -> dict[str, Tensor]:
        log_ratios = prediction.log_probs - batch.log_probs
        return {
            "kl": approximate_kl(log_ratios).mean(),
            "clip_fraction": is_clipped(log_ratios, self.clip, self.clip).float().mean(),
            **super()._diagnostics(batch, prediction),
        }

    def _fused_gradient(self, batch: Batch[ndarray], rows: ndarray) -> dict[str, float]:
        settings = self.clip, self.config.value_clip or math.inf, self.config.value_coef, self.entropy_coef
        values = kernel.gradient(self._fused.network, tuple(batch), rows, *settings)
        return dict(zip(kernel.METRICS, values, strict=True))
