"""Learning from a model's own completions, beside the policy that sampled them and the reference."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from corral.core.log import log
from corral.core.protocols import Metrics
from corral.core.schedule import Schedule
from corral.functional.losses import approximate_kl
from corral.language.config.rl import LanguageRLConfig
from corral.language.data.prompt_set import Completion
from corral.language.generate.vllm import refuse_large_gap
from corral.language.learner import LanguageLearner
from corral.language.model.build import build_model
from corral.language.model.causal import LanguageModel
from corral.language.model.rows import Row, TokenBatch, TokenPrediction, column, padded
from corral.runtime.updates import UpdateLog, shuffled_minibatches


class RLLearner(LanguageLearner):
    _always_logged = ("loss", "kl", "clip_fraction")

    def __init__(self, algorithm: Any) -> None:
        """For the metrics, it also calls the algorithm's `_is_clipped`."""
        super().__init__(algorithm)
        config: LanguageRLConfig = self.config
        self.reference = self._load_reference()
        is_whole = (config.minibatch_prompts or config.prompts_per_step) >= config.prompts_per_step
        if config.epochs == 1 and is_whole and (keys := config.keys_for_later_updates()):
            log.warning(
                "With one update a batch, every probability ratio is 1, so nothing comes of "
                f"{', '.join(keys)}. Set minibatch_prompts or epochs."
            )
        if config.init_from and config.kl_coef:
            log.info(
                "The KL is to model.name, and not to the policy that this run starts from. "
                "For that, `corral export` the policy and give it as model.name."
            )

    @property
    def is_sampled_elsewhere(self) -> bool:
        return self.config.generation.backend != "local"

    def minibatches(self, groups: Sequence[list[Row]]) -> list[list[Row]]:
        """The rows of each update of every epoch. A group is never split between updates."""
        limit = self.config.minibatch_prompts or self.config.prompts_per_step
        parts = shuffled_minibatches(self._algorithm.rng, len(groups), limit, self.config.epochs)
        return [[row for index in sorted(part) for row in groups[index]] for part in parts]

    def record_predictions(self, rows: Sequence[Row]) -> Metrics:
        """Keep each row's log-probabilities and values, before any update moves them."""
        with self._clock:
            predictions = self.each_row(rows, self._algorithm._predict)
        for row, (log_probs, values) in zip(rows, predictions, strict=True):
            row.log_probs, row.values = log_probs, values
        return self._correct_for_sampler(rows) if rows and self.is_sampled_elsewhere else {}

    def _correct_for_sampler(self, rows: Sequence[Row]) -> Metrics:
        """Truncated importance sampling (Yao et al. 2025)."""
        log_ratios = column(rows, "log_probs") - column(rows, "sampler_log_probs")
        gap = log_ratios.abs().sum().item() / sum(len(row.targets) for row in rows)
        with self._algorithm.collecting():
            refuse_large_gap(gap, self.config)
        weights = log_ratios.exp().clamp(max=self.config.generation.max_importance_weight)
        for row, own in zip(rows, weights, strict=True):
            row.corrections = own[: len(row.targets)]
        return {"sampling_gap": gap}

    def record_reference(self, rows: Sequence[Row]) -> Metrics:
        """Keep the reference's log-probabilities, if a loss or the log needs them."""

        def predict(micro_batch: Sequence[Row]) -> tuple[Tensor]:
            with nullcontext() if self.reference else self._model.module.disable_adapter():
                reading = (self.reference or self._model).read(micro_batch, self.config.temperature)
            return (padded(reading.log_probs, micro_batch),)

        if not rows or not (self._algorithm.kl_coef or self.config.log.reference_kl):
            return {"reference_kl": None}
        with self._clock:
            predictions = self.each_row(rows, predict)
        for row, (log_probs,) in zip(rows, predictions, strict=True):
            row.reference_log_probs = log_probs
        own = "log_probs" if all(row.log_probs is not None for row in rows) else "sampler_log_probs"
        drift = column(rows, own) - column(rows, "reference_log_probs")
        return {"reference_kl": drift.sum().item() / sum(len(row.targets) for row in rows)}

    def _token_sums(self, batch: TokenBatch, prediction: TokenPrediction) -> dict[str, Tensor]:
        clipped = self._algorithm._is_clipped(batch, prediction) & batch.token_mask
        kl = approximate_kl(prediction.log_probs.detach() - batch.log_probs)
        return {"kl": kl.sum(), "clip_fraction": clipped.sum()}

    def _summary(self, updates: UpdateLog) -> Metrics:
        return updates.batch_summary()

    def _load_reference(self) -> LanguageModel | None:
        """None when there is no KL, or when switching LoRA off gives the reference."""
        config = self.config
        is_needed = isinstance(config.kl_coef, Schedule) or config.kl_coef or config.log.reference_kl
        if config.model.lora.rank or not is_needed:
            return None
        return build_model(
            config.model.model_copy(update={"gradient_checkpointing": False}), self._model.device
        )


def row_of(item: Completion) -> Row:
    log_probs = torch.tensor(item.log_probs)
    return Row(item.prompt.tokens, item.tokens, is_sampled=item.is_sampled, sampler_log_probs=log_probs)
