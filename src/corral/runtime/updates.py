"""What the learners of control and of language models share: minibatches, losses and the log of updates."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from corral.core.errors import Diverged, InputError
from corral.core.protocols import Metrics
from corral.runtime.algorithm import Algorithm

LossTerms = Mapping[str, Tensor] | Tensor
"""What a `loss` method returns: one tensor, or named terms whose means are summed."""


def shuffled_minibatches(
    rng: np.random.Generator, size: int, limit: int, epochs: int, follows: np.ndarray | None = None
) -> Iterator[np.ndarray]:
    """The indices of each minibatch of every epoch."""
    for order in shuffled_epochs(rng, size, epochs, follows):
        yield from even_parts(order, math.ceil(size / limit))


def shuffled_epochs(
    rng: np.random.Generator, size: int, epochs: int, follows: np.ndarray | None = None
) -> Iterator[np.ndarray]:
    """The order of the rows in each. A row that `follows` marks stays behind the row before it."""
    for _ in range(epochs):
        order = rng.permutation(size)
        if follows is not None:
            leaders = np.maximum.accumulate(np.where(follows, 0, np.arange(size)))
            order = np.argsort(order[leaders], kind="stable")
        yield order


def even_parts(order: np.ndarray, count: int) -> list[np.ndarray]:
    """Even sizes leave no tiny, noisy last minibatch."""
    size = len(order)
    return [order[index * size // count : (index + 1) * size // count] for index in range(count)]


class Totals(NamedTuple):
    """Of many updates at once."""

    gradients: int
    sums: Mapping[str, float]
    """Of the gradients' metrics."""
    latest: Mapping[str, float]
    steps: int
    norms: float
    """Their sum. One that was not finite ended the updates, and is part of it."""


class UpdateLog:
    """Counts updates, stops the run at a NaN, and gathers the metrics for the next row."""

    def __init__(self, algorithm: Algorithm) -> None:
        self._algorithm = algorithm
        self.clear()

    def clear(self) -> None:
        self.gradients = self.steps = 0
        """How many gradients there were, and how many of them were applied."""
        self._sums: dict[str, float] = defaultdict(float)
        self._counts: dict[str, int] = defaultdict(int)
        self._latest: Mapping[str, float] = {}
        self._norms = 0.0

    def add_gradient(self, metrics: Mapping[str, float]) -> None:
        self._add_gradients(1, metrics, metrics)
        self._check_finite(metrics["loss"], "loss")

    def add_step(self, norm: float) -> None:
        self._check_finite(norm, "loss's gradient")
        self._add_steps(1, norm)

    def add_totals(self, totals: Totals) -> None:
        if totals.gradients:
            self._add_gradients(totals.gradients, totals.sums, totals.latest)
            self._add_steps(totals.steps, totals.norms)
            self._check_finite(totals.latest["loss"], "loss")
            self._check_finite(totals.norms, "loss's gradient")

    def means(self) -> Metrics:
        """Means over all the gradients. A term counts as 0 in a gradient that lacked it."""
        means: Metrics = {name: total / self.gradients for name, total in self._sums.items()}
        return {**means, "grad_norm": self._norms / self.steps if self.steps else None}

    def means_where_present(self) -> Metrics:
        """Each term's mean over the gradients that had it."""
        means: Metrics = {name: total / self._counts[name] for name, total in self._sums.items()}
        return {**means, "grad_norm": self._norms / self.steps} if self.steps else means

    def batch_summary(self) -> Metrics:
        """The means over one batch's updates, and whether the KL stop ended them."""
        return {
            "updates": self._algorithm.updates,
            **self.means(),
            "last_kl": self._latest.get("kl"),
            "early_stop": self.steps < self.gradients,
            "batch_updates": self.steps,
        }

    def _add_gradients(self, count: int, sums: Mapping[str, float], latest: Mapping[str, float]) -> None:
        self.gradients += count
        self._latest = latest
        for name, total in sums.items():
            self._sums[name] += total
            self._counts[name] += count

    def _add_steps(self, count: int, norms: float) -> None:
        self.steps += count
        self._norms += norms
        self._algorithm.updates += count

    def _check_finite(self, number: float, source: str) -> None:
        if math.isfinite(number):
            return
        terms = (f"{name}={value:.3g}" for name, value in self._latest.items() if name.endswith("loss"))
        raise Diverged(
            f"The {source} is NaN or infinite at update {self._algorithm.updates + 1:,} "
            f"({', '.join(terms)}). Try a lower lr, or check the loss and the scale of rewards."
        )


def total_loss(terms: LossTerms, average: Callable[[Tensor], Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
    """From what a `loss` method returned: the number to minimise, and the metrics that make it up."""
    named = terms if isinstance(terms, Mapping) else {"": terms}
    is_numeric = all(isinstance(term, Tensor | float | int) for term in named.values())
    means = {name: average(torch.as_tensor(term).float()) for name, term in named.items() if is_numeric}
    loss = sum(means.values())
    if not (isinstance(loss, Tensor) and loss.requires_grad):
        raise InputError("loss() must return a tensor, or a dict of them, that depends on the prediction.")
    return loss, {**{f"{name}_loss": mean for name, mean in means.items() if name}, "loss": loss}
