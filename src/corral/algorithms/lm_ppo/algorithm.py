"""Proximal Policy Optimization over tokens (Ziegler et al. 2019). Each completion is an episode."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from corral.algorithms.lm_ppo.config import LMPPOConfig
from corral.core.protocols import Metrics, State
from corral.functional.losses import clipped_surrogate_loss, is_clipped, value_loss
from corral.functional.returns import explained_variance, generalized_advantages, standardized
from corral.language.algorithm import LanguageAlgorithm, trainable
from corral.language.data.prompt_set import Group
from corral.language.model.rows import Batch, Prediction, Row, column, padded, token_mask
from corral.language.policy import build_model, load_trained_weights, trained_weights


class LMPPO(LanguageAlgorithm):
    config_class = LMPPOConfig
    config: LMPPOConfig

    def __init__(self, config: LMPPOConfig) -> None:
        super().__init__(config)
        self._critic = build_model(config.model, self._device) if config.critic == "separate" else None
        if self._critic:  # It follows the policy's learning rate.
            self._optimizer.param_groups[0]["params"] += trainable(self._critic.inner.base_model)
        self._value_head = nn.Linear(self._model.head.weight.shape[1], 1, device=self._device)
        for parameter in self._value_head.parameters():
            nn.init.zeros_(parameter)
        self._optimizer.add_param_group({"params": trainable(self._value_head), "lr": config.value_head_lr})

    def loss(self, batch: Batch, prediction: Prediction) -> Mapping[str, Tensor] | Tensor:
        config, clip = self.config, self.clip
        value_errors = value_loss(prediction.values, batch.values, batch.returns, config.value_clip)
        return {
            "policy": clipped_surrogate_loss(
                prediction.log_probs - batch.log_probs, batch.advantages, clip, clip
            ),
            "value": config.value_coef * value_errors,
        }

    def _is_clipped(self, batch: Batch, prediction: Prediction) -> Tensor:
        return is_clipped(prediction.log_probs - batch.log_probs, self.clip, self.clip)

    def _predict(self, rows: Sequence[Row]) -> Prediction:
        log_probs, states = self._model.read(rows, self.config.temperature)
        values = self._value_head((self._critic.states(rows) if self._critic else states).float()).squeeze(-1)
        return Prediction(padded(log_probs, rows), padded(values, rows))

    def _learn(self, groups: list[Group]) -> Metrics:
        # A completion that no reward had anything to say about has no return to learn.
        scored = [[item for item in group if item.reward is not None] for group in groups]
        grouped = [[Row(item.prompt.tokens, item.tokens) for item in group] for group in scored if group]
        rows = [row for group in grouped for row in group]
        if not rows:
            return self._update(iter(()))
        self._record_predictions(rows)
        if self.kl_coef:
            self._record_reference(rows)
        metrics = self._estimate_advantages(
            rows, torch.tensor([item.reward for group in scored for item in group])
        )
        return {**self._update(map(_weighted, self._minibatches(grouped)), self.config.target_kl), **metrics}

    def _estimate_advantages(self, rows: list[Row], final_rewards: Tensor) -> Metrics:
        config, mask, values = self.config, token_mask(rows), column(rows, "values")
        is_last = torch.arange(mask.shape[1]) == mask.sum(1, keepdim=True) - 1
        rewards = is_last * final_rewards[:, None]
        drift = column(rows, "log_probs") - column(rows, "reference_log_probs")
        if self.kl_coef:
            rewards -= self.kl_coef * drift
        # A completion that was cut off has had its whole reward too, so nothing follows its last token.
        ended = (is_last | ~mask).T
        advantages = generalized_advantages(
            rewards.T, values.T, values.roll(-1, 1).T, ended, ended, config.gamma, config.gae_lambda
        ).T
        returns = advantages + values
        if config.normalize_advantages:
            advantages[mask] = standardized(advantages[mask])
        for index, row in enumerate(rows):
            row.advantages, row.returns = advantages[index, mask[index]], returns[index, mask[index]]
        return {
            "explained_variance": explained_variance(values[mask], returns[mask]),
            "reference_kl": drift[mask].mean().item() if self.kl_coef else None,
        }

    def _follow_schedules(self) -> None:
        super()._follow_schedules()
        self.clip = self.config.scheduled(self.config.clip, self.steps)

    def _scheduled(self) -> Metrics:
        return {**super()._scheduled(), "clip": self.clip}

    def state_dict(self) -> State:
        critic = trained_weights(self._critic.module) if self._critic else None
        return {**super().state_dict(), "value_head": self._value_head.state_dict(), "critic": critic}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._value_head.load_state_dict(state["value_head"])
        if self._critic:
            load_trained_weights(self._critic.module, state["critic"])


def _weighted(rows: list[Row]) -> list[Row]:
    """Every token of the minibatch counts alike."""
    total_tokens = sum(len(row.tokens) for row in rows)
    for row in rows:
        row.weight = 1 / total_tokens
    return rows
