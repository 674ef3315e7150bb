"""Finding a column of obs that looks like an outcome of the action, such as `churned` or `clicked`."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
from numpy import ndarray

from corral.data.logs.read import Logs

_MOST_ROWS = 20_000
_SURPRISE = 20  # Rewards that were expected to differ, where none did. By chance, that is e^-20.
_UNEXPLAINED = 1e-3


def outcome_warnings(logs: Logs) -> Iterator[str]:
    """Only the user knows when a column was recorded, so these ask and do not refuse."""
    if not logs.states:
        return
    rows = np.linspace(0, len(logs.rewards) - 1, min(len(logs.rewards), _MOST_ROWS)).astype(int)
    rewards, actions = logs.rewards[rows], np.zeros(len(rows), int)
    if logs.actions is not None and logs.actions.shape[1] == 1 and logs.has_discrete_actions:
        actions = np.unique(logs.actions[rows, 0], return_inverse=True)[1]
    is_one_step = len(logs.episodes) == len(logs.rewards)
    widths = Counter(logs.states.names)
    for place, name in enumerate(logs.states.names):
        if widths[name] > 1 or len(widths) == 1:  # A vector or a lone state is an env's own observation.
            continue
        column = logs.states.values[rows, place]
        values, codes = np.unique(
            column.astype(str) if column.dtype == object else column, return_inverse=True
        )
        if len(values) == 2:
            is_suspect = _settles_reward(codes == 0, actions, rewards)
        else:  # Over many steps, a simulator's state may well give the reward exactly.
            is_number = not isinstance(column[0], str) and len(values) > _SURPRISE
            is_suspect = is_number and is_one_step and _gives_reward(column.astype(float), actions, rewards)
        if is_suspect:
            yield (
                f"'{name}' is in obs, and it settles the reward, as an outcome would. If it "
                "was not known before the action, take it out of obs, or policies and verdicts are wrong."
            )


def _settles_reward(flags: ndarray, actions: ndarray, rewards: ndarray) -> bool:
    """Whether the flag gives the reward by itself, or on one side leaves it to the action alone."""
    sides = flags, ~flags
    if not any(np.ptp(rewards[side]) for side in sides):
        return bool(np.ptp(rewards)) and min(side.sum() for side in sides) > _SURPRISE
    one, other = sorted((_changes(actions[side], rewards[side]) for side in sides), key=np.sum)
    return bool(not one.any() and other.any() and len(one) * other.mean() > _SURPRISE)


def _gives_reward(numbers: ndarray, actions: ndarray, rewards: ndarray) -> bool:
    """Whether a line for each action leaves next to nothing of the reward's variance."""
    counts = np.bincount(actions)
    if not np.isfinite(numbers).all() or len(rewards) < _SURPRISE * len(counts):
        return False
    x, y = (own - (np.bincount(actions, own) / counts)[actions] for own in (numbers, rewards))
    slopes = np.bincount(actions, x * y) / np.maximum(np.bincount(actions, x * x), 1e-300)
    return bool(np.square(y - slopes[actions] * x).sum() < _UNEXPLAINED * np.square(y).sum())


def _changes(actions: ndarray, rewards: ndarray) -> ndarray:
    """For each row after an action's first, whether its reward differs from that action's previous one."""
    order = np.argsort(actions, kind="stable")
    return (np.diff(rewards[order]) != 0)[np.diff(actions[order]) == 0]
