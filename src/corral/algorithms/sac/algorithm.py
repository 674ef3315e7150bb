"""Soft Actor-Critic (Haarnoja et al. 2018), with a learned weight of entropy: its temperature."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from numpy import ndarray
from torch import Tensor, nn

from corral.algorithms.sac.anchor import Anchor
from corral.algorithms.sac.config import SACConfig
from corral.algorithms.sac.imitation import imitate
from corral.algorithms.sac.kernel import SACKernel
from corral.algorithms.sac.policy import SquashedPolicy
from corral.control.batches import Transitions
from corral.control.collect.transitions import TransitionCollector
from corral.control.envs.training import make_envs
from corral.control.evaluation import EnvEvaluator
from corral.control.learn.learner import Learner, Objective
from corral.control.networks.critics import TwinCritics
from corral.control.offline import handover
from corral.control.replay.buffer import ReplayBuffer
from corral.core.errors import InputError
from corral.core.protocols import Metrics, State
from corral.functional.arrays import like
from corral.runtime.algorithm import Algorithm
from corral.runtime.storage.checkpoints import Checkpoint
from corral.runtime.updates import LossTerms


class SACPrediction(NamedTuple):
    values: Tensor
    """[2, batch]: each critic's value of the action that was taken."""
    targets: Tensor
    policy_values: Tensor
    """The lower of the critics' values of a fresh action. Its gradient reaches only the actor."""
    log_probs: Tensor
    """Of that action."""


class SAC(Algorithm):
    config_class = SACConfig
    config: SACConfig
    policy: SquashedPolicy

    def __init__(self, config: SACConfig) -> None:
        super().__init__(config)
        self.lr = config.scheduled(config.lr, self.steps)
        self.envs = make_envs(config)
        self.policy = SquashedPolicy.for_envs(self.envs.spec, config)
        network, width = self.policy.network, self.policy.actions.width
        self.target_entropy = -width if config.target_entropy is None else config.target_entropy
        if self.target_entropy >= (most := width * math.log(2)):
            raise InputError(
                f"target_entropy must be below {most:.3g}, that of uniform actions. It is usually negative."
            )
        # Only the critics train the policy's convolutions: if the actor did too, features would collapse.
        self._critics = TwinCritics(network.vision, width, config.model.for_critics())
        first = torch.tensor(math.log(config.entropy_coef), device=network.device)
        self.log_entropy_coef = nn.Parameter(first)
        actor = nn.ModuleList([network.actor, nn.ParameterList([self.log_entropy_coef])])
        self.replay = ReplayBuffer(self.envs, config)
        networks = {"critics": self._critics, "actor": actor}
        self.learner = Learner(self, self._objective, networks, targets=["critics"], kernel=SACKernel)
        self.log_entropy_coef.requires_grad_(config.tune_entropy_coef)  # It keeps its place in the optimiser.
        self._frozen_critics = self.learner.frozen("critics")
        self.collector = TransitionCollector(self, self.envs, self.replay, self._explore)
        if type(self)._explore is SAC._explore:
            self.collector.compile_with(self.learner)
        self.anchor = Anchor(self)
        self.evaluator = EnvEvaluator(self)

    @property
    def entropy_coef(self) -> Tensor:
        return self.log_entropy_coef.detach().exp()

    def step(self) -> Metrics:
        """Act and learn in turns, for `report_steps` steps."""
        with self.learner.training(self.config.minibatch_size):
            for _ in self.collector.rounds():
                if not self.anchor.holds and self.collector.run_compiled(self.learner):
                    continue  # It has done what follows, for many rounds in one call.
                self.lr = self.config.scheduled(self.config.lr, self.steps)
                updates = self.collector.collect()
                self.learner.fit_replay(self.replay, updates, self.lr)
                if self.anchor.holds and updates:
                    self.anchor.pull(self.replay)
        settings = {"lr": self.lr, "entropy_coef": self.entropy_coef.item()}
        return {**self.collector.metrics(), **self.learner.replay_metrics(), **settings}

    def loss(self, batch: Transitions[Tensor], prediction: SACPrediction) -> LossTerms:
        """Named terms, whose means are summed and logged. Override this to change what SAC optimises."""
        return {
            "value": batch.weights * (prediction.values - prediction.targets).square(),
            "policy": self.entropy_coef * prediction.log_probs - prediction.policy_values,
            "entropy_coef": -self.log_entropy_coef * (prediction.log_probs.detach() + self.target_entropy),
        }

    _built_in_loss = loss

    def _objective(self, batch: Transitions[Tensor]) -> Objective:
        vision, target = self.policy.network.vision, self.learner.targets["critics"]
        with torch.no_grad():
            next_actions, next_log_probs = self._sample(vision(batch.next_observations))
            next_values = target(target.vision(batch.next_observations), next_actions).amin(0)
            targets = batch.rewards + batch.discounts * (next_values - self.entropy_coef * next_log_probs)
        features = vision(batch.observations)
        values = self._critics(features, batch.actions)
        actions, log_probs = self._sample(features.detach())
        policy_values = self._frozen_critics(features.detach(), actions).amin(0)
        terms = self.loss(batch, SACPrediction(values, targets, policy_values, log_probs))
        errors = (values.detach() - targets).abs().mean(0)
        return Objective(terms, {"q": values, "entropy": -log_probs}, errors)

    def start_from(self, start: Checkpoint, training: Callable[[], State]) -> None:
        if start.manifest.policy == handover.KIND:
            teacher = handover.in_env(start, self.envs.spec, self.config.model.network)
            imitate(self.policy, teacher, training().get("observations"), self.rng)
        else:
            super().start_from(start, training)
        self.anchor.set_to_current()

    def _sample(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Fresh actions and their log-probabilities, with gradients."""
        noise = like(features, self.policy.actions.noise(self.rng, len(features)))
        return self.policy.network.distribution(features).sample_with_log_prob(noise)

    def _explore(self, observations: ndarray, masks: ndarray, is_warm_up: bool) -> ndarray:
        if is_warm_up:
            return self.policy.actions.uniform(self.rng, masks)
        return self.learner.actor.sample(observations, self.policy.actions.noise(self.rng, len(masks)))
