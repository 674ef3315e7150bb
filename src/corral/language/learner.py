"""From a loss over tokens to new weights of a language model."""

import copy
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from corral.core.log import log
from corral.core.protocols import Metrics, State
from corral.core.schedule import Schedule
from corral.functional.losses import approximate_kl
from corral.language.config import LanguageConfig
from corral.language.model import loading
from corral.language.model.causal import LanguageModel
from corral.language.model.rows import Row, TokenBatch, padded
from corral.runtime import ranks
from corral.runtime.parts import AlgorithmPart
from corral.runtime.updates import UpdateLog, shuffled_minibatches, total_loss


class LanguageLearner(AlgorithmPart):
    """Every rank holds the whole batch and the same weights, and computes a share of each pass."""

    def __init__(self, algorithm: Any) -> None:
        """It calls the algorithm's `_predict` and `loss`, and for the metrics its `_is_clipped`."""
        super().__init__(weakref.proxy(algorithm))  # A cycle would keep a finished run's model in memory.
        config: LanguageConfig = self.config
        self._model = algorithm.policy.language_model
        parameters = trainable(self._model.module)
        self.optimizer = torch.optim.AdamW(parameters, weight_decay=config.weight_decay, fused=True)
        self.reference = self._load_reference()
        is_whole = (config.minibatch_prompts or config.prompts_per_step) >= config.prompts_per_step
        if config.epochs == 1 and is_whole and (keys := config.keys_for_later_updates()):
            log.warning(
                "With one update a batch, every probability ratio is 1, so nothing comes of "
                f"{', '.join(keys)}. Set minibatch_prompts or epochs."
            )

    def minibatches(self, groups: Sequence[list[Row]]) -> list[list[Row]]:
        """The rows of each update of every epoch. A group is never split between updates."""
        limit = self.config.minibatch_prompts or self.config.prompts_per_step
        parts = shuffled_minibatches(self._algorithm.rng, len(groups), limit, self.config.epochs)
        return [[row for index in sorted(part) for row in groups[index]] for part in parts]

    def fit(self, minibatches: Iterable[list[Row]], lr: float, target_kl: float | None = None) -> Metrics:
        """Update on each minibatch in turn, until the KL of one is above `target_kl`."""
        updates = UpdateLog(self._algorithm)
        self.optimizer.param_groups[0]["lr"] = lr
        with self._clock:
            for rows in minibatches:
                metrics = self.gradient(rows)
                updates.add_gradient(metrics)
                if target_kl is not None and metrics["kl"] > target_kl:
                    break
                updates.add_step(self._step())
            self.optimizer.zero_grad()  # Generation can use the memory.
        return {**updates.batch_summary(), "update_seconds": self._clock.lap()}

    def gradient(self, rows: Sequence[Row]) -> dict[str, float]:
        """Leave the gradient of the rows' weighted loss in the parameters. A sum is the same on any split."""
        self.optimizer.zero_grad()
        sums: dict[str, float] = defaultdict(float, loss=0.0, kl=0.0, clip_fraction=0.0)
        total_tokens = sum(len(row.tokens) for row in rows)
        for own in ranks.gather(lambda: self._backward(ranks.own_share(rows), total_tokens)):
            for name, value in own.items():
                sums[name] += value
        parameters = self.parameters()
        for parameter in parameters:
            # Where no row here reached it, Adam must still see a gradient of 0. A frozen one it must skip.
            if parameter.grad is None and parameter.requires_grad:
                parameter.grad = torch.zeros_like(parameter)
        ranks.all_reduce(parameter.grad for parameter in parameters if parameter.grad is not None)
        return dict(sums)

    def _backward(self, rows: Sequence[Row], total_tokens: int) -> dict[str, float]:
        sums: dict[str, float] = defaultdict(float)
        for micro_batch in self._model.micro_batches(rows, self.config.micro_batch_tokens):
            prediction = self._algorithm._predict(micro_batch)
            batch = TokenBatch.of(micro_batch, prediction)
            loss, metrics = total_loss(self._algorithm.loss(batch, prediction), batch.average)
            loss.backward()
            log_ratios = prediction.log_probs.detach() - batch.log_probs
            metrics["kl"] = approximate_kl(log_ratios).sum() / total_tokens
            clipped = self._algorithm._is_clipped(batch, prediction) & batch.token_mask
            metrics["clip_fraction"] = clipped.sum() / total_tokens
            for name, value in metrics.items():
                sums[name] += value.item()
        return dict(sums)

    def _step(self) -> float:
        """Return the gradient's norm before clipping, and take a step if that is finite."""
        parameters = self.parameters()
        norm = torch.nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
        if norm.isfinite():
            if self.config.max_grad_norm and norm > self.config.max_grad_norm:
                torch.nn.utils.clip_grads_with_norm_(parameters, self.config.max_grad_norm, norm)
            self.optimizer.step()
        return norm.item()

    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def record_predictions(self, rows: Sequence[Row]) -> None:
        """Keep each row's log-probabilities and values, before any update moves them."""
        for row, (log_probs, values) in zip(
            rows, self._each_row(rows, self._algorithm._predict), strict=True
        ):
            row.log_probs, row.values = log_probs, values

    def record_reference(self, rows: Sequence[Row]) -> None:
        def predict(micro_batch: Sequence[Row]) -> tuple[Tensor]:
            with nullcontext() if self.reference else self._model.module.disable_adapter():
                reading = (self.reference or self._model).read(micro_batch, self.config.temperature)
            return (padded(reading.log_probs, micro_batch),)

        for row, (log_probs,) in zip(rows, self._each_row(rows, predict), strict=True):
            row.reference_log_probs = log_probs

    @torch.no_grad()
    def _each_row(self, rows: Sequence[Row], predict: Callable[[Sequence[Row]], Any]) -> list[list[Tensor]]:
        def work(own: Sequence[Row]) -> list[list[Tensor]]:
            return [
                [values[: len(row.tokens)].to("cpu", copy=True) for values in predicted]
                for micro_batch in self._model.micro_batches(own, self.config.micro_batch_tokens)
                for row, *predicted in zip(micro_batch, *predict(micro_batch), strict=True)
            ]

        with self._clock:
            return ranks.share(work, rows)

    def _load_reference(self) -> LanguageModel | None:
        """None when there is no KL, or when switching LoRA off gives the reference."""
        config = self.config
        if config.model.lora.rank or not (isinstance(config.kl_coef, Schedule) or config.kl_coef):
            return None
        module = loading.load_model(config.model.name).to(self._model.device)
        return LanguageModel(module, bf16=config.model.bf16)

    def state_dict(self) -> State:
        return {"optimizer": self.optimizer.state_dict()["state"]}

    def load_state_dict(self, state: State) -> None:
        # Only the moments are restored. The settings are the config's, which a resume may have changed.
        moments = copy.deepcopy(state["optimizer"])
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": moments})


def trainable(module: torch.nn.Module) -> list[Tensor]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]
