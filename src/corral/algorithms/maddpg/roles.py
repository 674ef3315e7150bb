"""Which agents share parameters, and whose critics are local."""

from typing import NamedTuple

from corral.algorithms.maddpg.config import MADDPGConfig
from corral.control.envs.teams.spec import TeamSpec, choose, group_of
from corral.control.spaces.storage import layout
from corral.core.errors import InputError


class Roles(NamedTuple):
    leaders: list[int]
    """For each agent, the first of those that it shares parameters with."""
    local: list[int]


def assign_roles(team: TeamSpec, config: MADDPGConfig) -> Roles:
    names = team.names

    def chosen(key: str) -> list[int]:
        setting = getattr(config, key)
        if isinstance(setting, bool):
            return list(range(len(names))) if setting else []
        return choose(names, setting, key)

    sharing, local = chosen("share_parameters"), chosen("local_critics")
    first: dict[str, int] = {}
    leaders = [first.setdefault(group_of(name), i) if i in sharing else i for i, name in enumerate(names)]
    traits = [
        (layout(agent.observation_codec.space), agent.action_codec.space, agent.mask_source, index in local)
        for index, agent in enumerate(team.agents)
    ]
    for agent, leader in enumerate(leaders):
        if traits[agent] != traits[leader]:
            raise InputError(
                f"{names[agent]} and {names[leader]} cannot share parameters: they differ in their spaces, "
                "their masks or local_critics. Name only agents that are alike in share_parameters."
            )
    if sharing and len(set(leaders)) == len(names):
        raise InputError(
            f"share_parameters finds no two agents of one group among {', '.join(map(str, names))}. "
            "A group is the agents whose names differ only in a final number."
        )
    if config.critic_input == "state" and len(local) == len(names):
        raise InputError("critic_input=state is for centralised critics, and local_critics leaves none.")
    return Roles(leaders, local)
