"""An actor-critic for each role in a team, and what a central critic sees (Yu et al. 2022)."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy import ndarray

from corral.control.envs.teams.spec import TeamSpec, leaders_of
from corral.control.policies.actor_critic import ActorCriticPolicy
from corral.control.policies.team import TeamPolicy
from corral.core.errors import InputError


class ActorCriticTeam(TeamPolicy):
    kind = "actor_critic_team"
    agent_class = ActorCriticPolicy

    @classmethod
    def for_team(cls, team: TeamSpec, config: Any) -> Self:
        leaders = leaders_of(team, config.share_parameters)
        if config.cuda_graphs:
            raise InputError("cuda_graphs is for envs of one agent. Leave it out.")
        if config.critic == "central":
            team = _with_central_widths(team, leaders)
        return cls.for_envs(team, config, leaders)

    def members(self, role: int) -> list[int]:
        return [agent for agent, own in enumerate(self.role_of) if own == role]

    def inputs(self, agent: int, parts: Sequence[ndarray], seen: ndarray) -> ndarray:
        """The agent's observation and, for a central critic, what else that reads.

        `parts` are normalised, as the preprocessor gives them. `seen` is [rows, agents]: who has one.
        """
        if not self.spec.agents[agent].central_width:
            return parts[agent]
        mates = self.members(self.role_of[agent])
        columns = [parts[agent]]
        if self.spec.state:
            columns.append(parts[-1])
        else:
            # Those of its own role come last, so that each column means the same to all who share a critic.
            others = sorted(set(range(len(self.agents))) - {agent}, key=lambda other: (other in mates, other))
            columns += [*(parts[other] * seen[:, other, None] for other in others), seen[:, others]]
        if len(mates) > 1:  # The critic is told whose value it gives.
            columns.append(np.broadcast_to(np.equal(mates, agent), (len(seen), len(mates))))
        return np.concatenate(columns, axis=1, dtype=np.float32)


def _with_central_widths(team: TeamSpec, leaders: list[int]) -> TeamSpec:
    if any(codec.has_pixels for codec in team.codecs):
        raise InputError("A central critic reads no uint8 images, and this env gives some. Use critic=local.")
    if team.takes_turns and not team.state:
        raise InputError(
            "Only the agent whose turn it is observes, so a central critic has no observations to join. "
            "Use critic=local, or critic_input=state if the env has a state()."
        )
    sizes = [agent.observation_codec.size + 1 for agent in team.agents]  # With the flag of who is there.
    agents = {}
    for name, agent, size, leader in zip(team.names, team.agents, sizes, leaders, strict=True):
        mates = leaders.count(leader)
        width = (team.state.size if team.state else sum(sizes) - size) + (mates if mates > 1 else 0)
        agents[name] = agent._replace(central_width=width)
    return TeamSpec(agents, team.state, team.takes_turns)
