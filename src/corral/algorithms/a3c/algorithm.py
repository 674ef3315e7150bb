"""Asynchronous Advantage Actor-Critic (Mnih et al. 2016)."""

from collections import Counter
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray
from torch import Tensor

from corral.algorithms.a3c.config import A3CConfig
from corral.algorithms.a3c.kernel import A3CKernel
from corral.control.batches import Minibatch, RolloutBatch
from corral.control.collect.replicas import Snapshot
from corral.control.collect.rollouts import RolloutCollector
from corral.control.collect.steppers import RolloutStatistics
from corral.control.envs.training import make_envs
from corral.control.evaluation import EnvEvaluator
from corral.control.learn.learner import Learner, Objective
from corral.control.policies.actor_critic import ActorCriticPolicy, ActorCriticPrediction
from corral.control.spaces.normalizers import Moments
from corral.core.errors import InputError
from corral.core.protocols import Metrics
from corral.runtime.algorithm import Algorithm
from corral.runtime.hardware import limit_threads
from corral.runtime.updates import LossTerms
from corral.runtime.workers import Workers

_OWN_ATTRIBUTES = {"steps", "updates", "lr", "entropy_coef", "selection_seed", "failed_intact"}


class Fragment(NamedTuple):
    """What came of one short rollout, beside its gradient."""

    steps: int
    updates: int
    """How many updates the weights that acted had been through."""
    metrics: dict[str, float]
    statistics: RolloutStatistics
    engine: str


class A3C(Algorithm):
    config_class = A3CConfig
    config: A3CConfig
    policy: ActorCriticPolicy

    def __init__(self, config: A3CConfig) -> None:
        super().__init__(config)
        self._follow_schedules()
        self.envs = make_envs(config)
        # With workers, this process only adds up their gradients, which arrive on the CPU.
        placed = config.replace(device="cpu") if config.workers.count else config
        self.policy = ActorCriticPolicy.for_envs(self.envs.spec, placed)
        self.learner = Learner(self, self._objective, adam_epsilon=1e-5, kernel=A3CKernel)
        self.collector = RolloutCollector(self, self.envs, self.learner)
        self.evaluator = EnvEvaluator(self)
        self._workers_traits: dict[str, Any] | None = None

    def step(self) -> Metrics:
        """Apply gradients as they arrive, until they add up to `report_steps`."""
        config, workers, log = self.config, self.collector.workers, self.learner.log
        end = config.next_report(self.steps, config.report_steps)
        stalenesses, senders = [], []
        log.clear()
        # Workers need the cores more than an optimiser step does, so with them this limit wins.
        threads = limit_threads(1 if workers else None)
        with self.learner.training(config.rollout_steps * config.env.num_envs), threads:
            if workers:
                self._refuse_edits(workers)
            while self.steps < end:
                self._follow_schedules()
                with self.collecting():
                    sender, fragment = self._receive(workers) if workers else (0, self._compute_gradient())
                self.collector.record(fragment.statistics)
                self.steps += fragment.steps
                senders.append(sender)
                stalenesses.append(self.updates - fragment.updates)
                log.add_gradient(fragment.metrics)
                if config.max_staleness is None or stalenesses[-1] <= config.max_staleness:
                    self.learner.step(self.lr)
        return {
            "steps": self.steps,
            "updates": self.updates,
            **self.collector.episodes.metrics(),
            **self.collector.schedule.metrics(),
            **log.means(),
            "staleness": fmean(stalenesses),
            "largest_staleness": max(stalenesses),
            "staleness_counts": {str(value): n for value, n in sorted(Counter(stalenesses).items())},
            "dropped_gradients": log.gradients - log.steps,
            "worker_gradients": np.bincount(senders, minlength=config.workers.count).tolist(),
            "lr": self.lr,
            "entropy_coef": self.entropy_coef,
            "engine": fragment.engine,
            **(workers.metrics() if workers else {}),
        }

    def loss(self, batch: RolloutBatch[Tensor], prediction: ActorCriticPrediction) -> LossTerms:
        """Named terms, whose means are summed and logged. Override this to change what A3C optimises."""
        return {
            "policy": -prediction.log_probs * batch.advantages,
            "value": self.config.value_coef * (prediction.values - batch.returns).square(),
            "entropy": -self.entropy_coef * prediction.entropies,
        }

    _built_in_loss = loss

    def _objective(self, batch: RolloutBatch[Tensor]) -> Objective:
        prediction = self.policy.predict(batch)
        return Objective(self.loss(batch, prediction), {"entropy": prediction.entropies})

    def _compute_gradient(self) -> Fragment:
        """Roll out a fragment, and leave the gradient of its loss in the parameters."""
        config, learner = self.config, self.learner
        rollout, statistics = self.collector.sample()
        rollout = self.collector.scale_rewards(rollout)
        advantages = learner.advantages(rollout, config.gamma, config.gae_lambda)
        batch = rollout.to_batch(advantages, config.normalize_advantages)
        metrics = learner.gradient(Minibatch(batch, np.arange(len(batch.returns)))).metrics
        return Fragment(len(batch.returns), self.updates, metrics, statistics, learner.engine)

    def _follow_schedules(self) -> None:
        self.lr = self.config.scheduled(self.config.lr, self.steps)
        self.entropy_coef = self.config.scheduled(self.config.entropy_coef, self.steps)

    # Workers

    def _receive(self, workers: Workers) -> tuple[int, Fragment]:
        """Give the weights to whichever worker waits for them, and take the first gradient to arrive."""
        result = None
        while result is None:
            for worker in workers.idle():
                workers.submit(worker, "algorithm._gradient_for", self.collector.snapshot())
            sender, result = workers.next_done()
        fragment, gradient, reward_moments = result
        self.learner.optimizers["policy"].gradients.numpy()[:] = gradient
        self.collector.reward_scalers[0].merge(reward_moments)
        return sender, fragment

    def _gradient_for(self, snapshot: Snapshot) -> tuple[Fragment, ndarray, Moments]:
        """Runs in a worker."""
        self.collector.load_snapshot(snapshot)
        self._follow_schedules()
        self.learner.notice_edits()
        fragment = self._compute_gradient()
        gradient = self.learner.optimizers["policy"].gradients.numpy()
        return fragment, gradient, self.collector.reward_scalers[0].latest

    def _refuse_edits(self, workers: Workers) -> None:
        if self._workers_traits is None:
            self._workers_traits = workers.map("algorithm._traits")[0]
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
