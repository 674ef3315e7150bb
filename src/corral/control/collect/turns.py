"""From what happened at each step of a team's envs, to each agent's own transitions.

A transition runs from an agent's action to its next one, or to where it leaves. Arrays are [time, columns],
with a column for each agent in each env.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray


class Linked(NamedTuple):
    """Each transition, at the step of its action."""

    rewards: ndarray
    """All that the agent was paid from there until the transition's end."""
    terminated: ndarray
    ended: ndarray
    next_values: ndarray
    is_whole: ndarray
    """False where the agent did not act, or still waits for what comes of it."""


def link(
    acts: ndarray,
    values: ndarray,
    rewards: ndarray,
    terminated: ndarray,
    truncated: ndarray,
    final_values: ndarray,
) -> Linked:
    """The first two go on to the step after the last. `final_values` count where an agent is `truncated`."""
    steps, count = rewards.shape
    times, leaves = np.arange(steps)[:, None], terminated | truncated
    starts = np.maximum.accumulate(np.where(acts[:-1], times, -1))
    departures = np.maximum.accumulate(np.where(leaves, times, -1))
    is_open = starts > np.vstack([np.full(count, -1), departures[:-1]])
    places = starts * count + np.arange(count)  # Of the transition that each step belongs to.

    linked = Linked(
        rewards=np.bincount(places[is_open], rewards[is_open], rewards.size).astype(np.float64),
        terminated=np.zeros(rewards.size, bool),
        ended=np.zeros(rewards.size, bool),
        next_values=np.zeros(rewards.size, values.dtype),
        is_whole=np.zeros(rewards.size, bool),
    )
    closes = is_open & (leaves | acts[1:])
    closed = places[closes]
    linked.terminated[closed], linked.ended[closed] = terminated[closes], leaves[closes]
    linked.next_values[closed] = np.where(truncated, final_values, values[1:])[closes]
    linked.is_whole[closed] = True
    return Linked._make(column.reshape(steps, count) for column in linked)
