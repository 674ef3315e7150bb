"""Proximal Policy Optimization over tokens (Ziegler et al. 2019). Each completion is an episode."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from corral.algorithms.lm_ppo.config import LMPPOConfig
from corral.core.protocols import Metrics, State
from corral.functional.losses import clipped_surrogate_loss, is_clipped, value_loss
from corral.functional.returns import explained_variance, generalized_advantages, standardized
from corral.language.collector import GroupCollector
from corral.language.data.prompt_set import Group
from corral.language.evaluation import PromptEvaluator
from corral.language.model.build import build_model
from corral.language.model.rows import (
    Row,
    TokenBatch,
    TokenPrediction,
    column,
    padded,
    token_mask,
    weigh_tokens_alike,
)
from corral.language.model.weights import load_trained_weights, trainable, trained_weights
from corral.language.policy import LanguagePolicy
from corral.language.rl_learner import RLLearner, row_of
from corral.language.task import Task
from corral.runtime.algorithm import Algorithm
from corral.runtime.hardware import limit_threads
from corral.runtime.updates import LossTerms


class LMPPO(Algorithm):
    config_class = LMPPOConfig
    is_data_parallel = True
    config: LMPPOConfig
    policy: LanguagePolicy

    def __init__(self, config: LMPPOConfig) -> None:
        super().__init__(config)
        self._follow_schedules()
        self.task = Task(config)
        self.collector = GroupCollector(self, self.task)
        self.policy = LanguagePolicy.for_training(config, self.task.chat)
        self.learner = RLLearner(self)
        self.evaluator = PromptEvaluator(self, self.task)
        model, optimizer = self.policy.language_model, self.learner.optimizer
        self._critic = build_model(config.model, model.device) if config.critic == "separate" else None
        if self._critic:  # It follows the policy's learning rate.
            optimizer.param_groups[0]["params"] += trainable(self._critic.inner.base_model)
        self._value_head = nn.Linear(model.head.weight.shape[1], 1, device=model.device)
        for parameter in self._value_head.parameters():
            nn.init.zeros_(parameter)
        optimizer.add_param_group({"params": trainable(self._value_head), "lr": config.value_head_lr})

    def step(self) -> Metrics:
        """Generate a batch and learn from it."""
        self._follow_schedules()
        with limit_threads(self.config.threads):
            with self.collector.generating():
                groups = self.collector.collect()
            learning = self._learn(groups)
        sampling = self.collector.finish_step(groups)
        self.steps += 1
        scheduled = {"lr": self.lr, "kl_coef": self.kl_coef, "clip": self.clip}
        return {"steps": self.steps, **sampling, **learning, **scheduled}

    def loss(self, batch: TokenBatch, prediction: TokenPrediction) -> LossTerms:
        """Named terms, each [rows, tokens], averaged by `batch.token_weights`, summed and logged."""
        config, log_ratios = self.config, prediction.log_probs - batch.log_probs
        value_errors = value_loss(prediction.values, batch.values, batch.returns, config.value_clip)
        return {
            "policy": clipped_surrogate_loss(log_ratios, batch.advantages, self.clip, self.clip),
            "value": config.value_coef * value_errors,
        }

    def _is_clipped(self, batch: TokenBatch, prediction: TokenPrediction) -> Tensor:
        return is_clipped(prediction.log_probs - batch.log_probs, self.clip, self.clip)

    def _predict(self, rows: Sequence[Row]) -> TokenPrediction:
        log_probs, states = self.policy.language_model.read(rows, self.config.temperature)
        values = self._value_head((self._critic.states(rows) if self._critic else states).float()).squeeze(-1)
        return TokenPrediction(padded(log_probs, rows), padded(values, rows))

    def _learn(self, groups: list[Group]) -> Metrics:
        # A completion without a reward has no return to learn.
        scored = [[item for item in group if item.reward is not None] for group in groups]
        grouped = [list(map(row_of, group)) for group in scored if group]
        rows = [row for group in grouped for row in group]
        if not rows:
            return self.learner.fit([], self.lr)
        metrics = self.learner.record_predictions(rows) | self.learner.record_reference(rows)
        items = [item for group in scored for item in group]
        metrics |= self._estimate_advantages(rows, torch.tensor([item.reward for item in items]))
        for item, own in zip(items, column(rows, "advantages").sum(1) / token_mask(rows).sum(1), strict=True):
            item.advantage = own.item()
        minibatches = map(weigh_tokens_alike, self.learner.minibatches(grouped))
        return {**self.learner.fit(minibatches, self.lr, self.config.target_kl), **metrics}

    def _estimate_advantages(self, rows: list[Row], final_rewards: Tensor) -> Metrics:
        config, mask, values = self.config, token_mask(rows), column(rows, "values")
        is_last = torch.arange(mask.shape[1]) == mask.sum(1, keepdim=True) - 1
        rewards = is_last * final_rewards[:, None]
        if self.kl_coef:
            rewards -= self.kl_coef * (column(rows, "log_probs") - column(rows, "reference_log_probs"))
        # A truncated completion has had its whole reward too, so nothing follows its last token.
        ended = (is_last | ~mask).T
        by_time = rewards.T, values.T, values.roll(-1, 1).T, ended, ended
        advantages = generalized_advantages(*by_time, config.gamma, config.gae_lambda).T
        returns = advantages + values
        if config.normalize_advantages:
            advantages[mask] = standardized(advantages[mask])
        for index, row in enumerate(rows):
            row.advantages, row.returns = advantages[index, mask[index]], returns[index, mask[index]]
        return {"explained_variance": explained_variance(values[mask], returns[mask])}

    def _follow_schedules(self) -> None:
        self.lr = self.config.scheduled(self.config.lr, self.steps)
        self.kl_coef = self.config.scheduled(self.config.kl_coef, self.steps)
        self.clip = self.config.scheduled(self.config.clip, self.steps)

    def state_dict(self) -> State:
        critic = trained_weights(self._critic.module) if self._critic else None
        return {**super().state_dict(), "value_head": self._value_head.state_dict(), "critic": critic}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._value_head.load_state_dict(state["value_head"])
        if self._critic:
            load_trained_weights(self._critic.module, state["critic"])

    def take_from_init(self, training: Callable[[], State]) -> None:
        """Take over the critic too, if `init_from` trained one of this kind."""
        state = training()
        if "value_head" in state and (state["critic"] is None) == (self._critic is None):
            self._value_head.load_state_dict(state["value_head"])
            if self._critic:
                load_trained_weights(self._critic.module, state["critic"])
