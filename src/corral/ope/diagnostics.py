"""Reasons not to trust an estimate."""

from collections.abc import Iterator, Mapping
from itertools import combinations

import numpy as np

from corral.data.logs import Logs
from corral.ope.estimators import Sample, Weights, effective_size
from corral.ope.intervals import Interval
from corral.ope.support import WEIGHT_TOLERANCE

_FEW = 30  # Episodes, or rewarded rows, below which an interval is not trusted.
_ENOUGH, _LOW_SHARE = 300, 0.1  # An effective sample size must reach this count, or this share of episodes.
_WIDENING = 1.6  # From 95% to about 99.8%, so that chance seldom draws a warning.
_FEW_CLUSTERS = 10


def weight_warnings(sample: Sample, weights: Weights) -> Iterator[str]:
    size, count = weights.effective_size, len(sample)
    has_many_steps = len(sample.rows) > count
    if size < max(min(_LOW_SHARE * count, _ENOUGH), _FEW):
        is_far = size < count / 2
        cause = "The target differs too much from the logged policy." if is_far else "Log more episodes."
        if is_far and has_many_steps:
            cause += " Log more episodes, or ask about fewer steps with --horizon."
        yield (
            f"The effective sample size is only {size:.3g} of {count:,} episodes, so the weighted "
            f"estimates and their intervals are unreliable. {cause}"
        )
    mean = sample.mean(weights.of_episodes).interval(sample.cluster_count)
    low, high = _widened(mean)
    if not 0.5 < mean.value < 2 or high < 1 - WEIGHT_TOLERANCE or low > 1 + WEIGHT_TOLERANCE:
        taken = "actions, or sequences of them," if has_many_steps else "actions"
        yield (
            f"The mean weight is {mean.value:.3g}, and should be near 1. Either the target takes {taken} "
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


def column_warnings(logs: Logs, column: str) -> Iterator[str]:
    """A column of chosen actions can pass for a deterministic target's probabilities, even in its mean."""
    values, actions = logs.target_columns[column], logs.actions
    is_copy = actions is not None and (values == actions[:, 0]).all()
    if is_copy or (_is_binary(values) and (actions is None or _is_binary(actions))):
        yield (
            f"'{column}' could hold chosen actions, and is read as the target's probability of the logged "
            "action. If it holds actions, every estimate is wrong: give it as "
            f"--target-action-column {column}."
        )


def _is_binary(values: np.ndarray) -> bool:
    is_one = values == 1
    return bool(is_one.any() and not is_one.all() and (is_one | (values == 0)).all())


def misfit_warnings(sample: Sample, errors: np.ndarray, emphasis: np.ndarray, dm: Interval) -> Iterator[str]:
    """A right model's `errors` have a mean of 0 under any `emphasis` that depends on state and action."""
    if not emphasis.any() or dm.low is None or dm.high is None:
        return
    shares = emphasis / emphasis.sum()
    bias = float(shares @ errors)
    interval = sample.statistic(bias, shares * (errors - bias)).interval(sample.cluster_count)
    low, high = _widened(interval)
    is_large = abs(bias) > max((dm.high - dm.low) / 2, 1e-3 * abs(dm.value))
    if is_large and (low > 0 or high < 0) and effective_size(emphasis) >= _FEW / 2:
        yield f"On logged actions that the target favours, FQE's model is off by {-bias:+.3g} on average."


def disagreement(estimates: Mapping[str, Interval]) -> str | None:
    for one, other in combinations(estimates, 2):
        (low, high), (other_low, other_high) = _widened(estimates[one]), _widened(estimates[other])
        if max(low - other_high, other_low - high) > 1e-3 * abs(estimates[one].value):
            return (
                f"The estimators disagree by more than their intervals allow: {one} gives "
                f"{estimates[one].value:.4g}, and {other} gives {estimates[other].value:.4g}."
            )
    return None


def _widened(interval: Interval) -> tuple[float, float]:
    if interval.low is None or interval.high is None:
        return -np.inf, np.inf
    value = interval.value
    return value + _WIDENING * (interval.low - value), value + _WIDENING * (interval.high - value)
