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
from corral.control.spaces.actions import action_codec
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
    agents: tuple[str, ...] = ()
    """The names of a team's agents, whose spaces are Tuples with a part for each. By default agent_N."""
    state: ndarray
    """The state that `reset` and `step` work on, for `render` and for debugging."""

    @abstractmethod
    def start(self, state: ndarray, rng: Any) -> None:
        """Fill in the first state of an episode. `state` comes as zeros."""

    @abstractmethod
    def advance(self, state: ndarray, action: Any, rng: Any) -> tuple[Any, bool]:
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

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        if seed is not None or not hasattr(self, "_corral_rng"):
            check_declarations(self)
            self._corral_rng = Generator(np.array([first_counter(self.np_random)], np.uint64))
        self.state, self._corral_steps = np.zeros(self.state_size), 0
        returned = self.start(self.state, self._corral_rng)
        if returned is not None:
            raise InputError(f"{_name(self)}.start must fill in `state` in place, and return nothing.")
        return _observation(self), _info(self)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        if not hasattr(self, "_corral_rng"):
            raise gymnasium.error.ResetNeeded("Call reset() before step().")
        given = as_given(self, action)
        returned = self.advance(self.state, given if given.ndim else given.item(), self._corral_rng)
        agents = len(agent_spaces(self.action_space))
        shapes = (agents,) if is_team(self) else (), ()
        if not (
            isinstance(returned, tuple) and len(returned) == 2 and all(map(_has_shape, returned, shapes))
        ):
            reward = f"a tuple or array of {agents} numbers" if is_team(self) else "a number"
            raise InputError(
                f"{_name(self)}.advance must return (reward, terminated), {reward} and a bool, "
                f"not {returned!r}."
            )
        self._corral_steps += 1
        truncated = self.max_episode_steps is not None and self._corral_steps >= self.max_episode_steps
        rewards = np.array(returned[0], float).tolist()
        return _observation(self), rewards, bool(returned[1]), bool(truncated), _info(self)


def _has_shape(value: Any, shape: tuple[int, ...]) -> bool:
    if not shape:
        return np.isscalar(value)
    return isinstance(value, tuple | list | ndarray) and np.shape(value) == shape


def is_team(env: CompiledEnv) -> bool:
    return isinstance(env.action_space, spaces.Tuple)


def agent_spaces(space: spaces.Space) -> list[spaces.Space]:
    """One for each agent."""
    return list(space) if isinstance(space, spaces.Tuple) else [space]


def joined_dtype(space: spaces.Space) -> np.dtype:
    """How the env's own methods hold a member of the space, with a team's parts in one flat array."""
    base = np.result_type(*(part.dtype for part in agent_spaces(space)))
    if isinstance(space, spaces.Tuple):
        return np.dtype((base, (sum(math.prod(part.shape or ()) for part in space),)))
    return np.dtype((base, space.shape or ()))


def action_dtype(env: CompiledEnv) -> type:
    """Always 64 bits, since NumPy and Numba round a product of float32 and a plain float differently."""
    return (
        np.float64
        if any(isinstance(part, spaces.Box) for part in agent_spaces(env.action_space))
        else np.int64
    )


def as_given(env: CompiledEnv, action: Any) -> ndarray:
    """An action as `advance` gets it."""
    numbers = np.concatenate(list(map(np.ravel, action))) if is_team(env) else action
    return np.array(numbers, action_dtype(env)).reshape(joined_dtype(env.action_space).shape)


def has_mask(env: CompiledEnv) -> bool:
    return getattr(env.mask, "__func__", None) is not CompiledEnv.mask


def check_declarations(env: CompiledEnv) -> None:
    name = _name(env)
    for key in ("observation_space", "action_space", "state_size"):
        if not hasattr(env, key):
            raise InputError(f"{name} must set {key}, on the class or in __init__.")
    observed, acted = agent_spaces(env.observation_space), agent_spaces(env.action_space)
    if is_team(env) != isinstance(env.observation_space, spaces.Tuple) or len(observed) != len(acted):
        raise InputError(f"For a team, both of {name}'s spaces must be Tuples, with a part for each agent.")
    if env.agents and not (is_team(env) and len(set(env.agents)) == len(env.agents) == len(acted)):
        raise InputError(f"{name}.agents must have another name for each part of its Tuple of actions.")
    if odd := [space for space in observed if not isinstance(space, spaces.Box)]:
        raise InputError(
            f"{name}.observation_space must be a Box, not {odd[0]}. Observe a category as a 1 among zeros."
        )
    if any(isinstance(space, spaces.Dict | spaces.Tuple) for space in acted):
        raise InputError(
            f"An agent of {name} cannot have a Dict or Tuple of actions. Use a Box or MultiDiscrete."
        )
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


def _observation(env: CompiledEnv) -> Any:
    parts = agent_spaces(env.observation_space)
    edges = np.cumsum([spaces.flatdim(part) for part in parts])
    numbers = np.split(_numbers(env, "observe", edges[-1], "observation_space"), edges[:-1])
    observed = [
        own.astype(part.dtype).reshape(part.shape or ()) for own, part in zip(numbers, parts, strict=True)
    ]
    return tuple(observed) if is_team(env) else observed[0]


def _info(env: CompiledEnv) -> dict[str, Any]:
    numbers = _numbers(env, "info", len(env.info_keys), "info_keys")
    info: dict[str, Any] = dict(zip(env.info_keys, numbers.astype(float).tolist(), strict=True))
    if has_mask(env):
        mask = _numbers(env, "mask")
        is_flags = mask.dtype == bool or ((mask == 0) | (mask == 1)).all()
        info[MASK_KEY] = mask.astype(np.int8) if is_flags else mask  # Anything else is refused later.
        if is_team(env):
            edges = np.cumsum([sum(action_codec(part).sizes) for part in agent_spaces(env.action_space)])
            info[MASK_KEY] = tuple(np.split(info[MASK_KEY], edges[:-1]))
    return info
