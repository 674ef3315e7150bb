"""A deterministic actor for each agent."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy import ndarray

from corral.algorithms.maddpg.config import TeamModelConfig
from corral.control.config.base import ControlConfig
from corral.control.envs.teams.spec import TeamSpec
from corral.control.networks.base import control_device
from corral.control.policies.deterministic import DeterministicPolicy
from corral.control.policies.team import TeamPolicy
from corral.control.spaces.preprocessor import Preprocessor

_TARGET_NOISE_LIMIT = 2.5  # In stds: TD3 clips noise of 0.2 at 0.5.


class AgentPolicy(DeterministicPolicy):
    model_class = TeamModelConfig


class MADDPGPolicy(TeamPolicy):
    kind = "team"
    agent_class = AgentPolicy

    @classmethod
    def for_envs(cls, team: TeamSpec, config: ControlConfig, leaders: Sequence[int]) -> Self:
        """Each agent takes the policy of its leader."""
        distinct = dict.fromkeys(leaders)
        built = {leader: AgentPolicy.for_envs(team.agents[leader], config) for leader in distinct}
        state = None
        if team.state:
            state = Preprocessor(team.state, config.normalize_observations, built[0].preprocessor.device)
        policy = cls({name: built[leader] for name, leader in zip(team.names, leaders, strict=True)}, state)
        policy.network.to(control_device(config, policy.network))
        return policy

    def noise(self, rng: np.random.Generator, rows: int, std: float) -> list[ndarray]:
        """For each agent in an update: Gumbel noise for its logits, or clipped noise for its Box action."""
        noises = []
        for agent in self.agents.values():
            noise = agent.actions.noise(rng, rows)
            if not agent.actions.sizes:
                noise = std * noise.clip(-_TARGET_NOISE_LIMIT, _TARGET_NOISE_LIMIT)
            noises.append(noise)
        return noises
