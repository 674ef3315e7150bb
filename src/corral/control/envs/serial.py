"""Plain Gymnasium envs, stepped one after another."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from numpy import ndarray

from corral.control.envs.base import Step
from corral.control.envs.conventions import MASK_KEY, MASK_METHOD, STACK_ATTRIBUTE, success_in
from corral.control.envs.single import SingleAgentEnvs
from corral.core.errors import InputError


class SerialEnvs(SingleAgentEnvs):
    """Does less than `SyncVectorEnv`, which merges every info dict, and copies before it resets."""

    def __init__(self, envs: Sequence[gymnasium.Env], obey_masks: bool) -> None:
        super().__init__(len(envs), envs[0].observation_space, envs[0].action_space, obey_masks)
        self._envs = envs
        space = self.observation_codec.space
        self._vector_shape = space.shape if isinstance(space, gymnasium.spaces.Box) else ()
        if envs[0].has_wrapper_attr(STACK_ATTRIBUTE):
            self.frame_stack = envs[0].get_wrapper_attr(STACK_ATTRIBUTE)

    def first_env(self) -> Any:
        return self._envs[0]

    def _close(self) -> None:
        for env in self._envs:
            env.close()

    def _reset(self, seed: int) -> None:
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
        rewards = np.empty(self.count)
        terminated, ended = np.zeros(self.count, bool), np.zeros(self.count, bool)
        self.observations, self.masks = np.empty_like(self.observations), np.empty_like(self.masks)
        finals, successes = {}, {}
        for index, action in enumerate(self.action_codec.split(actions)):
            env = self._envs[index]
            result = env.step(action)
            try:
                observation, reward, terminal, truncated, info = result
                rewards[index] = float(reward.item() if isinstance(reward, ndarray) else reward)
                has_mask = MASK_KEY in info
            except (TypeError, ValueError) as error:
                raise InputError(
                    "The env's step() must return (observation, reward, terminated, truncated, info), "
                    f"with one number as the reward and a dict as info ({error})."
                ) from error
            if has_mask:
                self._refuse_stray_mask(info)
            success = success_in(info) if info else None
            if success:
                self.succeeded[index] = True
            if terminal or truncated:
                terminated[index], ended[index] = bool(terminal), True
                self._observe(index, observation, info)
                finals[index] = self.observations[index].copy(), self.masks[index].copy()
                successes[index] = success
                observation, info = env.reset()
            self._observe(index, observation, info)
        following = self.observations, self.masks
        if finals:
            following = self.observations.copy(), self.masks.copy()
        for index, final in finals.items():
            following[0][index], following[1][index] = final
        return Step(rewards, terminated, ended, *following, self._all_valid, []), successes

    def _observe(self, index: int, observation: Any, info: Mapping[str, Any]) -> None:
        is_vector = type(observation) is ndarray and observation.ndim == 1
        if is_vector and observation.shape == self._vector_shape:
            self.observations[index] = observation
        else:
            self.observations[index] = self.observation_codec.flatten(observation)
        if self.mask_source is None:
            return
        if self.mask_source == "method":
            mask = self._envs[index].get_wrapper_attr(MASK_METHOD)()
        else:
            mask = (observation if self.mask_source == "observation" else info).get(MASK_KEY)
        self.masks[index] = False if mask is None else self._choices.flatten_mask(mask)
