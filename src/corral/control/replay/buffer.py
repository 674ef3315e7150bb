"""A preallocated ring of rows for each env, in which every observation stands once."""

import math
from typing import Generic, NamedTuple

import numpy as np
from numpy import ndarray

from corral.control.batches import Array
from corral.control.config import ReplayConfig
from corral.control.envs import Step
from corral.control.replay.frames import Frames
from corral.control.replay.priorities import SumTree
from corral.core.errors import InputError
from corral.core.protocols import Shard, State
from corral.runtime.hardware import free_memory

_SHARD_BYTES = 2**24
_LEAST_ERROR = 1e-6


class Transitions(NamedTuple, Generic[Array]):
    """With several agents, `rewards` and `discounts` have a column for each."""

    observations: Array
    masks: Array
    actions: Array
    rewards: Array
    """Discounted and summed over up to `n_step` steps."""
    discounts: Array
    """Of the value of `next_observations`: 0 after an ending."""
    next_observations: Array
    next_masks: Array
    weights: Array
    """They undo the bias of priorities, and the largest is 1."""


class Replay:
    """A row holds an observation and, if it was acted on, the transition that leads to a later row.

    Row `position * envs + env` is in the ring of `env`. With stacked frames a row holds the newest frame,
    and the rows before it in its ring hold the others.
    """

    def __init__(
        self,
        config: ReplayConfig,
        gamma: float,
        envs: int,
        example: Step,
        action_width: int,
        frames: Frames | None,
    ) -> None:
        self._config, self._gamma, self._frames = config, gamma, frames
        self._envs, self._depth = envs, frames.depth if frames else 1
        self._length = math.ceil(config.size / self._envs)
        self._size = self._length * self._envs
        if self._length < 4 * self._depth:
            raise InputError(
                f"replay.size must be at least {4 * self._depth * self._envs:,} for {self._envs} envs."
            )
        examples = {
            "observations": self._stored(example.next_observations),
            "masks": example.next_masks,
            "actions": np.zeros((1, action_width), np.float32),
            "rewards": example.rewards.astype(np.float32),
            "terminated": example.terminated,
            "is_last": np.zeros(1, bool),
            "successor": np.zeros(1, np.int64),
        }
        self._row_bytes = sum(column[0].nbytes for column in examples.values())
        _check_fits(self._size, self._row_bytes + 1 + 9 * config.prioritized)
        self._columns = {name: np.zeros((self._size, *a.shape[1:]), a.dtype) for name, a in examples.items()}
        self._is_transition = np.zeros(self._size, bool)
        self._written = np.zeros(self._envs, np.int64)
        self._newest = np.full(self._envs, -1)
        """The row that holds what each env now observes, if there is one."""
        self._priorities = SumTree(self._size) if config.prioritized else None
        self._top_priority = 1.0

    def __len__(self) -> int:
        return int(np.count_nonzero(self._is_transition))

    def add(
        self, observations: ndarray, masks: ndarray, actions: ndarray, step: Step, is_last: ndarray
    ) -> None:
        """A step of every env. No sum of rewards goes on past a transition that `is_last`."""
        envs, columns = step.valid.nonzero()[0], self._columns
        rows = self._newest[envs]
        if (is_new := rows < 0).any():
            rows[is_new] = self._write_whole(envs[is_new], observations, masks)
        successors = rows
        if self._frames and len(envs):
            fits = self._frames.are_shifted(observations[envs], step.next_observations[envs])
            self._write_history(envs[~fits], step.next_observations)
        if len(envs):
            successors = self._write(envs, self._stored(step.next_observations[envs]), step.next_masks[envs])
        columns["actions"][rows] = actions[envs]
        columns["rewards"][rows] = step.rewards[envs]
        columns["terminated"][rows] = step.terminated[envs]
        columns["is_last"][rows] = is_last[envs]
        columns["successor"][rows] = successors
        self._mark(rows, True)
        self._newest[:] = -1
        self._newest[envs] = np.where(step.ended[envs], -1, successors)

    def sample(
        self, rng: np.random.Generator, count: int, beta: float
    ) -> tuple[ndarray, Transitions[ndarray]]:
        """The rows drawn, and their transitions."""
        if self._priorities:
            rows = self._priorities.draw(rng, count)
            priorities = self._priorities.leaves[rows]
            weights = ((priorities.min() / priorities) ** beta).astype(np.float32)
        else:
            filled = min(int(self._written.max()), self._length) * self._envs
            rows, weights = np.zeros(0, np.int64), np.ones(count, np.float32)
            while len(rows) < count:
                drawn = rng.integers(filled, size=count + 16)
                rows = np.concatenate([rows, drawn[self._is_transition[drawn]]])[:count]
        return rows, self.transitions(rows, weights)

    def transitions(self, rows: ndarray, weights: ndarray) -> Transitions[ndarray]:
        columns, last = self._columns, rows
        rewards, discounts = columns["rewards"][rows], np.full(len(rows), self._gamma, np.float32)
        for _ in range(self._config.n_step - 1):
            later = columns["successor"][last]
            goes_on = self._is_transition[later] & ~columns["is_last"][last]
            rewards += (columns["rewards"][later].T * (discounts * goes_on)).T
            discounts[goes_on] *= self._gamma
            last = np.where(goes_on, later, last)
        discounts = np.ascontiguousarray((~columns["terminated"][last].T * discounts).T)
        now, then = self._observed(rows), self._observed(columns["successor"][last])
        return Transitions(*now, columns["actions"][rows], rewards, discounts, *then, weights)

    def prioritize(self, rows: ndarray, errors: ndarray) -> None:
        if self._priorities:
            priorities = (np.abs(errors, dtype=np.float64) + _LEAST_ERROR) ** self._config.alpha
            self._top_priority = max(self._top_priority, float(priorities.max()))
            self._priorities.set(rows, priorities)

    def state_dict(self) -> State:
        """The shards are views of the buffer, which may be too large to copy."""
        positions = max(_SHARD_BYTES // (self._row_bytes * self._envs), 1)
        starts = range(0, min(int(self._written.max()), self._length), positions)
        return {
            "shards": [self._shard(start, min(start + positions, self._length)) for start in starts],
            "is_transition": np.packbits(self._is_transition),
            "written": self._written.copy(),
            "priorities": self._priorities.leaves[self._is_transition.nonzero()]
            if self._priorities
            else None,
            "top_priority": self._top_priority,
        }

    def load_state_dict(self, state: State) -> None:
        start = 0
        for shard in state["shards"]:
            span = slice(start, start := start + len(shard["successor"]))
            for name, column in self._columns.items():
                if shard[name].shape[1:] != column.shape[1:] or len(state["written"]) != self._envs:
                    raise InputError(f"The saved replay buffer does not fit this env: its {name} differ.")
                column[span] = shard[name]
        self._is_transition[:] = np.unpackbits(state["is_transition"], count=self._size)
        self._written[:], self._top_priority = state["written"], state["top_priority"]
        self._newest[:] = -1
        if self._priorities:
            priorities = np.zeros(self._size)
            priorities[self._is_transition] = state["priorities"]
            self._priorities.set_all(priorities)

    def _shard(self, start: int, stop: int) -> Shard:
        """Named by how often its rows were written, or the row after them, which completes a transition."""

        def writes_below(count: ndarray | int) -> ndarray:
            laps, rest = np.divmod(count, self._length)
            return laps * (stop - start + 1) + np.minimum(rest, stop - start + 1)

        writes = (writes_below(self._written - start) - writes_below(-start)).sum()
        span = slice(start * self._envs, min(stop, int(self._written.max())) * self._envs)
        return Shard(
            f"replay-{start}-{span.stop}-{writes}", {name: c[span] for name, c in self._columns.items()}
        )

    def _stored(self, observations: ndarray) -> ndarray:
        return self._frames.take(observations, -1) if self._frames else observations

    def _observed(self, rows: ndarray) -> tuple[ndarray, ndarray]:
        stored, masks = self._columns["observations"], self._columns["masks"].take(rows, axis=0)
        if not self._frames:
            return stored.take(rows, axis=0), masks
        return self._frames.join(stored[self._along_ring(rows, np.arange(1 - self._depth, 1))]), masks

    def _write_whole(self, envs: ndarray, observations: ndarray, masks: ndarray) -> ndarray:
        self._write_history(envs, observations)
        return self._write(envs, self._stored(observations[envs]), masks[envs])

    def _write_history(self, envs: ndarray, observations: ndarray) -> None:
        """The older frames of stacks that do not go on from the row before."""
        if self._frames and len(envs):
            for frame in range(self._depth - 1):
                self._write(envs, self._frames.take(observations[envs], frame), True)

    def _write(self, envs: ndarray, stored: ndarray, masks: ndarray | bool) -> ndarray:
        rows = self._written[envs] % self._length * self._envs + envs
        self._written[envs] += 1
        self._columns["observations"][rows] = stored
        self._columns["masks"][rows] = masks
        # The oldest rows go too, if their stacks reached back to this one.
        self._mark(self._along_ring(rows, np.arange(self._depth)).ravel() if self._frames else rows, False)
        return rows

    def _along_ring(self, rows: ndarray, offsets: ndarray) -> ndarray:
        return (rows + offsets[:, None] * self._envs) % self._size

    def _mark(self, rows: ndarray, is_transition: bool) -> None:
        self._is_transition[rows] = is_transition
        if self._priorities:
            self._priorities.set(rows, self._top_priority * is_transition)


def _check_fits(rows: int, row_bytes: int) -> None:
    if rows * row_bytes > (free := free_memory()):
        raise InputError(
            f"The replay buffer needs {rows * row_bytes / 1e9:,.1f} GB ({rows:,} rows of {row_bytes:,} "
            f"bytes), and {free / 1e9:,.1f} GB of memory is free. "
            f"Set replay.size well below {free // row_bytes:,}."
        )
