"""Whether a target stays among the states that the logs show.

Each of a target's actions may be one that the logs try there, and yet a run of them lead where no episode
went. FQE cannot see that, since it only ever backs up through logged states. So the target is played
through logged steps, stitched together (Fonteneau et al. 2010), with a linear model for the gap between them.
"""

import numpy as np
from numpy import ndarray

from corral.ope.fqe.inputs import Problem

_EPISODES, _MAX_STEPS, _MAX_ROWS, _MAX_INPUTS = 128, 100, 8192, 128
_MARGIN = 0.5  # Past the logged range, in standard deviations.
_ACTION_DISTANCE = 100.0  # Steps with another discrete action are never the nearest.


def departing_share(problem: Problem) -> float:
    """The share of the target's simulated steps that come after an entry of the state has left its range."""
    rng = np.random.default_rng(0)
    rows = rng.permutation(problem.is_continued.nonzero()[0])[:_MAX_ROWS]
    continuing = rows[problem.next_states[rows] >= 0]
    if problem.steps == 1 or not len(continuing):
        return 0.0
    states = problem.states[:, :_MAX_INPUTS]
    shown = states[(problem.steps_left > 0).nonzero()[0]]
    low, high = shown.min(0) - _MARGIN, shown.max(0) + _MARGIN
    is_number = (shown % 1 != 0).any(0)  # The other entries stand for names, which have no range.
    if not is_number.any():
        return 0.0

    def pairs(own_states: ndarray, actions: ndarray) -> ndarray:
        return np.hstack([own_states, actions * (_ACTION_DISTANCE if problem.sizes else 1)], dtype=float)

    logged = pairs(states[rows], problem.actions[rows])
    before = pairs(states[continuing], problem.actions[continuing])
    before -= before.mean(0)
    after = states[problem.next_states[continuing]]
    slopes = np.linalg.solve(before.T @ before + np.eye(before.shape[1]), before.T @ after) * is_number
    if problem.sizes:
        slopes[states.shape[1] :] = 0

    current, inside, outside = states[rng.choice(problem.starts, _EPISODES)], _EPISODES, 0
    for left in range(min(problem.steps, _MAX_STEPS) - 1, 0, -1):
        similar = rows[_nearest(current, states[rows])]
        sums = problem.choices.weights[similar].cumsum(1)
        drawn = (sums < rng.random((len(sums), 1)) * sums[:, -1:]).sum(1)
        wanted = pairs(current, problem.choices.actions[similar, drawn])
        matches = _nearest(wanted, logged)
        following = problem.next_states[rows[matches]]
        current = (states[following] + (wanted - logged[matches]) @ slopes)[following >= 0]
        is_outside = ((current < low) | (current > high)).any(1)
        outside += left * int(is_outside.sum())
        inside += int((~is_outside).sum())
        if not len(current := current[~is_outside]):
            break
    return outside / (inside + outside)


def _nearest(points: ndarray, among: ndarray) -> ndarray:
    return (np.square(among).sum(1) / 2 - points @ among.T).argmin(1)
