"""Losses and divergences, a value for each element of the input."""

import torch
from torch import Tensor


def clipped_surrogate_loss(
    log_ratios: Tensor, advantages: Tensor, clip_low: float, clip_high: float
) -> Tensor:
    """PPO's policy loss (Schulman et al. 2017, eq. 7), with r = exp(log_ratios).

    -min(r A, clip(r, 1 - clip_low, 1 + clip_high) A)
    """
    ratios = log_ratios.exp()
    unclipped = ratios * advantages
    clipped = ratios.clamp(1 - clip_low, 1 + clip_high) * advantages
    return -torch.where(unclipped <= clipped, unclipped, clipped)


def is_clipped(log_ratios: Tensor, clip_low: float, clip_high: float) -> Tensor:
    """Where r lies outside 1 - clip_low to 1 + clip_high."""
    changes = log_ratios.expm1()
    return (changes < -clip_low) | (changes > clip_high)


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None) -> Tensor:
    """The squared error, with no credit for moving further than `clip` from the old value.

    max((V - R)^2, (clip(V, V_old - clip, V_old + clip) - R)^2)
    """
    errors = (values - returns).square()
    if clip is None:
        return errors
    clipped = (values.clamp(old_values - clip, old_values + clip) - returns).square()
    return torch.where(errors >= clipped, errors, clipped)


def approximate_kl(log_ratios: Tensor) -> Tensor:
    """(r - 1) - log r, for r = p(x) / q(x): never negative, and over x ~ q its mean is KL(q || p)."""
    return log_ratios.expm1() - log_ratios
