"""The bookkeeping that envs of one agent share: returns, masks, and checks on what they give."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy import ndarray

from corral.control.envs.base import AgentSpec, Episode, LocalEnvs, Step
from corral.control.envs.conventions import MASK_KEY, STRAY_MASK, check_finite
from corral.control.spaces.actions import DiscreteActions, action_codec
from corral.control.spaces.observations import ObservationCodec
from corral.core.errors import CorralError, InputError
from corral.core.log import log, warn_once


class SingleAgentEnvs(LocalEnvs):
    """A subclass only resets and steps its own kind of env."""

    device: Any = None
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
        codecs = self.observation_codec, self.action_codec
        self.spec = AgentSpec(*codecs, self.mask_source, self.frame_stack, self.device)

    def step(self, actions: ndarray) -> Step:
        step, successes = self._step(actions.copy())  # The env may edit its action, or keep it.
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
            shape = f"height {image.height}, width {image.width}, channels {image.channels}"
            log.info(f"Reading an image: {shape}")

    def close(self) -> None:
        if self.is_open:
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
