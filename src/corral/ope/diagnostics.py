"""Reasons not to trust an estimate."""

from collections.abc import Iterator, Mapping
from itertools import combinations

import numpy as np

from corral.ope.estimators import Sample, Weights, effective_size
from corral.ope.intervals import Interval

_FEW = 30  # Episodes, or rewarded rows, below which an interval is not trusted.
_ENOUGH, _LOW_SHARE = 300, 0.1  # An effective sample size must reach this count, or this share of episodes.
_WIDENING = 1.6  # From 95% to about 99.8%, so that chance seldom draws a warning.
_WEIGHT_TOLERANCE = 0.02
_FEW_CLUSTERS = 10


def weight_warnings(sample: Sample, weights: Weights) -> Iterator[str]:
    size, count = weights.effective_size, len(sample)
    if size < max(min(_LOW_SHARE * count, _ENOUGH), _FEW):
        is_far = size < count / 2
        cause = "The target differs too much from the logged policy." if is_far else "Log more episodes."
        yield (
            f"The effective sample size is only {size:.3g} of {count:,} episodes, so the weighted "
            f"estimates and their intervals are unreliable. {cause}"
        )
    mean = sample.mean(weights.of_episodes).interval(sample.cluster_count)
    low, high = _widened(mean)
    if not 0.5 < mean.value < 2 or high < 1 - _WEIGHT_TOLERANCE or low > 1 + _WEIGHT_TOLERANCE:
        yield (
            f"The mean weight is {mean.value:.3g}, and should be near 1. Either the target takes actions "
            "that the logs seldom or never show, or a column of probabilities is not what it claims."
        )


def reward_warnings(sample: Sample, weights: Weights | None) -> Iterator[str]:
    """With rare rewards, such as clicks, an interval depends on a handful of rows."""
    rewarded, rows = np.count_nonzero(sample.rewards), len(sample.rewards)
    if rewarded > rows / 2:
        return
    rarity = f"Only {rewarded:,} of {rows:,} rows carry any reward"
    effective = effective_size(sample.returns * weights.of_episodes) if weights else rewarded
    if rewarded < _FEW:
        yield f"{rarity}, which is too few for the intervals to hold."
    elif weights and effective < min(_FEW / 2, weights.effective_size):
        yield f"{rarity}, and once weighted they count as {effective:.3g}: too few for the intervals to hold."


def cluster_warnings(sample: Sample) -> Iterator[str]:
    if 2 <= sample.cluster_count < _FEW_CLUSTERS:
        yield f"The intervals rest on only {sample.cluster_count} independent episodes or clusters."


def disagreements(estimates: Mapping[str, Interval]) -> Iterator[str]:
    for one, other in combinations(estimates, 2):
        (low, high), (other_low, other_high) = _widened(estimates[one]), _widened(estimates[other])
        if max(low - other_high, other_low - high) > 1e-3 * abs(estimates[one].value):
            yield (
                f"The estimators disagree by more than their intervals allow: {one} gives "
                f"{estimates[one].value:.4g}, and {other} gives {estimates[other].value:.4g}."
            )
            return


def _widened(interval: Interval) -> tuple[float, float]:
    if interval.low is None or interval.high is None:
        return -np.inf, np.inf
    value = interval.value
    return value + _WIDENING * (interval.low - value), value + _WIDENING * (interval.high - value)
