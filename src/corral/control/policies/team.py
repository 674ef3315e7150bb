"""The policy of several agents."""

from collections.abc import Hashable, Mapping, Sequence
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self
from urllib.parse import quote

import numpy as np
from numpy import ndarray
from torch import Tensor, nn

from corral.control.config.base import ControlConfig
from corral.control.envs.teams.spec import TeamSpec
from corral.control.networks.base import control_device
from corral.control.policies.base import ControlPolicy
from corral.control.spaces.actions import checked_actions
from corral.control.spaces.preprocessor import Preprocessor
from corral.core.errors import InputError, suggest
from corral.core.protocols import State
from corral.runtime.storage.checkpoints import save_policy
from corral.runtime.storage.run import PathLike

ByAgent = Mapping[Any, Any]


class TeamPreprocessor:
    """A `Preprocessor` for a team's rows. It gives a list: each agent's part, and then any state's."""

    def __init__(self, spec: TeamSpec, parts: Sequence[Preprocessor]) -> None:
        self._spec, self.parts, self.device = spec, parts, parts[0].device
        self.normalizes = any(part.normalizes for part in parts)

    def normalize(self, rows: ndarray) -> list[ndarray]:
        pairs = zip(self.parts, self._spec.split(rows), strict=True)
        return [part.normalize(np.ascontiguousarray(own)) for part, own in pairs]

    def to_tensor(self, normalized: Sequence[ndarray]) -> list[Tensor]:
        return [part.to_tensor(own) for part, own in zip(self.parts, normalized, strict=True)]

    def update(self, rows: ndarray, masks: ndarray, valid: ndarray) -> None:
        """An absent agent's row is in no statistic."""
        present = [*self._spec.split_masks(masks).present.T, valid]
        for part, own, is_present in zip(self.parts, self._spec.split(rows), present, strict=False):
            part.update(own, masks, valid & is_present)


