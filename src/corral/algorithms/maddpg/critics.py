"""A critic for each agent, and what it is allowed to see."""

from collections.abc import Collection, Sequence

import torch
from numpy import ndarray
from torch import Tensor, nn

from corral.control.config import ModelConfig
from corral.control.networks.ensembles import run_together
from corral.control.networks.mlp import build_network
from corral.control.networks.vision import Vision


class TeamCritics(nn.Module):
    """Every critic reads columns of one joint row: features, actions, and who is present.

    They also own the agents' convolutions: trained by the actors too, features tend to collapse.
    """

    owners: Tensor
    """The agent of each column. The state's columns have a number of their own, one past the last agent."""
    is_own_action: Tensor
    """[agents, 1, columns]"""

    def __init__(
        self,
        visions: Sequence[Vision],
        action_widths: Sequence[int],
        leaders: Sequence[int],
        local: Collection[int],
        model: ModelConfig,
        twins: int,
    ) -> None:
        """`visions` are each agent's, and then any state's. Agents with one leader share its critic."""
        super().__init__()
        count = len(action_widths)
        self.visions = nn.ModuleList(visions)
        blocks = [[vision.outputs for vision in visions], action_widths, [1] * count]
        columns = [
            (block, owner)
            for block, widths in enumerate(blocks)
            for owner, n in enumerate(widths)
            for _ in range(n)
        ]
        block, owners = torch.tensor(columns).T
        agents = torch.arange(count)[:, None]
        self.register_buffer("owners", owners.clone(), persistent=False)
        self.register_buffer("is_own_action", ((owners == agents) & (block == 1))[:, None], persistent=False)
        # Beside the state, a centralised critic needs no observations.
        self._first_central = sum(blocks[0][:count]) if len(visions) > count else 0
        self._own_columns = {a: ((owners == a) & (block < 2)).nonzero()[:, 0].tolist() for a in local}
        self._named = {a for a in range(count) if leaders.count(leaders[a]) > 1 and a not in local}
        """Those whose shared critic has to be told which agent it is valuing."""
        built = {}
        for agent in dict.fromkeys(leaders):
            width = self._view(agent, count, torch.zeros(1, len(owners))).shape[1]
            built[agent] = [build_network(model, width, 1, output_gain=1.0) for _ in range(twins)]
        self.twins = nn.ModuleList(
            nn.ModuleList(built[leader][twin] for leader in leaders) for twin in range(twins)
        )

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
