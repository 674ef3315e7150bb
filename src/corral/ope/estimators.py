"""Importance sampling and doubly robust estimates of the discounted return.

With w_t the product of an episode's probability ratios up to step t, and G its return:

    is     mean(w_T G)                          wis     the same, with weights divided by their mean
    pdis   mean(sum_t gamma^t w_t r_t)          wpdis   the same, with each step's divided by their mean
    dr     mean(V_0) + pdis of the errors r_t + gamma V_{t+1} - Q_t
    wdr    mean(V_0) + wpdis of those errors (Thomas and Brunskill 2016)
"""

from functools import cached_property

import numpy as np
from numpy import ndarray

from corral.data.logs import Episodes
from corral.ope.intervals import Statistic

_LARGEST_LOG_WEIGHT = 500.0  # Such a weight times the largest return does not overflow.


class Sample:
    """The rows, up to the horizon, of usable episodes: those that start, and end or reach the horizon."""

    def __init__(self, episodes: Episodes, rewards: ndarray, gamma: float, horizon: int) -> None:
        usable = episodes.has_start & (episodes.is_ended | (episodes.lengths >= horizon))
        self.rows = (episodes.by_row(usable) & (episodes.t < horizon)).nonzero()[0]
        lengths = np.minimum(episodes.lengths[usable], horizon)
        self.episodes = Episodes(lengths, usable[usable], usable[usable], episodes.clusters[usable])
        self.rewards, self.gamma = rewards[self.rows], gamma
        self.discounts = (gamma ** np.arange(lengths.max(initial=0)))[self.episodes.t]
        self._all_clusters = int(episodes.clusters.max()) + 1
        self.cluster_count = int(np.count_nonzero(np.bincount(self.episodes.clusters)))

    def __len__(self) -> int:
        return len(self.episodes)

    @cached_property
    def returns(self) -> ndarray:
        return self.episodes.sum(self.discounts * self.rewards)

    def mean(self, values: ndarray) -> Statistic:
        """The mean of one value per episode."""
        return self.statistic(values.mean(), (values - values.mean()) / len(values))

    def statistic(self, value: float, influences: ndarray) -> Statistic:
        return Statistic(float(value), np.bincount(self.episodes.clusters, influences, self._all_clusters))


class Weights:
    """Importance weights, and the four estimators that need nothing else."""

    def __init__(self, sample: Sample, log_ratios: ndarray) -> None:
        """`log_ratios` is the target's log-probability of each row's action, less the logged policy's."""
        self.sample, episodes = sample, sample.episodes
        self.log_ratios = log_ratios
        is_zero = np.isneginf(log_ratios)
        bounded = np.where(is_zero, 0, log_ratios.clip(-1e6, 1e6))
        self._log_weights = np.where(episodes.cumulate(is_zero) > 0, -np.inf, episodes.cumulate(bounded))
        self._final_log_weights = self._log_weights[episodes.lasts]
        self.of_episodes = _exp(self._final_log_weights)
        peak = self._final_log_weights.max()
        self._relative = np.exp(self._final_log_weights - peak) if np.isfinite(peak) else self.of_episodes
        self.effective_size = effective_size(self._relative)

    @property
    def of_rows(self) -> ndarray:
        return _exp(self._log_weights)

    def ordinary(self) -> Statistic:
        return self.sample.mean(self.of_episodes * self.sample.returns)

    def weighted(self) -> Statistic | None:
        """None if no episode has any weight."""
        if not self.effective_size:
            return None
        shares, returns = self._relative / self._relative.sum(), self.sample.returns
        value = float(np.sum(shares * returns))
        return self.sample.statistic(value, shares * (returns - value))

    def per_decision(self, rewards: ndarray) -> Statistic:
        sample = self.sample
        return sample.mean(sample.episodes.sum(self.of_rows * sample.discounts * rewards))

    def weighted_per_decision(self, rewards: ndarray) -> Statistic:
        """An episode that has ended keeps its last weight, with rewards of 0, so lengths can differ."""
        episodes = self.sample.episodes
        shares, log_totals = self._shares
        discounted = self.sample.discounts * rewards
        means = np.bincount(episodes.t, shares * discounted)
        influences = episodes.sum(shares * (discounted - means[episodes.t]))
        for sign in (1, -1):  # Each ended episode's share of the later means, summed in log space.
            with np.errstate(divide="ignore"):
                terms = np.log(np.maximum(sign * means, 0)) - log_totals
            later = np.append(np.logaddexp.accumulate(terms[::-1])[::-1], -np.inf)
            influences -= sign * np.exp(self._final_log_weights + later[episodes.lengths])
        return self.sample.statistic(means.sum(), influences)

    @cached_property
    def _shares(self) -> tuple[ndarray, ndarray]:
        """Each row's share of its step's weight, and the logarithm of each step's whole weight."""
        episodes = self.sample.episodes
        steps = int(episodes.lengths.max())
        by_length = _logsumexp_by_group(episodes.lengths, self._final_log_weights, steps + 1)
        ended = np.logaddexp.accumulate(by_length)[:-1]
        log_totals = np.logaddexp(_logsumexp_by_group(episodes.t, self._log_weights, steps), ended)
        log_totals[np.isneginf(log_totals)] = 0  # A step with no weight adds nothing.
        return np.exp(self._log_weights - log_totals[episodes.t]), log_totals


def doubly_robust(sample: Sample, weights: Weights, q: ndarray, v: ndarray) -> tuple[Statistic, Statistic]:
    """dr and wdr, from a model's value of each row's action, and of its state under the target."""
    errors, start = model_errors(sample, q, v), sample.mean(v[sample.episodes.firsts])
    return start.plus(weights.per_decision(errors)), start.plus(weights.weighted_per_decision(errors))


def model_errors(sample: Sample, q: ndarray, v: ndarray) -> ndarray:
    next_v = np.append(v[1:], 0)
    next_v[sample.episodes.lasts] = 0
    return sample.rewards + sample.gamma * next_v - q


def effective_size(weights: ndarray) -> float:
    """(sum w)^2 / sum w^2: the number of equal weights whose mean would have the same variance."""
    if not (peak := np.abs(weights).max(initial=0)):
        return 0.0
    return float(np.sum(np.abs(weights) / peak) ** 2 / np.sum((weights / peak) ** 2))


def _exp(logs: ndarray) -> ndarray:
    return np.exp(np.minimum(logs, _LARGEST_LOG_WEIGHT))


def _logsumexp_by_group(groups: ndarray, logs: ndarray, count: int) -> ndarray:
    peaks = np.full(count, np.finfo(float).min)
    np.maximum.at(peaks, groups, logs)
    with np.errstate(divide="ignore"):
        return peaks + np.log(np.bincount(groups, np.exp(logs - peaks[groups]), count))
