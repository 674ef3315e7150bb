"""Returns and advantages."""

import torch
from torch import Tensor


def generalized_advantages(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    ended: Tensor,
    gamma: float,
    gae_lambda: float,
) -> Tensor:
    """Generalized advantage estimation (Schulman et al. 2016, eq. 16). All tensors are [time, ...].

        delta_t = r_t + gamma V(s_{t+1}) - V(s_t)
        A_t = delta_t + gamma lambda A_{t+1}

    `next_values` is V of the state that each step led to, before any reset. It counts as 0 where the
    episode `terminated`. The sum stops wherever an episode `ended`, by termination or by a time limit.
    """
    advantages = rewards + gamma * next_values.masked_fill(terminated, 0.0) - values
    decays = torch.where(ended, 0.0, gamma * gae_lambda)
    for t in reversed(range(len(rewards) - 1)):
        advantages[t] += decays[t] * advantages[t + 1]
    return advantages
