"""Proximal Policy Optimization over tokens (Ziegler et al. 2019). Each completion is an episode."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from corral.algorithms.lm_ppo.config import LMPPOConfig
from corral.core.protocols import Metrics, State
from corral.functional.losses import clipped_surrogate_loss, value_loss
from corral.functional.returns import generalized_advantages
from corral.language.algorithm import LanguageAlgorithm, trainable
from corral.language.data import Group
from corral.language.policy import build_model, load_trained_weights, trained_weights
from corral.language.rows import Batch, Prediction, Row, column, padded, token_mask


class LMPPO(LanguageAlgorithm):
    config_class = LMPPOConfig
    config: LMPPOConfig

    def __init__(self, config: LMPPOConfig) -> None:
        super().__init__(config)
        self.critic = build_model(config.model, self.device) if config.critic == "separate" else None
        if self.critic:  # It follows the policy's learning rate.
            self.optimizer.param_groups[0]["params"] += trainable(self.critic.inner.base_model)
        self.value_head = nn.Linear(self.model.head.weight.shape[1], 1, device=self.device)
        for parameter in self.value_head.parameters():
            nn.init.zeros_(parameter)
        self.optimizer.add_param_group({"params": trainable(self.value_head), "lr": config.value_head_lr})

    @property
    def clip(self) -> float:
        return self.config.scheduled(self.config.clip, self.steps)

    def loss(self, batch: Batch, prediction: Prediction) -> Mapping[str, Tensor] | Tensor:
        config, clip = self.config, self.clip
        value_errors = value_loss(prediction.values, batch.values, batch.returns, config.value_clip)
        return {
            "policy": clipped_surrogate_loss(
                prediction.log_probs - batch.log_probs, batch.advantages, clip, clip
            ),
            "value": config.value_coef * value_errors,
        }

    def is_clipped(self, batch: Batch, prediction: Prediction) -> Tensor:
        return (prediction.log_probs - batch.log_probs).expm1().abs() > self.clip

    def predict(self, rows: Sequence[Row]) -> Prediction:
        log_probs, states = self.model.read(rows, self.config.temperature)
        values = self.value_head((self.critic.states(rows) if self.critic else states).float()).squeeze(-1)
        return Prediction(padded(log_probs, rows), padded(values, rows))

    def learn(self, groups: list[Group]) -> Metrics:
        # A completion that no reward had anything to say about has no return to learn.
        scored = [[item for item in group if item.reward is not None] for group in groups]
        grouped = [[Row(item.prompt.tokens, item.tokens) for item in group] for group in scored if group]
        rows = [row for group in grouped for row in group]
        if not rows:
            return self.update(iter(()))
        self.record_predictions(rows)
        if self.kl_coef:
            self.record_reference(rows)
        metrics = self._estimate_advantages(
            rows, torch.tensor([item.reward for group in scored for item in group])
        )
        return {**self.update(map(_weighted, self.minibatches(grouped)), self.config.target_kl), **metrics}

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
        spread = returns[mask].var(correction=0).item()
        explained = 1 - advantages[mask].var(correction=0).item() / spread if spread > 0 else None
        if config.normalize_advantages and mask.sum() > 1:
            advantages = (advantages - advantages[mask].mean()) / (advantages[mask].std(correction=0) + 1e-8)
        for index, row in enumerate(rows):
            row.advantages, row.returns = advantages[index, mask[index]], returns[index, mask[index]]
        return {
            "explained_variance": explained,
            "reference_kl": drift[mask].mean().item() if self.kl_coef else None,
        }

    def state_dict(self) -> State:
        critic = trained_weights(self.critic.module) if self.critic else None
        return {**super().state_dict(), "value_head": self.value_head.state_dict(), "critic": critic}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.value_head.load_state_dict(state["value_head"])
        if self.critic:
            load_trained_weights(self.critic.module, state["critic"])


def _weighted(rows: list[Row]) -> list[Row]:
    """Every token of the minibatch counts alike."""
    total_tokens = sum(len(row.tokens) for row in rows)
    for row in rows:
        row.weight = 1 / total_tokens
    return rows
