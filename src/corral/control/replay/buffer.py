"""A preallocated ring of rows for each env, in which every observation stands once."""

import math

import numpy as np
from numpy import ndarray

from corral.control.config.off_policy import OffPolicyConfig
from corral.control.envs.base import Envs, Step
from corral.control.replay import kernels
from corral.control.replay.frames import Frames
from corral.control.replay.hindsight import Hindsight
from corral.control.replay.priorities import NO_TREE, SumTree
from corral.control.replay.sampling import Replay
from corral.core.errors import InputError
from corral.core.protocols import Shard, State
from corral.fused.envs import EnvTable
from corral.fused.tasks import Task
from corral.runtime.hardware import free_memory
from corral.runtime.parts import Part

_SHARD_BYTES = 2**24
_PRIORITY_BYTES = 9  # A leaf of the sum tree, and its share of the levels above.


class ReplayBuffer(Replay, Part):
    """Holds transitions for an algorithm to sample, as the `replay` keys describe.

    A row holds an observation and, if it was acted on, the transition that leads to a later row.
    Row `position * envs + env` is in the ring of `env`. With stacked frames a row holds the newest frame,
    and the rows before it in its ring hold the others.
    """

    def __init__(self, envs: Envs, run_config: OffPolicyConfig) -> None:
        config, example = run_config.replay, envs.no_step()
        self._frames = Frames.of(envs.spec, config.frame_stack)
        self._envs, self._depth = envs.count, self._frames.depth if self._frames else 1
        least = 4 * self._depth  # Room for the frames of a whole transition.
        self._length = max(math.ceil(config.size / envs.count), least)
        self._size = self._length * self._envs
        examples = {
            "observations": self._stored(example.next_observations),
            "masks": example.next_masks,
            "actions": np.zeros((1, envs.spec.action_width), np.float32),
            "rewards": example.rewards.reshape(len(example.valid), -1).astype(np.float32),
            "terminated": example.terminated.reshape(len(example.valid), -1),
            "is_last": np.zeros(1, bool),
            "successor": np.zeros(1, np.int64),
        }
        self._row_bytes = sum(column[0].nbytes for column in examples.values())
        _check_fits(self._size, self._row_bytes + 1 + (_PRIORITY_BYTES if config.prioritized else 0))
        self._columns = {name: np.zeros((self._size, *a.shape[1:]), a.dtype) for name, a in examples.items()}
        self._is_transition = np.zeros(self._size, bool)
        self._written = np.zeros(self._envs, np.int64)
        self._newest = np.full(self._envs, -1)
        """The row that holds what each env now observes, if there is one."""
        self._priorities = SumTree(self._size) if config.prioritized else None
        self._tree = self._priorities.tree if self._priorities else NO_TREE
        self._successors = np.zeros(self._envs, np.int64)
        observations, masks, *others = self._columns.values()
        ring = kernels.Ring(observations, masks, self._is_transition, self._written, self._tree)
        links = kernels.Links._make([*others, self._is_transition, self._tree])
        super().__init__(ring, links, envs.spec, run_config.gamma, config, example.rewards.shape[1:])
        if config.hindsight:
            self.hindsight = Hindsight(envs, run_config, links, self._observed)
        # Calls that change nothing, so that compiling is not counted as training time.
        self.add(example.next_observations, example.next_masks, examples["actions"], example)
        self.sample(np.random.default_rng(0), 0, 1.0)

    def add(self, observations: ndarray, masks: ndarray, actions: ndarray, step: Step) -> None:
        """Store a step of every env."""
        valid, count = step.valid, len(step.valid)
        if self.hindsight:
            self.hindsight.watch(observations, step)
        is_new = valid & (self._newest[:count] < 0)
        if is_new.any():
            self._write_history(is_new, observations, masks)
            self._write(is_new, self._stored(observations), masks, self._newest)
        if self._frames:
            is_shifted = self._frames.are_shifted(observations, step.next_observations)
            self._write_history(valid & ~is_shifted, step.next_observations, masks)
        self._write(valid, self._stored(step.next_observations), step.next_masks, self._successors)
        rewards, terminated = step.rewards.reshape(count, -1), step.terminated.reshape(count, -1)
        outcome = kernels.Outcome(
            actions, rewards, terminated, self._spec.has_departure(step), step.ended, valid
        )
        kernels.link(self._links, outcome, self._newest, self._successors)

    def as_replayed(self, observations: ndarray) -> list[ndarray]:
        """With hindsight, also a copy with relabelled goals, so that the normaliser covers those."""
        return [observations, self.hindsight.at_goal(observations)] if self.hindsight else [observations]

    # For compiled loops, which have one agent and observations of floats

    def storing(self, envs: EnvTable, step_envs: Task, reward_limit: float) -> Task:
        """A task that runs `step_envs`, and stores what came of it."""
        is_new, terminated, is_last, ended, valid = np.ones((5, self._envs), bool)
        outcome = kernels.Outcome(
            envs.actions, np.zeros((self._envs, 1)), terminated[:, None], is_last, ended, valid
        )
        room = kernels.Storing(is_new, self._newest, self._successors, outcome, reward_limit)
        return kernels.step_and_store.bind(self._ring, self._links, envs, step_envs, room)

    # Saving

    def state_dict(self) -> State:
        """The shards are views of the buffer, which may be too large to copy."""
        positions = max(_SHARD_BYTES // (self._row_bytes * self._envs), 1)
        starts = range(0, min(int(self._written.max()), self._length), positions)
        state = {
            "shards": [self._shard(start, min(start + positions, self._length)) for start in starts],
            "shard_rows": positions * self._envs,
            "is_transition": np.packbits(self._is_transition),
            "written": self._written.copy(),
            "priorities": self._priorities and self._priorities.leaves[self._is_transition.nonzero()],
            "top_priority": float(self._tree.top_priority[0]),
            "newest": self._newest.copy(),
        }
        return {"replay": state | (self.hindsight.state_dict() if self.hindsight else {})}

    def load_state_dict(self, state: State) -> None:
        state = state["replay"]
        if len(state["written"]) != self._envs:
            raise InputError(
                f"The saved replay buffer is for {len(state['written'])} envs, not {self._envs}."
            )
        if self.hindsight:
            self.hindsight.load_state_dict(state)
        self._is_transition[:] = np.unpackbits(state["is_transition"], count=self._size)
        if self._priorities:
            priorities = np.zeros(self._size)
            priorities[self._is_transition] = state["priorities"]
            self._priorities.set(np.arange(self._size), priorities)
            self._tree.top_priority[0] = state["top_priority"]
        for start, shard in zip(range(0, self._size, state["shard_rows"]), state["shards"], strict=False):
            for name, column in self._columns.items() if shard else ():
                if shard[name].shape[1:] != column.shape[1:]:
                    raise InputError(f"The saved replay buffer does not fit this env: its {name} differ.")
                column[start : start + len(shard[name])] = shard[name]
            if not shard:  # It was damaged. Transitions nearby need its frames, or lead into it.
                reach = self._depth * self._envs
                self._drop(np.arange(start - reach, start + state["shard_rows"] + reach) % self._size)
        self._written[:], self._newest[:] = state["written"], -1

    def close(self) -> None:
        if self.hindsight:
            self.hindsight.close()

    def continue_episodes(self, state: State) -> None:
        """After `load_state_dict`, if the envs stand where they stood."""
        if all(state["replay"]["shards"]):  # A damaged one may have held what they observe.
            self._newest[:] = state["replay"]["newest"]

    def _shard(self, start: int, stop: int) -> Shard:
        """A slice of the buffer, for a checkpoint. One that keeps its name is not written again.

        The name counts the writes to its rows, and to the row after, which completes a transition.
        """

        def writes_below(count: ndarray | int) -> ndarray:
            laps, rest = np.divmod(count, self._length)
            return laps * (stop - start + 1) + np.minimum(rest, stop - start + 1)

        writes = (writes_below(self._written - start) - writes_below(-start)).sum()
        span = slice(start * self._envs, min(stop, int(self._written.max())) * self._envs)
        arrays = {name: column[span] for name, column in self._columns.items()}
        return Shard(f"replay-{start}-{span.stop}-{writes}", arrays)

    def _stored(self, observations: ndarray) -> ndarray:
        return self._frames.take(observations, -1) if self._frames else observations

    def _observed(self, rows: ndarray) -> tuple[ndarray, ndarray]:
        if not self._frames:
            return super()._observed(rows)
        stored, masks = self._columns["observations"], self._columns["masks"].take(rows, axis=0)
        return self._frames.join(stored[self._along_ring(rows, np.arange(1 - self._depth, 1))]), masks

    def _write_history(self, wanted: ndarray, observations: ndarray, masks: ndarray) -> None:
        """Store the older frames too, for stacks whose older frames the buffer does not hold yet."""
        if self._frames and wanted.any():
            for frame in range(self._depth - 1):
                self._write(wanted, self._frames.take(observations, frame), masks, self._successors)

    def _write(self, wanted: ndarray, stored: ndarray, masks: ndarray, rows: ndarray) -> None:
        kernels.write(self._ring, self._depth, wanted, stored, masks, rows)

    def _along_ring(self, rows: ndarray, offsets: ndarray) -> ndarray:
        return (rows + offsets[:, None] * self._envs) % self._size

    def _drop(self, rows: ndarray) -> None:
        self._is_transition[rows] = False
        if self._priorities:
            self._priorities.set(rows, 0.0)


def _check_fits(rows: int, row_bytes: int) -> None:
    if rows * row_bytes > (free := free_memory()):
        raise InputError(
            f"The replay buffer needs {rows * row_bytes / 1e9:,.1f} GB ({rows:,} rows of {row_bytes:,} "
            f"bytes), and {free / 1e9:,.1f} GB of memory is free. "
            f"Set replay.size well below {free // row_bytes:,}."
        )
