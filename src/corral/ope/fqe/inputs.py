"""The logs and a target's choices, as FQE's network reads them."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from corral.data.logs import Logs
from corral.ope.targets.base import Choices, Target, Unavailable, chunks_by_width

MAX_INPUTS = 4096
MAX_STEPS = 10_000
_NEGLIGIBLE_DISCOUNT = 1e-5
_MAX_NAMES, _MAX_NUMBERS = 512, 32


class Problem(NamedTuple):
    states: ndarray
    """[states, inputs]. A row of the logs has the state of the same index."""
    choices: Choices
    actions: ndarray
    sizes: tuple[int, ...]
    rewards: ndarray
    next_states: ndarray
    """Each row's next state, or -1 where the episode terminated or the logs do not show it."""
    is_continued: ndarray
    """Whether a row shows what comes after it: a next state, or an ending."""
    steps_left: ndarray
    """The steps to the horizon, counting the row itself. 0 past the horizon."""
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
        """The share of the target's actions that are never logged, or lie well outside the logged range."""
        actions, weights = self.choices
        if self.sizes:
            is_seen = np.ones(weights.shape, bool)
            for column, size in enumerate(self.sizes):
                is_logged = np.bincount(self.actions[:, column], minlength=size) > 0
                is_seen &= is_logged[actions[..., column]]
        else:  # Continuous actions are standardised, so the margin is half a std.
            is_seen = ((actions > self.actions.min(0) - 0.5) & (actions < self.actions.max(0) + 0.5)).all(2)
        return float((weights * ~is_seen).sum(1).mean())


def fqe_problem(logs: Logs, target: Target, gamma: float, horizon: int, rng: np.random.Generator) -> Problem:
    episodes, count, next_states = logs.episodes, len(logs.masks), logs.next_states.copy()
    if target.knows_only_rows:  # As if the logs had no next_obs.
        count, next_states = len(next_states), np.arange(1, len(next_states) + 1)
        next_states[episodes.lasts] = -1
    target.choices(slice(0, 1), rng)  # The target's own reason, if it has one, comes first.
    if not logs.states:
        raise Unavailable("FQE needs observations. Name their columns with --column obs=NAME.")
    if not episodes.has_start.any():
        raise Unavailable("no episode has its first step.")
    longest = int(episodes.lengths.max())
    # Many endings at the longest length are a time limit, which nothing outlasts.
    if np.count_nonzero(episodes.is_ended & (episodes.lengths == longest)) >= max(len(episodes) / 10, 2):
        horizon = min(horizon, longest)
    effective = horizon if gamma == 1 else 1 + np.log(_NEGLIGIBLE_DISCOUNT) // np.log(max(gamma, 1e-300))
    steps = int(min(horizon, effective))
    if steps > MAX_STEPS:
        raise Unavailable(f"FQE looks at most {MAX_STEPS:,} steps ahead. Lower --horizon or --gamma.")
    states = encode(logs.states.values[:count])
    parts = chunks_by_width(count, max(states.shape[1], *target.sizes, 1))
    choices = Choices.join([target.choices(part, rng) for part in parts])
    is_continued, ends = next_states >= 0, episodes.lasts[episodes.is_ended]
    next_states[ends], is_continued[ends] = -1, True
    # Nothing after the horizon counts, and an ending on its last step may be only a time limit.
    is_continued &= episodes.t < horizon - 1
    actions = target.actions
    if not target.sizes:
        center, scale = actions.mean(0), _std_or_one(actions)
        actions = ((actions - center) / scale).astype(np.float32)
        choices = choices._replace(actions=((choices.actions - center) / scale).astype(np.float32))
    return Problem(
        states=states,
        choices=choices,
        actions=actions,
        sizes=target.sizes,
        rewards=logs.rewards,
        next_states=next_states,
        is_continued=is_continued,
        steps_left=np.clip(min(horizon, 2**62) - episodes.t, 0, steps),
        gamma=gamma,
        steps=steps,
        clusters=episodes.by_row(episodes.clusters),
        starts=episodes.firsts[episodes.has_start],
    )


def encode(observations: ndarray) -> ndarray:
    """Numbers are standardised. Names, and whole numbers that are few enough to be names, are one-hot."""
    most_numbers = _MAX_NAMES if observations.shape[1] == 1 else _MAX_NUMBERS
    inputs: list[ndarray] = []
    for column in observations.T:
        inputs += _encode_column(column, most_numbers)
        if len(inputs) > MAX_INPUTS:
            raise Unavailable(
                f"FQE reads at most {MAX_INPUTS:,} numbers of an observation, and these have more."
            )
    return np.stack(inputs, axis=1, dtype=np.float32)


def _encode_column(column: ndarray, most_numbers: int) -> list[ndarray]:
    if isinstance(column[0], str):
        _, codes, counts = np.unique(column.astype(str), return_inverse=True, return_counts=True)
        return [codes == code for code in np.argsort(-counts, kind="stable")[:_MAX_NAMES]]
    column = column.astype(np.float64)
    if (is_missing := np.isnan(column)).any():
        middle = np.sort(column)[np.count_nonzero(~is_missing) // 2] if not is_missing.all() else 0
        return [is_missing, *_encode_column(np.where(is_missing, middle, column), most_numbers)]
    distinct = np.unique(column) if (column % 1 == 0).all() else column[:0]
    if 0 < len(distinct) <= 2:
        return [column > distinct[0]]
    standard = ((column - column.mean()) / _std_or_one(column)).clip(-10, 10)
    one_hot = [column == value for value in distinct] if len(distinct) <= most_numbers else []
    return [standard, *one_hot]


def _std_or_one(values: ndarray) -> ndarray:
    std = values.std(0)
    return np.where(std > 0, std, 1)
