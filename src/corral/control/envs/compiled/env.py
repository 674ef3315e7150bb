"""The class that users subclass, and how it runs as an ordinary Gymnasium env."""

import math
from abc import ABC, abstractmethod
from numbers import Integral
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy import ndarray

from corral.control.envs.compiled.generator import Generator, first_counter
from corral.control.envs.conventions import MASK_KEY
from corral.core.errors import InputError


class Unsuitable(Exception):
    """The envs are sound, but can only be stepped as Python. It holds the reason, as a clause."""


class CompiledEnv(gymnasium.Env, ABC):
    """An env over an explicit array of state, which Corral compiles. docs/compiled.md describes it.

    Set `observation_space`, `action_space` and `state_size`, on the class or in `__init__`.
    """

    state_size: int
    """How many floats hold all that changes during an episode."""
    max_episode_steps: int | None = None
    """The time limit."""
    info_keys: tuple[str, ...] = ()
    """The names of the numbers that `info` gives."""
    state: ndarray
    """The state that `reset` and `step` work on, for `render` and for debugging."""

    @abstractmethod
    def start(self, state: ndarray, rng: Any) -> None:
        """Fill in the first state of an episode. `state` comes as zeros."""

    @abstractmethod
    def advance(self, state: ndarray, action: Any, rng: Any) -> tuple[float, bool]:
        """Change `state` in place by one step. Return the reward, and whether the episode has terminated."""

    def observe(self, state: ndarray) -> Any:
        """The observation, as a tuple or an array. By default it is the whole state."""
        return state

    def mask(self, state: ndarray) -> Any:
        """A true for each legal option, as a tuple or an array. By default there is no mask."""
        return ()

    def info(self, state: ndarray) -> Any:
        """A number for each of `info_keys`."""
        return ()

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[ndarray, dict]:
        super().reset(seed=seed)
        if seed is not None or not hasattr(self, "_corral_rng"):
            check_declarations(self)
            self._corral_rng = Generator(np.array([first_counter(self.np_random)], np.uint64))
        self.state, self._corral_steps = np.zeros(self.state_size), 0
        returned = self.start(self.state, self._corral_rng)
        if returned is not None:
            raise InputError(f"{_name(self)}.start must fill in `state` in place, and return nothing.")
        return _observation(self), _info(self)

    def step(self, action: Any) -> tuple[ndarray, float, bool, bool, dict]:
        if not hasattr(self, "_corral_rng"):
            raise gymnasium.error.ResetNeeded("Call reset() before step().")
        given: ndarray = np.array(action, action_dtype(self)).reshape(self.action_space.shape or ())
        returned = self.advance(self.state, given if given.ndim else given.item(), self._corral_rng)
        if not (isinstance(returned, tuple) and len(returned) == 2 and all(map(np.isscalar, returned))):
            raise InputError(
                f"{_name(self)}.advance must return (reward, terminated), a number and a bool, "
                f"not {returned!r}."
            )
        self._corral_steps += 1
        truncated = self.max_episode_steps is not None and self._corral_steps >= self.max_episode_steps
        return _observation(self), float(returned[0]), bool(returned[1]), bool(truncated), _info(self)


def action_dtype(env: CompiledEnv) -> type:
    """Always 64 bits, since NumPy and Numba round a product of float32 and a plain float differently."""
    return np.float64 if isinstance(env.action_space, spaces.Box) else np.int64


def has_mask(env: CompiledEnv) -> bool:
    return getattr(env.mask, "__func__", None) is not CompiledEnv.mask


def check_declarations(env: CompiledEnv) -> None:
    name = _name(env)
    for key in ("observation_space", "action_space", "state_size"):
        if not hasattr(env, key):
            raise InputError(f"{name} must set {key}, on the class or in __init__.")
    if not isinstance(env.observation_space, spaces.Box):
        raise InputError(
            f"{name}.observation_space must be a Box, not {env.observation_space}. "
            "Observe a category as a 1 among zeros."
        )
    if isinstance(env.action_space, spaces.Dict | spaces.Tuple):
        raise InputError(f"{name}.action_space cannot be a Dict or Tuple. Use a Box or a MultiDiscrete.")
    for key in ("state_size",) if env.max_episode_steps is None else ("state_size", "max_episode_steps"):
        value = getattr(env, key)
        if not isinstance(value, Integral) or value < 1:
            raise InputError(f"{name}.{key} must be a whole number, at least 1 (got {value!r}).")
    keys = env.info_keys
    if not (isinstance(keys, tuple | list) and all(isinstance(key, str) for key in keys)) or MASK_KEY in keys:
        raise InputError(
            f"{name}.info_keys must be a tuple of names, such as ('success',), "
            f"without '{MASK_KEY}' (got {keys!r})."
        )


def stand_at(env: CompiledEnv, state: ndarray, counter: ndarray) -> None:
    """Let `step` and `reset` go on from a copy of a compiled env's state and generator."""
    env.state, env._corral_rng, env._corral_steps = state.copy(), Generator(counter.copy()), 0


def _name(env: CompiledEnv) -> str:
    return type(env).__name__


def _numbers(env: CompiledEnv, method: str, count: int | None = None, source: str = "") -> ndarray:
    returned = getattr(env, method)(env.state)
    try:
        numbers = np.array(returned)
    except ValueError:  # Parts of different lengths.
        numbers = np.array(None)
    if numbers.dtype.kind not in "biuf":
        raise InputError(f"{_name(env)}.{method} must return a tuple or array of numbers, not {returned!r}.")
    if count is not None and numbers.size != count:
        raise InputError(f"{_name(env)}.{method} returned {numbers.size} numbers, and {source} has {count}.")
    return numbers.ravel()


def _observation(env: CompiledEnv) -> ndarray:
    shape = env.observation_space.shape or ()
    numbers = _numbers(env, "observe", math.prod(shape), "observation_space")
    return numbers.astype(env.observation_space.dtype).reshape(shape)


def _info(env: CompiledEnv) -> dict[str, Any]:
    numbers = _numbers(env, "info", len(env.info_keys), "info_keys")
    info: dict[str, Any] = dict(zip(env.info_keys, numbers.astype(float).tolist(), strict=True))
    if has_mask(env):
        mask = _numbers(env, "mask")
        is_flags = mask.dtype == bool or ((mask == 0) | (mask == 1)).all()
        info[MASK_KEY] = mask.astype(np.int8) if is_flags else mask  # Anything else is refused later.
    return info
