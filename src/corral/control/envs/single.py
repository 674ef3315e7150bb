"""The bookkeeping that envs of one agent share: returns, masks, and checks on what they give."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces
from numpy import ndarray

from corral.control.envs.base import AgentSpec, Episode, LocalEnvs, Step
from corral.control.envs.conventions import MASK_KEY, STRAY_MASK, check_finite
from corral.control.spaces.actions import BoxActions, DiscreteActions, action_codec
from corral.control.spaces.observations import ObservationCodec
from corral.core.errors import CorralError, InputError
from corral.core.log import log, warn_once

Act = Callable[[int], ndarray]
"""From the number of a step in a trace, to a row of floats for each env's action."""
Successes = dict[tuple[int, int], bool | None]
"""Of the episodes that ended in a trace, by their step and env."""


@cache
def kernels() -> Any:
    """Imported late, so that a dry run need not wait for Numba."""
    from corral.control.envs import kernels

    return kernels


class Trace(NamedTuple):
    """Successive steps of all the envs, as contiguous arrays of [time, envs, ...]. See `Step`."""

    observations: ndarray
    """What to act on at each step, and after the last."""
    masks: ndarray
    rewards: ndarray
    terminated: ndarray
    ended: ndarray
    valid: ndarray
    final_observations: ndarray
    """What the action led to where an episode `ended`, and otherwise 0."""


class _CompiledBoxActions(BoxActions):
    """Gives the same actions through a kernel. A saved policy has the plain codec, which needs no Numba."""

    def __init__(self, space: spaces.Box) -> None:
        super().__init__(space)
        self._ranges = np.array([self.center, self.scale, self.low, self.high])

    def to_env(self, rows: ndarray) -> ndarray:
        if rows.dtype != np.float32 or rows.shape[1:] != (self.width,):
            return super().to_env(rows)
        actions = np.empty(rows.shape, np.float32)
        kernels().scale_and_clip(rows, self._ranges, actions)
        return actions if len(self.shape) == 1 else actions.reshape(-1, *self.shape)


