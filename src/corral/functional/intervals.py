"""95% intervals."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev

_UPPER_QUANTILE = 0.975
NORMAL_MARGIN = NormalDist().inv_cdf(_UPPER_QUANTILE)
"""Half an interval's width, in standard errors."""


def student_margin(degrees: float, comparisons: int = 1) -> float:
    """Half an interval's width in standard errors, by Student's t with these degrees of freedom.

    With several `comparisons`, all of their intervals hold together 95% of the time (Bonferroni).
    """
    from scipy.special import stdtrit

    return float(stdtrit(degrees, 1 - (1 - _UPPER_QUANTILE) / comparisons))


def mean_interval(values: Sequence[float]) -> tuple[float, float] | tuple[None, None]:
    """Student's t interval. Outcomes of 0 and 1 get Wilson's, which has a width even if all are alike."""
    count, mean, z = len(values), fmean(values), NORMAL_MARGIN
    if count < 2:
        return None, None
    if set(values) <= {0, 1}:
        center = (count * mean + z**2 / 2) / (count + z**2)
        margin = z * math.sqrt(count * mean * (1 - mean) + z**2 / 4) / (count + z**2)
        return max(min(center - margin, mean), 0.0), min(max(center + margin, mean), 1.0)
    margin = student_margin(count - 1) * stdev(values) / math.sqrt(count)
    return mean - margin, mean + margin


def difference_interval(
    first: Sequence[float], second: Sequence[float], comparisons: int = 1
) -> tuple[float, float] | tuple[None, None]:
    """Welch's interval for the first mean less the second. It needs two values each, and some variance."""
    if min(len(first), len(second)) < 2:
        return None, None
    errors = [stdev(sample) / math.sqrt(len(sample)) for sample in (first, second)]
    error = math.hypot(*errors)
    if not error:
        return None, None
    degrees = 1 / ((errors[0] / error) ** 4 / (len(first) - 1) + (errors[1] / error) ** 4 / (len(second) - 1))
    center, margin = fmean(first) - fmean(second), student_margin(degrees, comparisons) * error
    return center - margin, center + margin


def ratio_interval(now: Sequence[float], before: Sequence[float]) -> tuple[float, float | None, float | None]:
    """The ratio of geometric means less 1, with Welch's interval on the logarithms."""
    samples = [list(map(math.log, now)), list(map(math.log, before))]
    center = fmean(samples[0]) - fmean(samples[1])
    if min(map(len, samples)) < 2:
        return math.expm1(center), None, None
    low, high = difference_interval(samples[0], samples[1])
    if low is None or high is None:
        low = high = center
    return math.expm1(center), math.expm1(low), math.expm1(min(high, 700))
