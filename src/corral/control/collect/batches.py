"""A rollout as the rows that a loss reads."""

from typing import Any, Generic, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from corral.control.collect.rollouts import Rollout
from corral.functional.arrays import Array, like


class Batch(NamedTuple, Generic[Array]):
    """A row for each transition. `log_probs`, `values` and `memory` are those of the policy that acted."""

    observations: Array
    masks: Array
    actions: Array
    log_probs: Array
    values: Array
    advantages: Array
    returns: Array
    memory: Array
    follows: Array
    """Whether a recurrent network carries its memory, and its gradient, over from the row before."""


class Prediction(NamedTuple):
    """What the network, as it is now, makes of each row."""

    log_probs: Tensor
    entropies: Tensor
    values: Tensor


def to_batch(rollout: Rollout, advantages: Array, sequence_steps: int) -> Batch:
    """With memory, an env's steps stay together, in sequences that start with each episode."""
    valid, values = rollout.valid, rollout.values
    arrays: list[Any] = [rollout.observations, rollout.masks, rollout.actions, rollout.log_probs, values]
    arrays += [advantages, advantages + values, rollout.memory]
    if not rollout.memory.shape[2]:
        return Batch._make(array[valid] for array in (*arrays, valid & False))
    goes_on = torch.as_tensor(valid & ~rollout.ended).roll(1, 0)
    goes_on[0] = False
    times = torch.arange(len(valid), device=goes_on.device)[:, None]
    follows = (times - times.where(~goes_on, 0).cummax(0).values) % sequence_steps > 0
    return Batch._make(array.swapaxes(0, 1)[valid.T] for array in (*arrays, like(valid, follows)))


def take(batch: Batch, rows: ndarray) -> Batch:
    """A row that is parted from the one before it starts from the memory that it acted with."""
    indices = like(batch.returns, rows)
    taken: Batch = Batch._make(array[indices] for array in batch)
    if not batch.memory.shape[1]:
        return taken
    return taken._replace(follows=taken.follows & like(indices, np.diff(rows, prepend=rows[:1]) == 1))


def empty(observation_size: int) -> Batch[ndarray]:
    """No rows, of the types that kernels are compiled for."""
    floats, column = np.zeros((0, 0), np.float32), np.zeros(0, np.float32)
    observations, masks = np.zeros((0, observation_size), np.float32), np.zeros((0, 0), bool)
    return Batch(observations, masks, floats, column, column, column, column, floats, np.zeros(0, bool))
