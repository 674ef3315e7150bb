"""Asynchronous Advantage Actor-Critic (Mnih et al. 2016)."""

import math
from collections import Counter
from collections.abc import Mapping
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from corral.algorithms.a3c import kernel
from corral.algorithms.a3c.config import A3CConfig
from corral.control.collect.batches import Batch, Prediction
from corral.control.collect.rollouts import Sightings
from corral.control.on_policy import OnPolicy, Snapshot
from corral.control.policies.normalizers import Moments
from corral.core.errors import InputError
from corral.core.protocols import Metrics
from corral.runtime.hardware import limit_threads
from corral.runtime.updates import check_finite, mean_metrics
from corral.runtime.workers import Workers

_OWN_ATTRIBUTES = {"steps", "updates", "lr", "entropy_coef", "selection_seed", "failed_intact"}


class Fragment(NamedTuple):
    """What came of one short rollout, beside its gradient."""

    steps: int
    updates: int
    """How many the weights that acted had been through."""
    metrics: dict[str, float]
    sightings: Sightings
    engine: str


class Delivery(NamedTuple):
    fragment: Fragment
    gradient: ndarray
    rewards: Moments


class A3C(OnPolicy):
    config_class = A3CConfig
    config: A3CConfig
    _workers_traits: dict[str, Any] | None = None

    def loss(self, batch: Batch[Tensor], prediction: Prediction) -> Mapping[str, Tensor] | Tensor:
        """Named terms, whose means are summed and logged. Override this to change what A3C optimises."""
        return {
            "policy": -prediction.log_probs * batch.advantages,
            "value": self.config.value_coef * (prediction.values - batch.returns).square(),
            "entropy": -self.entropy_coef * prediction.entropies,
        }

    _built_in_loss = loss

    def step(self) -> Metrics:
        """Apply gradients as they arrive, until they add up to `report_steps`."""
        config, workers = self.config, self._workers
        end = config.next_report(self.steps, config.report_steps)
        limit = math.inf if config.max_staleness is None else config.max_staleness
        stalenesses, senders, seen, norms = [], [], [], []
        self._optimizer.check_covers(self.policy.network)
        if workers:
            self._refuse_edits(workers)
        # Workers need the cores more than an optimiser step does.
        with limit_threads(1) if workers else self._threads(config.rollout_steps * config.env.num_envs):
            while self.steps < end:
                self._follow_schedules()
                with self.collecting():
                    sender, fragment = self._receive(workers) if workers else (0, self._work())
                self._note(fragment.sightings)
                self.steps += fragment.steps
                stalenesses.append(self.updates - fragment.updates)
                senders.append(sender)
                seen.append(fragment.metrics)
                check_finite(fragment.metrics["loss"], "loss", self, fragment.metrics)
                if stalenesses[-1] <= limit:
                    norms.append(self._optimizer.step(self.lr))
                    check_finite(norms[-1], "loss's gradient", self, fragment.metrics)
                    self.updates += 1
        return {
            "steps": self.steps,
            "updates": self.updates,
            **self._episodes.metrics(),
            **mean_metrics(seen),
            "grad_norm": fmean(norms) if norms else None,
            "staleness": fmean(stalenesses),
            "largest_staleness": max(stalenesses),
            "staleness_counts": {str(value): n for value, n in sorted(Counter(stalenesses).items())},
            "dropped_gradients": len(seen) - len(norms),
            "worker_gradients": np.bincount(senders, minlength=config.workers.count).tolist(),
            "lr": self.lr,
            **self._loss_settings(),
            "engine": fragment.engine,
            **(workers.metrics() if workers else {}),
        }

    def _receive(self, workers: Workers) -> tuple[int, Fragment]:
        """Give the weights to whichever worker waits for them, and take the first gradient to arrive."""
        delivery: Delivery | None = None
        while delivery is None:
            for worker in workers.idle():
                workers.submit(worker, "_work_for", self._snapshot())
            sender, delivery = workers.next_done()
        self._optimizer.gradients.numpy()[:] = delivery.gradient
        self._reward_scaler.merge(delivery.rewards)
        return sender, delivery.fragment

    def _work_for(self, learner: Snapshot) -> Delivery:
        """Runs in a worker."""
        self._adopt(learner)
        fragment = self._work()
        return Delivery(fragment, self._optimizer.gradients.numpy(), self._reward_scaler.latest)

    def _refuse_edits(self, workers: Workers) -> None:
        if self._workers_traits is None:
            self._workers_traits = workers.map("_traits")[0]
        for name, value in self._traits().items():
            if value != self._workers_traits.get(name, value):
                raise InputError(
                    f"The workers would ignore a change to {name} that was made only in this process. "
                    "Make it in a subclass of A3C or in model.network, "
                    f"or set {self.config.workers.how_to_go_without()}."
                )

    def _traits(self) -> dict[str, Any]:
        """What the gradient may depend on, apart from what a snapshot brings."""
        names = [name for name in vars(self).keys() - _OWN_ATTRIBUTES if not name.startswith("_")]
        return {
            **{name: value for name in names if isinstance(value := getattr(self, name), int | float | str)},
            "loss": getattr(self.loss, "__qualname__", None),
            "requires_grad": [parameter.requires_grad for parameter in self.policy.network.parameters()],
        }

    def _work(self) -> Fragment:
        """Roll out a fragment, and leave the gradient of its loss in the parameters."""
        rollout, sightings = self._collect()
        batch = self._to_batch(rollout, self.config.rollout_steps)
        rows = np.arange(len(batch.returns))
        metrics = self._gradient_function(batch, len(rows))(batch, rows)
        return Fragment(len(rows), self.updates, metrics, sightings, self._choice.name)

    def _choose_device(self) -> torch.device:
        return torch.device("cpu") if self.config.workers.count else super()._choose_device()

    def _fused_gradient(self, batch: Batch[ndarray], rows: ndarray) -> dict[str, float]:
        settings = self.config.value_coef, self.entropy_coef
        values = kernel.gradient(self._fused.network, tuple(batch), rows, *settings)
        return dict(zip(kernel.METRICS, values, strict=True))
