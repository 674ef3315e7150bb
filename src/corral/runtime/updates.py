"""What the learners of control and of language models share: minibatches, losses and the log of updates."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from statistics import fmean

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
    """The indices of each minibatch of every epoch. Even sizes leave no tiny, noisy last one.

    A row that `follows` marks stays behind the row before it.
    """
    count = math.ceil(size / limit)
    for _ in range(epochs):
        order = rng.permutation(size)
        if follows is not None:
            leaders = np.maximum.accumulate(np.where(follows, 0, np.arange(size)))
            order = np.argsort(order[leaders], kind="stable")
        for index in range(count):
            yield order[index * size // count : (index + 1) * size // count]


class UpdateLog:
    """Counts updates, stops the run at a NaN, and gathers the metrics for the next row."""

    def __init__(self, algorithm: Algorithm) -> None:
        self._algorithm = algorithm
        self.gradients: list[Mapping[str, float]] = []
        """The metrics of each gradient, whether or not it was applied."""
        self.norms: list[float] = []
        """The norm of each gradient that was applied."""

    def add_gradient(self, metrics: Mapping[str, float]) -> None:
        self.gradients.append(metrics)
        self._check_finite(metrics["loss"], "loss")

    def add_step(self, norm: float) -> None:
        self._check_finite(norm, "loss's gradient")
        self.norms.append(norm)
        self._algorithm.updates += 1

    def clear(self) -> None:
        self.gradients, self.norms = [], []

    def means(self) -> Metrics:
        """Means over all the gradients. A term counts as 0 in a gradient that lacked it."""
        means: Metrics = {name: sum(values) / len(self.gradients) for name, values in self._by_name().items()}
        return {**means, "grad_norm": fmean(self.norms) if self.norms else None}

    def means_where_present(self) -> Metrics:
        """Each term's mean over the gradients that had it."""
        columns = {**self._by_name(), "grad_norm": self.norms}
        return {name: fmean(values) for name, values in columns.items() if values}

    def batch_summary(self) -> Metrics:
        """The means over one batch's updates, and whether the KL stop ended them."""
        return {
            "updates": self._algorithm.updates,
            **self.means(),
            "last_kl": self.gradients[-1].get("kl") if self.gradients else None,
            "early_stop": len(self.norms) < len(self.gradients),
            "batch_updates": len(self.norms),
        }

    def _by_name(self) -> dict[str, list[float]]:
        columns = defaultdict(list)
        for metrics in self.gradients:
            for name, value in metrics.items():
                columns[name].append(value)
        return columns

    def _check_finite(self, number: float, source: str) -> None:
        if math.isfinite(number):
            return
        terms = (f"{name}={value:.3g}" for name, value in self.gradients[-1].items() if name.endswith("loss"))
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
