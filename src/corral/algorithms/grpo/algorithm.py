"""Group Relative Policy Optimization (Shao et al. 2024). Dr. GRPO, DAPO, GSPO and RLOO are settings of it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from corral.algorithms.grpo.config import GRPOConfig
from corral.core.protocols import Metrics
from corral.core.schedule import staged
from corral.functional.losses import approximate_kl, clipped_surrogate_loss, is_clipped
from corral.functional.returns import group_advantages
from corral.language.collector import GroupCollector
from corral.language.data.prompt_set import Completion, Group
from corral.language.evaluation import PromptEvaluator
from corral.language.model.rows import Row, TokenBatch, TokenPrediction, padded
from corral.language.policy import LanguagePolicy
from corral.language.rl_learner import RLLearner, row_of
from corral.language.task import Task
from corral.runtime.algorithm import Algorithm
from corral.runtime.hardware import limit_threads
from corral.runtime.updates import LossTerms


class GRPO(Algorithm):
    config_class = GRPOConfig
    is_data_parallel = True
    config: GRPOConfig
    policy: LanguagePolicy

    def __init__(self, config: GRPOConfig) -> None:
        super().__init__(config)
        self._follow_schedules()
        self.task = Task(config)
        self.collector = GroupCollector(self, self.task)
        self.policy = LanguagePolicy.for_training(config, self.task.chat)
        self.learner = RLLearner(self)
        self.evaluator = PromptEvaluator(self, self.task)

    def step(self) -> Metrics:
        """Generate a batch and learn from it."""
        self._follow_schedules()
        with limit_threads(self.config.threads):
            with self.collector.generating():
                sampled, kept = self._collect()
            learning = self._learn(kept)
        sampling = self.collector.finish_step(sampled)
        self.steps += 1
        return {"steps": self.steps, **sampling, **learning, "lr": self.lr, "kl_coef": self.kl_coef}

    def loss(self, batch: TokenBatch, prediction: TokenPrediction) -> LossTerms:
        """Named terms, each [rows, tokens], averaged by `batch.token_weights`, summed and logged."""
        settings, log_ratios = self._settings, self._log_ratios(batch, prediction)
        policy_loss = clipped_surrogate_loss(log_ratios, batch.advantages, settings.clip, settings.clip_high)
        terms = {"policy": policy_loss}
        if self.kl_coef:
            terms["kl"] = self.kl_coef * approximate_kl(batch.reference_log_probs - prediction.log_probs)
        return terms

    _built_in_loss = loss

    def _predict(self, rows: Sequence[Row]) -> TokenPrediction:
        log_probs = padded(self.policy.language_model.read(rows, self.config.temperature).log_probs, rows)
        return TokenPrediction(log_probs, torch.zeros_like(log_probs))

    def _is_clipped(self, batch: TokenBatch, prediction: TokenPrediction) -> Tensor:
        return is_clipped(self._log_ratios(batch, prediction), self._settings.clip, self._settings.clip_high)

    def _log_ratios(self, batch: TokenBatch, prediction: TokenPrediction) -> Tensor:
        log_ratios = prediction.log_probs - batch.log_probs
        if self._settings.ratio == "sequence":
            return log_ratios.sum(1, keepdim=True) / batch.token_mask.sum(1, keepdim=True)
        return log_ratios

    def _collect(self) -> tuple[list[Group], list[Group]]:
        """All the groups that this step sampled, and those of them to learn from."""
        rounds, wanted = self._settings.sampling_rounds, self.config.prompts_per_step
        if rounds == 1:
            groups = self.collector.collect()
            return groups, groups
        # DAPO's dynamic sampling: go on until the batch is full of groups whose rewards differ.
        sampled: list[Group] = []
        for _ in range(rounds):
            sampled += self.collector.collect(skip=len(sampled))
            varied = [group for group in sampled if len({item.reward for item in group} - {None}) > 1]
            if len(varied) >= wanted:
                break
        return sampled, varied[:wanted]

    def _learn(self, groups: list[Group]) -> Metrics:
        grouped = list(map(self._rows, groups))
        every = [row for rows in grouped for row in rows]
        needed = list(filter(self._has_gradient, every))
        minibatches = self.learner.minibatches(grouped)
        # With one update, the policy that trains is still the one that sampled.
        is_off_policy = len(minibatches) > 1 or self.learner.is_sampled_elsewhere
        metrics = self.learner.record_predictions(needed) if is_off_policy else {}
        metrics |= self.learner.record_reference(every)
        metrics |= self.learner.fit(map(self._weighted, minibatches), self.lr)
        return {**metrics, "groups": len(groups), "skipped_rows": len(every) - len(needed)}

    def _rows(self, group: Group) -> list[Row]:
        settings = self._settings
        advantages = group_advantages(
            torch.tensor(list(map(self._shaped_reward, group)), dtype=torch.float64),
            leave_one_out=settings.baseline == "leave_one_out",
            normalize=settings.normalize_advantages,
        )
        rows = list(map(row_of, group))
        for item, row, advantage in zip(group, rows, advantages.tolist(), strict=True):
            item.advantage, row.advantages = advantage, torch.full((len(row.targets),), advantage)
        return rows

    def _shaped_reward(self, item: Completion) -> float:
        """With DAPO's soft penalty on the last tokens before the limit."""
        if item.reward is None:
            return math.nan
        span = self._settings.overlong_tokens
        excess = max(len(item.tokens) - (self.max_new_tokens - span), 0)
        return item.reward - self.config.overlong_penalty * excess / span if span else item.reward

    def _weighted(self, rows: list[Row]) -> list[Row]:
        """Weight each row's tokens, and drop the rows without a gradient. Those still count in each mean."""
        average, total_tokens = self._settings.loss_average, sum(len(row.targets) for row in rows)
        for row in rows:
            length = len(row.targets) if average == "sequence" else self.max_new_tokens
            row.weight = 1 / (total_tokens if average == "token" else len(rows) * length)
        return list(filter(self._has_gradient, rows))

    def _has_gradient(self, row: Row) -> bool:
        assert row.advantages is not None
        # A user's own loss may learn from a row whose advantage is 0.
        return bool(row.advantages[0]) or bool(self.kl_coef) or not self.has_built_in_loss()

    def _follow_schedules(self) -> None:
        self.lr = self.config.scheduled(self.config.lr, self.steps)
        self.kl_coef = self.config.scheduled(self.config.kl_coef, self.steps)
        self.max_new_tokens = staged(self.config.max_new_tokens, self.steps)
        self._settings = self.config.settings(self.max_new_tokens)
