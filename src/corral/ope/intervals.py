"""Intervals from how far each cluster of episodes moves an estimate: the infinitesimal jackknife."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from corral.functional.intervals import student_margin


@dataclass(frozen=True)
class Interval:
    value: float
    low: float | None
    """With `high`, the 95% interval. Fewer than two episodes, or two clusters, give none."""
    high: float | None


class Statistic(NamedTuple):
    value: float
    influences: ndarray
    """Each cluster's contribution to the estimate's error. They sum to about 0."""
    other_variance: float = 0.0
    """Error that resampling the clusters would not reveal, such as a model's."""

    def plus(self, other: "Statistic", sign: int = 1) -> "Statistic":
        influences = self.influences + sign * other.influences
        variance = self.other_variance + other.other_variance
        return Statistic(self.value + sign * other.value, influences, variance)

    def interval(self, count: float, comparisons: int = 1) -> Interval:
        """Student's t for `count` independent units, stretched on the side where the influences are skewed.

        The stretch is the Cornish-Fisher term of a studentised mean, skew (2 z^2 + 1) / 6 (Hall 1992).
        """
        if count < 2:
            return Interval(self.value, None, None)
        scale = float(np.abs(self.influences).max()) or 1.0  # Huge weights would overflow their squares.
        scaled = self.influences / scale
        squares = float(np.sum(scaled * scaled))
        error = scale * math.sqrt(squares * count / (count - 1))
        stretch = error * float(np.sum(scaled * scaled * scaled)) / (squares or 1) ** 1.5
        stretch *= (2 * student_margin(math.inf, comparisons) ** 2 + 1) / 6
        margin = student_margin(count - 1, comparisons) * math.hypot(error, math.sqrt(self.other_variance))
        low = self.value - margin + min(stretch, 0)
        high = self.value + margin + max(stretch, 0)
        return Interval(self.value, low, high)
