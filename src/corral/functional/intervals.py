"""95% intervals."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev, variance

_UPPER_QUANTILE = 0.975
NORMAL_MARGIN = NormalDist().inv_cdf(_UPPER_QUANTILE)
"""Half an interval's width, in standard errors."""


def student_margin(degrees: float) -> float:
    """The same, where the standard error is itself estimated with these degrees of freedom."""
    from scipy.special import stdtrit

    return float(stdtrit(degrees, _UPPER_QUANTILE))


def mean_interval(values: Sequence[float]) -> tuple[float, float] | tuple[None, None]:
    """Student's t, or Wilson's for outcomes of 0 and 1, where 100 wins in 100 are still no certainty."""
    count, mean, z = len(values), fmean(values), NORMAL_MARGIN
    if count < 2:
        return None, None
    if set(values) <= {0, 1}:
        center = (count * mean + z**2 / 2) / (count + z**2)
        margin = z * math.sqrt(count * mean * (1 - mean) + z**2 / 4) / (count + z**2)
        return max(min(center - margin, mean), 0.0), min(max(center + margin, mean), 1.0)
    margin = student_margin(count - 1) * stdev(values) / math.sqrt(count)
    return mean - margin, mean + margin


def ratio_interval(now: Sequence[float], before: Sequence[float]) -> tuple[float, float | None, float | None]:
    """The ratio of geometric means less 1, with Welch's interval on the logarithms."""
    logs = [[math.log(value) for value in own] for own in (now, before)]
    middle = fmean(logs[0]) - fmean(logs[1])
    if min(map(len, logs)) < 2:
        return math.expm1(middle), None, None
    parts = [variance(own) / len(own) for own in logs]
    spread = sum(part**2 / (len(own) - 1) for part, own in zip(parts, logs, strict=True))
    margin = student_margin(sum(parts) ** 2 / spread) * math.sqrt(sum(parts)) if spread else 0
    return math.expm1(middle), math.expm1(middle - margin), math.expm1(min(middle + margin, 700))
