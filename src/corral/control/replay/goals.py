"""A goal env's own rewards and endings, for goals that rows of observations hold."""

from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy import ndarray

from corral.control.config.off_policy import OffPolicyConfig
from corral.control.envs.base import AgentSpec, Envs
from corral.control.envs.make import one_python_env
from corral.control.spaces import log_values
from corral.control.spaces.observations import ObservationCodec
from corral.core.errors import InputError, describe

_KEYS = ("achieved_goal", "desired_goal")


class GoalEnv:
    """Its functions are called on an env of its own, which is never stepped, so workers are no obstacle."""

    def __init__(self, envs: Envs, config: OffPolicyConfig) -> None:
        self._spans = _goal_spans(envs.spec)
        self._codec = envs.spec.observation_codec
        self._goal_codec = ObservationCodec(self._codec.space["desired_goal"])
        with ExitStack() as on_failure:
            self._envs = one_python_env(config)
            on_failure.enter_context(closing(self._envs))
            env, self._space = self._envs.first_env(), deepcopy(self._goal_codec.space)
            if not (compute_reward := _method(env, "compute_reward")):
                raise InputError(
                    "replay.hindsight needs compute_reward(achieved_goal, desired_goal, info) on the env, "
                    "or, if you give a vector env, on that."
                )
            self._reward = self._for_batches(compute_reward)
            compute_terminated = _method(env, "compute_terminated")
            self.knows_endings = compute_terminated is not None
            self._terminated = compute_terminated and self._for_batches(compute_terminated)
            on_failure.pop_all()

    def achieved(self, rows: ndarray) -> ndarray:
        return self._codec.floats(rows)[:, self._spans[0]]

    def desired(self, rows: ndarray) -> ndarray:
        """A view of the rows."""
        return self._codec.floats(rows)[:, self._spans[1]]

    def rewards(self, achieved: ndarray, desired: ndarray) -> ndarray:
        return self._reward(achieved, desired)

    def has_arrived(self, achieved: ndarray, desired: ndarray, rewards: ndarray) -> ndarray:
        """By compute_terminated, or else by whether these goals' `rewards` are what the goal itself pays."""
        if self._terminated:
            return self._terminated(achieved, desired) != 0
        return rewards == self.rewards(desired, desired)

    def close(self) -> None:
        self._envs.close()

    def _for_batches(self, function: Callable[..., Any]) -> Callable[[ndarray, ndarray], ndarray]:
        """Many envs' functions take only one goal, and give a wrong number for several without failing."""

        def one_by_one(achieved: ndarray, desired: ndarray) -> ndarray:
            pairs = zip(self._as_goals(achieved), self._as_goals(desired), strict=True)
            try:
                results = np.array([function(*pair, {}) for pair in pairs], float)
            except Exception as error:
                raise InputError(
                    f"The env's {function.__name__} failed with {describe(error)}. replay.hindsight calls it "
                    "with two goals and an empty info."
                ) from error
            if results.size != len(achieved):
                raise InputError(
                    f"The env's {function.__name__} gives several numbers for one goal of the shape "
                    f"{self._space.shape}. replay.hindsight needs goals that no wrapper has stacked."
                )
            return results.ravel()

        def at_once(achieved: ndarray, desired: ndarray) -> ndarray:
            infos = np.array([{}] * len(achieved))
            return np.asarray(function(self._as_goals(achieved), self._as_goals(desired), infos), float)

        self._space.seed(0)
        goals = self._goal_codec.flatten_batch(
            [self._space.sample() for _ in range(self._goal_codec.size + 3)]
        )
        others = np.concatenate([goals[:2], goals[:1:-1]])  # Some are reached, and some are not.
        expected = one_by_one(goals, others)
        with suppress(Exception):
            if (found := at_once(goals, others)).shape == expected.shape and np.allclose(found, expected):
                return at_once
        return one_by_one

    def _as_goals(self, rows: ndarray) -> ndarray:
        space = self._space
        values = log_values.from_rows(self._goal_codec, rows) if self._goal_codec.categories else rows
        return values.reshape(len(rows), *space.shape or ()).astype(space.dtype)


def _method(env: Any, name: str) -> Any:
    try:
        return env.get_wrapper_attr(name) if hasattr(env, "get_wrapper_attr") else getattr(env, name)
    except AttributeError:
        return None


def _goal_spans(spec: Any) -> list[slice]:
    """Where a row holds the achieved goal and the desired one."""
    codec = spec.observation_codec if isinstance(spec, AgentSpec) else None
    if not (codec and isinstance(codec.space, spaces.Dict) and set(_KEYS) <= set(codec.space.keys())):
        raise InputError(
            "replay.hindsight needs one agent that observes a Dict with achieved_goal and desired_goal."
        )
    spans, start = {}, 0
    for path, space, image in codec.leaves:
        if isinstance(space, log_values.OF_NUMBERS) and not image:
            spans[path] = slice(start, start + spaces.flatdim(space))
        start += spaces.flatdim(space)
    achieved, desired = (codec.space[key] for key in _KEYS)
    is_alike = type(achieved) is type(desired) and spaces.flatdim(achieved) == spaces.flatdim(desired)
    if not (is_alike and all((key,) in spans for key in _KEYS)):
        raise InputError(
            f"replay.hindsight needs two goals of the same numbers, not {achieved} and {desired}."
        )
    return [spans[(key,)] for key in _KEYS]
