"""Group Relative Policy Optimization (Shao et al. 2024). Dr. GRPO, DAPO, GSPO and RLOO are settings of it."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from corral.algorithms.grpo.config import GRPOConfig, Settings
from corral.core.protocols import Metrics
from corral.functional.losses import approximate_kl, clipped_surrogate_loss, is_clipped
from corral.functional.returns import group_advantages
from corral.language.algorithm import LanguageAlgorithm
from corral.language.data.prompt_set import Completion, Group
from corral.language.model.rows import Batch, Prediction, Row


class GRPO(LanguageAlgorithm):
    config_class = GRPOConfig
    config: GRPOConfig

    @property
    def _settings(self) -> Settings:
        return self.config.settings(self.max_new_tokens)

    def loss(self, batch: Batch, prediction: Prediction) -> Mapping[str, Tensor] | Tensor:
        settings, log_ratios = self._settings, self._log_ratios(batch, prediction)
        terms = {
            "policy": clipped_surrogate_loss(log_ratios, batch.advantages, settings.clip, settings.clip_high)
        }
        if self.kl_coef:
            terms["kl"] = self.kl_coef * approximate_kl(batch.reference_log_probs - prediction.log_probs)
        return terms

    _built_in_loss = loss

    def _is_clipped(self, batch: Batch, prediction: Prediction) -> Tensor:
        return is_clipped(self._log_ratios(batch, prediction), self._settings.clip, self._settings.clip_high)

    def _log_ratios(self, batch: Batch, prediction: Prediction) -> Tensor:
        log_ratios = prediction.log_probs - batch.log_probs
        if self._settings.ratio == "sequence":
            return log_ratios.sum(1, keepdim=True) / batch.token_mask.sum(1, keepdim=True)
        return log_ratios

    def _collect(self) -> tuple[list[Group], list[Group]]:
        """DAPO's dynamic sampling: go on until the batch is full of groups that have something to teach."""
        rounds, wanted = self._settings.sampling_rounds, self.config.prompts_per_step
        if rounds == 1:
            return super()._collect()
        sampled: list[Group] = []
        for _ in range(rounds):
            sampled += self._sampler.training_groups(self._position + len(sampled), self.steps)
            varied = [group for group in sampled if len({item.reward for item in group} - {None}) > 1]
            if len(varied) >= wanted:
                break
        return sampled, varied[:wanted]

    def _learn(self, groups: list[Group]) -> Metrics:
        grouped = list(map(self._rows, groups))
        needed = [row for rows in grouped for row in rows if self._has_gradient(row)]
        minibatches = self._minibatches(grouped)
        if len(minibatches) > 1:  # With one update, the policy that trains is still the one that sampled.
            self._record_predictions(needed)
        if self.kl_coef:
            self._record_reference(needed)
        return {
            **self._update(map(self._weighted, minibatches)),
            "groups": len(groups),
            "skipped_rows": sum(map(len, groups)) - len(needed),
        }

    def _rows(self, group: Group) -> list[Row]:
        settings = self._settings
        advantages = group_advantages(
            torch.tensor(list(map(self._shaped_reward, group)), dtype=torch.float64),
            leave_one_out=settings.baseline == "leave_one_out",
            normalize=settings.normalize_advantages,
        )
        return [
            Row(item.prompt.tokens, item.tokens, advantages=torch.full((len(item.tokens),), advantage))
            for item, advantage in zip(group, advantages.tolist(), strict=True)
        ]

    def _shaped_reward(self, item: Completion) -> float:
        """With DAPO's soft penalty on the last tokens before the limit."""
        if item.reward is None:
            return math.nan
        span = self._settings.overlong_tokens
        excess = max(len(item.tokens) - (self.max_new_tokens - span), 0)
        return item.reward - self.config.overlong_penalty * excess / span if span else item.reward

    def _weighted(self, rows: list[Row]) -> list[Row]:
        """The rows that have a gradient. The others still count in every denominator."""
        average, total_tokens = self._settings.loss_average, sum(len(row.tokens) for row in rows)
        for row in rows:
            length = len(row.tokens) if average == "sequence" else self.max_new_tokens
            row.weight = 1 / (total_tokens if average == "token" else len(rows) * length)
        return list(filter(self._has_gradient, rows))

    def _has_gradient(self, row: Row) -> bool:
        assert row.advantages is not None
        # Only of the built-in loss is it known that a row without advantage adds nothing.
        return bool(row.advantages[0]) or bool(self.kl_coef) or not self._has_built_in_loss()
