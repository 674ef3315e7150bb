"""The log-probability that a sample, once scaled and clipped, reaches the env as a given action."""

import numpy as np
import torch
from numpy import ndarray

from corral.control.spaces.actions import ActionCodec, BoxActions, DiscreteActions
from corral.control.spaces.log_values import box_columns
from corral.functional.distributions import Categorical, Distribution, Gaussian, Hybrid, SquashedGaussian


def env_log_probs(distribution: Distribution, codec: ActionCodec, actions: ndarray) -> ndarray:
    """`actions` are as `action_values` gives them."""
    is_box, total = box_columns(codec.space), np.zeros(len(actions))
    for part in distribution.parts if isinstance(distribution, Hybrid) else [distribution]:
        if isinstance(part, Categorical):
            assert codec.choices
            total += _of_choices(part, codec.choices, actions[:, ~is_box])
        else:
            assert codec.box
            total += _of_box(part, codec.box, actions[:, is_box])
    return total


def _of_choices(distribution: Categorical, codec: DiscreteActions, actions: ndarray) -> ndarray:
    is_inside = codec.holds(actions)
    rows = np.where(is_inside[:, None], codec.from_env(actions), 0).astype(np.float32)
    log_probs = distribution.log_prob(torch.as_tensor(rows, device=distribution.log_probs.device))
    return np.where(is_inside, log_probs.cpu().numpy(), -np.inf)


def _of_box(distribution: Gaussian | SquashedGaussian, codec: BoxActions, actions: ndarray) -> ndarray:
    center, scale, low, high = map(torch.from_numpy, (codec.center, codec.scale, codec.low, codec.high))
    mean, log_std, rows = distribution.mean.cpu(), distribution.log_std.cpu(), torch.from_numpy(actions)
    if isinstance(distribution, Gaussian):
        in_env_units = Gaussian(center + scale * mean, log_std + scale.log())
        return in_env_units.clipped_log_prob(rows, low, high).numpy()
    terms = SquashedGaussian(mean, log_std).log_densities((rows - center) / scale) - scale.log()
    is_outside = (rows < low) | (rows > high)
    return terms.masked_fill(low == high, 0).masked_fill(is_outside, -np.inf).sum(-1).numpy()
