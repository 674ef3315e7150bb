"""A whole rollout in one call, for compiled envs and the fused engine.

The envs are cut into blocks, each of which acts and steps on a thread. The noise is drawn beforehand and each
env has a generator of its own, so the rollout is that of `FusedStepper`, for any number of threads.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from corral.control.collect.fused_rollouts import FusedStepper, Room
from corral.control.envs.base import Episode
from corral.control.envs.compiled.batch import CompiledEnvs
from corral.control.envs.single import Trace
from corral.control.learn.actor_critic import ActorCriticKernel
from corral.control.spaces.actions import checked_actions
from corral.fused.actor_critic import NOT_FINITE, ROWS_AT_ONCE, Acting
from corral.fused.envs import ENDED, FAILED, REWARD, TERMINATED, EnvTable
from corral.fused.mlp import copy_row
from corral.fused.native import aligned_zeros
from corral.fused.tasks import Task, run, task


class _Record(NamedTuple):
    """As in `Room`, row `t * envs + env` is that env's step `t`."""

    rewards: ndarray
    terminated: ndarray
    ended: ndarray
    outcomes: ndarray
    finals: ndarray
    """The last two are written only where an episode ended."""


class _Block(NamedTuple):
    first_env: int
    end_env: int
    steps_at_once: int
    act: Task


class CompiledStepper(FusedStepper):
    _envs: CompiledEnvs

    @property
    def memory(self) -> ndarray:
        """A recurrent policy's state."""
        return self._state.copy()

    @memory.setter
    def memory(self, state: ndarray) -> None:
        self._state = state.copy()

    def _new_room(self, kernel: ActorCriticKernel, steps: int) -> Room:
        room, envs = super()._new_room(kernel, steps), self._envs.table
        size = len(room.rows.actions)
        self._record = _Record(
            rewards=aligned_zeros((size,), np.float64),
            terminated=aligned_zeros((size,), bool),
            ended=aligned_zeros((size,), bool),
            outcomes=aligned_zeros((size, envs.outcomes.shape[1]), np.float64),
            finals=aligned_zeros((size, envs.observations.shape[1])),
        )
        at_once = math.ceil(ROWS_AT_ONCE / self._envs.count)
        tasks = []
        for span in kernel.spans(self._envs.count):
            block = _Block(span.start, span.stop, at_once, kernel.act_task(room.rows, len(span)))
            tasks.append(_roll_out.bind(block, envs, room.rows, self._record))
        stretches = range(math.ceil(steps / at_once))
        self._run = partial(kernel.threads.repeat, kernel.threads.together(tasks), stretches, len(tasks))
        return room

    def _play(self, room: Room) -> tuple[Trace, list[Episode]]:
        envs, rows, record = self._envs, room.rows, self._record
        status = self._run()
        if status == NOT_FINITE:
            checked_actions(np.array(math.nan))
        if status:
            envs.raise_failure()
        rows.observations[-envs.count :] = envs.table.observations
        outcomes = record.rewards, record.terminated, record.ended, np.ones_like(record.ended)
        copies = (self._by_step(column).copy() for column in (rows.observations, rows.masks, *outcomes))
        trace = Trace._make([*copies, self._by_step(record.finals)])
        ends = record.ended.nonzero()[0]
        return trace, envs.episodes(ends % envs.count, record.outcomes[ends])


@task
def _roll_out(stretch: int, block: _Block, envs: EnvTable, rows: Acting, record: _Record) -> int:
    count = len(envs.actions)
    start = stretch * block.steps_at_once * count
    for step_at in range(start, min(start + block.steps_at_once * count, len(rows.actions)), count):
        for env in range(block.first_env, block.end_env):
            copy_row(envs.observations, env, rows.observations, step_at + env)
            copy_row(envs.masks, env, rows.masks, step_at + env)
        if run(block.act, step_at + block.first_env):
            return NOT_FINITE
        for env in range(block.first_env, block.end_env):
            row = step_at + env
            copy_row(rows.actions, row, envs.actions, env)
            if run(envs.step, env):
                return FAILED
            record.rewards[row] = envs.outcomes[env, REWARD]
            record.terminated[row] = envs.outcomes[env, TERMINATED] != 0
            record.ended[row] = envs.outcomes[env, ENDED] != 0
            if record.ended[row]:
                copy_row(envs.outcomes, env, record.outcomes, row)
                copy_row(envs.next_observations, env, record.finals, row)
    return 0
