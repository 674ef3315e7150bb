"""The loop over a batch's minibatches, which every engine and on-policy algorithm shares."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from corral.core.errors import Diverged, InputError
from corral.core.protocols import Metrics
from corral.runtime.algorithm import Algorithm

Minibatch = TypeVar("Minibatch")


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


def take_updates(
    algorithm: Algorithm,
    minibatches: Iterable[Minibatch],
    gradient: Callable[[Minibatch], dict[str, float]],
    step: Callable[[], float],
    target_kl: float | None,
) -> Metrics:
    """Update on each minibatch of every epoch in turn, until one's KL is above `target_kl`.

    `gradient` leaves the gradient in the parameters, and returns metrics that include `loss` and `kl`.
    `step` returns the gradient's norm, and applies it only if that is finite.
    """
    seen, norms = [], []
    for minibatch in minibatches:
        metrics = gradient(minibatch)
        seen.append(metrics)
        check_finite(metrics["loss"], "loss", algorithm, metrics)
        if target_kl is not None and metrics["kl"] > target_kl:
            break
        norms.append(step())
        check_finite(norms[-1], "loss's gradient", algorithm, metrics)
        algorithm.updates += 1
    return {
        **mean_metrics(seen),
        "last_kl": seen[-1]["kl"] if seen else None,
        "early_stop": len(norms) < len(seen),
        "batch_updates": len(norms),
        "grad_norm": sum(norms) / len(norms) if norms else None,
    }


def mean_metrics(seen: Sequence[Mapping[str, float]]) -> Metrics:
    names = dict.fromkeys(name for metrics in seen for name in metrics)
    return {name: sum(metrics.get(name, 0.0) for metrics in seen) / len(seen) for name in names}


def total_loss(
    terms: Mapping[str, Tensor] | Tensor, average: Callable[[Tensor], Tensor]
) -> tuple[Tensor, dict[str, Tensor]]:
    """From what a `loss` method returned: the number to minimise, and the metrics that make it up."""
    named = terms if isinstance(terms, Mapping) else {"": terms}
    is_numeric = all(isinstance(term, Tensor | float | int) for term in named.values())
    means = {name: average(torch.as_tensor(term).float()) for name, term in named.items() if is_numeric}
    loss = sum(means.values())
    if not (isinstance(loss, Tensor) and loss.requires_grad):
        raise InputError("loss() must return a tensor, or a dict of them, that depends on the prediction.")
    return loss, {**{f"{name}_loss": mean for name, mean in means.items() if name}, "loss": loss}


def check_finite(number: float, source: str, algorithm: Algorithm, metrics: Mapping[str, float]) -> None:
    if math.isfinite(number):
        return
    terms = ", ".join(f"{name}={value:.3g}" for name, value in metrics.items() if name.endswith("loss"))
    raise Diverged(
        f"The {source} is NaN or infinite at update {algorithm.updates + 1:,} ({terms}). "
        "Try a lower lr, or check the loss and the scale of rewards."
    )
