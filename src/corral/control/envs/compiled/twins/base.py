"""What a twin has besides being a compiled env, and the check that it behaves as the real env does."""

from abc import abstractmethod
from copy import deepcopy
from typing import Any

import numpy as np
from numpy import ndarray

from corral.control.envs.compiled.env import CompiledEnv, as_given


class Twin(CompiledEnv):
    arguments: tuple[str, ...] = ()
    """Those of the real env that the twin understands. It takes their values from that env."""

    def __init__(self, real: Any) -> None:
        """`real` is the unwrapped env. Many twins may share it."""
        self.observation_space, self.action_space = real.observation_space, real.action_space

    @abstractmethod
    def scatter(self, state: ndarray, rng: np.random.Generator) -> None:
        """Fill in a random state, from a range so wide that some next steps end the episode."""

    @abstractmethod
    def impose(self, state: ndarray, real: Any) -> None:
        """Put the real env, which has just been reset, into that state."""


def difference(twin: Twin, real: Any, trials: int) -> str | None:
    """What differs in a first state or in a step from a random state, if anything does."""
    rng, space = np.random.default_rng(0), deepcopy(real.action_space)
    space.seed(0)
    for trial in range(trials):
        state = np.zeros(twin.state_size)
        twin.start(state, np.random.default_rng(trial))  # Twins draw in the real env's order.
        if not _is_close(twin.observe(state), real.reset(seed=trial)[0]):
            return "first state"
        twin.scatter(state, rng)
        twin.impose(state, real)
        action = space.sample()
        observation, reward, terminated, truncated, _ = real.step(action)
        own_reward, own_terminated = twin.advance(state, as_given(twin, action), None)
        if not _is_close(twin.observe(state), observation):
            return "observation"
        if not _is_close(own_reward, reward):
            return "reward"
        if own_terminated != terminated or truncated:
            return "ending"
    return None


def _is_close(own: Any, real: Any) -> bool:
    """To the rounding of float32, in which the real envs do some of their sums."""
    return np.shape(own) == np.shape(real) and bool(
        (np.abs(own - np.float64(real)) <= 1e-6 * (1 + np.abs(real))).all()
    )
