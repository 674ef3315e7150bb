"""Starting from a BC or IQL policy. Its actions are clipped and SAC's squashed, so the actor imitates it."""

from copy import deepcopy

import numpy as np
import torch
from numpy import ndarray

from corral.algorithms.sac.policy import SquashedPolicy
from corral.control.learn.optimizer import FlatAdam
from corral.control.networks.mlp import MLP
from corral.control.offline.policy import OfflinePolicy
from corral.core.errors import InputError
from corral.runtime.hardware import limit_threads

_UPDATES, _BATCH, _LR = 1_000, 256, 1e-3
_JITTER = 0.1  # In standard deviations. It covers the states between the few that were kept.
_LARGEST_ACTION = 0.98  # Nearer a bound, tanh would pass hardly any gradient later on.


@limit_threads(1)
def imitate(
    policy: SquashedPolicy, teacher: OfflinePolicy, observations: ndarray | None, rng: np.random.Generator
) -> None:
    if observations is None:
        raise InputError(
            "SAC starts from a whole checkpoint of bc or iql, without images, and this is not one. Use ppo."
        )
    if (policy.normalizer is None) != (teacher.normalizer is None):
        raise InputError("The saved policy does not fit: normalize_observations differs. Leave it out.")
    if policy.normalizer and teacher.normalizer:
        policy.normalizer.load_state_dict(teacher.normalizer.state_dict())
    # A copy, since an optimiser moves the weights that it trains into a vector of its own.
    actor, source = deepcopy(policy.network.actor), teacher.network.to(policy.network.device)
    if isinstance(actor, MLP) and isinstance(source.actor, MLP):
        _copy_what_fits(actor, source.actor)
    inputs, optimizer = policy.preprocessor.read(observations), FlatAdam(actor, 1e-8, None)
    spread = _JITTER * inputs.std(0)
    for update in range(_UPDATES):
        noise = torch.from_numpy(rng.standard_normal((_BATCH, inputs.shape[1]), np.float32)).to(inputs.device)
        batch = inputs[rng.integers(len(inputs), size=_BATCH)] + spread * noise
        with torch.no_grad():
            actions = source.actor(batch).clamp(-_LARGEST_ACTION, _LARGEST_ACTION)
        means, log_stds = actor(batch).chunk(2, 1)
        loss = (means - actions.atanh()).square().mean() + (
            log_stds - source.log_std.detach()
        ).square().mean()
        optimizer.clear_gradients()
        loss.backward()
        optimizer.step(_LR * (1 - update / _UPDATES))
    policy.network.actor.load_state_dict(actor.state_dict())


@torch.no_grad()
def _copy_what_fits(actor: MLP, source: MLP) -> None:
    """All but the last layer's outputs for the log stds, if the sizes are the same."""
    if actor.shape[:-3] == source.shape[:-3] and actor.shape[-2:] == source.shape[-2:]:
        for own, theirs in zip(actor.parameters(), source.parameters(), strict=True):
            own[: len(theirs)] = theirs
