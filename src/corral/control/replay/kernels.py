"""The buffer's loops over rows, which as NumPy calls would take longer than a small network's update."""

import numpy as np
from numpy import float32, ndarray

from corral.fused.jit import kernel


@kernel
def write(
    ring: tuple[ndarray, ...], depth: int, wanted: ndarray, stored: ndarray, masks: ndarray, rows: ndarray
) -> None:
    """Put an observation in the next row of each `wanted` env, and note that row in `rows`."""
    all_stored, all_masks, is_transition, written = ring
    size, envs = len(is_transition), len(written)
    for env in range(len(wanted)):
        if wanted[env]:
            rows[env] = row = (written[env] * envs + env) % size
            written[env] += 1
            _copy_row(stored, env, all_stored, row)
            _copy_row(masks, env, all_masks, row)
            for ahead in range(depth):  # The oldest rows go too, if their stacks reached back to this one.
                is_transition[(row + ahead * envs) % size] = False


@kernel
def link(
    columns: tuple[ndarray, ...], step: tuple[ndarray, ...], newest: ndarray, successors: ndarray
) -> None:
    """Make each env's newest row a transition to its successor, which becomes the newest."""
    all_actions, all_rewards, all_terminated, all_is_last, all_successors, is_transition = columns
    actions, rewards, terminated, is_last, ended, valid = step
    for env in range(len(valid)):
        if valid[env]:
            row = newest[env]
            _copy_row(actions, env, all_actions, row)
            _copy_row(rewards, env, all_rewards, row)
            _copy_row(terminated, env, all_terminated, row)
            all_is_last[row], all_successors[row], is_transition[row] = is_last[env], successors[env], True
        newest[env] = successors[env] if valid[env] and not ended[env] else -1


@kernel
def follow(columns: tuple[ndarray, ...], rows: ndarray, n_step: int, gamma: float) -> tuple[ndarray, ...]:
    """From each row, the sum of up to `n_step` rewards, the discount after them and the row reached."""
    _, all_rewards, terminated, is_last, successors, is_transition = columns
    agents = all_rewards.shape[1]
    rewards, discounts = np.zeros((len(rows), agents), float32), np.empty((len(rows), agents), float32)
    reached = np.empty(len(rows), np.int64)
    for index in range(len(rows)):
        row, discount = rows[index], 1.0
        for taken in range(1, n_step + 1):
            for agent in range(agents):
                rewards[index, agent] += discount * all_rewards[row, agent]
            discount *= gamma
            if taken == n_step or is_last[row] or not is_transition[successors[row]]:
                break
            row = successors[row]
        for agent in range(agents):
            discounts[index, agent] = 0 if terminated[row, agent] else discount
        reached[index] = successors[row]
    return rewards, discounts, reached


@kernel
def _copy_row(source: ndarray, source_row: int, target: ndarray, target_row: int) -> None:
    for column in range(source.shape[1]):
        target[target_row, column] = source[source_row, column]
