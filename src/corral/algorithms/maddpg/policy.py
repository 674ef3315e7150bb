"""A deterministic actor for each agent."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy import ndarray

from corral.algorithms.maddpg.config import TeamModelConfig
from corral.control.networks.ensembles import run_together
from corral.control.policies.deterministic import DeterministicPolicy
from corral.control.policies.team import TeamPolicy
from corral.functional.arrays import on_host

_TARGET_NOISE_LIMIT = 2.5  # In stds: TD3 clips noise of 0.2 at 0.5.


class AgentPolicy(DeterministicPolicy):
    model_class = TeamModelConfig


class MADDPGPolicy(TeamPolicy):
    kind = "team"
    agent_class = AgentPolicy

    @torch.no_grad()
    def outputs(self, observations: Sequence[ndarray]) -> list[ndarray]:
        """Of each agent's actor, for normalised observations."""
        networks = [agent.network for agent in self.agents.values()]
        inputs = zip(networks, self.preprocessor.to_tensor(observations), strict=False)
        features = [network.vision(own) for network, own in inputs]
        return list(map(on_host, run_together([network.actor for network in networks], features)))

    def noise(self, rng: np.random.Generator, rows: int, std: float) -> list[ndarray]:
        """For each agent in an update: Gumbel noise for its logits, or clipped noise for its Box action."""
        noises = []
        for agent in self.agents.values():
            noise = agent.actions.noise(rng, rows)
            if not agent.actions.sizes:
                noise = std * noise.clip(-_TARGET_NOISE_LIMIT, _TARGET_NOISE_LIMIT)
            noises.append(noise)
        return noises
