"""What estimated propensities show: their calibration, a target's overlap, and whether logged ones hold."""

from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
from numpy import ndarray

from corral.data.logs import Logs
from corral.ope.intervals import Statistic
from corral.ope.results import CalibrationBin, Propensities
from corral.ope.targets.base import Target, Unavailable, chunks_by_width

if TYPE_CHECKING:  # Only this flag needs scikit-learn.
    from corral.ope.propensities.fit import Estimated

_EDGES = (0, 0.01, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8, 0.9, 0.99, 1.01)
_MISCALIBRATION, _MISMATCH = 0.1, 0.05  # Smaller errors draw no warning.
_CHECKED_ACTIONS = 16
_STRICTNESS = 25  # All of a check's tests together raise a false alarm one time in 500.


class PropensityChecks:
    def __init__(self, estimated: "Estimated", logs: Logs) -> None:
        """`logs` has only its own probabilities, if any."""
        self._estimated, self._clusters = estimated, logs.episodes.by_row(logs.episodes.clusters)
        self.are_used = logs.log_probs is None
        self.warnings: list[str] = []
        self.questions: list[str] = []
        """What only the user can settle."""
        self._rare = min(0.01, 0.1 / len(estimated.names))
        self._calibration = list(self._calibrate())
        self._logged_agree = None if logs.log_probs is None else self._check_logged(np.exp(logs.log_probs))

    def report(self, overlap: float | None, confounder: float | None) -> Propensities:
        bins, estimated = self._calibration, self._estimated
        error = sum(own.count * abs(own.observed - own.predicted) for own in bins) / estimated.table.size
        return Propensities(
            are_estimated=self.are_used,
            model=estimated.model,
            calibration=bins,
            calibration_error=error,
            lowest=float(estimated.of_logged.min()),
            rare=self._rare,
            overlap=overlap,
            confounder=confounder,
            logged_agree=self._logged_agree,
        )

    def overlap(self, target: Target, rows: ndarray, log_ratios: ndarray) -> float:
        """The share of the target's actions in `rows` whose estimated propensity is not rare."""
        table, actions, *_ = self._estimated
        try:
            target.choices(slice(0, 1), rng := np.random.default_rng(0))
        except Unavailable:  # Then the ratios of the common actions show what the target leaves for others.
            common = np.exp(np.minimum(log_ratios, 50)) * (self._estimated.of_logged[rows] >= self._rare)
            interval = self._mean(common, rows).interval(len(np.unique(self._clusters[rows])), _STRICTNESS)
            return 1.0 if interval.high is None or interval.high >= 1 else interval.value
        columns = np.full(target.sizes[0], -1)
        columns[target.actions[:, 0]] = actions
        shares = np.empty(len(actions))
        for part in chunks_by_width(len(actions), max(target.sizes[0], table.shape[1])):
            options, weights = target.choices(part, rng)
            own = columns[options[..., 0]]
            is_rare = (own < 0) | (np.take_along_axis(table[part], own, 1) < self._rare)
            shares[part] = 1 - (weights * is_rare).sum(1)
        return float(shares[rows].mean())

    def _calibrate(self) -> Iterator[CalibrationBin]:
        """Over every action of every row: how often those of a predicted probability were the ones taken."""
        table, taken = self._estimated.table, self._estimated.of_logged.astype(np.float32)
        misplaced = 0.0
        for low, high in pairwise(np.array(_EDGES, np.float32)):
            is_inside = (table > low) & (table <= high)
            if count := int(np.count_nonzero(is_inside)):
                expected = table.sum(1, np.float64, where=is_inside)
                errors = ((taken > low) & (taken <= high)) - expected
                yield CalibrationBin(
                    float(expected.sum() / count), float((expected + errors).sum() / count), count
                )
                misplaced += abs(errors.mean()) / 2 * self._is_beyond(errors, 0, len(_EDGES))
        if self.are_used and misplaced > _MISCALIBRATION:
            self.warnings.append(
                f"The estimated propensities are poorly calibrated: {misplaced:.0%} of their probability "
                "goes to the wrong actions. Give obs the features that the logged policy used."
            )

    def _check_logged(self, logged: ndarray) -> bool:
        """If they are right, weights lead from the logs to the classifier's own shares of the actions."""
        table, actions, names, _ = self._estimated
        ratios = self._estimated.of_logged / logged
        commonest = np.argsort(-np.bincount(actions), kind="stable")[:_CHECKED_ACTIONS]
        misfits = {}
        for action in [*commonest, None]:
            is_own, share = (True, 1) if action is None else (actions == action, table[:, action])
            if self._is_beyond(
                ratios * is_own - share, _MISMATCH * float(np.mean(share)), len(commonest) + 1
            ):
                subject = "The actions were" if action is None else f"The action {names[action]} was"
                misfits[float(np.mean(ratios * is_own) / np.mean(share))] = subject
        if not misfits:
            return True
        ratio = max(misfits)
        found = f"{misfits[ratio]} taken {ratio:.3g} times as often as the logged probabilities imply."
        if ratio > 1:
            self.warnings.append(
                f"The logged probabilities do not fit the logged actions. {found} To use estimates instead, "
                "give --column action_prob= with no name."
            )
        else:
            self.questions.append(f"{found} Either they are too high, or an action was not always available.")
        return False

    def _is_beyond(self, errors: ndarray, margin: float, tests: int) -> bool:
        """Whether their mean is further than `margin` from 0, and further than chance would put it."""
        mean = self._mean(errors).interval(self._clusters.max() + 1, _STRICTNESS * tests)
        assert mean.low is not None and mean.high is not None
        return abs(mean.value) > margin and (mean.low > 0 or mean.high < 0)

    def _mean(self, values: ndarray, rows: ndarray | slice = slice(None)) -> Statistic:
        influences = np.bincount(self._clusters[rows], (values - values.mean()) / len(values))
        return Statistic(float(values.mean()), influences)
