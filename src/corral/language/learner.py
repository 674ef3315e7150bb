"""From a loss over tokens to new weights of a language model."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from corral.core.protocols import Metrics, State
from corral.language.model.causal import LanguageModel
from corral.language.model.rows import Row, TokenBatch, TokenPrediction
from corral.language.model.weights import trainable
from corral.runtime import ranks, shards
from corral.runtime.parts import WeakAlgorithmPart
from corral.runtime.updates import UpdateLog, total_loss


class LanguageLearner(WeakAlgorithmPart):
    """Every rank holds the whole batch, and computes a share of each pass."""

    _always_logged: tuple[str, ...] = ("loss",)

    def __init__(self, algorithm: Any) -> None:
        """It calls the algorithm's `_predict` and `loss`."""
        super().__init__(algorithm)
        self._model: LanguageModel = algorithm.policy.language_model
        algorithm._is_sharded = self._model.is_sharded
        parameters = trainable(self._model.module)
        self.optimizer = torch.optim.AdamW(parameters, weight_decay=self.config.weight_decay, fused=True)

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
        return {**self._summary(updates), "update_seconds": self._clock.lap()}

    def _summary(self, updates: UpdateLog) -> Metrics:
        return {"updates": self._algorithm.updates, **updates.means()}

    def gradient(self, rows: Sequence[Row]) -> dict[str, float]:
        """Leave the gradient of the rows' weighted loss in the parameters. A sum is the same on any split."""

        def backward(micro_batch: Sequence[Row]) -> dict[str, float]:
            prediction = self._algorithm._predict(micro_batch)
            batch = TokenBatch.of(micro_batch, prediction)
            loss, metrics = total_loss(self._algorithm.loss(batch, prediction), batch.average)
            loss.backward()
            metrics |= {name: own / total_tokens for name, own in self._token_sums(batch, prediction).items()}
            return {name: value.item() for name, value in metrics.items()}

        self.optimizer.zero_grad()
        total_tokens = sum(len(row.targets) for row in rows)
        sums: dict[str, float] = defaultdict(float, dict.fromkeys(self._always_logged, 0.0))
        for own in self._model.each_micro_batch(backward, rows, self.config.micro_batch_tokens):
            for name, value in own.items():
                sums[name] += value
        for parameter in self.parameters():
            # Where no row here reached it, Adam must still see a gradient of 0. A frozen one it must skip.
            if parameter.grad is None and parameter.requires_grad:
                parameter.grad = torch.zeros_like(parameter)
        ranks.all_reduce(self._gradients(sharded=False))  # FSDP has summed the others.
        return dict(sums)

    def _token_sums(self, batch: TokenBatch, prediction: TokenPrediction) -> dict[str, Tensor]:
        """Of further metrics, whose means over the minibatch's tokens are logged."""
        return {}

    def _step(self) -> float:
        """Return the gradient's norm before clipping, and take a step if that is finite."""
        whole, own = self._gradients(sharded=False), self._gradients(sharded=True)
        norm = get_total_norm(whole)
        if own:
            squares = get_total_norm(own).square()
            ranks.all_reduce([squares])
            norm = (squares + norm.item() ** 2).sqrt()
        if norm.isfinite():
            if self.config.max_grad_norm and norm > self.config.max_grad_norm:
                torch._foreach_mul_(whole + own, self.config.max_grad_norm / (norm + 1e-6))
            self.optimizer.step()
        return norm.item()

    def _gradients(self, sharded: bool) -> list[Tensor]:
        gradients = (parameter.grad for parameter in self.parameters() if parameter.grad is not None)
        return [shards.local(own) for own in gradients if shards.is_sharded(own) == sharded]

    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    @torch.no_grad()
    def each_row(self, rows: Sequence[Row], predict: Callable[[Sequence[Row]], Any]) -> list[list[Tensor]]:
        """For each row, its part of each [rows, tokens] that `predict` gives."""

        def work(micro_batch: Sequence[Row]) -> list[list[Tensor]]:
            return [
                [values[: len(row.targets)].to("cpu", copy=True) for values in predicted]
                for row, *predicted in zip(micro_batch, *predict(micro_batch), strict=True)
            ]

        results = self._model.each_micro_batch(work, rows, self.config.micro_batch_tokens)
        return [own for micro_batch in results for own in micro_batch]

    def state_dict(self) -> State:
        return {"optimizer": self.optimizer.state_dict()["state"]}

    def load_state_dict(self, state: State) -> None:
        """Only the moments are restored. The settings are the config's, which a resume may have changed."""
        parameters = self.parameters()

        def restored(index: int, name: str, saved: Tensor) -> Tensor:
            return (
                saved.clone() if name == "step" else shards.fill(torch.zeros_like(parameters[index]), saved)
            )

        moments = {
            index: {name: restored(index, name, saved) for name, saved in own.items()}
            for index, own in state["optimizer"].items()
        }
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": moments})
