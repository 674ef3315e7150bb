"""How strong a hidden confounder would have to be to overturn a verdict.

In the marginal sensitivity model (Tan 2006), it multiplies or divides the odds of each logged action by up
to a factor. True weights have the mean of the estimated ones, so only their effect on centred rewards counts.
Any centre gives a valid bound, and a quantile gives the tightest (Dorn and Guo 2023).
"""

import numpy as np
from numpy import ndarray

from corral.ope.estimators import Weights

MAX_STRENGTH = 100.0
_HALVINGS = 14


def confounder_strength(
    weights: Weights, propensities: ndarray, errors: ndarray | None, margin: float
) -> float:
    """The least factor that could move the estimate by `margin`, towards 0. `errors` are FQE's, if it ran."""
    sample, sign, nominal = weights.sample, np.sign(margin), weights.of_rows

    def worst_fall(factor: float) -> float:
        raised, lowered = (
            Weights(sample, weights.log_ratios + np.log(propensities + own * (1 - propensities))).of_rows
            for own in (factor, 1 / factor)
        )
        gains = sign * sample.rewards
        if len(sample) == len(gains):  # Over several steps, episodes that end would need a centre too.
            gains = gains - np.quantile(gains, 1 / (1 + factor), weights=nominal, method="inverted_cdf")
        falls = [
            np.sum(sample.discounts * own * (nominal - np.where(own > 0, lowered, raised))) / len(sample)
            for own in ([gains] if errors is None else [gains, sign * errors])
        ]
        return float(min(falls))

    low, high = 1.0, MAX_STRENGTH
    if worst_fall(high) < abs(margin):
        return high
    for _ in range(_HALVINGS):
        middle = (low * high) ** 0.5
        low, high = (middle, high) if worst_fall(middle) < abs(margin) else (low, middle)
    return low
