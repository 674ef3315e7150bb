"""Completions as training sees them: one at a time, split to fit a budget, and padded into a batch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, groupby
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from corral.language.data.prompts import Tokens


@dataclass
class Row:
    """Each tensor has a value for each of the `targets`, and stays on the CPU."""

    prompt: Tokens
    tokens: Tokens
    weight: float = 0.0
    """Each token's share in its minibatch's loss."""
    log_probs: Tensor | None = None
    """Under the policy that sampled. None while the weights are still that policy's."""
    reference_log_probs: Tensor | None = None
    advantages: Tensor | None = None
    values: Tensor | None = None
    returns: Tensor | None = None
    is_sampled: Sequence[bool] | None = None
    """For each token, whether it is the model's own. None if all are."""
    sampler_log_probs: Tensor | None = None
    """As generation gave them."""
    corrections: Tensor | None = None
    """Importance weights, where the sampler was not quite the policy."""

    @property
    def targets(self) -> Tokens:
        """The tokens that are trained on. The others are only read, and are in no tensor of the loss."""
        return self.of_targets(self.tokens)

    def of_targets(self, values: list[int]) -> list[int]:
        return values if self.is_sampled is None else list(compress(values, self.is_sampled))


class TokenPrediction(NamedTuple):
    """What the model, as it is now, makes of each token: [rows, tokens]."""

    log_probs: Tensor
    values: Tensor


class TokenBatch(NamedTuple):
    """A micro-batch: [rows, tokens], padded on the right with zeros."""

    token_mask: Tensor
    token_weights: Tensor
    log_probs: Tensor
    advantages: Any
    """This and the rest are None where the algorithm has none."""
    reference_log_probs: Any
    values: Any
    returns: Any

    def average(self, term: Tensor) -> Tensor:
        """This micro-batch's share of the minibatch's average."""
        return (term * self.token_weights).sum()

    @classmethod
    def of(cls, rows: Sequence[Row], prediction: TokenPrediction) -> "TokenBatch":
        device = prediction.log_probs.device
        mask = token_mask(rows).to(device)
        weights = mask * torch.tensor([[row.weight] for row in rows], device=device)
        if rows[0].corrections is not None:
            weights *= column(rows, "corrections").to(device)
        is_current = torch.tensor([[row.log_probs is None] for row in rows], device=device)
        log_probs = prediction.log_probs.detach().where(is_current, column(rows, "log_probs").to(device))
        others: dict[str, Any] = {}
        for name in "advantages", "reference_log_probs", "values", "returns":
            others[name] = None if getattr(rows[0], name) is None else column(rows, name).to(device)
        return cls(mask, weights, log_probs, **others)


def weigh_tokens_alike(rows: list[Row]) -> list[Row]:
    total_tokens = sum(len(row.targets) for row in rows)
    for row in rows:
        row.weight = 1 / total_tokens
    return rows


def column(rows: Sequence[Row], name: str) -> Tensor:
    """One of the rows' tensors as [rows, tokens], with zeros for padding and for a row that lacks it."""
    tensors = [
        torch.zeros(len(row.targets)) if getattr(row, name) is None else getattr(row, name) for row in rows
    ]
    return pad_sequence(tensors, batch_first=True)


def token_mask(rows: Sequence[Row]) -> Tensor:
    lengths = torch.tensor([len(row.targets) for row in rows])
    return torch.arange(int(lengths.max())) < lengths[:, None]


def padded(flat: Tensor, rows: Sequence[Row]) -> Tensor:
    """A value for each target of each row in turn, as [rows, tokens]."""
    mask = token_mask(rows).to(flat.device)
    return flat.new_zeros(mask.shape).masked_scatter(mask, flat)


class HasPrompt(Protocol):
    @property
    def prompt(self) -> Tokens: ...


Item = TypeVar("Item", bound=HasPrompt)


def in_batches(rows: Sequence[Item], fits: Callable[[list[Item]], bool]) -> Iterator[list[Item]]:
    """Batches that fit, or hold one row. A prompt's rows stay together if they can, to read it once."""
    batch: list[Item] = []
    for _, members in groupby(rows, lambda row: row.prompt):
        group = list(members)
        parts = [group] if fits(group) else [[row] for row in group]
        for part in parts:
            if batch and not fits(batch + part):
                yield batch
                batch = []
            batch += part
    if batch:
        yield batch
