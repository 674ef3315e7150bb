"""Deep Q-Networks (Mnih et al. 2015), with double targets (van Hasselt et al. 2016)."""

from typing import NamedTuple

import torch
from numpy import ndarray
from torch import Tensor
from torch.nn.functional import huber_loss

from corral.algorithms.dqn.config import DQNConfig
from corral.algorithms.dqn.kernel import DQNKernel
from corral.algorithms.dqn.policy import QPolicy, best_legal
from corral.control.batches import Transitions
from corral.control.collect.transitions import TransitionCollector
from corral.control.envs.training import make_envs
from corral.control.evaluation import EnvEvaluator
from corral.control.learn.learner import Learner, Objective
from corral.control.replay.buffer import ReplayBuffer
from corral.core.protocols import Metrics
from corral.runtime.algorithm import Algorithm
from corral.runtime.updates import LossTerms


class DQNPrediction(NamedTuple):
    values: Tensor
    """Of the action that was taken."""
    targets: Tensor


class DQN(Algorithm):
    config_class = DQNConfig
    config: DQNConfig
    policy: QPolicy

    def __init__(self, config: DQNConfig) -> None:
        super().__init__(config)
        self._follow_schedules()
        self.envs = make_envs(config)
        self.policy = QPolicy.for_envs(self.envs.spec, config)
        self.replay = ReplayBuffer(self.envs, config)
        networks, every = {"q": self.policy.network}, config.target_every_updates
        self.learner = Learner(
            self, self._objective, networks, targets=["q"], target_every=every, kernel=DQNKernel
        )
        self.collector = TransitionCollector(self, self.envs, self.replay, self._explore)
        if (type(self)._explore, type(self)._follow_schedules) == (DQN._explore, DQN._follow_schedules):
            self.collector.compile_with(self.learner)
        self.evaluator = EnvEvaluator(self)

    def step(self) -> Metrics:
        """Act and learn in turns, for `report_steps` steps."""
        with self.learner.training(self.config.minibatch_size):
            for _ in self.collector.rounds():
                if self.collector.run_compiled(self.learner):
                    continue  # It has done what follows, for many rounds in one call.
                self._follow_schedules()
                updates = self.collector.collect()
                self.learner.fit_replay(self.replay, updates, self.lr)
        self.policy.network.epsilon.fill_(self.epsilon)  # The policy samples as training last did.
        scheduled = {"lr": self.lr, "epsilon": self.epsilon}
        return {**self.collector.metrics(), **self.learner.replay_metrics(), **scheduled}

    def loss(self, batch: Transitions[Tensor], prediction: DQNPrediction) -> LossTerms:
        """Named terms, whose means are summed and logged. Override this to change what DQN optimises."""
        return {"value": batch.weights * huber_loss(prediction.values, prediction.targets, reduction="none")}

    _built_in_loss = loss

    def _objective(self, batch: Transitions[Tensor]) -> Objective:
        network, target = self.policy.network, self.learner.targets["q"]
        with torch.no_grad():
            next_values = ranking = target.values(target.vision(batch.next_observations))
            if self.config.double:  # The learned network chooses the next action, and the target values it.
                ranking = network.values(network.vision(batch.next_observations))
            next_actions = best_legal(ranking, batch.next_masks)
            targets = batch.rewards + batch.discounts * next_values.gather(1, next_actions)[:, 0]
        values = network.values(network.vision(batch.observations)).gather(1, batch.actions.long())[:, 0]
        return Objective(self.loss(batch, DQNPrediction(values, targets)), {"q": values}, values - targets)

    def _explore(self, observations: ndarray, masks: ndarray, is_warm_up: bool) -> ndarray:
        """Epsilon-greedy, with an epsilon of 1 in the warm-up."""
        is_random = self.rng.random(len(masks)) < (1 if is_warm_up else self.epsilon)
        if is_warm_up:
            return self.policy.actions.uniform(self.rng, masks)
        actions = self.learner.actor.best_actions(observations, masks)
        if is_random.any():
            actions[is_random] = self.policy.actions.uniform(self.rng, masks[is_random])
        return actions

    def _follow_schedules(self) -> None:
        self.lr = self.config.scheduled(self.config.lr, self.steps)
        self.epsilon = self.config.scheduled(self.config.epsilon, self.steps)
