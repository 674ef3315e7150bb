"""Sorting rows into episodes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, NoReturn

import numpy as np
from numpy import ndarray

_CLOCKS_DISTINCT_SHARE = 0.9


class EpisodeColumns(NamedTuple):
    """What the rows say of their episodes, in the files' order. None where there is no such column."""

    file: ndarray
    episode: ndarray | None
    t: ndarray | None
    terminated: ndarray | None
    truncated: ndarray | None
    cluster: ndarray | None


@dataclass(frozen=True)
class Episodes:
    """Each episode is a run of consecutive rows, once they are sorted."""

    lengths: ndarray
    is_ended: ndarray
    has_start: ndarray
    """False where the logs lack an episode's first steps."""
    clusters: ndarray
    """Whole numbers from 0. Episodes of different clusters are independent."""

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def firsts(self) -> ndarray:
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def lasts(self) -> ndarray:
        return np.cumsum(self.lengths) - 1

    @cached_property
    def t(self) -> ndarray:
        """Each row's step within its episode."""
        return np.arange(self.lengths.sum()) - self.by_row(self.firsts)

    def take(self, is_kept: ndarray) -> "Episodes":
        clusters = np.unique(self.clusters[is_kept], return_inverse=True)[1]
        return Episodes(self.lengths[is_kept], self.is_ended[is_kept], self.has_start[is_kept], clusters)

    def by_row(self, values: ndarray) -> ndarray:
        return np.repeat(values, self.lengths)

    def sum(self, values: ndarray) -> ndarray:
        return np.add.reduceat(values, self.firsts)

    def cumulate(self, values: ndarray) -> ndarray:
        """The sum of each row's value and those before it in its episode."""
        totals = np.cumsum(values)
        return values if len(values) == len(self) else totals - self.by_row((totals - values)[self.firsts])


Refuse = Callable[[int, str, str], NoReturn]
"""Takes a row in the files' order, a role and a problem."""


def arrange(
    columns: EpisodeColumns, refuse: Refuse, notes: list[str], warnings: list[str]
) -> tuple[ndarray, Episodes]:
    """The order of the rows, and their episodes. What had to be assumed is added to `notes` or `warnings`."""
    flags = [flag for flag in (columns.terminated, columns.truncated) if flag is not None]
    stops = np.logical_or.reduce(flags) if flags else np.zeros(len(columns.file), bool)
    if columns.episode is not None:
        order, is_first = _by_name(columns, columns.episode, stops, refuse, notes)
    elif flags:
        order, is_first = _by_flags(columns, stops, refuse)
        if columns.t is not None:
            _check_repeats(columns.t[order], is_first, order, refuse, warnings)
    else:
        order, is_first = np.arange(len(stops)), np.ones(len(stops), bool)
    firsts = is_first.nonzero()[0]
    lengths = np.diff(firsts, append=len(order))
    lasts = order[firsts + lengths - 1]
    is_ended = ~stops[lasts] if columns.terminated is None else columns.terminated[lasts]
    has_start = _has_start(columns.t, is_first, order, refuse)
    clusters = np.arange(len(firsts))
    if columns.cluster is not None:
        clusters = columns.cluster[order[firsts]]
        if (strays := columns.cluster[order] != np.repeat(clusters, lengths)).any():
            refuse(order[strays.argmax()], "cluster", "it changes within an episode, which has only one.")
    return order, Episodes(lengths, is_ended, has_start, clusters)


def _by_name(
    columns: EpisodeColumns, names: ndarray, stops: ndarray, refuse: Refuse, notes: list[str]
) -> tuple[ndarray, ndarray]:
    """A name in several files is one episode, unless most such names clash: then each file has its own."""
    own_names = names + columns.file * (names.max() + 1)
    files_by_name = np.bincount(np.unique(own_names) % (names.max() + 1)) if columns.file.any() else names[:0]
    shared = np.count_nonzero(files_by_name > 1)
    for keys in (names, own_names):
        order = np.argsort(keys, kind="stable") if columns.t is None else np.lexsort((columns.t, keys))
        is_first = np.diff(keys[order], prepend=-1) != 0
        repeats = ~is_first[1:] & (False if columns.t is None else np.diff(columns.t[order]) == 0)
        overruns = ~is_first[1:] & stops[order[:-1]]
        if not shared or 2 * len(np.unique(keys[order[1:][repeats | overruns]])) < shared:
            break
    if shared:
        reading = "as one episode" if keys is names else "as another episode in each, since its steps clash"
        notes.append(f"{shared:,} episode names stand in several files. Each is taken {reading}.")
    if repeats.any():
        refuse(order[1 + repeats.argmax()], "t", "its episode has this step twice. Remove or renumber one.")
    if overruns.any():
        refuse(order[1 + overruns.argmax()], "episode", "it has already ended. Give each a name of its own.")
    return order, is_first


def _by_flags(columns: EpisodeColumns, stops: ndarray, refuse: Refuse) -> tuple[ndarray, ndarray]:
    t = columns.t
    distinct = 0 if t is None else len(np.unique(t))
    is_clock = t is not None and t.min() > 1 and distinct > _CLOCKS_DISTINCT_SHARE * len(stops)
    if t is not None and (is_clock or distinct == len(stops)):
        order = np.argsort(t, kind="stable")
        if (np.diff(order) != 1).any() and (ties := np.diff(t[order]) == 0).any():
            problem = "another row has this time, and the rows are out of order. Sort them, or give episode."
            refuse(order[1 + ties.argmax()], "t", problem)
        return order, np.append(True, stops[order[:-1]])
    restarts = np.diff(columns.file) != 0 if t is None else np.diff(t) < 0
    return np.arange(len(stops)), np.append(True, stops[:-1] | restarts)


def _check_repeats(
    t: ndarray, is_first: ndarray, order: ndarray, refuse: Refuse, warnings: list[str]
) -> None:
    """Flags alone cannot part episodes that are interleaved, as they are once sorted by `t`."""
    rises = np.diff(t, prepend=t[0])
    repeats, moves = ~is_first & (rises == 0), rises[~is_first & (rises != 0)]
    if not repeats.any() or t.min() == t.max():
        return
    advice = "If episodes are interleaved, name their column with --column episode=NAME."
    if t.min() in (0, 1) and len(moves) and (moves == 1).mean() >= 0.5:  # It counts steps.
        refuse(order[repeats.argmax()], "t", f"t repeats in an episode. {advice} If not, give --column t=")
    if np.count_nonzero(repeats) > len(moves):
        warnings.append(
            f"t repeats in an episode, in {repeats.sum():,} rows. {advice} If not, give --column t="
        )


def _has_start(times: ndarray | None, is_first: ndarray, order: ndarray, refuse: Refuse) -> ndarray:
    """Where `t` counts steps, from 0 or 1, it shows missing rows. A timestamp only orders them."""
    if times is None:
        return np.ones(np.count_nonzero(is_first), bool)
    t = times[order]
    rises, firsts = np.diff(t, prepend=t[0]), t[is_first]
    is_count = not is_first.all() and (rises[~is_first] == 1).mean() >= 0.5
    if not is_count or t.min() not in (0, 1) or (len(firsts) > 2 and len(np.unique(t)) == len(t)):
        return np.ones(len(firsts), bool)
    if (gaps := ~is_first & (rises != 1)).any():
        at = gaps.argmax()
        refuse(order[at], "t", f"its episode goes from step {t[at - 1]:g} to {t[at]:g}. A row is missing.")
    return firsts == t.min()
