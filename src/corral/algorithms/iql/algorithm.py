"""Implicit Q-Learning (Kostrikov et al. 2022). It never values an action that the logs do not show."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from corral.algorithms.iql.config import IQLConfig
from corral.algorithms.iql.kernel import IQLKernel
from corral.control.batches import Transitions
from corral.control.learn.learner import Learner, Objective
from corral.control.networks.critics import TwinCritics
from corral.control.networks.vision import Vision
from corral.control.offline.playing import Player, evaluator_for
from corral.control.offline.policy import OfflinePolicy
from corral.control.offline.training import TrainingLogs
from corral.core.protocols import Metrics, State
from corral.runtime.algorithm import Algorithm
from corral.runtime.updates import LossTerms

_LEAST_ADVANTAGE = 1e-3  # Rewards have a size of 1, so less than this is rounding.


class IQLPrediction(NamedTuple):
    values: Tensor
    """[2, batch]: each critic's value of the logged action."""
    targets: Tensor
    advantages: Tensor
    """The lower of the target critics' values, less the state's. Its gradient reaches only the latter."""
    log_probs: Tensor
    """Of the logged action."""


class IQL(Algorithm):
    config_class = IQLConfig
    config: IQLConfig
    policy: OfflinePolicy
    for_playing = Player

    def __init__(self, config: IQLConfig) -> None:
        super().__init__(config)
        self.logs = TrainingLogs(self, learns_values=True)
        self.policy = self.logs.policy
        self.advantage_scale = 1.0
        """The last step's root mean square advantage. Dividing by it lets one temperature suit all logs."""
        vision = Vision(self.policy.spec.observation_codec, config.model)
        critics = TwinCritics(vision, self.policy.actions.outputs, config.model.for_critics())
        networks = {"critics": critics, "policy": self.policy.network}
        self.learner = Learner(self, self._objective, networks, targets=["critics"], kernel=IQLKernel)
        self.evaluator = evaluator_for(self)

    def step(self) -> Metrics:
        """About one pass over the logs."""
        lr = self.config.scheduled(self.config.lr, self.steps)
        with self.learner.training(self.config.minibatch_size):
            self.learner.fit_replay(self.logs.replay, self.logs.updates_per_step, lr)
        self.steps += 1
        metrics = self.learner.replay_metrics()
        self.advantage_scale = max(math.sqrt(metrics.pop("squared_advantage")), _LEAST_ADVANTAGE)
        return {**metrics, "advantage_scale": self.advantage_scale, "lr": lr}

    def loss(self, batch: Transitions[Tensor], prediction: IQLPrediction) -> LossTerms:
        """Named terms, whose means are summed and logged. Override this to change what IQL optimises."""
        config, advantages = self.config, prediction.advantages
        sides = torch.where(advantages > 0, config.expectile, 1 - config.expectile)
        exponents = config.inverse_temperature * advantages.detach() / self.advantage_scale
        return {
            "value": (prediction.values - prediction.targets).square(),
            "expectile": sides * advantages.square(),
            "policy": -exponents.exp().clamp(max=config.max_weight) * prediction.log_probs,
        }

    _built_in_loss = loss

    def _objective(self, batch: Transitions[Tensor]) -> Objective:
        network, critics = self.policy.network, self.learner.networks["critics"]
        target, actions = self.learner.targets["critics"], self._for_critics(batch.actions)
        with torch.no_grad():
            next_values = network.values(network.vision(batch.next_observations))
            lower_values = target(target.vision(batch.observations), actions).amin(0)
        features = network.vision(batch.observations)
        prediction = IQLPrediction(
            values=critics(critics.vision(batch.observations), actions),
            targets=batch.rewards + batch.discounts * next_values,
            advantages=lower_values - network.values(features),
            log_probs=network.distribution(features, batch.masks).log_prob(batch.actions),
        )
        metrics = {"q": prediction.values, "squared_advantage": prediction.advantages.square()}
        return Objective(self.loss(batch, prediction), metrics)

    def _for_critics(self, actions: Tensor) -> Tensor:
        """The numbers of any Box, and then each choice one-hot."""
        sizes = self.policy.actions.sizes
        width = actions.shape[1] - len(sizes)
        choices = [one_hot(actions[:, width + at].long(), size) for at, size in enumerate(sizes)]
        return torch.cat([actions[:, :width], *choices], 1)

    def take_from_init(self, training: Callable[[], State]) -> None:
        """The advantages' scale belongs with the critics."""
        super().take_from_init(training)
        self.advantage_scale = training().get("advantage_scale", 1.0)

    def state_dict(self) -> State:
        return super().state_dict() | {"advantage_scale": self.advantage_scale}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.advantage_scale = state["advantage_scale"]
