"""Recognising the episodes that a policy was trained or chosen on, in any file that holds them.

A fingerprint covers an episode's observations and actions. If fingerprints are nearly unique, one match
identifies an episode. Otherwise new logs share some with old ones by chance, and leaving those out would bias
the rest. Then only a matching sequence counts, or a match of all the old logs in any order.
"""

from typing import NamedTuple, Self

import numpy as np
from numpy import ndarray

_RUNS = (1, 2, 4, 8, 16, 32, 64, 128)
_MOST_REPEATED_SHARE, _MOST_STRAY_SHARE, _ENOUGH_SINGLES = 0.01, 0.1, 20
_SHUFFLES, _UNLIKELY_STDS = 30, 4.5
_CELLS_AT_ONCE = 2**18


class Fingerprints(NamedTuple):
    """With an entry for each episode."""

    firsts: ndarray
    """Of its first step. They still match once an episode has grown."""
    wholes: ndarray
    returns: ndarray

    @classmethod
    def of(cls, observations: ndarray, actions: ndarray, t: ndarray, returns: ndarray) -> Self:
        """`t` counts an episode's steps from 0."""
        rows = _mixed(t.astype(np.uint64))
        for table in observations, actions:
            salts = _mixed(np.arange(table.shape[1], dtype=np.uint64))
            for start in range(0, len(rows), step := _CELLS_AT_ONCE // table.shape[1] + 1):
                part = slice(start, min(start + step, len(rows)))
                rows[part] = _mixed(rows[part] + _mixed(_bits(table[part]) + salts).sum(1))
        return cls(rows[t == 0], np.add.reduceat(rows, np.flatnonzero(t == 0)), returns.astype(np.float32))


class Overlap(NamedTuple):
    is_seen: ndarray
    overlaps: bool | None = False
    """Whether others were seen too, which cannot be picked out. None if that cannot be told."""


class SeenEpisodes(NamedTuple):
    """An entry for each episode of one set of logs, in order."""

    firsts: ndarray
    wholes: ndarray
    returns: ndarray
    is_seen: ndarray

    def find(self, new: Fingerprints) -> Overlap:
        """Among the episodes of other logs, or of the same."""
        if np.array_equal(new.wholes[: len(self.wholes)], self.wholes):
            return Overlap(np.append(self.is_seen, np.zeros(len(new.wholes) - len(self.wholes), bool)))
        for old, own in (self.firsts, new.firsts), (self.wholes, new.wholes):
            if _seldom_repeat(old):
                origins = _origins(old, own, 1)
                return Overlap(np.where(origins < 0, np.isin(own, old[self.is_seen]), self.is_seen[origins]))
        # Twice the length at which runs seldom repeat, so that chance matches next to none.
        length = next((2 * half for half in _RUNS if _seldom_repeat(_runs(self.wholes, half))), None)
        origins = _origins(self.wholes, new.wholes, length) if length else np.full(len(new.wholes), -1)
        if len(found := np.flatnonzero(origins >= 0)) < 2 * (length or 1):
            return self._find_shuffled(new)
        # What lies between two runs was most likely left between rows that were removed.
        is_stray = origins < 0
        is_stray[: found[0]] = is_stray[found[-1] :] = False
        if is_stray.sum() > _MOST_STRAY_SHARE * len(found):
            return Overlap((origins >= 0) & self.is_seen[origins], overlaps=True)
        return Overlap(is_stray | ((origins >= 0) & self.is_seen[origins]))

    def _find_shuffled(self, episodes: Fingerprints) -> Overlap:
        old, new = _codes(*(_mixed(own.wholes) + _bits(own.returns) for own in (self, episodes)))
        size = max(old.max(), new.max()) + 1
        old_counts, new_counts = (np.bincount(own, minlength=size) for own in (old, new))
        singles, none = np.count_nonzero(old_counts == 1), np.zeros(len(new), bool)
        if (new_counts >= old_counts).all() and (len(new) == len(old) or singles >= _ENOUGH_SINGLES):
            order = np.random.default_rng(0).permutation(len(new))
            order = order[np.argsort(new[order], kind="stable")]
            ranks = np.empty(len(new), int)  # Of each episode among those that equal it.
            ranks[order] = np.arange(len(new)) - (np.cumsum(new_counts) - new_counts)[new[order]]
            return Overlap(ranks < np.bincount(old[self.is_seen], minlength=size)[new])
        if _are_too_alike(old[self.is_seen], new) or _are_too_alike(
            *_codes(self.wholes[self.is_seen], episodes.wholes)
        ):
            return Overlap(none, overlaps=True)
        return Overlap(
            none, overlaps=None if (new_counts <= old_counts).all() and singles < _ENOUGH_SINGLES else False
        )


def _seldom_repeat(fingerprints: ndarray) -> bool:
    counts = np.unique(fingerprints, return_counts=True)[1]
    return bool(len(counts) and counts[counts > 1].sum() <= _MOST_REPEATED_SHARE * len(fingerprints))


def _origins(old: ndarray, new: ndarray, length: int) -> ndarray:
    """For each new episode, its place among the old, if a run of that length shows it. Otherwise -1."""
    places = np.arange(len(new))
    if min(len(old), len(new)) < length:
        return np.full(len(new), -1)
    runs, starts, counts = np.unique(_runs(old, length), return_index=True, return_counts=True)
    at = np.searchsorted(runs, own := _runs(new, length)).clip(max=len(runs) - 1)
    begins = np.flatnonzero((runs[at] == own) & (counts[at] == 1))
    if not len(begins):
        return np.full(len(new), -1)
    latest, offsets = np.searchsorted(begins, places, "right") - 1, starts[at[begins]] - begins
    # Between two runs that are as far apart as they were, rows have only been saved another way.
    is_bridged = np.append(offsets[:-1] == offsets[1:], False)[latest]
    is_inside = (latest >= 0) & ((places - begins[latest] < length) | is_bridged)
    return np.where(is_inside, places + offsets[latest], -1)


def _codes(old: ndarray, new: ndarray) -> list[ndarray]:
    return np.split(np.unique(np.concatenate([old, new]), return_inverse=True)[1], [len(old)])


def _are_too_alike(old: ndarray, new: ndarray) -> bool:
    """Whether their counts of each code differ less than those of independent samples: a permutation test."""
    pooled, rng = np.concatenate([old, new]), np.random.default_rng(0)
    totals = np.bincount(pooled)

    def chi_square(sample: ndarray) -> float:
        gaps = np.bincount(sample, minlength=len(totals)) - totals * len(new) / len(pooled)
        return float(np.sum(gaps**2 / np.maximum(totals, 1)))

    by_chance = [chi_square(rng.choice(pooled, len(new), replace=False)) for _ in range(_SHUFFLES)]
    return bool(chi_square(new) < np.mean(by_chance) - _UNLIKELY_STDS * np.std(by_chance) - 1e-6)


def _runs(fingerprints: ndarray, length: int) -> ndarray:
    """A digest of that many fingerprints from each on. `length` is a power of 2."""
    covered = 1
    while covered < length:
        fingerprints = _mixed(_mixed(fingerprints[:-covered]) + fingerprints[covered:])
        covered *= 2
    return fingerprints


def _bits(numbers: ndarray) -> ndarray:
    return (numbers.astype(np.float32) + np.float32(0)).view(np.uint32).astype(np.uint64)  # -0 becomes 0.


def _mixed(words: ndarray) -> ndarray:
    """SplitMix64 (Steele et al. 2014). Stored policies depend on it."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))
