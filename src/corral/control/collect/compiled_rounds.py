"""Many rounds of acting, storing, sampling and updating in one call, for compiled envs and the fused engine.

They do what `TransitionCollector.collect` and `Learner.fit_replay` do in turns, with the same draws.
"""

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from corral.control.envs.base import Episode
from corral.control.envs.compiled.batch import CompiledEnvs
from corral.control.learn.sharded import ReplayKernel
from corral.control.learn.updates import BETA, EPSILON, LR, CompiledUpdates
from corral.control.replay.buffer import ReplayBuffer
from corral.core.schedule import Schedule
from corral.fused.envs import ENDED, FAILED, EnvTable
from corral.fused.mlp import copy_row
from corral.fused.tasks import Task, in_order, run, task
from corral.fused.threads import nanoseconds

_SCHEDULED = {"lr": LR, "epsilon": EPSILON}
_FINISHED = -4
_MOST_NUMBERS = 2**20  # In each array that has a row for each step of a call.

# The places of `_Progress.counts`, of which the last two are room to read the clock.
_STEPS, _DUE, _EPISODES, _ACTING_NANOSECONDS, _CLOCK = range(5)


class _Plan(NamedTuple):
    rounds: ndarray
    """One number: how many to run."""
    settings: ndarray
    """Those of `CompiledUpdates`, for each round."""
    rollout_steps: int
    updates_earned: float
    """By a step of all the envs."""


class _Progress(NamedTuple):
    counts: ndarray
    owed_updates: ndarray
    seen: ndarray
    """The observations that were acted on, if a normaliser wants them."""
    episode_envs: ndarray
    episode_outcomes: ndarray


class Collected(NamedTuple):
    steps: int
    owed_updates: float
    episodes: list[Episode]
    observations: ndarray
    seconds: float
    """Without the updates."""


class CompiledRounds:
    def __init__(
        self, algorithm: Any, envs: CompiledEnvs, replay: ReplayBuffer, updates: CompiledUpdates
    ) -> None:
        config, table, kernel = algorithm.config, envs.table, updates.kernel
        assert isinstance(kernel, ReplayKernel)
        self._algorithm, self._envs = algorithm, envs
        self._updates, self.update_task = updates, updates.replay_task(replay)
        self._scheduled_keys = {key: at for key, at in _SCHEDULED.items() if hasattr(config, key)}
        self._round_steps = config.rollout_steps * envs.count
        width = max(table.observations.shape[1], table.outcomes.shape[1])
        self._most_rounds = math.ceil(_MOST_NUMBERS / (self._round_steps * width))
        rows = self._most_rounds * self._round_steps
        self._plan = _Plan(
            rounds=np.zeros(1, np.int64),
            settings=np.zeros((self._most_rounds, len(updates.settings))),
            rollout_steps=config.rollout_steps,
            updates_earned=float(envs.count * config.updates_per_step),
        )
        self._progress = _Progress(
            counts=np.zeros(_CLOCK + 2, np.int64),
            owed_updates=np.zeros(1),
            seen=np.zeros(
                (rows if algorithm.policy.normalizer else 0, table.observations.shape[1]), np.float32
            ),
            episode_envs=np.zeros(rows, np.int64),
            episode_outcomes=np.zeros((rows, table.outcomes.shape[1])),
        )
        blocks = [
            _step_envs.bind(table.step, span.start, span.stop) for span in kernel.threads.spans(envs.count)
        ]
        store = replay.storing(
            table, kernel.threads.together(blocks), 1.0 if config.clip_rewards else math.inf
        )
        collect = in_order(kernel.explore_task(table, updates.settings[EPSILON:]), store)
        self._job = _advance.bind(
            self._plan, self._progress, table, updates.settings, collect, self.update_task
        )
        self._width = len(blocks)

    def run(self, steps: int, owed_updates: float, keep: Callable[[Collected], None]) -> None:
        """Run until `steps` are made or a call is full. `keep` gets what was done, even after a failure."""
        config, progress = self._algorithm.config, self._progress
        self._plan.rounds[0] = rounds = min(math.ceil(steps / self._round_steps), self._most_rounds)
        starts = self._algorithm.steps + self._round_steps * np.arange(rounds)
        settings = self._plan.settings[:rounds]
        for key, column in self._scheduled_keys.items():
            settings[:, column] = self._scheduled(getattr(config, key), starts)
            setattr(self._algorithm, key, float(settings[-1, column]))  # For the row of metrics.
        settings[:, BETA] = self._scheduled(config.replay.beta, starts + self._round_steps)
        progress.counts[:], progress.owed_updates[0] = 0, owed_updates
        try:
            status = self._updates.repeat(self._job, sys.maxsize, self._width)
        finally:
            steps, ended = int(progress.counts[_STEPS]) * self._envs.count, progress.counts[_EPISODES]
            episodes = self._envs.episodes(progress.episode_envs[:ended], progress.episode_outcomes[:ended])
            seconds = float(progress.counts[_ACTING_NANOSECONDS]) / 1e9
            keep(
                Collected(
                    steps, float(progress.owed_updates[0]), episodes, progress.seen[:steps].copy(), seconds
                )
            )
        if status != _FINISHED:
            with self._algorithm.collecting():
                self._envs.raise_failure()

    def _scheduled(self, setting: float | Schedule, steps: ndarray) -> float | list[float]:
        if not isinstance(setting, Schedule):
            return setting
        run_steps = self._algorithm.config.stop.steps
        return [setting.at(step, run_steps) for step in steps.tolist()]


@task
def _advance(
    _: int, plan: _Plan, progress: _Progress, envs: EnvTable, settings: ndarray, collect: Task, update: Task
) -> int:
    """Make one update if any is due, or else one step of every env."""
    counts, count = progress.counts, len(envs.actions)
    if counts[_DUE]:
        counts[_DUE] -= 1
        return run(update, 0)
    this_round, step = divmod(counts[_STEPS], plan.rollout_steps)
    if this_round == plan.rounds[0]:
        return _FINISHED

    started = nanoseconds(counts[_CLOCK:])
    for setting in range(len(settings)):
        settings[setting] = plan.settings[this_round, setting]
    for env in range(count if len(progress.seen) else 0):
        copy_row(envs.observations, env, progress.seen, counts[_STEPS] * count + env)
    status = run(collect, 0)
    if status:
        return status
    for env in range(count):
        if envs.outcomes[env, ENDED]:
            progress.episode_envs[counts[_EPISODES]] = env
            copy_row(envs.outcomes, env, progress.episode_outcomes, counts[_EPISODES])
            counts[_EPISODES] += 1
    counts[_STEPS] += 1
    progress.owed_updates[0] += plan.updates_earned
    if step == plan.rollout_steps - 1:
        counts[_DUE] = int(progress.owed_updates[0])
        progress.owed_updates[0] -= counts[_DUE]
    counts[_ACTING_NANOSECONDS] += nanoseconds(counts[_CLOCK:]) - started
    return 0


@task
def _step_envs(_: int, step: Task, first: int, end: int) -> int:
    for env in range(first, end):
        if run(step, env):
            return FAILED
    return 0
