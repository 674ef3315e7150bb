"""Envs with PettingZoo's Parallel API, stepped one after another. A row holds a whole team."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy import ndarray

from corral.control.envs.base import AgentSpec, Episode, LocalEnvs, Step
from corral.control.envs.conventions import MASK_KEY, MASK_METHOD, STRAY_MASK, check_finite, success_in
from corral.control.envs.teams.adapters import Turns
from corral.control.envs.teams.spec import TeamSpec
from corral.control.spaces.actions import action_codec
from corral.control.spaces.observations import ObservationCodec
from corral.core.errors import CorralError, InputError, describe
from corral.core.log import warn_once


class TeamEnvs(LocalEnvs):
    """A step's `rewards` and `terminated` are [envs, agents]. An episode ends when no agent is left."""

    spec: TeamSpec

    def __init__(self, envs: Sequence[Any], obey_masks: bool, with_state: bool) -> None:
        self.count = len(envs)
        self._envs, self._obey_masks, self._with_state = list(envs), obey_masks, with_state
        self._index = {name: index for index, name in enumerate(envs[0].possible_agents)}
        self._returns = np.zeros((self.count, len(self._index)))
        self._lengths = np.zeros(self.count, np.int64)
        self._takes_turns = isinstance(envs[0], Turns)
        self._live: list[set[Any]] = [set() for _ in envs]
        self._seen: list[set[Any]] = [set() for _ in envs]
        self.latest: list[Mapping[Any, Any]] = [{} for _ in envs]
        """Each env's own observations, by agent."""

    def reset(self, seed: int) -> None:
        results = [env.reset(seed=seed + index) for index, env in enumerate(self._envs)]
        if not (isinstance(results[0], tuple) and len(results[0]) == 2):
            raise InputError("The env's reset() must return (observations, infos), as in PettingZoo.")
        self.spec = self._find_spec(results[0][1])
        self._returns[:], self._lengths[:] = 0, 0
        if self.infos:
            self.infos.clear(range(self.count))
        rows = _Rows(self.spec, self.count)
        for index, result in enumerate(results):
            self._observe(rows, index, *result)
        self._show(rows)

    def step(self, actions: ndarray) -> Step:
        step, following, starts = self.no_step(), _Rows(self.spec, self.count), {}
        by_env = self.spec.by_env(actions, self.masks)
        for index, (env, live) in enumerate(zip(self._envs, self._live, strict=True)):
            observations, rewards, terminations, truncations, infos = env.step(by_env[index])
            for name, reward in rewards.items():
                step.rewards[index, self._place(name)] = (
                    reward if type(reward) is float else np.asarray(reward).item()
                )
                if reward and name not in live:
                    warn_once(
                        "The env pays an agent for a step that it did not act in. That counts in its return, "
                        "but is not learned from: pay it while it is present, or keep it in env.agents."
                    )
            staying = {name for name in env.agents if not (terminations.get(name) or truncations.get(name))}
            leaving = live - staying
            timed_out = {name for name in leaving if truncations.get(name) and not terminations.get(name)}
            truncated = timed_out & observations.keys()
            for name in leaving - truncated:
                step.terminated[index, self._index[name]] = True
            self._observe(following, index, observations, infos, staying, truncated)
            self._returns[index] += step.rewards[index]
            self._lengths[index] += 1
            if self.infos:
                # With turns, an info stays from move to move. It counts as its agent's transition ends.
                counted = filter(env.has_ended_transition, infos) if self._takes_turns else infos
                self.infos.add(index, [infos[name] for name in counted if isinstance(infos[name], Mapping)])
            if not staying:
                step.ended[index] = True
                step.episodes.append(self.episode_so_far(index, _success(infos)))
                starts[index] = env.reset()
        check_finite(step.rewards, "rewards", self._lengths)
        following.check(self._lengths)
        self._returns[step.ended], self._lengths[step.ended] = 0, 0
        if self.infos:
            self.infos.clear(starts)
        current = following.without(step.ended) if starts else following
        for index, result in starts.items():
            self._observe(current, index, *result)
        self._show(current)
        step = step._replace(next_observations=following.observations, next_masks=following.masks)
        return step._replace(valid=np.ones(self.count, bool))

    def no_step(self) -> Step:
        rewards = np.zeros_like(self._returns)
        return super().no_step()._replace(rewards=rewards, terminated=rewards.astype(bool))

    def episode_so_far(self, env: int, success: bool | None) -> Episode:
        shares = dict(zip(map(str, self._index), self._returns[env].tolist(), strict=True))
        length, info = int(self._lengths[env]), self.infos.so_far(env) if self.infos else {}
        absent = tuple(str(name) for name in self._index if name not in self._seen[env])
        return Episode(env, sum(shares.values()), length, success, shares, bool(success), info, absent)

    def _members(self) -> Sequence[Any]:
        return self._envs

    def first_env(self) -> Any:
        return self._envs[0]

    def close(self) -> None:
        while self._envs:
            self._envs.pop().close()

    def describe(self, asked_for: int) -> None:
        if self.advice:
            warn_once(self.advice)
        self.spec.describe()
        bare = getattr(self._envs[0], "unwrapped", self._envs[0])
        has_method = hasattr(bare, MASK_METHOD) or callable(getattr(bare, MASK_KEY, None))
        if has_method and self._obey_masks and not any(agent.mask_source for agent in self.spec.agents):
            warn_once(
                "The env's method for action masks is not called where there are several agents, so they may "
                f"act illegally. Put each agent's mask under '{MASK_KEY}' in its observation or its info."
            )

    def _find_spec(self, infos: Mapping[Any, Any]) -> TeamSpec:
        env, agents = self._envs[0], {}
        # An agent that joins later has shown no info yet, so one agent's mask there counts for all.
        has_info_masks = any(isinstance(info, Mapping) and MASK_KEY in info for info in infos.values())
        for name in self._index:
            space, actions = env.observation_space(name), action_codec(env.action_space(name))
            has_own = isinstance(space, spaces.Dict) and MASK_KEY in space.spaces
            source = "observation" if has_own else "info" if has_info_masks else None
            may_mask = self._obey_masks and bool(actions.choices)
            agents[name] = AgentSpec(ObservationCodec(space), actions, source if may_mask else None)
        if not self._with_state:
            return TeamSpec(agents, None, self._takes_turns)
        try:
            state = env.state()
        except Exception as error:
            raise InputError(
                f"The env has no state() that works ({describe(error)}). Set critic_input=observations."
            ) from error
        space = getattr(env, "state_space", None) or spaces.Box(-np.inf, np.inf, np.shape(state))
        return TeamSpec(agents, ObservationCodec(space), self._takes_turns)

    def _observe(
        self,
        rows: "_Rows",
        env: int,
        observations: Mapping[Any, Any],
        infos: Mapping[Any, Any],
        live: set[Any] | None = None,
        truncated: set[Any] | frozenset[Any] = frozenset(),
    ) -> None:
        """Write one env's row. Without `live`, the agents who stay, the env has just been reset."""
        if live is None:
            self._seen[env] = set()
            if not (live := set(self._envs[env].agents)):
                raise CorralError("The env has no agents after reset(), so its episode cannot start.")
        self._seen[env] |= live
        self._live[env], self.latest[env] = live, observations
        present = live & observations.keys() if self._takes_turns else live
        for name in present | truncated:
            place = self._place(name)
            agent = self.spec.agents[place]
            if name not in observations:
                raise InputError(f"The env lists {name} among its agents, but gave it no observation.")
            rows.flags.present[env, place] = name in present
            rows.flags.truncated[env, place] = name not in present
            agent.observation_codec.flatten_into(rows.parts[place][env], observations[name])
            holder = observations[name] if agent.mask_source == "observation" else infos.get(name) or {}
            if (choices := agent.action_codec.choices) and self._obey_masks and MASK_KEY in holder:
                if not agent.mask_source:
                    raise InputError(STRAY_MASK)
                mask = choices.flatten_mask(holder[MASK_KEY])
                if choices.has_legal_action(mask[None])[0]:
                    rows.flags.legal[place][env] = mask
                elif name in present:
                    raise CorralError(f"Env {env} allows {name} no action: its action mask is all zero.")
        if self.spec.state and (present or truncated):
            rows.parts[-1][env] = self.spec.state.flatten(self._envs[env].state())

    def _place(self, name: Any) -> int:
        if name not in self._index:
            raise InputError(f"The env has an agent {name!r} that is not among its possible_agents.")
        return self._index[name]

    def _show(self, rows: "_Rows") -> None:
        rows.check(self._lengths)
        self.observations, self.masks = rows.observations, rows.masks


class _Rows:
    """New rows for every env, with views through which to fill them."""

    def __init__(self, spec: TeamSpec, count: int) -> None:
        self._spec = spec
        self.observations, self.masks = spec.blank_rows(count)
        self.parts, self.flags = spec.split(self.observations), spec.split_masks(self.masks)

    def without(self, envs: ndarray) -> "_Rows":
        rows = _Rows(self._spec, len(envs))
        rows.observations[~envs], rows.masks[~envs] = self.observations[~envs], self.masks[~envs]
        return rows

    def check(self, lengths: ndarray) -> None:
        names = [*(f"observation for {name}" for name in self._spec.names), "state"]
        for name, codec, part in zip(names, self._spec.codecs, self.parts, strict=False):
            check_finite(codec.floats(part), name, lengths)


def _success(infos: Mapping[Any, Any]) -> bool | None:
    """Whether every agent that says anything of success has had it."""
    flags = [success_in(info) for info in infos.values() if isinstance(info, Mapping)]
    said = [flag for flag in flags if flag is not None]
    return all(said) if said else None
