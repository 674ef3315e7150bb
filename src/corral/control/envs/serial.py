"""Plain Gymnasium envs, stepped one after another."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from numpy import ndarray

from corral.control.envs.base import Step
from corral.control.envs.conventions import MASK_KEY, MASK_METHOD, STACK_ATTRIBUTE, success_in
from corral.control.envs.single import Act, SingleAgentEnvs, Successes, Trace
from corral.core.errors import InputError


class _Ending(NamedTuple):
    env: int
    terminated: bool
    observation: ndarray
    mask: ndarray
    success: bool | None


class SerialEnvs(SingleAgentEnvs):
    """Does less than `SyncVectorEnv`, which merges every info dict, and copies before it resets."""

    def __init__(self, envs: Sequence[gymnasium.Env], obey_masks: bool) -> None:
        super().__init__(len(envs), envs[0].observation_space, envs[0].action_space, obey_masks)
        self._envs = envs
        self._valid: ndarray = self._all_valid
        self._vector_shape = (self.observation_codec.size,) if self.observation_codec.is_vector else None
        if envs[0].has_wrapper_attr(STACK_ATTRIBUTE):
            self.frame_stack = envs[0].get_wrapper_attr(STACK_ATTRIBUTE)

    def _members(self) -> Sequence[Any]:
        return self._envs

    def first_env(self) -> Any:
        return self._envs[0]

    def pause(self, env: int) -> None:
        """Step this env no more until the next reset. Its row stays as it is, and is not valid."""
        del self._stepped[env]
        self._valid = self._valid.copy()
        self._valid[env] = False

    def _close(self) -> None:
        for env in self._envs:
            env.close()

    def _reset(self, seed: int) -> None:
        self._stepped, self._valid = dict(enumerate(self._envs)), self._all_valid
        self.observations = np.empty_like(self.observations)
        for index, env in enumerate(self._envs):
            result = env.reset(seed=seed + index)
            if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
                raise InputError("The env's reset() must return (observation, info), as in Gymnasium.")
            if index == 0:
                self._find_mask_source(result[1], env.has_wrapper_attr(MASK_METHOD))
                self.masks = np.ones((self.count, self._choices.outputs if self.mask_source else 0), bool)
            self._observe(index, *result)

    def _step(self, actions: ndarray) -> tuple[Step, dict[int, bool | None]]:
        rewards = np.zeros(self.count)
        terminated, ended = np.zeros(self.count, bool), np.zeros(self.count, bool)
        self.observations = rows = self.observations.copy()
        if self.mask_source:
            self.masks = self.masks.copy()
        endings = self._step_each(actions, rewards)
        next_rows, next_masks = (rows.copy(), self.masks.copy()) if endings else (rows, self.masks)
        successes = {}
        for ending in endings:
            terminated[ending.env], ended[ending.env] = ending.terminated, True
            next_rows[ending.env], next_masks[ending.env] = ending.observation, ending.mask
            successes[ending.env] = ending.success
        return Step(rewards, terminated, ended, next_rows, next_masks, self._valid, []), successes

    def _can_fill_unchecked(self) -> bool:
        return True

    def _fill_unchecked(self, trace: Trace, act: Act) -> Successes:
        to_env, successes = self.action_codec.to_env, {}
        self.observations = self.observations.copy()  # The latest `Step` may hold them.
        for t, rewards in enumerate(trace.rewards):
            for ending in self._step_each(to_env(act(t)), rewards):
                trace.terminated[t, ending.env], trace.ended[t, ending.env] = ending.terminated, True
                trace.final_observations[t, ending.env] = ending.observation
                successes[t, ending.env] = ending.success
            trace.observations[t + 1], trace.valid[t] = self.observations, self._valid
        return successes

    def _step_each(self, actions: ndarray, rewards: ndarray) -> list[_Ending]:
        """Overwrite `rewards`, the observations and the masks. An env whose episode ends is reset."""
        rows, split, endings = self.observations, self.action_codec.split(actions), []
        plain_shape = None if self.mask_source else self._vector_shape
        for index, env in self._stepped.items():
            result = env.step(split[index])
            try:
                observation, reward, terminal, truncated, info = result
                rewards[index] = reward if isinstance(reward, float) else _as_number(reward)
                has_mask = MASK_KEY in info
            except (TypeError, ValueError) as error:
                raise InputError(
                    "The env's step() must return (observation, reward, terminated, truncated, info), "
                    f"with one number as the reward and a dict as info ({error}). "
                    "An env with a reward for each of its agents needs the attribute n_agents."
                ) from error
            if has_mask:
                self._refuse_stray_mask(info)
            if info and self.infos:
                self.infos.add(index, [info])
            success = success_in(info) if info else None
            if success:
                self.succeeded[index] = True
            if type(observation) is ndarray and observation.shape == plain_shape:
                rows[index] = observation  # The usual case, without the cost of a call.
            else:
                self._observe(index, observation, info)
            if terminal or truncated:
                final = rows[index].copy(), self.masks[index].copy()
                endings.append(_Ending(index, bool(terminal), *final, success))
                self._observe(index, *env.reset())
        return endings

    def _observe(self, index: int, observation: Any, info: Mapping[str, Any]) -> None:
        if type(observation) is ndarray and observation.shape == self._vector_shape:
            self.observations[index] = observation
        else:
            self.observation_codec.flatten_into(self.observations[index], observation)
        if self.mask_source is None:
            return
        if self.mask_source == "method":
            mask = self._envs[index].get_wrapper_attr(MASK_METHOD)()
        else:
            mask = (observation if self.mask_source == "observation" else info).get(MASK_KEY)
        self.masks[index] = False if mask is None else self._choices.flatten_mask(mask)


def _as_number(reward: Any) -> float:
    return float(reward.item() if isinstance(reward, ndarray) else reward)
