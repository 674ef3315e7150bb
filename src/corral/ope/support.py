"""How much of a target the logs support: whether the logged policy ever does what the target does, there.

The mean weight falls short of 1 by the unsupported share, but its noise hides a few percent. So this also
searches the observations for segments. Each row scores the logarithm of a bet that cannot gain on average
where there is support. A segment's scores then sum to over log(1/p) with a chance of at most p.
"""

import math
from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from corral.data.logs import Logs
from corral.ope.targets.base import Choices, Target, Unavailable, chunks_by_width

WEIGHT_TOLERANCE = 0.02
"""How far rounded probabilities may move a mean weight."""
_FALSE_ALARMS = 0.004
_MAX_ROWS, _MAX_COLUMNS, _MAX_PAIRED_COLUMNS, _MAX_CELLS = 200_000, 256, 16, 5_000_000
_MAX_ACTIONS, _MAX_SEGMENTS = 32, 20
_BINS, _OUTER_BINS, _INNER_BINS = 256, 8, 32
_STAKES = (0.9, 0.3, 0.1)
"""The fractions that are wagered in the betting test (an e-value) of a segment's mean weight."""
_LEAST_EXPLORATION = 0.1
_REFUTED = -1e6  # The score of a row that shows the action, which no segment can then hold.


class Gap(NamedTuple):
    share: float
    """Of the target's actions, in the logged states."""
    warning: str


class _Axis(NamedTuple):
    """An ordering of the rows into bins. A segment is a range of them."""

    name: str
    bins: ndarray
    searches: int
    """How many segments a finding here competes with."""


