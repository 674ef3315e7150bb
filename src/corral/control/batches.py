"""A rollout as the rows that a loss reads."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy import ndarray
from torch import Tensor

from corral.control.sampler import Rollout

Array = TypeVar("Array", ndarray, Tensor)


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


def to_batch(rollout: Rollout, advantages: ndarray, sequence_steps: int) -> Batch[ndarray]:
    """With memory, an env's steps stay together, in sequences that start with each episode."""
    is_recurrent = rollout.memory.shape[2] > 0
    rows = rollout.valid.T.nonzero()[::-1] if is_recurrent else rollout.valid.nonzero()
    acted = rollout.observations, rollout.masks, rollout.actions, rollout.log_probs, rollout.values
    observations, masks, actions, log_probs, values = (array[rows] for array in acted)
    advantages, memory = advantages[rows], rollout.memory[rows]
    follows = np.zeros(len(values), bool)
    if is_recurrent:
        times, envs = rows
        follows[1:] = (np.diff(times) == 1) & (np.diff(envs) == 0) & ~rollout.ended[rows][:-1]
        index = np.arange(len(follows))
        follows &= (index - np.maximum.accumulate(np.where(follows, 0, index))) % sequence_steps > 0
    return Batch(
        observations, masks, actions, log_probs, values, advantages, advantages + values, memory, follows
    )


def take(batch: Batch[ndarray], rows: ndarray) -> Batch[ndarray]:
    """A row that is parted from the one before it starts from the memory that it acted with."""
    taken = Batch(*(array[rows] for array in batch))
    return taken._replace(follows=taken.follows & (np.diff(rows, prepend=rows[:1]) == 1))


def explained_variance(batch: Batch[ndarray]) -> float | None:
    spread = batch.returns.var(dtype=np.float64)
    return float(1 - (batch.returns - batch.values).var(dtype=np.float64) / spread) if spread > 0 else None


def empty(observation_size: int) -> Batch[ndarray]:
    """No rows, of the types that kernels are compiled for."""
    floats, column = np.zeros((0, 0), np.float32), np.zeros(0, np.float32)
    observations, masks = np.zeros((0, observation_size), np.float32), np.zeros((0, 0), bool)
    return Batch(observations, masks, floats, column, column, column, column, floats, np.zeros(0, bool))
