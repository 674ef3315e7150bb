"""Experience, in the forms in which it passes from a collector or a replay buffer to a learner."""

import math
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from corral.control.spaces.preprocessor import Preprocessor
from corral.functional.arrays import like, namespace
from corral.functional.returns import standardized
from corral.runtime.updates import even_parts, shuffled_epochs

Column = TypeVar("Column", bound=Any)
"""A NumPy array or a tensor."""


class Rollout(NamedTuple, Generic[Column]):
    """Each array is [time, envs, ...]."""

    observations: Column
    """Normalised, except that images stay bytes."""
    masks: Column
    recurrent_states: Column
    """Before the step."""
    actions: Column
    """As sampled, before any scaling or clipping."""
    log_probs: Column
    values: Column
    rewards: Column
    terminated: Column
    ended: Column
    valid: Column
    next_values: Column
    """Of the state that each step led to, before any reset."""

    def to_batch(
        self, advantages: Column, normalize: bool, sequence_steps: int | None = None
    ) -> "RolloutBatch":
        """The valid steps as rows. A recurrent policy's stay in sequences of at most `sequence_steps`."""
        columns: list[Any] = [self.observations, self.masks, self.actions, self.log_probs, self.values]
        columns += [advantages, advantages + self.values, self.recurrent_states]
        if self.recurrent_states.shape[2]:
            columns.append(self._follows(sequence_steps or len(self.valid)))
            columns, valid = [column.swapaxes(0, 1) for column in columns], self.valid.T
        else:
            columns.append(namespace(self.valid).zeros_like(self.valid))
            valid = self.valid
        batch: RolloutBatch = RolloutBatch._make(_valid_rows(columns, valid))
        return batch._replace(advantages=standardized(batch.advantages)) if normalize else batch

    def _follows(self, sequence_steps: int) -> Column:
        """A sequence starts with the rollout, with each episode, and after `sequence_steps` steps."""
        continues = torch.as_tensor(self.valid & ~self.ended).roll(1, 0)
        continues[0] = False
        times = torch.arange(len(continues), device=continues.device)[:, None]
        latest_starts = times.where(~continues, 0).cummax(0).values
        return like(self.valid, (times - latest_starts) % sequence_steps > 0)


def _valid_rows(columns: list[Any], valid: ndarray | Tensor) -> list[Any]:
    """`column[valid]` for each. If every step is valid, the rows share the columns' memory."""
    if isinstance(valid, Tensor):
        return [column[valid] for column in columns]
    count = valid.size
    rows = [np.ascontiguousarray(column).reshape(count, *column.shape[2:]) for column in columns]
    if np.count_nonzero(valid) == count:
        return rows
    kept = np.flatnonzero(valid)
    return [column.take(kept, axis=0) for column in rows]


class RolloutBatch(NamedTuple, Generic[Column]):
    """A row for each transition. `log_probs` and `values` are those of the policy that acted."""

    observations: Column
    masks: Column
    actions: Column
    log_probs: Column
    values: Column
    advantages: Column
    returns: Column
    recurrent_states: Column
    follows: Column
    """Whether a recurrent network carries its state, and its gradient, over from the row before."""

    def minibatches(self, rng: np.random.Generator, size: int, epochs: int) -> "Minibatches":
        """Those of every epoch, shuffled. A recurrent policy's sequences stay in order."""
        follows = np.array(self.follows.tolist()) if self.recurrent_states.shape[1] else None
        rows = len(self.returns)
        return Minibatches(self, math.ceil(rows / size), shuffled_epochs(rng, rows, epochs, follows))


class Minibatch(NamedTuple):
    """Some rows of a batch. They are copied only for torch, since a kernel reads them in place."""

    batch: RolloutBatch
    rows: ndarray

    def to_tensors(self, preprocessor: Preprocessor) -> RolloutBatch[Tensor]:
        indices = like(self.batch.returns, self.rows)
        taken: RolloutBatch = RolloutBatch._make(column[indices] for column in self.batch)
        if taken.recurrent_states.shape[1]:
            # A row that is parted from the one before it starts from the state that it acted with.
            is_next_row = np.diff(self.rows, prepend=self.rows[:1]) == 1
            taken = taken._replace(follows=taken.follows & like(indices, is_next_row))
        return _to_tensors(taken, preprocessor)

    def jittered(self) -> "Minibatch":
        """At first every ratio is 1 and no value has moved. Jitter brings any clipped branches into play."""
        batch = self.batch
        jitter = np.random.default_rng(0).standard_normal((2, len(batch.returns)), np.float32) / 2
        moved = batch._replace(log_probs=batch.log_probs + jitter[0], values=batch.values + jitter[1])
        return Minibatch(moved, self.rows)


class Minibatches(Iterator[Minibatch]):
    """Each of `orders`, cut into `count` minibatches. Compiled updates take a whole order at a time."""

    def __init__(self, batch: RolloutBatch, count: int, orders: Iterator[ndarray]) -> None:
        self.batch, self.count, self.orders = batch, count, orders
        self.rest_of_epoch: deque[ndarray] = deque()

    def __next__(self) -> Minibatch:
        while not self.rest_of_epoch:
            self.rest_of_epoch.extend(even_parts(next(self.orders), self.count))
        return Minibatch(self.batch, self.rest_of_epoch.popleft())


class Transitions(NamedTuple, Generic[Column]):
    """A sample of a replay buffer. For a team, `rewards` and `discounts` have a column for each agent."""

    observations: Any
    """Once normalised, a team's are a list with each agent's."""
    masks: Column
    actions: Column
    rewards: Column
    """Discounted and summed over up to `n_step` steps."""
    discounts: Column
    """Of the value of `next_observations`: 0 after an ending."""
    next_observations: Any
    next_masks: Column
    weights: Column
    """They undo the bias of priorities, and the largest is 1."""

    def normalized(self, preprocessor: Preprocessor) -> "Transitions":
        observations, following = map(preprocessor.normalize, (self.observations, self.next_observations))
        return self._replace(observations=observations, next_observations=following)

    def to_tensors(self, preprocessor: Preprocessor) -> "Transitions[Tensor]":
        return _to_tensors(self, preprocessor)

    def jittered(self) -> "Transitions":
        """Jitter brings in uneven weights and large errors."""
        rng = np.random.default_rng(0)
        rewards: Any = 4 * rng.random(self.rewards.shape, np.float32) - 2
        return self._replace(rewards=rewards, weights=rng.random(self.weights.shape, np.float32))


def _to_tensors(batch: Any, preprocessor: Preprocessor) -> Any:
    tensors, as_tensor = [], partial(torch.as_tensor, device=preprocessor.device())
    for name, column in zip(batch._fields, batch, strict=True):
        tensors.append(preprocessor.to_tensor(column) if name.endswith("observations") else as_tensor(column))
    return batch._make(tensors)