def find_gap(logs: Logs, target: Target, rows: ndarray, log_ratios: ndarray | None) -> Gap:
    """What the logs demonstrably lack. `log_ratios` has one for each of `rows`, if there are weights."""
    rng = np.random.default_rng(0)
    width = min(logs.states.values.shape[1], _MAX_COLUMNS) if logs.states else 1
    axis_count = width + math.comb(min(width, _MAX_PAIRED_COLUMNS), 2)
    count = min(len(rows), _MAX_ROWS, _MAX_CELLS // axis_count)
    picked = np.sort(rng.choice(len(rows), count, replace=False))
    search = _Search(logs, rows[picked])
    missing = search.untried_actions(target, has_weights=log_ratios is not None, rng=rng)
    forced_share = 0.0
    if log_ratios is not None:
        missing = np.maximum(missing, search.missing_weight(np.exp(np.minimum(log_ratios[picked], 50))))
        if logs.has_discrete_actions and not target.has_densities:
            forced = _beside_forced_actions(logs, rows, log_ratios)
            missing, forced_share = np.maximum(missing, forced[picked]), float(forced.mean())
    share = min(max(float(missing.mean()), forced_share), 1.0)
    where = f" (see {', '.join(search.found[:3])})" if search.found else ""
    return Gap(
        share,
        f"The logs never try {100 * share:.3g}% of the target's actions in states like those where it takes "
        f"them{where}, so no estimator knows what they earn.",
    )


def _beside_forced_actions(logs: Logs, rows: ndarray, log_ratios: ndarray) -> ndarray:
    """Where the logged action was certain, whatever else the target does has no support."""
    assert logs.log_probs is not None
    is_forced = logs.log_probs[rows] >= -min(1 / len(rows), 1e-3)
    missing = np.zeros(len(rows))
    missing[is_forced] = -np.expm1(np.minimum(log_ratios[is_forced], 0))
    return missing


class _Search:
    """Each method gives, for each row, the share of the target's actions there that lacks support."""

    def __init__(self, logs: Logs, rows: ndarray) -> None:
        self._logs, self._rows = logs, rows
        self._axes = list(_axes(logs, rows))
        self._clusters = np.unique(logs.episodes.by_row(logs.episodes.clusters)[rows], return_inverse=True)[1]
        self.found: list[str] = []
        """The columns that mark the segments."""

    def missing_weight(self, ratios: ndarray) -> ndarray:
        """From segments whose mean ratio is below 1."""
        shortfalls = 1 - WEIGHT_TOLERANCE - ratios
        dependence, worst = self._design_effect(ratios), max(-shortfalls.min(), 1)
        missing = np.zeros(len(ratios))
        for stake in _STAKES:  # A high stake finds a small, empty segment, and a low one a wide, thin one.
            scores = np.where(missing > 0, 0, np.log1p(stake * shortfalls / worst) / dependence)
            for segment in self._segments(scores, len(_STAKES)):
                segment &= missing == 0
                missing[segment] = 1 - ratios[segment].mean()
        return missing

    def untried_actions(self, target: Target, has_weights: bool, rng: np.random.Generator) -> ndarray:
        """From segments that never show one of the target's commonest discrete actions."""
        missing = np.zeros(len(self._rows))
        try:
            choices = self._choices(target, rng) if target.sizes else None
        except Unavailable:
            choices = None
        if choices is None:
            return missing
        for part, size in enumerate(target.sizes):
            options, logged = choices.actions[..., part], target.actions[self._rows, part]
            masses = np.bincount(options.ravel(), choices.weights.ravel())
            commonest = np.argsort(-masses)[: min(np.count_nonzero(masses), _MAX_ACTIONS)]
            untried = np.zeros(len(missing))
            for action in commonest:
                chances, is_shown = (choices.weights * (options == action)).sum(1), logged == action
                rate = self._least_rate(is_shown, size, has_weights) / self._design_effect(is_shown)
                for segment in self._segments(np.where(is_shown, _REFUTED, rate * chances), len(commonest)):
                    untried[segment] += chances[segment]
            missing = np.maximum(missing, untried)
        return missing

    def _least_rate(self, is_shown: ndarray, size: int, has_weights: bool) -> float:
        """How often a policy that supports an action would take it, at the least."""
        if not has_weights:
            rates = []  # In wide slabs of each axis. One that never shows the action is what is sought.
            for axis in self._axes:
                slabs = _binned(axis.bins, _OUTER_BINS)
                rates += list(np.bincount(slabs, is_shown) / np.maximum(np.bincount(slabs), 1))
            floor = min((is_shown.mean() or 1 / size) / 2, _LEAST_EXPLORATION)
            return float(max(min(filter(None, rates), default=0), floor))
        assert self._logs.log_probs is not None
        return math.exp(self._logs.log_probs[self._rows[is_shown] if is_shown.any() else self._rows].min())

    def _choices(self, target: Target, rng: np.random.Generator) -> Choices:
        width = self._logs.states.values.shape[1] if self._logs.states else 1
        parts = []
        for chunk in chunks_by_width(len(self._logs.rewards), max(width, *target.sizes)):
            own = self._rows[slice(*np.searchsorted(self._rows, [chunk.start, chunk.stop]))] - chunk.start
            if len(own):
                actions, weights = target.choices(chunk, rng)
                parts.append(Choices(actions[own], weights[own]))
        return Choices.join(parts)

    def _design_effect(self, values: ndarray) -> float:
        """How many rows count as one, as when a user gets the same action on every visit (Kish 1965)."""
        centered = values - values.mean()
        by_cluster = np.bincount(self._clusters, centered)
        return max(float(by_cluster @ by_cluster) / (float(centered @ centered) or 1), 1)

    def _segments(self, scores: ndarray, bets: int) -> Iterator[ndarray]:
        """Masks of rows whose scores sum to more than chance allows, the clearest first."""
        is_free = np.ones(len(scores), bool)
        for _ in range(_MAX_SEGMENTS):
            remaining = scores * is_free
            ranges = [_best_range(axis, remaining) for axis in self._axes]
            (evidence, low, high), axis = max(zip(ranges, self._axes, strict=True), key=lambda pair: pair[0])
            if evidence < math.log(bets / _FALSE_ALARMS):
                return
            if axis.name and axis.name not in self.found and high - low <= axis.bins.max():
                self.found.append(axis.name)
            segment = is_free & (axis.bins >= low) & (axis.bins < high)
            is_free &= ~segment
            yield segment


def _best_range(axis: _Axis, scores: ndarray) -> tuple[float, int, int]:
    """The largest sum over neighbouring bins, less the cost of the search, and where it starts and stops."""
    sums = np.append(0, np.bincount(axis.bins, scores).cumsum())
    gains = sums - np.minimum.accumulate(sums)
    high = int(gains.argmax())
    return float(gains[high]) - math.log(axis.searches), int(sums[: high + 1].argmin()), high


def _axes(logs: Logs, rows: ndarray) -> Iterator[_Axis]:
    """Each entry of the observation, and each pair: one cut into slabs, and the other ordered within them."""
    if not logs.states:
        yield _Axis("", np.zeros(len(rows), int), 1)
        return
    names, values = logs.states.names, logs.states.values[rows, :_MAX_COLUMNS]
    ranks = [_ranks(column) for column in values.T]
    for name, own in zip(names, ranks, strict=False):
        bins = _binned(own, _BINS)
        yield _Axis(name, bins, len(ranks) * (int(bins.max()) + 1))
    by_variety = sorted(range(min(len(ranks), _MAX_PAIRED_COLUMNS)), key=lambda at: ranks[at].max())
    pairs = list(combinations(by_variety, 2))
    for outer, inner in pairs:
        slabs = _INNER_BINS if ranks[outer].max() < _INNER_BINS else _OUTER_BINS
        inside = _binned(ranks[inner], _INNER_BINS)
        bins = _binned(ranks[outer], slabs) * (inside.max() + 1) + inside
        name = " with ".join(dict.fromkeys([names[outer], names[inner]]))
        yield _Axis(name, bins, len(pairs) * (int(bins.max()) + 1))


def _ranks(column: ndarray) -> ndarray:
    return np.unique(column.astype(str if isinstance(column[0], str) else float), return_inverse=True)[1]


def _binned(ranks: ndarray, most: int) -> ndarray:
    """A bin for each value or, if there are over `most`, for equally many neighbouring values."""
    distinct = int(ranks.max()) + 1
    return ranks * min(most, distinct) // distinct
