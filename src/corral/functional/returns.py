"""Returns and advantages."""

from typing import Any

import torch
from torch import Tensor

from corral.functional.arrays import Array


def generalized_advantages(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    ended: Tensor,
    gamma: float,
    gae_lambda: float,
    finite_horizon: bool = False,
) -> Tensor:
    """Generalized advantage estimation (Schulman et al. 2016, eq. 16). All tensors are [time, ...].

        delta_t = r_t + gamma V(s_{t+1}) - V(s_t)
        A_t = delta_t + gamma lambda A_{t+1}

    `next_values` is V of the state that each step led to, before any reset. It counts as 0 where the
    episode `terminated`. The sum stops wherever an episode `ended`, by termination or by a time limit.

    That weighs the k-step advantage by lambda^(k-1), and gives the longest all the weight that is left.
    `finite_horizon` divides by the sum of the weights instead, which is W:

        W_t = 1 + lambda W_{t+1}
        W_t A_t = W_t delta_t + gamma lambda W_{t+1} A_{t+1}
    """
    advantages = rewards + gamma * next_values.masked_fill(terminated, 0.0) - values
    decays = torch.where(ended, 0.0, gamma * gae_lambda)
    if finite_horizon:
        weights, lambdas = torch.ones_like(advantages), torch.where(ended, 0.0, gae_lambda)
        for t in reversed(range(len(rewards) - 1)):
            weights[t] += lambdas[t] * weights[t + 1]
        decays[:-1] *= weights[1:] / weights[:-1]
    for t in reversed(range(len(rewards) - 1)):
        advantages[t] += decays[t] * advantages[t + 1]
    return advantages


def group_advantages(rewards: Tensor, *, leave_one_out: bool, normalize: bool) -> Tensor:
    """How much better each of one prompt's completions is than the others (Shao et al. 2024).

        A_i = (r_i - mean(r)) / (std(r) + 1e-4)

    `leave_one_out` takes the mean over the others alone (Ahmadian et al. 2024), and `normalize` divides.
    A reward of NaN is unknown: it is in no mean, and its advantage is 0. Equal rewards give exactly 0.
    """
    known = rewards[~rewards.isnan()]
    if len(known) < 2 or known.min() == known.max():
        return torch.zeros_like(rewards)
    advantages = (rewards - known.mean()).nan_to_num()
    if leave_one_out:
        advantages *= len(known) / (len(known) - 1)
    return advantages / (known.std() + 1e-4) if normalize else advantages


def standardized(advantages: Array) -> Array:
    """(A - mean(A)) / (std(A) + 1e-8). A single advantage is left as it is, since it would become 0."""
    if len(advantages) < 2:
        return advantages
    deviations = advantages - _mean(advantages)
    return deviations / (_mean(deviations**2) ** 0.5 + 1e-8)


def explained_variance(values: Array, returns: Array) -> float | None:
    """1 - var(R - V) / var(R), or None if the returns are all alike."""
    variance = float(_variance(returns - returns[0]))  # Shifted, so that equal returns give exactly 0.
    return 1 - float(_variance(returns - values)) / variance if variance > 0 else None


def _variance(values: Any) -> Any:
    return _mean((values - _mean(values)) ** 2)


def _mean(values: Any) -> Any:
    """NumPy's own `mean` gives the same, and takes three times as long on a small array."""
    return values.mean() if isinstance(values, Tensor) else values.sum() / values.size
