"""Hindsight experience replay (Andrychowicz et al. 2017): replaying a step with a goal that it led to."""

import numpy as np
from numpy import ndarray

from corral.control.batches import Transitions
from corral.control.config.off_policy import OffPolicyConfig
from corral.control.envs.base import Envs, Step
from corral.control.replay import kernels
from corral.control.replay.goals import GoalEnv
from corral.core.errors import InputError
from corral.core.protocols import State

_USUAL_SHARE = 0.8
_TOLERATED_MISFITS, _TOLERATED_SHARE = 2, 1e-4  # A goal rounded to float32 may cross a threshold.


class Hindsight:
    """It stores nothing per row. An episode's later rows are newer, so they outlast the row that is drawn."""

    def __init__(self, envs: Envs, config: OffPolicyConfig, ring: kernels.Ring, links: kernels.Links) -> None:
        self._goals, self._config, self._spec = GoalEnv(envs, config), config, envs.spec
        self._ring, self._links = ring, links
        self._ends_at_goal = False
        """Whether reaching a goal has been seen to end an episode, in an env without compute_terminated."""
        self._steps = self._misfits = 0

    def watch(self, observations: ndarray, step: Step) -> None:
        """Hold the env's functions to what it really did."""
        goals, valid = self._goals, step.valid
        if not valid.any():
            return
        achieved, desired = goals.achieved(step.next_observations[valid]), goals.desired(observations[valid])
        rewards, terminated = self._rewards(achieved, desired), step.terminated[valid]
        is_off = ~np.isclose(rewards, step.rewards[valid], rtol=1e-3, atol=1e-4)
        self._steps, self._misfits = self._steps + len(rewards), self._misfits + int(is_off.sum())
        if self._misfits > _TOLERATED_MISFITS + _TOLERATED_SHARE * self._steps:
            raise InputError(
                f"The env paid {step.rewards[valid][is_off][0]:g}, and its compute_reward gives "
                f"{rewards[is_off][0]:g} for the same goals. replay.hindsight needs rewards that follow from "
                "the two goals alone: not from info, the action or a wrapper."
            )
        if goals.knows_endings or not terminated.any():
            return
        is_reached = goals.is_reached(achieved, desired)
        self._ends_at_goal |= bool((terminated & is_reached).any())
        succeeded = np.isin(valid.nonzero()[0], [episode.env for episode in step.episodes if episode.success])
        if (terminated & succeeded & ~is_reached).any():
            raise InputError(
                "The env ends an episode at a success that its reward does not show. For replay.hindsight, "
                "give it compute_terminated(achieved_goal, desired_goal, info)."
            )

    def relabel(self, rng: np.random.Generator, rows: ndarray, batch: Transitions) -> None:
        """Give a share of the batch the goal that its episode achieved at that step or a later one."""
        config, links, goals = self._config, self._links, self._goals
        share = _USUAL_SHARE if config.replay.hindsight is True else config.replay.hindsight
        chosen = np.flatnonzero(rng.random(len(rows)) < share)
        if not len(chosen):
            return
        current, futures = rows[chosen], np.zeros(len(chosen), np.int64)
        kernels.find_futures(links, current, rng.random(len(chosen)), futures)
        new_goals = goals.achieved(self._ring.observations[futures])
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
        batch.next_observations[chosen] = self._ring.observations[reached]
        batch.next_masks[chosen] = self._spec.never_empty(self._ring.masks[reached])
        for observations in batch.observations, batch.next_observations:
            goals.desired(observations)[chosen] = new_goals

    def _outcomes(self, rows: ndarray, following: ndarray, new_goals: ndarray) -> tuple[ndarray, ndarray]:
        """A real ending that the real goal does not explain, such as a fall, ends the step under any goal."""
        goals, observations = self._goals, self._ring.observations
        achieved, terminated = goals.achieved(observations[following]), self._links.terminated[rows, 0]
        if goals.knows_endings or self._ends_at_goal:
            ends = goals.terminated if goals.knows_endings else goals.is_reached
            if terminated.any():
                own_goals = goals.desired(observations[rows[terminated]])
                terminated[terminated.nonzero()] = ~ends(achieved[terminated], own_goals)
            terminated |= ends(achieved, new_goals)
        return self._rewards(achieved, new_goals), terminated

    def _rewards(self, achieved: ndarray, desired: ndarray) -> ndarray:
        rewards = self._goals.rewards(achieved, desired)
        return rewards.clip(-1, 1) if self._config.clip_rewards else rewards

    def state_dict(self) -> State:
        return {"ends_at_goal": self._ends_at_goal}

    def load_state_dict(self, state: State) -> None:
        self._ends_at_goal = state["ends_at_goal"]

    def close(self) -> None:
        self._goals.close()