class TeamPolicy:
    """Maps a dict of observations to a dict of actions. Each agent acts on its own observation alone."""

    kind: ClassVar[str]
    agent_class: ClassVar[type[ControlPolicy[Any]]]
    takes_tensors = False

    def __init__(
        self,
        agents: Mapping[Hashable, ControlPolicy[Any]],
        state: Preprocessor | None = None,
        takes_turns: bool = False,
    ) -> None:
        """Agents that share parameters come with one policy. `state` is for critics that see the env's."""
        self.roles = list(dict.fromkeys(agents.values()))
        """The distinct policies."""
        self.role_of = [self.roles.index(policy) for policy in agents.values()]
        self.is_recurrent = self.roles[0].is_recurrent
        # A shallow copy has the same weights, and a memory of its own.
        self.agents = {name: copy(own) if self.is_recurrent else own for name, own in agents.items()}
        self.network = nn.ModuleList(policy.network for policy in self.roles)
        specs = {name: own.spec for name, own in agents.items()}
        self.spec = TeamSpec(specs, state.codec if state else None, takes_turns)
        parts = [policy.preprocessor for policy in agents.values()] + ([state] if state else [])
        self.preprocessor = TeamPreprocessor(self.spec, parts)

    @classmethod
    def for_envs(cls, team: TeamSpec, config: ControlConfig, leaders: Sequence[int]) -> Self:
        """Each agent takes the policy of its leader."""
        built = {
            leader: cls.agent_class.for_envs(team.agents[leader], config) for leader in dict.fromkeys(leaders)
        }
        state = None
        if team.state:
            state = Preprocessor(team.state, config.normalize_observations, built[0].preprocessor.device)
        agents = {name: built[leader] for name, leader in zip(team.names, leaders, strict=True)}
        policy = cls(agents, state, team.takes_turns)
        policy.network.to(control_device(config, policy.network))
        return policy

    def reset(self, ended: Any = None) -> None:
        """Every agent forgets the episode so far."""
        for policy in self.agents.values():
            policy.reset(ended)

    def act(
        self,
        observation: ByAgent,
        *,
        deterministic: bool = True,
        mask: ByAgent | None = None,
        rng: np.random.Generator | None = None,
    ) -> dict[Any, Any]:
        """An action for each agent that has an observation. `mask` is a dict by agent too."""
        masks = self._by_agent(mask or {}, "mask")
        actions = {}
        for name, own in self._by_agent(observation, "observation").items():
            agent = self.agents[name]
            try:
                actions[name] = agent.act(own, deterministic=deterministic, mask=masks.get(name), rng=rng)
            except InputError as error:
                raise InputError(f"For {name}: {error} Pass only the agents in env.agents.") from error
        return actions

    def log_prob(
        self, observation: ByAgent, action: ByAgent, *, mask: ByAgent | None = None
    ) -> dict[Any, Any]:
        """For each agent that has an action. Agents act independently, so the joint figure is the sum."""
        masks, observations = self._by_agent(mask or {}, "mask"), self._by_agent(observation, "observation")
        if missing := self._by_agent(action, "action").keys() - observations.keys():
            raise InputError(f"There is an action but no observation for {missing.pop()}.")
        return {
            name: self.agents[name].log_prob(observations[name], own, mask=masks.get(name))
            for name, own in action.items()
        }

    def save(self, path: PathLike) -> None:
        """Write a new folder, for `load_policy`, `export` or `init_from`."""
        save_policy(self, path)

    def export(self, path: Path, *, merge_lora: bool) -> None:
        """A file for each agent, with its name before the ending: policy.agent_0.onnx."""
        for name, policy in self.agents.items():
            policy.export(path.with_stem(f"{path.stem}.{quote(str(name), safe='')}"), merge_lora=merge_lora)

    def initial_state(self, count: int) -> ndarray:
        """[envs, agents, width]"""
        return np.stack([policy.initial_state(count) for policy in self.agents.values()], axis=1)

    def act_flat(
        self, observations: ndarray, masks: ndarray, state: ndarray, rng: np.random.Generator | None
    ) -> tuple[ndarray, ndarray]:
        """For rows of a team's envs: the rows of actions that they take, and the next recurrent state."""
        flags, parts = self.spec.split_masks(masks), self.spec.split(observations)
        actions = np.zeros((len(masks), self.spec.action_spans[-1].stop), np.float32)
        state = state.copy() if self.spec.takes_turns else state * flags.present[..., None]
        for agent, policy in enumerate(self.agents.values()):
            if len(envs := flags.present[:, agent].nonzero()[0]):
                inputs = parts[agent][envs], flags.legal[agent][envs], state[envs, agent]
                actions[envs, self.spec.action_spans[agent]], state[envs, agent] = policy.action_rows(
                    *inputs, rng
                )
        return checked_actions(actions), state

    def state_dict(self) -> State:
        return {
            "agents": dict(zip(self.agents, self.role_of, strict=True)),
            "policies": [policy.state_dict() for policy in self.roles],
            "takes_turns": self.spec.takes_turns,
        }

    def load_state_dict(self, state: State) -> None:
        own = dict(zip(self.agents, self.role_of, strict=True))
        if list(state["agents"].items()) != list(own.items()):
            raise InputError(
                f"The saved policy does not fit: its agents, each with the number of its actor, were "
                f"{state['agents']}, and here are {own}. Check env and share_parameters."
            )
        for policy, saved in zip(self.roles, state["policies"], strict=True):
            policy.load_state_dict(saved)

    @classmethod
    def from_state(cls, state: State, *, trust_code: bool, network: Any = None) -> Self:
        load = partial(cls.agent_class.from_state, trust_code=trust_code, network=network)
        policies = [load(saved) for saved in state["policies"]]
        agents = {name: policies[index] for name, index in state["agents"].items()}
        return cls(agents, takes_turns=state.get("takes_turns", False))

    def _by_agent(self, values: ByAgent, what: str) -> ByAgent:
        if not isinstance(values, Mapping):
            raise InputError(f"The {what} must be a dict by agent, with keys among {list(self.agents)}.")
        if unknown := [name for name in values if name not in self.agents]:
            raise InputError(
                f"Unknown agent {unknown[0]!r}.{suggest(str(unknown[0]), map(str, self.agents))} "
                "For one agent's observation, call policy.agents[name].act(observation)."
            )
        return values
