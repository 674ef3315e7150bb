"""Collecting transitions into a replay buffer, a few steps between each burst of updates."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy import ndarray

from corral.control.collect.compiled_rounds import Collected, CompiledRounds
from corral.control.collect.episodes import EpisodeStatistics
from corral.control.collect.schedule import EnvSchedule
from corral.control.envs.base import Envs
from corral.control.envs.compiled.batch import CompiledEnvs
from corral.control.learn.learner import Learner
from corral.control.replay.buffer import ReplayBuffer
from corral.core.errors import InputError, require_extra
from corral.core.log import log, warn_once
from corral.core.protocols import Metrics, State
from corral.runtime.algorithm import Algorithm
from corral.runtime.parts import AlgorithmPart
from corral.runtime.seeds import derive_seed

_MOST_UNSEEN_BYTES = 2**24
_LARGE_REWARD = 30

Explore = Callable[[ndarray, ndarray, bool], ndarray]
"""From normalised observations, masks and whether it is the warm-up, to a row of floats for each action."""


class TransitionCollector(AlgorithmPart):
    """Steps the envs, advances the algorithm's `steps`, and works out how many updates they have earned."""

    def __init__(
        self, algorithm: Algorithm, envs: Envs, replay: ReplayBuffer, explore: Explore | None = None
    ) -> None:
        """Without `explore`, actions are uniform in the warm-up, and then sampled from the policy."""
        super().__init__(algorithm)
        self._envs, self._replay, self._explore = envs, replay, explore
        self._policy: Any = algorithm.policy
        self.episodes = EpisodeStatistics(envs.spec.agent_names, self.config.log.info)
        self._schedule = EnvSchedule(algorithm, envs)
        self._owed_updates = 0.0
        self._env_identity = self.config.env.identity()  # Now, since its file may be edited during the run.
        self._starts_at_random = self.config.init_from is None
        self._unseen: list[tuple[ndarray, ndarray, ndarray]] = []
        """Observations, masks and validity that the normaliser has yet to take in."""
        self._compiled: CompiledRounds | None = None
        if self.config.stop.steps and self.config.warmup_steps >= self.config.stop.steps:
            log.warning("The run will stop before warmup_steps are over, and so will learn nothing.")
        if self.config.replay.logs.path:
            require_extra("ope", "replay.logs")
            from corral.control.offline.filling import fill

            fill(replay, envs, self.config, self._policy)

    def rounds(self) -> Iterator[None]:
        """Yields until the next row of metrics is due, and then updates the observation normaliser."""
        self._end = self.config.next_report(self._algorithm.steps, self.config.report_steps)
        with self._algorithm.collecting():
            self._schedule.follow()
        while self._algorithm.steps < self._end:
            self._has_collected = False
            yield
            if not self._has_collected:
                raise InputError("Call the collector's collect() in each of its rounds(), or they never end.")
        self._update_normalizer()

    def collect(self) -> int:
        """Step every env `rollout_steps` times, and advance `steps`. Gives the number of updates now due."""
        with self._clock, self._algorithm.collecting():
            for _ in range(self.config.rollout_steps):
                self._step_envs()
        self._has_collected = True
        due = int(self._owed_updates)
        self._owed_updates -= due
        if due and not self._algorithm.updates:  # The first update must already see normalised inputs.
            self._update_normalizer()
        return due

    def compile_with(self, learner: Learner) -> None:
        """Allow `run_compiled`, in which the learner's kernel explores in place of `explore`."""
        if learner.compiled:
            update = learner.compiled.replay_task(self._replay)  # It is new if the config or the loss is.
            if isinstance(self._envs, CompiledEnvs) and not (
                self._compiled and self._compiled.update_task is update
            ):
                self._compiled = CompiledRounds(self._algorithm, self._envs, self._replay, learner.compiled)

    def run_compiled(self, learner: Learner) -> bool:
        """In place of one round, collect and update for many, if compiled code can."""
        algorithm, replay = self._algorithm, self._replay
        is_past_start = algorithm.updates and algorithm.steps >= self.config.warmup_steps
        if not (self._compiled and is_past_start and not replay.is_empty() and learner.compiles_for(replay)):
            return False
        self.compile_with(learner)
        self._has_collected = True
        with learner.timing_apart_from(self._clock):
            self._compiled.run(self._end - algorithm.steps, self._owed_updates, self._keep)
        return True

    def _keep(self, collected: Collected) -> None:
        self._algorithm.steps += collected.steps
        self._owed_updates = collected.owed_updates
        self._clock.seconds += collected.seconds
        self.episodes.add(collected.episodes)
        if rows := len(collected.observations):
            self._see(
                collected.observations, np.ones((rows, self._envs.masks.shape[1]), bool), np.ones(rows, bool)
            )

    def metrics(self) -> Metrics:
        """The statistics of recent episodes, the size of the buffer, and the time spent collecting."""
        episodes = self.episodes.metrics()
        size = abs(episodes["episode_return"] or 0) / (episodes["episode_length"] or 1)
        if size > _LARGE_REWARD and not self.config.clip_rewards:
            warn_once(
                f"Rewards average over {_LARGE_REWARD} a step, and this algorithm does not scale them. It "
                "may learn much faster if the env divides them down to about 1."
            )
        return {
            "steps": self._algorithm.steps,
            **episodes,
            **self._schedule.metrics(),
            "replay_transitions": len(self._replay),
            "rollout_seconds": self._clock.lap(),
            **self._envs.metrics(),
        }

    def _step_envs(self) -> None:
        config, algorithm, envs = self.config, self._algorithm, self._envs
        observations, masks = envs.observations, envs.masks
        is_warm_up = algorithm.steps < config.warmup_steps and self._starts_at_random
        actions = self._actions(observations, masks, is_warm_up)
        step = envs.step(envs.spec.to_env(actions, masks))
        self.episodes.add(step.episodes)
        if config.clip_rewards:
            step = step._replace(rewards=step.rewards.clip(-1, 1))
        self._replay.add(observations, masks, actions, step)
        if self._policy.preprocessor.normalizes:
            for rows in self._replay.as_replayed(observations):
                self._see(rows, masks, step.valid)
        count = int(np.count_nonzero(step.valid))
        algorithm.steps += count
        after_warm_up = min(max(algorithm.steps - config.warmup_steps, 0), count)
        self._owed_updates += after_warm_up * config.updates_per_step

    def _actions(self, observations: ndarray, masks: ndarray, is_warm_up: bool) -> ndarray:
        policy, rng = self._policy, self._algorithm.rng
        if self._explore:
            rows = self._explore(policy.preprocessor.normalize(observations), masks, is_warm_up)
            shape = len(masks), self._envs.spec.action_width
            if not (isinstance(rows, ndarray) and rows.shape == shape):
                raise InputError(f"explore must return a NumPy array of the shape {list(shape)}.")
            return rows.astype(np.float32, copy=False)
        if is_warm_up:
            return policy.actions.uniform(rng, masks)
        rows, _ = policy.action_rows(observations, masks, policy.initial_state(len(masks)), rng)
        return rows if policy.actions.sizes else rows.clip(-1, 1)

    def _see(self, observations: ndarray, masks: ndarray, valid: ndarray) -> None:
        self._unseen.append((observations, masks, valid))
        if len(self._unseen) * observations.nbytes > _MOST_UNSEEN_BYTES:
            self._update_normalizer()

    def _update_normalizer(self) -> None:
        if self._unseen:
            self._policy.preprocessor.update(*map(np.concatenate, zip(*self._unseen, strict=True)))
            self._unseen = []

    def state_dict(self) -> State:
        self._update_normalizer()
        return {
            "episodes": self.episodes.state_dict(),
            "owed_updates": self._owed_updates,
            "starts_at_random": self._starts_at_random,
            "env": self._env_identity,
        }

    def load_state_dict(self, state: State) -> None:
        self._schedule.follow()
        if self._envs.restore(state):
            self._replay.continue_episodes(state)
        else:
            self._envs.reset(derive_seed(self.config.seed, "envs", state["steps"]))
        self.episodes.load_state_dict(state["episodes"])
        self._owed_updates = state["owed_updates"]
        self._starts_at_random = state["starts_at_random"]
        self._unseen = []
        if state["env"] not in (self._env_identity, self.config.env.identity_by_name()):
            log.warning(
                "The env has changed, and the replay buffer still holds the old one's transitions. "
                "To go on without them, train a new run with init_from."
            )
