"""The policy of several agents."""

from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self
from urllib.parse import quote

import numpy as np
from numpy import ndarray
from torch import nn

from corral.control.envs.teams.spec import Agent, TeamLayout
from corral.control.policies.base import AgentPolicy
from corral.core.errors import InputError, suggest
from corral.core.protocols import State


class TeamPolicy:
    """Maps a dict of observations to a dict of actions. Each agent acts on its own observation alone."""

    kind: ClassVar[str] = "team"
    is_recurrent = False

    def __init__(self, agents: Mapping[Hashable, AgentPolicy]) -> None:
        self.agents = dict(agents)
        """Agents that share parameters have the same policy."""
        self._distinct = list(dict.fromkeys(self.agents.values()))
        self.network = nn.ModuleList(policy.network for policy in self._distinct)
        self.layout = TeamLayout(
            [Agent(name, p.reader.codec, p.actions, p.mask_source) for name, p in agents.items()], None
        )

    def reset(self, ended: Any = None) -> None:
        """There is no memory to clear."""

    def act(
        self,
        observation: Mapping[Any, Any],
        *,
        deterministic: bool = True,
        mask: Mapping[Any, Any] | None = None,
        rng: np.random.Generator | None = None,
    ) -> dict[Any, Any]:
        """An action for each agent that has an observation. `mask` is a dict by agent too."""
        masks = self._by_agent(mask or {}, "mask")
        actions = {}
        for name, own in self._by_agent(observation, "observation").items():
            try:
                actions[name] = self.agents[name].act(
                    own, deterministic=deterministic, mask=masks.get(name), rng=rng
                )
            except InputError as error:
                raise InputError(f"For {name}: {error} Pass only the agents in env.agents.") from error
        return actions

    def log_prob(
        self,
        observation: Mapping[Any, Any],
        action: Mapping[Any, Any],
        *,
        mask: Mapping[Any, Any] | None = None,
    ) -> dict[Any, Any]:
        """For each agent that has an action. Agents act independently, so the joint figure is the sum."""
        masks, observations = self._by_agent(mask or {}, "mask"), self._by_agent(observation, "observation")
        if missing := self._by_agent(action, "action").keys() - observations.keys():
            raise InputError(f"There is an action but no observation for {missing.pop()}.")
        return {
            name: self.agents[name].log_prob(observations[name], own, mask=masks.get(name))
            for name, own in action.items()
        }

    def export(self, path: Path, *, merge_lora: bool) -> None:
        """A file for each agent, with its name before the ending: policy.agent_0.onnx."""
        for name, policy in self.agents.items():
            policy.export(path.with_stem(f"{path.stem}.{quote(str(name), safe='')}"), merge_lora=merge_lora)

    def blank_memory(self, count: int) -> ndarray:
        return np.zeros((count, 0), np.float32)

    def act_flat(
        self, observations: ndarray, masks: ndarray, memory: ndarray, rng: np.random.Generator | None
    ) -> tuple[list[dict[Any, Any]], ndarray]:
        """For rows of a team's envs: each env's dict of actions."""
        parts = zip(
            self.agents.values(), self.layout.split(observations), self.layout.flags(masks).legal, strict=True
        )
        actions = [policy.act_flat(own, legal, memory, rng)[0] for policy, own, legal in parts]
        return self.layout.to_envs(actions, masks), memory

    def state_dict(self) -> State:
        return {
            "agents": {name: self._distinct.index(policy) for name, policy in self.agents.items()},
            "policies": [policy.state_dict() for policy in self._distinct],
        }

    def load_state_dict(self, state: State) -> None:
        own = {name: self._distinct.index(policy) for name, policy in self.agents.items()}
        if list(state["agents"].items()) != list(own.items()):
            raise InputError(
                f"The saved policy does not fit: its agents, each with the number of its actor, were "
                f"{state['agents']}, and here are {own}. Check env and share_parameters."
            )
        for policy, saved in zip(self._distinct, state["policies"], strict=True):
            policy.load_state_dict(saved)

    @classmethod
    def from_state(cls, state: State, *, trust_code: bool, network: Any = None) -> Self:
        policies = [
            AgentPolicy.from_state(saved, trust_code=trust_code, network=network)
            for saved in state["policies"]
        ]
        return cls({name: policies[index] for name, index in state["agents"].items()})

    def _by_agent(self, values: Mapping[Any, Any], what: str) -> Mapping[Any, Any]:
        if not isinstance(values, Mapping):
            raise InputError(f"The {what} must be a dict by agent, with keys among {list(self.agents)}.")
        for name in values.keys() - self.agents.keys():
            raise InputError(f"Unknown agent {name!r}.{suggest(str(name), map(str, self.agents))}")
        return values
