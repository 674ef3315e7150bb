"""Judging a policy that fills a ranking: an episode is a slate, and a row one of its positions.

With w_k the ratio of the target's to the logged policy's probability of the item at position k:

    iips   mean(sum_k w_k r_k), where the probabilities are marginal (Li et al. 2018)
    rips   mean(sum_k w_1 ... w_k r_k), where each is given the items above (McInerney et al. 2020)
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy import ndarray

from corral.core.errors import InputError
from corral.data.logs import Episodes, Logs
from corral.ope import diagnostics
from corral.ope.assessor import Assessor, Findings
from corral.ope.estimators import Sample, Weights
from corral.ope.intervals import Statistic
from corral.ope.propensities.checks import PropensityChecks
from corral.ope.targets.base import Target, Unavailable
from corral.ope.targets.tables import UniformTarget

SLATE_ESTIMATORS = ("iips", "rips")
_UNLIKELY_REPEATS = 5  # Independent positions would show none with a chance under 1%.


class SlateAssessor(Assessor):
    estimators = SLATE_ESTIMATORS

    def __init__(self, logs: Logs, horizon: int | None, propensities: PropensityChecks | None) -> None:
        assert logs.positions is not None
        whole = np.ones(len(logs.episodes), bool)
        self._has_slates = np.array_equal(logs.positions, logs.episodes.t) and logs.episodes.lengths.max() > 1
        if horizon and not self._has_slates:
            raise InputError("--horizon keeps a slate's top positions, and these logs hold no whole slates.")
        episodes = replace(logs.episodes, is_ended=whole, has_start=whole)
        positions = np.minimum(logs.positions, (horizon or 2**31) - 1)  # A target need not fill the others.
        super().__init__(
            replace(logs, episodes=episodes, positions=positions), 1.0, horizon, False, propensities
        )
        slates, alone = self.sample.episodes, np.ones(len(self.sample.rows), bool)
        rows = Episodes(alone.astype(int), alone, alone, slates.by_row(slates.clusters))
        self._positions = Sample(rows, self.sample.rewards, 1.0, 1)
        self._never_repeats = self._has_slates and _never_repeats(logs)

    def _find(self, target: Target, wanted: Sequence[str], seed: int) -> Findings:
        """rips assumes less, so it is the basis unless its weights are in doubt and those of iips are not."""
        try:
            log_ratios = self._log_ratios(target)
        except Unavailable as reason:
            return Findings(reasons=dict.fromkeys(SLATE_ESTIMATORS, str(reason)))
        found = self._iips(log_ratios) if "iips" in wanted else Findings()
        if "rips" not in wanted:
            return found
        if obstacle := self._why_no_rips():
            found.rule_out(["rips"], obstacle)
            return found
        by_prefix = self._rips(target, log_ratios)
        statistics = found.statistics | by_prefix.statistics
        if not found.basis or found.doubts.weights or not by_prefix.doubts.weights:
            found = by_prefix
        else:
            found.notes.append("The weights of rips are too uneven to trust, so the verdict rests on iips.")
        found.statistics = statistics
        if self._never_repeats and len(statistics) > 1:
            found.doubts.logs.append(
                "No slate repeats an item, so a probability cannot be right for both estimators. If "
                "action_prob is that of the item at its position, give --estimators iips. If it is given "
                "the items above, give --estimators rips."
            )
        return found

    def _why_no_rips(self) -> str | None:
        if not self._has_slates:
            return "it needs every position of each slate from the top, joined by --column episode=NAME."
        if self._are_estimated:
            return "estimated propensities are not given the items above."
        return None

    def _iips(self, log_ratios: ndarray) -> Findings:
        sample, weights = self.sample, Weights(self._positions, log_ratios)
        statistic = sample.mean(sample.episodes.sum(weights.of_rows * sample.rewards))
        return self._findings("iips", statistic, weights)

    def _rips(self, target: Target, log_ratios: ndarray) -> Findings:
        if self._never_repeats and isinstance(target, UniformTarget) and not self.logs.masks.shape[1]:
            # No logged slate repeats an item, so the uniform target also draws without replacement.
            log_ratios = log_ratios - np.log1p(-self.sample.episodes.t / target.sizes[0])
        weights = Weights(self.sample, log_ratios)
        found = self._findings("rips", weights.per_decision(self.sample.rewards), weights)
        # Below items that the target would not show, its own may already be taken.
        found.is_reached = (self.sample.episodes.t == 0) | (np.roll(weights.of_rows, 1) > 0)
        return found

    def _findings(self, name: str, statistic: Statistic, weights: Weights) -> Findings:
        found = Findings({name: self._with_heavy_tail(statistic, weights)}, basis=name, weights=weights)
        found.doubts.weights += diagnostics.weight_warnings(weights.sample, weights)
        return found


def _never_repeats(logs: Logs) -> bool:
    """Whether no slate shows an item twice, though independent positions would have."""
    if logs.actions is None or logs.actions.shape[1] > 1:
        return False
    episodes, (names, items) = logs.episodes, logs.action_names()
    slates = episodes.by_row(np.arange(len(episodes)))
    if len(np.unique(slates * len(names) + items)) < len(items):
        return False
    counts = np.unique(episodes.t * len(names) + items, return_counts=True)[1]
    pairs_across_positions = (np.square(np.bincount(items)).sum() - np.square(counts).sum()) / 2
    return bool(pairs_across_positions / len(episodes) >= _UNLIKELY_REPEATS)
