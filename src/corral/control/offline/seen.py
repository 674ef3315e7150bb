"""Recognising the episodes that a policy was trained or chosen on, in any file that holds them.

A fingerprint covers an episode's observations and actions. Where those seldom repeat, it is proof by itself.
Where they do, new logs share fingerprints with old ones by chance, and leaving those out would bias what is
left. Then the proof is a long run of them in the same order, or all of the old logs in any order.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

_RUN = 256
_MOST_REPEATED_SHARE, _ENOUGH_SINGLES = 0.01, 20
_CELLS_AT_ONCE = 2**18


class Match(NamedTuple):
    is_seen: ndarray
    overlaps: bool | None = False
    """Whether others were seen too, which cannot be picked out. None if that cannot be told."""


class SeenEpisodes(NamedTuple):
    """An entry for each episode of one set of logs, in order."""

    fingerprints: ndarray
    returns: ndarray
    is_seen: ndarray

    def find(self, fingerprints: ndarray, returns: ndarray) -> Match:
        """Among the episodes of other logs, or of the same."""
        origins = self._origins(fingerprints)
        is_seen = (origins >= 0) & self.is_seen[origins]
        counts = np.unique(self.fingerprints, return_counts=True)[1]
        if counts[counts > 1].sum() <= _MOST_REPEATED_SHARE * len(self.fingerprints):
            return Match(
                np.where(origins < 0, np.isin(fingerprints, self.fingerprints[self.is_seen]), is_seen)
            )
        return Match(is_seen) if (origins >= 0).any() else self._find_shuffled(fingerprints, returns)

    def _origins(self, fingerprints: ndarray) -> ndarray:
        """For each episode, its place among these, if a run of them shows it. Otherwise -1."""
        origins, count = np.full(len(fingerprints), -1), len(self.fingerprints)
        if np.array_equal(fingerprints[:count], self.fingerprints):
            origins[:count] = np.arange(count)
        elif min(len(fingerprints), count) >= _RUN:
            runs, starts, counts = np.unique(_runs(self.fingerprints), return_index=True, return_counts=True)
            own, places = _runs(fingerprints), np.arange(len(fingerprints))
            at = np.searchsorted(runs, own).clip(max=len(runs) - 1)
            is_start = np.append((runs[at] == own) & (counts[at] == 1), np.zeros(_RUN - 1, bool))
            latest = np.maximum.accumulate(np.where(is_start, places, -_RUN))
            is_inside = places - latest < _RUN
            origins[is_inside] = starts[at[latest[is_inside]]] + (places - latest)[is_inside]
        return origins

    def _find_shuffled(self, fingerprints: ndarray, returns: ndarray) -> Match:
        keys = [_mixed(self.fingerprints) + _bits(self.returns), _mixed(fingerprints) + _bits(returns)]
        kinds, codes = np.unique(np.concatenate(keys), return_inverse=True)
        old, new = np.split(codes, [len(self.returns)])
        old_counts, new_counts = (np.bincount(own, minlength=len(kinds)) for own in (old, new))
        singles, none = np.count_nonzero(old_counts == 1), np.zeros(len(new), bool)
        if (new_counts >= old_counts).all() and (len(new) == len(old) or singles >= _ENOUGH_SINGLES):
            order = np.random.default_rng(0).permutation(len(new))
            order = order[np.argsort(new[order], kind="stable")]
            ranks = np.empty(len(new), int)  # Of each episode among those that equal it.
            ranks[order] = np.arange(len(new)) - (np.cumsum(new_counts) - new_counts)[new[order]]
            return Match(ranks < np.bincount(old[self.is_seen], minlength=len(kinds))[new])
        is_seen = np.bincount(old[self.is_seen], minlength=len(kinds)) > 0
        seen, unseen = (np.count_nonzero(((old_counts == 1) & own)[new]) for own in (is_seen, ~is_seen))
        # A fresh episode equals one that the old logs hold once about as often as they hold one twice.
        chance = len(new) * 2 * np.count_nonzero(old_counts == 2) / len(old)  # (Good 1953)
        if seen > chance + 4 * np.sqrt((chance + 1) * (1 + 2 * len(new) / len(old))):
            return Match(none, overlaps=True)
        could_be_part = (new_counts <= old_counts).all() and unseen < _ENOUGH_SINGLES
        return Match(none, overlaps=None if could_be_part else False)


def fingerprints_of(observations: ndarray, actions: ndarray, t: ndarray) -> ndarray:
    """Of each episode, from numbers with a row for each step. `t` counts an episode's steps from 0."""
    rows = _mixed(t.astype(np.uint64))
    for table in observations, actions:
        salts, step = _mixed(np.arange(table.shape[1], dtype=np.uint64)), _CELLS_AT_ONCE // table.shape[1] + 1
        for start in range(0, len(rows), step):
            part = slice(start, min(start + step, len(rows)))
            rows[part] = _mixed(rows[part] + _mixed(_bits(table[part]) + salts).sum(1))
    return np.add.reduceat(rows, np.flatnonzero(t == 0))


def _runs(fingerprints: ndarray) -> ndarray:
    """A digest of the `_RUN` fingerprints from each on."""
    length = 1
    while length < _RUN:
        fingerprints = _mixed(_mixed(fingerprints[:-length]) + fingerprints[length:])
        length *= 2
    return fingerprints


def _bits(numbers: ndarray) -> ndarray:
    return (numbers.astype(np.float32) + np.float32(0)).view(np.uint32).astype(np.uint64)  # -0 becomes 0.


def _mixed(words: ndarray) -> ndarray:
    """SplitMix64 (Steele et al. 2014). Stored policies depend on it."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))
