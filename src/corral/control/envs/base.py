"""What a batch of envs looks like to an algorithm, whatever steps it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy import ndarray

from corral.control.config.base import InfoConfig
from corral.control.envs import wrappers
from corral.control.envs.infos import InfoTotals
from corral.control.spaces.actions import ActionCodec, checked_actions
from corral.control.spaces.observations import ObservationCodec
from corral.core.protocols import Metrics, State
from corral.runtime.parts import Part
from corral.runtime.workers import Workers


class Episode(NamedTuple):
    env: int
    reward: float
    length: int
    success: bool | None
    """At its last step, or None if the env did not say."""
    shares: Mapping[str, float] = {}
    """Each agent's part of the reward, if there are several."""
    success_once: bool = False
    info: Mapping[str, float] = {}
    """Its figure for each key of `log.info`."""
    absent: tuple[str, ...] = ()
    """The agents that were never in it."""


class Step(NamedTuple):
    """A transition for each env, in memory that no env will touch again."""

    rewards: ndarray
    terminated: ndarray
    ended: ndarray
    """Terminated, or truncated by a time limit."""
    next_observations: ndarray
    """What the action led to, before any reset."""
    next_masks: ndarray
    valid: ndarray
    """False where the env only reset and ignored its action. Such a row is no transition."""
    episodes: list[Episode]
    """Those that ended with this step."""


class AgentSpec(NamedTuple):
    """What the rows of one agent hold, alone or in a team. `TeamSpec` has the same methods."""

    observation_codec: ObservationCodec
    action_codec: ActionCodec
    mask_source: str | None
    frame_stack: int = 1
    device: Any = None
    """The torch device of an env that gives tensors."""
    central_width: int = 0
    """How many numbers a central critic reads after the agent's own observation."""

    @property
    def agent_names(self) -> list[str]:
        """Those whose returns are reported beside the sum."""
        return []

    @property
    def action_width(self) -> int:
        return self.action_codec.width

    def to_env(self, rows: ndarray, masks: ndarray) -> ndarray:
        return self.action_codec.to_env(rows if self.action_codec.sizes else checked_actions(rows))

    def has_departure(self, step: Step) -> ndarray:
        """For each env, whether an agent left with this step. An n-step sum of rewards stops there."""
        return step.ended

    def never_empty(self, masks: ndarray) -> ndarray:
        """A final state may allow no action, and still count after a time limit. Then all are legal."""
        return masks | ~masks.any(axis=1, keepdims=True) if masks.size else masks


class Envs(Part, ABC):
    """Envs that reset themselves. `observations` and `masks` are always what to act on next, a row each."""

    spec: Any
    """An `AgentSpec` or a `TeamSpec`, known after the first reset."""
    count: int
    observations: ndarray
    masks: ndarray
    workers: Workers | None = None
    """Where the envs really run, if not here. What each worker holds has them as its `envs`."""

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """What each env's method `name` returns, or the value of its attribute. A batched env counts once."""
        if self.workers:
            return list(chain(*self.workers.map("envs._call", name, args, kwargs)))
        return self._call(name, args, kwargs)

    def set_attr(self, name: str, value: Any) -> None:
        """Set an attribute that each env, or one of its wrappers, already has."""
        if self.workers:
            self.workers.map_and_keep(name, "envs._set_attr", name, value)
        else:
            self._set_attr(name, value)

    def _members(self) -> Sequence[Any]:
        """The env objects in this process, in their wrappers."""
        return ()

    def _call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return [result for env in self._members() for result in wrappers.call(env, name, args, kwargs)]

    def _set_attr(self, name: str, value: Any) -> None:
        for env in self._members():
            wrappers.set_attr(env, name, value)

    @abstractmethod
    def reset(self, seed: int) -> None: ...

    @abstractmethod
    def step(self, actions: Any) -> Step:
        """Step with actions in the env's own space. The env gets a copy, which it may edit."""

    def no_step(self) -> Step:
        """A step in which nothing happened. It shows the shape and type of each field."""
        terminated, ended, valid = np.zeros((3, self.count), bool)
        return Step(np.zeros(self.count), terminated, ended, self.observations, self.masks, valid, [])

    def restore(self, state: State) -> bool:
        """Go on with the episodes that an algorithm's `state` holds. If False, nothing has changed."""
        return False

    def metrics(self) -> Metrics:
        return {}


class LocalEnvs(Envs):
    """Envs in this process, which can also be evaluated and rendered."""

    infos: InfoTotals | None = None
    advice: str | None = None
    """A warning for `describe` to give."""

    def track(self, wanted: Sequence[InfoConfig]) -> None:
        """Give episodes these numbers from `info`. Call it before the first step."""
        self.infos = InfoTotals(wanted, self.count) if wanted else None

    @abstractmethod
    def episode_so_far(self, env: int, success: bool | None) -> Episode: ...

    @abstractmethod
    def first_env(self) -> Any:
        """The first env itself, or the vector env that holds them all."""

    def prepare_to_evaluate(self) -> None:
        """Some simulators are judged on episodes that play on after success."""

    @abstractmethod
    def describe(self, asked_for: int) -> None:
        """Tell the user what was found out about the envs, of which `asked_for` were wanted."""


SomeEnvs = TypeVar("SomeEnvs", bound=LocalEnvs)
