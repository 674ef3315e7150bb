"""A whole rollout in one call, for compiled envs and the fused engine.

The envs are cut into blocks, each of which acts and steps on a thread. The noise is drawn beforehand and each
env has a generator of its own, so the rollout is that of `Stepper`, for any number of threads.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from corral.control.batches import Rollout
from corral.control.collect.steppers import RolloutStatistics, Stepper, finish_rollout
from corral.control.envs.compiled.batch import CompiledEnvs
from corral.control.learn.actor_critic import ActorCriticKernel
from corral.control.spaces.actions import checked_actions
from corral.fused.actor_critic import NOT_FINITE, Acting
from corral.fused.envs import ENDED, FAILED, REWARD, TERMINATED, EnvTable
from corral.fused.mlp import copy_row
from corral.fused.native import aligned_zeros
from corral.fused.tasks import Task, run, task

_ROWS_AT_ONCE = 1024  # Between two chances to see a Ctrl-C.


class _Record(NamedTuple):
    """As in `Acting`, row `t * envs + env` is that env's step `t`."""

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


class _Loop:
    """The memory of a rollout of that many steps, and the tasks that fill it."""

    def __init__(self, envs: EnvTable, kernel: ActorCriticKernel, steps: int) -> None:
        count, size = len(envs.actions), steps * len(envs.actions)
        self.kernel, self.steps = kernel, steps
        self.rows = kernel.new_rows(size, envs.masks.shape[1])
        self.record = _Record(
            rewards=aligned_zeros((size,), np.float64),
            terminated=aligned_zeros((size,), bool),
            ended=aligned_zeros((size,), bool),
            outcomes=aligned_zeros((size, envs.outcomes.shape[1]), np.float64),
            finals=aligned_zeros(self.rows.observations.shape),
        )
        at_once = math.ceil(_ROWS_AT_ONCE / count)
        # BLAS may round a row differently in a smaller block.
        spans = kernel.threads.spans(count) if kernel.is_tiled else [range(count)]
        blocks = [
            _Block(span.start, span.stop, at_once, kernel.act_task(self.rows, len(span))) for span in spans
        ]
        tasks = [_roll_out.bind(block, envs, self.rows, self.record) for block in blocks]
        self._job, self._width = kernel.threads.together(tasks), len(tasks)
        self._stretches = range(math.ceil(steps / at_once))

    def run(self) -> int:
        self.kernel.follow_normalizer()
        return self.kernel.threads.repeat(self._job, self._stretches, self._width)


class CompiledStepper(Stepper):
    _envs: CompiledEnvs
    _loop: _Loop | None = None

    @property
    def memory(self) -> ndarray:
        """A recurrent policy's state."""
        return self._state.copy()

    @memory.setter
    def memory(self, state: ndarray) -> None:
        self._state = state.copy()

    def prepare(self, actor: Any, steps: int) -> None:
        """Compile now, so that it is not counted as training time."""
        is_ready = self._loop and (self._loop.kernel, self._loop.steps) == (actor, steps)
        if not is_ready:
            self._loop = (
                _Loop(self._envs.table, actor, steps) if isinstance(actor, ActorCriticKernel) else None
            )

    def roll_out(self, actor: Any, steps: int) -> tuple[Rollout, RolloutStatistics]:
        self.prepare(actor, steps)
        if not self._loop:
            return super().roll_out(actor, steps)
        envs, rows, record = self._envs, self._loop.rows, self._loop.record
        rows.noise[:] = envs.action_codec.noise(self._rng, len(rows.noise))
        status = self._loop.run()
        if status == NOT_FINITE:
            checked_actions(np.array(math.nan))
        if status:
            envs.raise_failure()

        # A time limit is no ending: the value of the final state still counts.
        ends = record.ended.nonzero()[0]
        truncations = ends[~record.terminated[ends]]
        finals = np.concatenate([envs.table.observations, record.finals[truncations]])
        final_values = actor.values(self._policy.preprocessor.normalize(finals), self._state)
        next_values = np.concatenate([rows.values[envs.count :], final_values[: envs.count]])
        next_values[truncations] = final_values[envs.count :]

        def by_step(column: ndarray) -> ndarray:
            return column.reshape(steps, envs.count, *column.shape[1:]).copy()

        states, valid = np.zeros((len(next_values), 0), np.float32), np.ones(len(next_values), bool)
        acted = rows.observations, rows.masks, states, rows.actions, rows.log_probs, rows.values
        rollout: Rollout = Rollout._make([*map(by_step, (*acted, *record[:3], valid)), None])
        episodes = envs.episodes(ends % envs.count, record.outcomes[ends])
        return finish_rollout(rollout, by_step(next_values), episodes, self._policy)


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
