"""The bookkeeping of each step of Python envs, on arrays too small for NumPy to be quick."""

import math

from numpy import ndarray

from corral.control.envs.conventions import ONE_FOR_EACH_ENV
from corral.control.spaces.kernels import exact_kernel
from corral.fused.jit import kernel


@exact_kernel
def scale_and_clip(rows: ndarray, ranges: ndarray, actions: ndarray) -> None:
    """As `BoxActions.to_env`. `ranges` has a row for the center, the scale and each bound. NaN stays NaN."""
    for row in range(len(rows)):
        for entry in range(rows.shape[1]):
            center, scale, low, high = ranges[0, entry], ranges[1, entry], ranges[2, entry], ranges[3, entry]
            value = center + scale * rows[row, entry]
            actions[row, entry] = high if value > high else low if value < low else value


@kernel
def settle(rewards: ndarray, terminated: ndarray, ended: ndarray, valid: ndarray) -> bool:
    """Blank the rows that are not `valid`, and add `terminated` to `ended`. True if an episode has ended."""
    has_ending = False
    for env in range(len(valid)):
        if not valid[env]:
            rewards[env], terminated[env], ended[env] = 0.0, False, False
        ended[env] |= terminated[env]
        has_ending |= ended[env]
    return has_ending


@kernel
def settle_steps(
    rewards: ndarray, terminated: ndarray, ended: ndarray, valid: ndarray, running: ndarray
) -> None:
    """As `settle`, for [time, envs]. It fills `valid`: the step after an ending only resets."""
    for t in range(len(rewards)):
        settle(rewards[t], terminated[t], ended[t], running)
        for env in range(len(running)):
            valid[t, env], running[env] = running[env], not ended[t, env]


@kernel
def add_if_finite(
    rewards: ndarray, valid: ndarray, following: ndarray, current: ndarray, returns: ndarray, lengths: ndarray
) -> bool:
    """Add a step to each env's return and length, unless a reward or an observation is not finite."""
    if not len(rewards) == len(valid) == len(following) == len(current) == len(returns):
        raise ValueError(ONE_FOR_EACH_ENV)
    is_finite = True
    for env in range(len(returns)):
        is_finite &= math.isfinite(rewards[env])
        for entry in range(current.shape[1]):
            is_finite &= math.isfinite(following[env, entry]) & math.isfinite(current[env, entry])
    if is_finite:
        for env in range(len(returns)):
            returns[env] += rewards[env]
            lengths[env] += valid[env]
    return is_finite


@kernel
def add_while_finite(
    rewards: ndarray,
    valid: ndarray,
    ended: ndarray,
    finals: ndarray,
    observations: ndarray,
    returns: ndarray,
    lengths: ndarray,
    episode_returns: ndarray,
    episode_lengths: ndarray,
) -> int:
    """Add a trace's steps in turn, and list the episodes that end. Returns how many steps were finite."""
    episode = 0
    for t in range(len(rewards)):
        if not add_if_finite(rewards[t], valid[t], finals[t], observations[t + 1], returns, lengths):
            return t
        for env in range(len(returns)):
            if ended[t, env]:
                episode_returns[episode], episode_lengths[episode] = returns[env], lengths[env]
                returns[env], lengths[env] = 0.0, 0
                episode += 1
    return len(rewards)
