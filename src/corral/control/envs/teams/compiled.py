"""A team's compiled envs, with the rows that `TeamEnvs` would give."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from numpy import ndarray

from corral.control.config.base import InfoConfig
from corral.control.envs.base import AgentSpec, Episode, LocalEnvs, Step
from corral.control.envs.teams.adapters import names_in
from corral.control.envs.teams.spec import TeamSpec
from corral.control.spaces.actions import action_codec
from corral.control.spaces.observations import ObservationCodec
from corral.core.protocols import State

if TYPE_CHECKING:
    from corral.control.envs.compiled.batch import CompiledEnvs


class CompiledTeams(LocalEnvs):
    """`joint` steps each team as one agent, whose observation, mask and action are the agents' joined."""

    def __init__(self, joint: "CompiledEnvs") -> None:
        self._joint, self.count = joint, joint.count
        env = joint.first_env()
        assert isinstance(env.observation_space, spaces.Tuple) and isinstance(env.action_space, spaces.Tuple)
        pairs = zip(names_in(env), env.observation_space, env.action_space, strict=True)
        agents = {
            name: AgentSpec(ObservationCodec(seen), action_codec(actions), joint.mask_source)
            for name, seen, actions in pairs
        }
        self.spec = TeamSpec(agents, None)
        self._returns = np.zeros((self.count, len(agents)))

    def reset(self, seed: int) -> None:
        self._joint.reset(seed)
        self._returns[:] = 0
        self._look()

    def step(self, actions: ndarray) -> Step:
        step, rewards = self._joint.step_rows(actions), self._joint.shares()
        self._returns += rewards
        names, ended = self.spec.agent_names, step.ended
        episodes = [
            episode._replace(shares=dict(zip(names, shares, strict=True)))
            for episode, shares in zip(step.episodes, self._returns[ended].tolist(), strict=True)
        ]
        self._returns[ended] = 0
        self._look()
        legal = step.next_masks
        if episodes and legal.size and (choices := self._joint.action_codec.choices):
            legal = legal | ~choices.has_legal_action(legal)[:, None]  # A team's masks are never empty.
        masks = self._masks(~ended, ended & ~step.terminated, legal)
        observations = np.where(step.terminated[:, None], np.float32(0), step.next_observations).view(
            np.uint8
        )
        terminated = step.terminated[:, None].repeat(len(names), axis=1)
        return Step(rewards, terminated, ended, observations, masks, step.valid, episodes)

    def no_step(self) -> Step:
        rewards = np.zeros_like(self._returns)
        return super().no_step()._replace(rewards=rewards, terminated=rewards.astype(bool))

    def _look(self) -> None:
        everybody = np.ones(self.count, bool)
        self.observations = self._joint.observations.view(np.uint8)
        self.masks = self._masks(everybody, ~everybody, self._joint.masks)

    def _masks(self, present: ndarray, truncated: ndarray, legal: ndarray) -> ndarray:
        flags = np.stack([present, truncated], axis=1).repeat(len(self.spec.agents), axis=1)
        return np.concatenate([flags, legal], axis=1)

    def state_dict(self) -> State:
        state = self._joint.state_dict()
        return state | {"agent_returns": self._returns.copy()} if state else {}

    def restore(self, state: State) -> bool:
        if not self._joint.restore(state):
            return False
        self._returns[:] = state["agent_returns"]
        self._look()
        return True

    def track(self, wanted: Sequence[InfoConfig]) -> None:
        self._joint.track(wanted)

    def episode_so_far(self, env: int, success: bool | None) -> Episode:
        shares = dict(zip(self.spec.agent_names, self._returns[env].tolist(), strict=True))
        return self._joint.episode_so_far(env, success)._replace(shares=shares)

    def first_env(self) -> Any:
        return self._joint.first_env()

    def describe(self, asked_for: int) -> None:
        self._joint.describe(asked_for)
        self.spec.describe()

    def close(self) -> None:
        self._joint.close()

    def _call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return self._joint.call(name, *args, **kwargs)

    def _set_attr(self, name: str, value: Any) -> None:
        self._joint.set_attr(name, value)
