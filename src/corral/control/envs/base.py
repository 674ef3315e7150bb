"""What a batch of envs looks like to an algorithm, whatever steps it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces
from numpy import ndarray

from corral.control.spaces.actions import DiscreteActions, action_codec
from corral.control.spaces.observations import ObservationCodec
from corral.core.errors import CorralError, Diverged, InputError
from corral.core.log import log, warn_once

MASK_KEY = "action_mask"
MASK_METHOD = "action_masks"
STACK_ATTRIBUTE = "stack_size"  # Of Gymnasium's FrameStackObservation.
SUCCESS_KEYS = ("is_success", "success")
STRAY_MASK = (
    f"The env gives info['{MASK_KEY}'] from step() but not from reset(). Give it from both, "
    "or set env.action_masks=false."
)


class Episode(NamedTuple):
    env: int
    reward: float
    length: int
    success: bool | None
    """At its last step, or None if the env did not say."""
    shares: Mapping[str, float] = {}
    """Each agent's part of the reward, if there are several."""
    success_once: bool = False


class Step(NamedTuple):
    """A transition for each env, in memory that no env will touch again."""

    rewards: ndarray
    terminated: ndarray
    ended: ndarray
    """Terminated, or cut off by a time limit."""
    next_observations: ndarray
    """What the action led to, before any reset."""
    next_masks: ndarray
    valid: ndarray
    """False where the env only reset and ignored its action. Such a row is no transition."""
    episodes: list[Episode]
    """Those that ended with this step."""


class EnvBatch(ABC):
    """Envs that reset themselves. `observations` and `masks` are always what to act on next, a row each."""

    count: int
    observations: ndarray
    masks: ndarray

    @abstractmethod
    def reset(self, seed: int) -> None: ...

    @abstractmethod
    def step(self, actions: Any) -> Step:
        """Step with actions in the env's own space."""

    def no_step(self) -> Step:
        """A step in which nothing happened."""
        terminated, ended, valid = np.zeros((3, self.count), bool)
        return Step(np.zeros(self.count), terminated, ended, self.observations, self.masks, valid, [])

    @abstractmethod
    def close(self) -> None: ...


class LocalEnvs(EnvBatch):
    @abstractmethod
    def episode_so_far(self, env: int, success: bool | None) -> Episode: ...

    @abstractmethod
    def first_env(self) -> Any:
        """The first env itself, or the vector env that holds them all."""

    def prepare_to_evaluate(self) -> None:
        """Some simulators are judged on episodes that play on after success."""


class Envs(LocalEnvs):
    """Envs of one agent."""

    frame_stack = 1
    """How many successive frames the env is known to put in each image."""
    bootstraps_on_success = False
    advice: str | None = None

    def __init__(self, count: int, observation_space: Space, action_space: Space, obey_masks: bool) -> None:
        self.count = count
        self.is_open = True
        self.observation_codec = ObservationCodec(observation_space)
        self.action_codec = action_codec(action_space)
        self.observations = self.observation_codec.zeros(count)
        self.masks = np.ones((count, 0), bool)
        """[count, outputs], or [count, 0] for an env without masks."""
        self.mask_source: str | None = None
        """`observation`, `info` or `method`, known after the first reset."""
        self.returns = np.zeros(count)
        self.lengths = np.zeros(count, np.int64)
        self.succeeded = np.zeros(count, bool)
        self._may_mask = obey_masks and isinstance(self.action_codec, DiscreteActions)
        self._all_valid = np.ones(count, bool)

    def reset(self, seed: int) -> None:
        self.returns[:], self.lengths[:], self.succeeded[:] = 0, 0, False
        self._reset(seed)
        self._check_next_inputs()

    def step(self, actions: ndarray) -> Step:
        step, successes = self._step(actions)
        check_finite(step.rewards, "reward", self.lengths)
        if step.next_observations is not self.observations:
            check_finite(self.observation_codec.floats(step.next_observations), "observation", self.lengths)
        self._check_next_inputs()
        self.returns += step.rewards
        self.lengths += step.valid
        for env, success in successes.items():
            step.episodes.append(self.episode_so_far(env, success))
            self.returns[env], self.lengths[env], self.succeeded[env] = 0, 0, False
            if success and self.bootstraps_on_success:
                step.terminated[env] = False
        return step

    def prepare_to_evaluate(self) -> None:
        self.bootstraps_on_success = False  # Recorded logs must show an ending as one.

    def episode_so_far(self, env: int, success: bool | None) -> Episode:
        ever = bool(success or self.succeeded[env])
        return Episode(env, float(self.returns[env]), int(self.lengths[env]), success, success_once=ever)

    def describe(self, asked_for: int) -> None:
        if self.count != asked_for:
            log.info(
                f"The factory's vector env has a size of its own, {self.count}, in place of env.num_envs"
            )
        if self.advice:
            warn_once(self.advice)
        if self.mask_source:
            log.info(f"Obeying the action masks from the env's {self.mask_source}")
        for image in self.observation_codec.images:
            log.info(
                f"Reading an image: height {image.height}, width {image.width}, channels {image.channels}"
            )

    def close(self) -> None:
        self.is_open = False
        self._close()

    @abstractmethod
    def _close(self) -> None: ...

    @abstractmethod
    def _reset(self, seed: int) -> None: ...

    @abstractmethod
    def _step(self, actions: ndarray) -> tuple[Step, dict[int, bool | None]]:
        """The step without its episodes, and for each env whose episode ended, whether it succeeded."""

    @property
    def _choices(self) -> DiscreteActions:
        assert isinstance(self.action_codec, DiscreteActions)
        return self.action_codec

    def _find_mask_source(self, reset_info: Mapping[str, Any], has_method: bool) -> None:
        space = self.observation_codec.space
        found = {
            "observation": isinstance(space, spaces.Dict) and MASK_KEY in space.spaces,
            "info": MASK_KEY in reset_info,
            "method": has_method,
        }
        self.mask_source = next((source for source in found if found[source] and self._may_mask), None)

    def _refuse_stray_mask(self, info: Mapping[str, Any]) -> None:
        if self._may_mask and self.mask_source is None and MASK_KEY in info:
            raise InputError(STRAY_MASK)

    def _check_next_inputs(self) -> None:
        check_finite(self.observation_codec.floats(self.observations), "observation", self.lengths)
        if self.mask_source and not (legal := self._choices.has_legal_action(self.masks)).all():
            raise CorralError(
                f"Env {legal.argmin()} allows no action: its action mask is missing or all zero, "
                "though its episode has not ended."
            )


def check_finite(values: ndarray, name: str, lengths: ndarray) -> None:
    if np.count_nonzero(np.isfinite(values)) < values.size:
        where = tuple(np.argwhere(~np.isfinite(values))[0])
        entry = f" (entry {where[1]})" if len(where) > 1 else ""
        raise Diverged(
            f"Env {where[0]} returned {values[where]} in its {name}{entry}, "
            f"{lengths[where[0]]} steps into an episode. It must return finite numbers."
        )
