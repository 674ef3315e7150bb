"""Hindsight experience replay (Andrychowicz et al. 2017): replaying a step with a goal that it led to."""

from collections.abc import Callable

import numpy as np
from numpy import ndarray

from corral.control.batches import Transitions
from corral.control.config.off_policy import OffPolicyConfig
from corral.control.envs.base import Envs, Step
from corral.control.replay import kernels
from corral.control.replay.goals import GoalEnv
from corral.core.errors import InputError
from corral.core.log import warn_once
from corral.core.protocols import State

_USUAL_SHARE = 0.8
_TOLERATED_MISFITS, _TOLERATED_SHARE = 2, 1e-4  # A goal rounded to float32 may cross a threshold.
_SPARSE_LEVELS = 2
_ADVICE = "For replay.hindsight, give the env compute_terminated(achieved_goal, desired_goal, info)."

Observed = Callable[[ndarray], tuple[ndarray, ndarray]]
"""From rows of the buffer to their whole observations and their masks."""


class Hindsight:
    """It stores nothing per row. An episode's later rows are newer, so they outlast the row that is drawn."""

    def __init__(self, envs: Envs, config: OffPolicyConfig, links: kernels.Links, observed: Observed) -> None:
        self._goals, self._config, self._spec = GoalEnv(envs, config), config, envs.spec
        self._links, self._observed = links, observed
        self._arrivals = self._endings = 0
        """Real steps at the goal, and how many of them ended their episode."""
        self._steps = self._misfits = 0
        self._reward_levels: set[float] = set()

    def watch(self, observations: ndarray, step: Step) -> None:
        """Check compute_reward against the real rewards, and count whether a goal ends an episode."""
        goals, valid = self._goals, step.valid
        if not valid.any():
            return
        achieved, desired = goals.achieved(step.next_observations[valid]), goals.desired(observations[valid])
        unclipped, terminated = goals.rewards(achieved, desired), step.terminated[valid]
        rewards = self._clipped(unclipped)
        is_off = ~np.isclose(rewards, step.rewards[valid], rtol=1e-3, atol=1e-4)
        self._steps, self._misfits = self._steps + len(rewards), self._misfits + int(is_off.sum())
        if self._misfits > _TOLERATED_MISFITS + _TOLERATED_SHARE * self._steps:
            raise InputError(
                f"The env paid {step.rewards[valid][is_off][0]:g}, and its compute_reward gives "
                f"{rewards[is_off][0]:g} for the same goals. replay.hindsight needs rewards that follow from "
                "the two goals alone: not from info, the action or a wrapper."
            )
        has_arrived = goals.has_arrived(achieved, desired, unclipped)
        self._arrivals += int(has_arrived.sum())
        self._endings += int((has_arrived & terminated).sum())
        if goals.knows_endings:
            return
        if len(self._reward_levels) <= _SPARSE_LEVELS:
            self._reward_levels.update(rewards.tolist())
        is_unexplained = terminated & ~has_arrived
        succeeded = np.isin(valid.nonzero()[0], [episode.env for episode in step.episodes if episode.success])
        if (is_unexplained & succeeded).any():
            raise InputError(f"The env ends an episode at a success that its reward does not show. {_ADVICE}")
        if is_unexplained.any() and len(self._reward_levels) > _SPARSE_LEVELS:
            warn_once(f"A dense reward does not show whether an episode ended at its goal. {_ADVICE}")

    def at_goal(self, observations: ndarray) -> ndarray:
        """A copy in which each desires what it has achieved."""
        rows = observations.copy()
        self._goals.desired(rows)[:] = self._goals.achieved(rows)
        return rows

    def relabel(self, rng: np.random.Generator, rows: ndarray, batch: Transitions) -> None:
        """Give a share of the batch the goal that its episode achieved at that step or a later one."""
        config, links, goals = self._config, self._links, self._goals
        share = _USUAL_SHARE if config.replay.hindsight is True else config.replay.hindsight
        chosen = np.flatnonzero(rng.random(len(rows)) < share)
        if not len(chosen):
            return
        current, futures = rows[chosen], np.zeros(len(chosen), np.int64)
        kernels.find_futures(links, current, rng.random(len(chosen)), futures)
        new_goals = goals.achieved(self._observed(futures)[0])
        sums, discounts = np.zeros(len(chosen)), np.ones(len(chosen))
        reached, going = links.successors[current], np.arange(len(chosen))
        for _ in range(config.replay.n_step):
            reached[going] = following = links.successors[current]
            rewards, terminated = self._outcomes(current, following, new_goals[going])
            sums[going] += discounts[going] * rewards
            discounts[going] *= config.gamma * ~terminated
            goes_on = ~(terminated | links.is_last[current]) & links.is_transition[following]
            current, going = following[goes_on], going[goes_on]
            if not len(going):
                break
        batch.rewards[chosen], batch.discounts[chosen] = sums, discounts
        batch.next_observations[chosen], next_masks = self._observed(reached)
        batch.next_masks[chosen] = self._spec.never_empty(next_masks)
        for observations in batch.observations, batch.next_observations:
            goals.desired(observations)[chosen] = new_goals

    def _outcomes(self, rows: ndarray, following: ndarray, new_goals: ndarray) -> tuple[ndarray, ndarray]:
        """A real ending that the real goal does not explain, such as a fall, ends the step under any goal."""
        goals, terminated = self._goals, self._links.terminated[rows, 0]
        achieved = goals.achieved(self._observed(following)[0])
        rewards = goals.rewards(achieved, new_goals)
        if self._ends_at_goal():
            if terminated.any():
                real = achieved[terminated], goals.desired(self._observed(rows[terminated])[0])
                terminated[terminated.nonzero()] = ~goals.has_arrived(*real, goals.rewards(*real))
            terminated |= goals.has_arrived(achieved, new_goals, rewards)
        return self._clipped(rewards), terminated

    def _ends_at_goal(self) -> bool:
        """Real steps overrule compute_terminated, since a wrapper may change the endings."""
        if self._arrivals:
            return 2 * self._endings > self._arrivals
        return self._goals.knows_endings and not self._config.env.bootstrap_on_success

    def _clipped(self, rewards: ndarray) -> ndarray:
        return rewards.clip(-1, 1) if self._config.clip_rewards else rewards

    def state_dict(self) -> State:
        return {"arrivals": self._arrivals, "endings": self._endings}

    def load_state_dict(self, state: State) -> None:
        self._arrivals, self._endings = state["arrivals"], state["endings"]

    def close(self) -> None:
        self._goals.close()
