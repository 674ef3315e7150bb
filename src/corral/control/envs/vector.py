"""Gymnasium vector envs, in each of the three autoreset modes."""

import copy
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from numpy import ndarray

from corral.control.envs.base import Step
from corral.control.envs.conventions import (
    MASK_KEY,
    MASK_METHOD,
    ONE_FOR_EACH_ENV,
    STACK_ATTRIBUTE,
    SUCCESS_KEYS,
    is_success,
)
from corral.control.envs.single import Act, SingleAgentEnvs, Successes, Trace, kernels
from corral.control.spaces.actions import unbatched
from corral.core.errors import InputError


class VectorEnvs(SingleAgentEnvs):
    def __init__(self, env: VectorEnv, obey_masks: bool) -> None:
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space, obey_masks)
        self._env = env
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._running = self._all_valid
        """False where an episode has ended and the next step will only reset."""
        inner = env.unwrapped
        if isinstance(inner, SyncVectorEnv | AsyncVectorEnv) and all(
            inner.call("has_wrapper_attr", STACK_ATTRIBUTE)
        ):
            self.frame_stack = inner.get_attr(STACK_ATTRIBUTE)[0]
        if self._mode is AutoresetMode.SAME_STEP and isinstance(env.unwrapped, SyncVectorEnv):
            env.unwrapped.envs = [_CopyFinalObservation(inner) for inner in env.unwrapped.envs]

    def _members(self) -> Sequence[Any]:
        return [self._env]

    def first_env(self) -> Any:
        return self._env

    def _close(self) -> None:
        try:
            self._env.close()
        except (EOFError, OSError, AttributeError):  # Its processes have died, so there is nothing to close.
            self._env.unwrapped.closed = True

    def _reset(self, seed: int) -> None:
        observations, info = self._env.reset(seed=seed)
        if not isinstance(info, Mapping):
            raise InputError("The vector env's info must be a dict. Leave out DictInfoToList.")
        self._running = self._all_valid
        self._find_mask_source(info, self._has_mask_method())
        self.observations = self.observation_codec.flatten_batch(observations)
        self.masks = self._read_masks(observations, info)

    def _step(self, actions: ndarray) -> tuple[Step, dict[int, bool | None]]:
        observations, rewards, terminated, truncated, info = self._env.step(actions)
        valid, self._running = self._running, self._all_valid
        rewards, terminated = np.array(rewards, np.float64), np.array(terminated, bool)
        ended = np.array(truncated, bool)
        if not rewards.shape == terminated.shape == ended.shape == valid.shape:
            rewards, terminated, ended = map(self._one_for_each_env, (rewards, terminated, ended))
        has_ending = kernels().settle(rewards, terminated, ended, valid)
        self.observations = next_observations = self.observation_codec.flatten_batch(observations)
        if info or self.mask_source:
            self.masks = self._read_masks(observations, info)
            for key in SUCCESS_KEYS:
                if key in info:
                    self.succeeded |= _successes(info[key]) & valid & ~ended
        if self.infos:
            self.infos.add_batch(info, valid, ended)
        next_masks = self.masks
        step = Step(rewards, terminated, ended, next_observations, next_masks, valid, [])
        if not has_ending:
            return step, {}
        finished = ended.nonzero()[0].tolist()
        successes: dict[int, bool | None] = dict.fromkeys(finished)
        if info:
            successes = {index: _success(info.get("final_info", info), index) for index in finished}
        if self._mode is AutoresetMode.NEXT_STEP:
            self._running = ~ended
            if self.mask_source:  # Any action will do, and a final state may allow none.
                self.masks = self.masks | ended[:, None]
        elif self._mode is AutoresetMode.SAME_STEP:
            self.observations, self.masks = next_observations.copy(), next_masks.copy()
            for index in finished:
                next_observations[index] = self.observation_codec.flatten(info["final_obs"][index])
                next_masks[index] = self._final_mask(info, index)
        else:
            observations, info = self._env.reset(options={"reset_mask": ended.copy()})
            restarted = ended[:, None]
            fresh = self.observation_codec.flatten_batch(observations)
            self.observations = np.where(restarted, fresh, self.observations)
            self.masks = np.where(restarted, self._read_masks(observations, info), self.masks)
        return step, successes

    def _can_fill_unchecked(self) -> bool:
        return self._mode is AutoresetMode.NEXT_STEP and type(self)._step is VectorEnvs._step

    def _fill_unchecked(self, trace: Trace, act: Act) -> Successes:
        step, to_env, shape = self._env.step, self.action_codec.to_env, self.observations.shape
        is_vector = self.observation_codec.is_vector
        taken, successes = 0, {}
        try:
            for t in range(len(trace.rewards)):
                rows, rewards, terminated, truncated, info = step(to_env(act(t)))
                if not (is_vector and type(rows) is ndarray and rows.shape == shape):
                    rows = self.observation_codec.flatten_batch(rows)
                    if len(rows) != self.count:
                        raise ValueError(ONE_FOR_EACH_ENV)
                trace.observations[t + 1] = rows
                try:
                    trace.rewards[t], trace.terminated[t], trace.ended[t] = rewards, terminated, truncated
                except ValueError:
                    for values in rewards, terminated, truncated:
                        self._one_for_each_env(np.asarray(values))
                    raise
                if info:
                    self._refuse_stray_mask(info)
                    for index in (trace.terminated[t] | trace.ended[t]).nonzero()[0].tolist():
                        successes[t, index] = _success(info, index)
                taken += 1
        finally:  # After an error, the steps before it still count.
            self.observations, self._running = trace.observations[taken].copy(), self._running.copy()
            kernels().settle_steps(
                trace.rewards[:taken], trace.terminated, trace.ended, trace.valid, self._running
            )
        trace.final_observations[trace.ended] = trace.observations[1:][trace.ended]
        return successes

    def _one_for_each_env(self, values: ndarray) -> ndarray:
        """One value may stand for all, as in `truncated = False`."""
        if values.shape not in ((), (1,), (self.count,)):
            raise InputError(
                f"The vector env's rewards, terminated and truncated must have the shape [{self.count}], "
                f"not {list(values.shape)}."
            )
        return np.full(self.count, values)

    def _final_mask(self, info: Mapping[str, Any], index: int) -> ndarray | bool:
        """After a same-step reset, a mask method can no longer be asked about the final state."""
        if self.mask_source == "observation":
            return self._choices.flatten_mask(info["final_obs"][index][MASK_KEY])
        if self.mask_source == "info":
            return self._read_masks(None, info.get("final_info", {}))[index]
        return True

    def _has_mask_method(self) -> bool:
        inner = self._env.unwrapped
        if isinstance(inner, SyncVectorEnv | AsyncVectorEnv):
            return all(inner.call("has_wrapper_attr", MASK_METHOD))
        return hasattr(inner, MASK_METHOD)

    def _read_masks(self, observations: Any, info: Mapping[str, Any]) -> ndarray:
        if self.mask_source is None:
            self._refuse_stray_mask(info)
            return self.masks
        if self.mask_source == "observation":
            return self._choices.flatten_masks(observations[MASK_KEY])
        if self.mask_source == "method":
            inner = self._env.unwrapped
            has_parts = isinstance(inner, SyncVectorEnv | AsyncVectorEnv)
            masks = list(inner.call(MASK_METHOD)) if has_parts else getattr(inner, MASK_METHOD)()  # type: ignore[attr-defined]
            return self._choices.flatten_masks(masks)
        masks = np.zeros((self.count, self._choices.outputs), bool)
        if MASK_KEY in info:
            given = np.asarray(info.get(f"_{MASK_KEY}", self._all_valid))
            batch = info[MASK_KEY]
            if isinstance(batch, Mapping):
                masks[given] = self._choices.flatten_masks(list(compress(unbatched(batch), given)))
            else:
                masks[given] = self._choices.flatten_masks(np.asarray(batch)[given])
        return masks


def _success(info: Mapping[str, Any], index: int) -> bool | None:
    for key in SUCCESS_KEYS:
        if key in info and (f"_{key}" not in info or info[f"_{key}"][index]):
            return is_success(_entry(info[key], index))
    return None


def _successes(flags: Any) -> ndarray:
    if isinstance(flags, ndarray) and flags.dtype == bool and flags.ndim == 1:
        return flags
    count = len(next(iter(flags.values()))) if isinstance(flags, Mapping) else len(flags)
    return np.array([is_success(_entry(flags, index)) for index in range(count)])


def _entry(flags: Any, index: int) -> Any:
    """A vector env batches a dict of flags key by key, and marks who gave each under `_key`."""
    if isinstance(flags, Mapping):
        return [_entry(part, index) for key, part in flags.items() if not str(key).startswith("_")]
    return flags[index]


class _CopyFinalObservation(gymnasium.Wrapper):
    """`SyncVectorEnv` does not copy the final observation, so a reset that reuses the array erases it."""

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        final = copy.deepcopy(observation) if terminated or truncated else observation
        return final, reward, terminated, truncated, info
