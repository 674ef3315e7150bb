"""Two critics of a state and an action, of which the lower counts."""

import torch
from torch import Tensor, nn

from corral.control.config.model import ModelConfig
from corral.control.networks.ensembles import run_together
from corral.control.networks.mlp import build_network
from corral.control.networks.vision import Vision


class TwinCritics(nn.Module):
    def __init__(self, vision: Vision, action_width: int, model: ModelConfig) -> None:
        """They train `vision`, which gives their features."""
        super().__init__()
        self.vision = vision
        inputs = vision.outputs + action_width
        self.twins = nn.ModuleList(build_network(model, inputs, 1, output_gain=1.0) for _ in range(2))

    def forward(self, features: Tensor, actions: Tensor) -> Tensor:
        """[2, batch]."""
        return torch.stack(run_together(list(self.twins), [torch.cat([features, actions], 1)] * 2))[..., 0]