class SingleAgentEnvs(LocalEnvs):
    """A subclass only resets and steps its own kind of env."""

    device: Any = None
    frame_stack = 1
    """How many successive frames the env is known to put in each image."""
    bootstraps_on_success = False

    def __init__(self, count: int, observation_space: Space, action_space: Space, obey_masks: bool) -> None:
        self.count = count
        self.is_open = True
        self.observation_codec = ObservationCodec(observation_space)
        self.action_codec = action_codec(action_space)
        if isinstance(action_space, spaces.Box) and action_space.dtype == np.float32:
            self.action_codec = _CompiledBoxActions(action_space)
        self.observations = self.observation_codec.zeros(count)
        self.masks = np.ones((count, 0), bool)
        """[count, outputs], or [count, 0] for an env without masks."""
        self.mask_source: str | None = None
        """`observation`, `info` or `method`, known after the first reset."""
        self.returns = np.zeros(count)
        self.lengths = np.zeros(count, np.int64)
        self.succeeded = np.zeros(count, bool)
        self._may_mask = obey_masks and bool(self.action_codec.choices)
        self._all_valid = np.ones(count, bool)

    def reset(self, seed: int) -> None:
        self.returns[:], self.lengths[:], self.succeeded[:] = 0, 0, False
        if self.infos:
            self.infos.clear(range(self.count))
        self._reset(seed)
        self._check_next_inputs()
        codecs = self.observation_codec, self.action_codec
        self.spec = AgentSpec(*codecs, self.mask_source, self.frame_stack, self.device)

    def step(self, actions: Any) -> Step:
        # The env may edit its action, or keep it.
        step, successes = self._step(actions.copy() if type(actions) is ndarray else deepcopy(actions))
        following, current = step.next_observations, self.observations
        if self.observation_codec.has_pixels:
            following, current = map(self.observation_codec.floats, (following, current))
        if not kernels().add_if_finite(
            step.rewards, step.valid, following, current, self.returns, self.lengths
        ):
            self._raise_not_finite(step.rewards, following, current)
        if self.mask_source:
            self._check_masks()
        for env, success in successes.items():
            step.episodes.append(self.episode_so_far(env, success))
            self.returns[env], self.lengths[env], self.succeeded[env] = 0, 0, False
            if success and self.bootstraps_on_success:
                step.terminated[env] = False
        if self.infos:
            self.infos.clear(successes)
        return step

    def new_trace(self, steps: int) -> Trace:
        """A blank trace, to be filled once."""
        first = self.observations
        return Trace(
            observations=np.zeros((steps + 1, *first.shape), first.dtype),
            masks=np.zeros((steps, *self.masks.shape), bool),
            rewards=np.zeros((steps, self.count)),
            terminated=np.zeros((steps, self.count), bool),
            ended=np.zeros((steps, self.count), bool),
            valid=np.zeros((steps, self.count), bool),
            final_observations=np.zeros((steps, *first.shape), first.dtype),
        )

    def fill(self, trace: Trace, act: Act) -> list[Episode]:
        """Take the steps of a blank trace, and return the episodes that ended, perhaps not `success_once`.

        `act(t)` may read only the observations and masks of step `t`: all else may be settled at the end.
        """
        needs_each_step = self.mask_source or self.bootstraps_on_success or self.observation_codec.has_pixels
        if needs_each_step or self.infos or not self._can_fill_unchecked():
            return self.fill_stepwise(trace, act)
        trace.observations[0] = self.observations
        try:
            successes = self._fill_unchecked(trace, act)
        except Exception:
            self._episodes_of(trace, {})  # A NaN from an env may since have broken the policy, or the env.
            raise
        return self._episodes_of(trace, successes)

    def fill_stepwise(self, trace: Trace, act: Act) -> list[Episode]:
        """As `fill`, but `act(t)` may also read all of the steps before `t`."""
        episodes = []
        for t in range(len(trace.rewards)):
            trace.observations[t], trace.masks[t] = self.observations, self.masks
            step = self.step(self.action_codec.to_env(act(t)))
            trace.rewards[t], trace.valid[t] = step.rewards, step.valid
            trace.terminated[t], trace.ended[t] = step.terminated, step.ended
            for episode in step.episodes:
                trace.final_observations[t, episode.env] = step.next_observations[episode.env]
            episodes += step.episodes
        trace.observations[-1] = self.observations
        return episodes

    def prepare_to_evaluate(self) -> None:
        self.bootstraps_on_success = False  # Recorded logs must show an ending as one.

    def episode_so_far(self, env: int, success: bool | None) -> Episode:
        ever = bool(success or self.succeeded[env])
        info = self.infos.so_far(env) if self.infos else {}
        return Episode(env, self.returns.item(env), self.lengths.item(env), success, {}, ever, info)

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

    def _can_fill_unchecked(self) -> bool:
        return False

    def _fill_unchecked(self, trace: Trace, act: Act) -> Successes:
        """Fill all but the first observations, for envs without masks. Count no returns or lengths."""
        raise NotImplementedError

    def _episodes_of(self, trace: Trace, successes: Successes) -> list[Episode]:
        """Check a trace, and add it to the returns and lengths."""
        times, indices = trace.ended.nonzero()
        returns, lengths = np.zeros(len(indices)), np.zeros(len(indices), np.int64)
        steps = trace.rewards, trace.valid, trace.ended, trace.final_observations, trace.observations
        t = kernels().add_while_finite(*steps, self.returns, self.lengths, returns, lengths)
        if t < len(trace.rewards):
            self._raise_not_finite(trace.rewards[t], trace.final_observations[t], trace.observations[t + 1])
        episodes = zip(times.tolist(), indices.tolist(), returns.tolist(), lengths.tolist(), strict=True)
        return [Episode(env, reward, length, successes.get((t, env))) for t, env, reward, length in episodes]

    def _raise_not_finite(self, rewards: ndarray, following: ndarray, current: ndarray) -> None:
        check_finite(rewards, "reward", self.lengths)
        check_finite(following, "observation", self.lengths)
        check_finite(current, "observation", self.lengths)

    @property
    def _choices(self) -> DiscreteActions:
        assert self.action_codec.choices
        return self.action_codec.choices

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
        if self.mask_source:
            self._check_masks()

    def _check_masks(self) -> None:
        legal = self._choices.has_legal_action(self.masks)
        if np.count_nonzero(legal) < len(legal):
            raise CorralError(
                f"Env {legal.argmin()} allows no action: its action mask is missing or all zero, "
                "though its episode has not ended."
            )
