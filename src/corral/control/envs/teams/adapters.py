"""Other kinds of env for several agents, behind PettingZoo's Parallel API."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from corral.control.envs.compiled.env import CompiledEnv
from corral.control.envs.conventions import MASK_KEY
from corral.core.errors import InputError

ByAgent = dict[Any, Any]


class _Adapter:
    def __init__(self, env: Any) -> None:
        self.env, self.unwrapped = env, env.unwrapped
        self.metadata = getattr(env, "metadata", {})
        self.state_space = getattr(env.unwrapped, "state_space", None)

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


class Turns(_Adapter):
    """An AEC env. A step is one move. It pays every agent, and observes only for whose turn is next."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.possible_agents = env.possible_agents
        self.observation_space, self.action_space, self.state = (
            env.observation_space,
            env.action_space,
            env.state,
        )

    def reset(self, seed: int | None = None) -> tuple[ByAgent, ByAgent]:
        self.env.reset(seed=seed)
        self._have_moved: set[Any] = set()
        return self._next_turn(), self.env.infos

    def step(self, actions: Mapping[Any, Any]) -> tuple[ByAgent, ...]:
        env, (action,) = self.env, actions.values()
        self._have_moved.update(actions)
        env.step(action)
        # Copies, since the env drops an agent from these as it removes it.
        rewards, terminations, truncations, infos = map(
            dict, (env.rewards, env.terminations, env.truncations, env.infos)
        )
        finals = {name: env.observe(name) for name, is_over in truncations.items() if is_over}
        return finals | self._next_turn(), rewards, terminations, truncations, infos

    def has_ended_transition(self, name: Any) -> bool:
        """Whether, after the last move, this agent has left, or has the turn again."""
        return name not in self.agents or (name == self.env.agent_selection and name in self._have_moved)

    def _next_turn(self) -> ByAgent:
        """Remove those whose game is over, until it is the turn of one who plays on."""
        env = self.env
        while agents := env.agents:
            name = env.agent_selection
            if not (env.terminations[name] or env.truncations[name]):
                self.agents = agents
                return {name: env.observe(name)}
            env.step(None)
        self.agents = []
        return {}


def names_in(env: gymnasium.Env) -> list[str]:
    assert isinstance(env.action_space, spaces.Tuple)
    given = env.unwrapped.agents if isinstance(env.unwrapped, CompiledEnv) else ()
    return list(given) or [f"agent_{index}" for index in range(len(env.action_space))]


class Tuples(_Adapter):
    """A Gymnasium env whose observation, action and reward have an entry for each agent."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.possible_agents = names = names_in(env)
        if not isinstance(env.observation_space, spaces.Tuple) or len(env.observation_space) != len(names):
            raise InputError(
                f"The env has actions for {len(names)} agents, so its observation space must be a Tuple of "
                f"{len(names)} spaces, not {env.observation_space}."
            )
        self.observation_space = self._by_agent(env.observation_space, "observation space").get
        self.action_space = self._by_agent(env.action_space, "action space").get

    def reset(self, seed: int | None = None) -> tuple[ByAgent, ByAgent]:
        observations, info = self.env.reset(seed=seed)
        self.agents, self._actions = list(self.possible_agents), dict.fromkeys(self.possible_agents)
        return self._by_agent(observations, "observation"), self._infos(info)

    def step(self, actions: Mapping[Any, Any]) -> tuple[ByAgent, ...]:
        self._actions |= actions  # The tuple has no gaps, so an agent that has left repeats its last action.
        observations, rewards, *flags, info = self.env.step(tuple(self._actions.values()))
        terminations, truncations = (
            self._by_agent(own, "ending") if np.ndim(own) else dict.fromkeys(self.agents, own)
            for own in flags
        )
        self.agents = [name for name in self.agents if not (terminations[name] or truncations[name])]
        given = self._by_agent(observations, "observation"), self._by_agent(rewards, "reward")
        return *given, terminations, truncations, self._infos(info)

    def state(self) -> Any:
        return self.env.get_wrapper_attr("state")()

    def _by_agent(self, values: Any, what: str) -> ByAgent:
        try:
            return dict(zip(self.possible_agents, values, strict=True))
        except (TypeError, ValueError):
            count = len(self.possible_agents)
            raise InputError(f"The env must give one {what} for each of its {count} agents.") from None

    def _infos(self, info: Mapping[str, Any]) -> ByAgent:
        """The first agent stands for all, so that a number is not counted once for each."""
        infos: ByAgent = {self.possible_agents[0]: dict(info)}
        if MASK_KEY in info:
            for name, mask in self._by_agent(info[MASK_KEY], "action mask").items():
                infos.setdefault(name, {})[MASK_KEY] = mask
        return infos
