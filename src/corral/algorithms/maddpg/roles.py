"""Which agents share parameters, and whose critics are local."""

from typing import NamedTuple

from corral.algorithms.maddpg.config import MADDPGConfig
from corral.control.envs.teams.spec import TeamSpec, chosen_by, leaders_of
from corral.core.errors import InputError


class Roles(NamedTuple):
    leaders: list[int]
    """For each agent, the first of those that it shares parameters with."""
    local: list[int]


def assign_roles(team: TeamSpec, config: MADDPGConfig) -> Roles:
    names, leaders = team.names, leaders_of(team, config.share_parameters)
    local = chosen_by(names, config.local_critics, "local_critics")
    for agent, leader in enumerate(leaders):
        if (agent in local) != (leader in local):
            raise InputError(
                f"{names[agent]} and {names[leader]} cannot share parameters: local_critics names only one."
            )
    if config.critic_input == "state" and len(local) == len(names):
        raise InputError("critic_input=state is for centralised critics, and local_critics leaves none.")
    return Roles(leaders, local)
