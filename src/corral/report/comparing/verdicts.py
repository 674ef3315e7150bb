"""Whether one set of seeds scores higher than another."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Literal, NamedTuple

from corral.core.log import rounded
from corral.functional.intervals import difference_interval

MIN_SEEDS = 3
"""Where seeds either learn or fail, two against two split by luck as often as one time in eight."""
_AMPLE_SEEDS = 5
"""Below this, such seeds still mislead Welch's interval if there are many pairs, or one side has far more."""


class Judgement(NamedTuple):
    difference: float
    """The first mean less the second."""
    low: float | None
    high: float | None
    verdict: Literal["better", "worse", "cannot tell"]
    """Of the first."""
    remark: str

    def difference_text(self) -> str:
        ends = "" if self.low is None else f"\n({rounded(self.low)} to {rounded(self.high)})"
        return rounded(self.difference) + ends


def judge(first: Sequence[float], second: Sequence[float], comparisons: int = 1) -> Judgement:
    """From a score for each seed. `comparisons` counts the pairs whose verdicts are to hold together."""
    # Rounding error is neither variance nor a difference.
    first, second = ([float(f"{score:.12g}") for score in scores] for scores in (first, second))
    difference = 0.0 if len({*first, *second}) == 1 else fmean(first) - fmean(second)
    low, high = difference_interval(first, second, comparisons)
    if min(len(first), len(second)) < MIN_SEEDS:
        is_clear, remark = False, f"A verdict needs {MIN_SEEDS} seeds on each side."
    elif low is not None and high is not None:
        is_clear = low > 0 or high < 0
        remark = "" if is_clear else "The difference may be the luck of the seeds."
        if constant := [scores[0] for scores in (first, second) if len(set(scores)) == 1]:
            remark += f" One side scored {rounded(constant[0])} on every seed, so rare outcomes go unseen."
    elif not difference:
        is_clear, remark = False, f"Every seed scored {rounded(first[0])}."
    else:
        # The exact permutation test: of all ways to deal these scores out, two are this lopsided.
        is_clear = math.comb(len(first) + len(second), len(first)) * 0.05 >= 2 * comparisons
        remark = "Neither side's seeds vary, so there is no interval."
        if not is_clear:
            remark += " So few seeds can split like this by luck."
    if not is_clear:
        return Judgement(difference, low, high, "cannot tell", remark.strip())
    if min(len(first), len(second)) < _AMPLE_SEEDS:
        remark += f" If seeds here either learn or fail, confirm it with {_AMPLE_SEEDS} or more."
    return Judgement(difference, low, high, "better" if difference > 0 else "worse", remark.strip())


def against_untuned(winner: Sequence[float], untuned: Sequence[float], finalists: int) -> str:
    """What a search has gained, in words. The scores chose the winner, so every pair counts."""
    judgement = judge(winner, untuned, math.comb(finalists + 1, 2))
    difference = judgement.difference_text().replace("\n", " ")
    if judgement.verdict == "better":
        return f"The winner beats the untuned recipe, by {difference}."
    if judgement.difference > 0:
        return f"The winner leads the untuned recipe by {difference}, which may be the luck of the seeds."
    return f"Keep your recipe: the search found nothing better. The winner minus the recipe is {difference}."
