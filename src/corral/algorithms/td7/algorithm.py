"""TD7 (Fujimoto et al. 2023): TD3 on learned embeddings of states and actions, with prioritised replay."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import huber_loss

from corral.algorithms.td7.config import TD7Config
from corral.algorithms.td7.kernel import NOISE_LIMIT, TD7Kernel
from corral.algorithms.td7.periods import Periods
from corral.algorithms.td7.policy import Critics, EmbeddingPolicy, Encoders
from corral.control.batches import Transitions
from corral.control.collect.transitions import TransitionCollector
from corral.control.envs.training import make_envs
from corral.control.evaluation import EnvEvaluator
from corral.control.learn.learner import Learner, Objective
from corral.control.replay.buffer import ReplayBuffer
from corral.core.protocols import Metrics, State
from corral.functional.arrays import like
from corral.runtime.algorithm import Algorithm
from corral.runtime.updates import LossTerms


class TD7Prediction(NamedTuple):
    values: Tensor
    """[2, batch]: each critic's value of the action that was taken."""
    targets: Tensor
    policy_values: Tensor
    """The critics' mean value of the actor's action, or 0 in an update that skips the actor."""
    embeddings: Tensor
    """Of the state and the action."""
    next_embeddings: Tensor
    """Of the next state. They have no gradient."""


class TD7(Algorithm):
    config_class = TD7Config
    config: TD7Config
    policy: EmbeddingPolicy

    def __init__(self, config: TD7Config) -> None:
        super().__init__(config)
        self.envs = make_envs(config)
        self.policy = EmbeddingPolicy.for_envs(self.envs.spec, config)
        network, width = self.policy.network, self.policy.actions.width
        encoders = Encoders(network.encoder, width, config.model).to(network.device)
        critics = Critics(network.vision.outputs + width, config.model)
        self.replay = ReplayBuffer(self.envs, config)
        self.periods = Periods(self, encoders)
        self._target_range = self.periods.new_target_range()
        networks = {"critics": critics, "actor": network.actor, "encoders": encoders}
        self.learner = Learner(
            self,
            self._objective,
            networks,
            targets=list(networks),
            target_every=config.target_every_updates,
            delays={"actor": config.actor_delay},
            kernel=TD7Kernel,
        )
        self._frozen_critics = self.learner.frozen("critics")
        network.share_encoder(self.learner.targets["encoders"].state)
        self.collector = TransitionCollector(self, self.envs, self.replay)
        self.evaluator = EnvEvaluator(self)

    def step(self) -> Metrics:
        """Act and learn in turns, for `report_steps` steps."""
        config = self.config
        self.policy.network.noise.fill_(config.noise)
        with self.learner.training(config.minibatch_size):
            for _ in self.collector.rounds():
                lr = config.scheduled(config.lr, self.steps)
                self.periods.fit(self.collector.collect(), lr)
        return {**self.collector.metrics(), **self.learner.replay_metrics(), "lr": lr}

    def loss(self, batch: Transitions[Tensor], prediction: TD7Prediction) -> LossTerms:
        """Named terms, whose means are summed and logged. Override this to change what TD7 optimises."""
        targets = prediction.targets.expand_as(prediction.values)
        return {
            "value": batch.weights * huber_loss(prediction.values, targets, reduction="none"),
            # Times actor_delay, since the term is 0 in the updates that skip the actor.
            "policy": -self.config.actor_delay * prediction.policy_values,
            "encoder": (prediction.embeddings - prediction.next_embeddings).square(),
        }

    _built_in_loss = loss

    def _objective(self, batch: Transitions[Tensor]) -> Objective:
        networks, fixed = self.learner.networks, self.learner.targets["encoders"]
        observations, encoders = batch.observations, networks["encoders"]
        with torch.no_grad():
            targets = self._targets(batch)
            embedded = fixed.of_state(observations)
            next_embeddings = encoders.of_state(batch.next_observations)
        values = networks["critics"](observations, batch.actions, fixed, embedded)
        policy_values = torch.zeros_like(targets)
        if self.learner.is_due("actor"):
            actions = networks["actor"](observations, embedded).tanh()
            policy_values = self._frozen_critics(observations, actions, fixed, embedded).mean(0)
        embeddings = encoders.of_pair(encoders.of_state(observations), batch.actions)
        terms = self.loss(batch, TD7Prediction(values, targets, policy_values, embeddings, next_embeddings))
        # Only past 1, where Huber's loss is linear, does an error raise a priority (Fujimoto et al. 2020).
        errors = (values.detach() - targets).abs().amax(0).clamp(min=1)
        return Objective(terms, {"q": values}, errors)

    def _targets(self, batch: Transitions[Tensor]) -> Tensor:
        following, older, target = batch.next_observations, self.periods.older_encoders, self.learner.targets
        embedded = older.of_state(following)
        noise = like(following, self.policy.actions.noise(self.rng, len(following)))
        noise = self.config.target_noise * noise.clamp(-NOISE_LIMIT, NOISE_LIMIT)
        actions = (target["actor"](following, embedded).tanh() + noise).clamp(-1, 1)
        next_values = target["critics"](following, actions, older, embedded).amin(0)
        targets = batch.rewards + batch.discounts * next_values.clamp(*self.periods.value_range.tolist())
        self._target_range[:] = (
            min(self._target_range[0], targets.min().item()),
            max(self._target_range[1], targets.max().item()),
        )
        return targets

    def take_from_init(self, training: Callable[[], State]) -> None:
        """The encoder goes on from the one that the actor knows."""
        super().take_from_init(training)
        self.learner.networks["encoders"].state.load_state_dict(self.policy.network.encoder.state_dict())
