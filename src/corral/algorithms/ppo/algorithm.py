"""Proximal Policy Optimization (Schulman et al. 2017)."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from corral.algorithms.ppo.config import PPOConfig
from corral.algorithms.ppo.kernel import PPOKernel
from corral.control.batches import Rollout, RolloutBatch
from corral.control.collect.rollouts import RolloutCollector
from corral.control.envs.teams.make import any_maker_for
from corral.control.envs.teams.spec import TeamSpec
from corral.control.envs.training import make_envs
from corral.control.evaluation import EnvEvaluator
from corral.control.learn.learner import Learner, Objective
from corral.control.learn.teams import TeamLearner, combined
from corral.control.offline import handover
from corral.control.policies.actor_critic import ActorCriticPolicy, ActorCriticPrediction
from corral.control.policies.actor_critic_team import ActorCriticTeam
from corral.control.team_evaluation import TeamEvaluator
from corral.core.errors import InputError
from corral.core.protocols import Metrics, State
from corral.functional.losses import approximate_kl, clipped_surrogate_loss, is_clipped, value_loss
from corral.functional.returns import explained_variance
from corral.runtime.algorithm import Algorithm
from corral.runtime.storage.checkpoints import Checkpoint
from corral.runtime.updates import LossTerms


class PPO(Algorithm):
    config_class = PPOConfig
    config: PPOConfig
    policy: ActorCriticPolicy | ActorCriticTeam

    def __init__(self, config: PPOConfig) -> None:
        super().__init__(config)
        self._follow_schedules()
        make = any_maker_for(config, with_state=config.critic_input == "state")
        self.envs = make_envs(config, make)
        self.learner: Learner | TeamLearner
        if isinstance(self.envs.spec, TeamSpec):
            self.policy = ActorCriticTeam.for_team(self.envs.spec, config)
            self.learner = TeamLearner([self._new_learner(role) for role in self.policy.roles])
            self.evaluator: EnvEvaluator = TeamEvaluator(self, make)
        elif keys := config.team_keys_set():
            raise InputError(f"{keys[0]} is for an env with several agents, and this has one. Leave it out.")
        else:
            self.policy = ActorCriticPolicy.for_envs(self.envs.spec, config)
            self.learner = self._new_learner(self.policy)
            self.evaluator = EnvEvaluator(self)
        self.collector = RolloutCollector(self, self.envs, self.learner)

    def _new_learner(self, policy: Any) -> Learner:
        return Learner(
            self, partial(self._objective, policy), adam_epsilon=1e-5, kernel=PPOKernel, policy=policy
        )

    def step(self) -> Metrics:
        """Collect a batch, and make several passes over it. In a team, each role learns from its own part."""
        self._follow_schedules()
        with self.learner.training(self.config.minibatch_size):
            rollouts, steps = self.collector.collect_by_role()
            learning = combined(list(map(self._learn, self.learner.roles, rollouts)))
        self.steps += steps
        scheduled = {"lr": self.lr, "clip": self.clip, "entropy_coef": self.entropy_coef}
        return {"steps": self.steps, **self.collector.metrics(), **learning, **scheduled}

    def _learn(self, learner: Learner, rollout: Rollout) -> Metrics:
        if not rollout.valid.any():  # The role's agents were all absent.
            return {}
        config = self.config
        advantages = learner.advantages(rollout, config.gamma, config.gae_lambda)
        batch = rollout.to_batch(advantages, config.normalize_advantages, config.sequence_steps)
        minibatches = batch.minibatches(self.rng, config.minibatch_size, config.epochs)
        learning = learner.fit(minibatches, self.lr, config.target_kl)
        return learning | {"explained_variance": explained_variance(batch.values, batch.returns)}

    def loss(self, batch: RolloutBatch[Tensor], prediction: ActorCriticPrediction) -> LossTerms:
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

    def _objective(self, policy: ActorCriticPolicy, batch: RolloutBatch[Tensor]) -> Objective:
        prediction = policy.predict(batch)
        log_ratios = prediction.log_probs.detach() - batch.log_probs
        metrics = {
            "kl": approximate_kl(log_ratios),
            "clip_fraction": is_clipped(log_ratios, self.clip, self.clip),
            "entropy": prediction.entropies,
        }
        return Objective(self.loss(batch, prediction), metrics)

    def start_from(self, start: Checkpoint, training: Callable[[], State]) -> None:
        if start.manifest.policy == handover.KIND and isinstance(self.policy, ActorCriticPolicy):
            handover.take_actor(self.policy, start)
        else:
            super().start_from(start, training)

    def _follow_schedules(self) -> None:
        self.lr = self.config.scheduled(self.config.lr, self.steps)
        self.clip = self.config.scheduled(self.config.clip, self.steps)
        self.entropy_coef = self.config.scheduled(self.config.entropy_coef, self.steps)
