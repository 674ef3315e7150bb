"""Behavioural cloning (Pomerleau 1991): make the logged actions as likely as possible."""

from typing import NamedTuple

from torch import Tensor, nn

from corral.algorithms.bc.config import BCConfig
from corral.algorithms.bc.kernel import BCKernel
from corral.control.batches import Transitions
from corral.control.learn.learner import Learner
from corral.control.offline.playing import Player, evaluator_for
from corral.control.offline.policy import OfflinePolicy
from corral.control.offline.training import TrainingLogs
from corral.core.protocols import Metrics
from corral.runtime.algorithm import Algorithm
from corral.runtime.updates import LossTerms


class BCPrediction(NamedTuple):
    log_probs: Tensor
    """Of the logged action."""


class BC(Algorithm):
    config_class = BCConfig
    config: BCConfig
    policy: OfflinePolicy
    for_playing = Player

    def __init__(self, config: BCConfig) -> None:
        super().__init__(config)
        self.logs = TrainingLogs(self, learns_values=False)
        self.policy = self.logs.policy
        network = self.policy.network
        actor = nn.ModuleList([nn.ParameterList([network.log_std]), network.vision, network.actor])
        self.learner = Learner(self, self._objective, {"actor": actor}, kernel=BCKernel)
        self.evaluator = evaluator_for(self)

    def step(self) -> Metrics:
        """About one pass over the logs."""
        lr = self.config.scheduled(self.config.lr, self.steps)
        with self.learner.training(self.config.minibatch_size):
            self.learner.fit_replay(self.logs.replay, self.logs.updates_per_step, lr)
        self.steps += 1
        return {**self.learner.replay_metrics(), "lr": lr}

    def loss(self, batch: Transitions[Tensor], prediction: BCPrediction) -> LossTerms:
        """Named terms, whose means are summed and logged. Override this to change what BC optimises."""
        return {"policy": -prediction.log_probs}

    _built_in_loss = loss

    def _objective(self, batch: Transitions[Tensor]) -> LossTerms:
        network = self.policy.network
        distribution = network.distribution(network.vision(batch.observations), batch.masks)
        return self.loss(batch, BCPrediction(distribution.log_prob(batch.actions)))
