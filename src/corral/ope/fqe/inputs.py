"""The logs and a target's choices, as FQE's network reads them."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from corral.data.logs import Logs
from corral.ope.targets import Choices, Target, Unavailable, chunks

MAX_INPUTS = 4096
MAX_STEPS = 10_000
_NEGLIGIBLE_DISCOUNT = 1e-5
_MOST_NAMES, _MOST_NUMBERS = 512, 32


class Problem(NamedTuple):
    states: ndarray
    """[states, inputs]. A row of the logs has the state of the same index."""
    choices: Choices
    actions: ndarray
    sizes: tuple[int, ...]
    rewards: ndarray
    following: ndarray
    """-1 after an ending."""
    is_continued: ndarray
    """Whether a row shows what comes after it: a next state, or an ending."""
    steps_left: ndarray
    """Counting the row's own. 0 past the horizon."""
    gamma: float
    steps: int
    clusters: ndarray
    starts: ndarray
    """The first rows of episodes."""

    def bounds(self, rows: ndarray) -> tuple[ndarray, ndarray]:
        """The least and the most that the rewards in `rows` can sum to, for each number of steps left."""
        least, most = self.rewards[rows].min(), self.rewards[rows].max()
        later = np.cumsum(self.gamma ** np.arange(self.steps)) - 1  # An episode may end, and then pays 0.
        return np.append(0, least + min(least, 0) * later), np.append(0, most + max(most, 0) * later)

    def unseen_share(self) -> float:
        """Of the target's actions: those that are never logged, or that lie well outside the logged range."""
        actions, weights = self.choices
        if self.sizes:
            seen = [
                np.bincount(own, minlength=size) > 0
                for own, size in zip(self.actions.T, self.sizes, strict=True)
            ]
            is_seen = np.all([own[actions[..., choice]] for choice, own in enumerate(seen)], axis=0)
        else:  # In deviations of the logged actions.
            is_seen = ((actions > self.actions.min(0) - 0.5) & (actions < self.actions.max(0) + 0.5)).all(2)
        return float((weights * ~is_seen).sum(1).mean())


def pose(logs: Logs, target: Target, gamma: float, horizon: int, rng: np.random.Generator) -> Problem:
    episodes, count = logs.episodes, len(logs.masks)
    target.choices(slice(0, 1), rng)  # The target's own reason, if it has one, comes first.
    if not logs.states:
        raise Unavailable("FQE needs observations. Name their columns with --column obs=NAME.")
    if not episodes.has_start.any():
        raise Unavailable("no episode has its first step.")
    longest = int(episodes.lengths.max())
    # Many endings at the longest length are a time limit, which nothing outlasts.
    if np.count_nonzero(episodes.is_ended & (episodes.lengths == longest)) >= max(len(episodes) / 10, 2):
        horizon = min(horizon, longest)
    lasting = horizon if gamma == 1 else 1 + np.log(_NEGLIGIBLE_DISCOUNT) // np.log(max(gamma, 1e-300))
    if (steps := int(min(horizon, lasting))) > MAX_STEPS:
        raise Unavailable(f"FQE looks at most {MAX_STEPS:,} steps ahead. Lower --horizon or --gamma.")
    states = _encode(logs.states.values)
    parts = [
        target.choices(own, rng)
        for own in chunks(count, max(2**22 // max(states.shape[1], *target.sizes, 512), 1))
    ]
    following, ends = logs.following.copy(), episodes.lasts[episodes.is_ended]
    is_continued = following >= 0
    following[ends], is_continued[ends] = -1, True
    # What follows the last step is no part of the question, and an ending there may be only a time limit.
    is_continued &= episodes.t < horizon - 1
    choices, actions = _join(parts), target.actions
    if not target.sizes:
        center, scale = actions.mean(0), _spread(actions)
        actions = ((actions - center) / scale).astype(np.float32)
        choices = choices._replace(actions=((choices.actions - center) / scale).astype(np.float32))
    steps_left = np.clip(min(horizon, 2**62) - episodes.t, 0, steps)
    clusters, starts = episodes.by_row(episodes.clusters), episodes.firsts[episodes.has_start]
    return Problem(
        states,
        choices,
        actions,
        target.sizes,
        logs.rewards,
        following,
        is_continued,
        steps_left,
        gamma,
        steps,
        clusters,
        starts,
    )


def _join(parts: list[Choices]) -> Choices:
    """A part with fewer candidates gets more, of no weight."""
    most = max(part.weights.shape[1] for part in parts)
    pads = [((0, 0), (0, most - part.weights.shape[1])) for part in parts]
    return Choices(
        np.concatenate([np.pad(part.actions, (*pad, (0, 0))) for part, pad in zip(parts, pads, strict=True)]),
        np.concatenate([np.pad(part.weights, pad) for part, pad in zip(parts, pads, strict=True)]),
    )


def _encode(observations: ndarray) -> ndarray:
    """Numbers are standardised. Names, and whole numbers that are few enough to be names, are one-hot."""
    blocks, width = [], 0
    for column in observations.T:
        blocks += (
            own := _encode_column(column, _MOST_NAMES if observations.shape[1] == 1 else _MOST_NUMBERS)
        )
        if (width := width + len(own)) > MAX_INPUTS:
            raise Unavailable(
                f"FQE reads at most {MAX_INPUTS:,} numbers of an observation, and these have more."
            )
    return np.stack(blocks, axis=1, dtype=np.float32)


def _encode_column(column: ndarray, most_numbers: int) -> list[ndarray]:
    if isinstance(column[0], str):
        _, codes, counts = np.unique(column.astype(str), return_inverse=True, return_counts=True)
        return [codes == code for code in np.argsort(-counts, kind="stable")[:_MOST_NAMES]]
    column = column.astype(np.float64)
    distinct = np.unique(column) if (column % 1 == 0).all() else column[:0]
    if 0 < len(distinct) <= 2:
        return [column > distinct[0]]
    standard = ((column - column.mean()) / _spread(column)).clip(-10, 10)
    return [standard, *(column == value for value in (distinct if len(distinct) <= most_numbers else []))]


def _spread(values: ndarray) -> ndarray:
    deviation = values.std(0)
    return np.where(deviation > 0, deviation, 1)
