"""The kernels behind `functional.returns`."""

import numpy as np
from numpy import float32, ndarray

from corral.fused.jit import kernel


@kernel
def generalized_advantages(
    rewards: ndarray,
    values: ndarray,
    next_values: ndarray,
    terminated: ndarray,
    ended: ndarray,
    gamma: float,
    gae_lambda: float,
    finite_horizon: bool,
) -> ndarray:
    advantages = np.empty(rewards.shape, float32)
    for env in range(rewards.shape[1]):
        later = weight = 0.0
        for t in range(len(rewards) - 1, -1, -1):
            future = 0.0 if terminated[t, env] else next_values[t, env]
            carried = 0.0 if ended[t, env] else gamma * gae_lambda * later
            if finite_horizon:
                later_weight, weight = weight, 1.0 if ended[t, env] else 1 + gae_lambda * weight
                carried *= later_weight / weight
            later = rewards[t, env] + gamma * future - values[t, env] + carried
            advantages[t, env] = later
    return advantages
