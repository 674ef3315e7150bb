"""A critic for each agent, and what it is allowed to see."""

from collections.abc import Sequence

import torch
from numpy import ndarray
from torch import Tensor, nn

from corral.algorithms.maddpg.roles import Roles
from corral.control.config.model import ModelConfig
from corral.control.envs.teams.spec import TeamMasks
from corral.control.networks.ensembles import run_together
from corral.control.networks.mlp import build_network
from corral.control.networks.vision import Vision


class TeamCritics(nn.Module):
    """Every critic reads columns of one joint row: features, actions, and who is present.

    Only the critics train the agents' convolutions: if the actors did too, features would collapse.
    """

    owners: Tensor
    """The agent of each column. The state's columns have a number of their own, one past the last agent."""
    is_own_action: Tensor
    """[agents, 1, columns]"""

    def __init__(
        self, visions: Sequence[Vision], widths: list[int], roles: Roles, model: ModelConfig, twins: int
    ) -> None:
        """`visions` are each agent's, and then any state's. Agents with one leader share its critic."""
        super().__init__()
        count, leaders, local = len(widths), roles.leaders, roles.local
        self.visions = nn.ModuleList(visions)
        blocks = [[vision.outputs for vision in visions], widths, [1] * count]
        counts = torch.tensor([width for own in blocks for width in own])
        block = torch.tensor([b for b, own in enumerate(blocks) for _ in own]).repeat_interleave(counts)
        owners = torch.cat([torch.arange(len(own)) for own in blocks]).repeat_interleave(counts)
        agents = torch.arange(count)[:, None]
        self.register_buffer("owners", owners, persistent=False)
        self.register_buffer("is_own_action", ((owners == agents) & (block == 1))[:, None], persistent=False)
        # Beside the state, a centralised critic needs no observations.
        self._first_central = sum(blocks[0][:count]) if len(visions) > count else 0
        self._own_columns = {a: ((owners == a) & (block < 2)).nonzero()[:, 0].tolist() for a in local}
        self._named = {a for a in range(count) if leaders.count(leaders[a]) > 1 and a not in local}
        """The agents that share a centralised critic, which is then told whose value it gives."""
        built = {}
        for agent in dict.fromkeys(leaders):
            width = self._view(agent, count, torch.zeros(1, len(owners))).shape[1]
            built[agent] = [build_network(model, width, 1, output_gain=1.0) for _ in range(twins)]
        by_twin = [[built[leader][twin] for leader in leaders] for twin in range(twins)]
        self.twins = nn.ModuleList(map(nn.ModuleList, by_twin))

    def features(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [vision(own) for vision, own in zip(self.visions, inputs, strict=True)]

    def forward(self, rows: Tensor, seen: Tensor | None, only_first: bool = False) -> Tensor:
        """[twins, agents, batch] from each agent's joint rows, [agents, batch, columns].

        `seen` is [agents or 1, batch, agents]: whom each critic may see. None for everybody.
        """
        if seen is not None:
            rows = rows * nn.functional.pad(seen, (0, 1), value=True)[:, :, self.owners]
        views = [self._view(agent, len(rows), own) for agent, own in enumerate(rows.unbind())]
        networks = [critic for twin in list(self.twins)[: 1 if only_first else None] for critic in twin]  # type: ignore[attr-defined]
        values = run_together(networks, views * (len(networks) // len(views)))
        return torch.stack(values).view(-1, *rows.shape[:2])

    def columns(self, agent: int) -> ndarray:
        """Those of the joint row that an agent's critic reads, where -2 stands for a 0 and -1 for a 1."""
        numbered = torch.arange(len(self.owners), dtype=torch.float64)[None] + 2
        return self._view(agent, len(self.is_own_action), numbered)[0].long().numpy() - 2

    def _view(self, agent: int, count: int, rows: Tensor) -> Tensor:
        if agent in self._own_columns:
            return rows[:, self._own_columns[agent]]
        central = rows[:, self._first_central :] if self._first_central else rows
        if agent not in self._named:
            return central
        return torch.cat([central, torch.eye(count, device=rows.device)[agent].expand(len(rows), -1)], 1)


def joint(features: Sequence[Tensor], actions: Sequence[Tensor]) -> Tensor:
    """[batch, columns], with everybody marked as present."""
    return torch.cat([*features, *actions, actions[0].new_ones(len(actions[0]), len(actions))], 1)


def seen_in_targets(masks: TeamMasks) -> ndarray:
    """[agents, batch, agents]: whom each agent's target critic sees in the next observation.

    That is everybody who is still present. A truncated agent also sees all who were truncated with it.
    """
    return masks.present | (masks.truncated & masks.truncated.T[:, :, None])
