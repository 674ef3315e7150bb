"""A small batched env in torch, which never waits for its device."""

from typing import Any

import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv


class Reach(VectorEnv):
    """Steer a point to the origin within 20 steps. Each step costs its distance from there."""

    single_observation_space = spaces.Box(-3, 3, (2,))
    single_action_space = spaces.Box(-0.2, 0.2, (2,))

    def __init__(self, num_envs: int, device: str = "cpu") -> None:
        self.num_envs, self._device = num_envs, device
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self._generator = torch.Generator(device)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._generator.manual_seed(seed or 0)
        self._points, self._times = self._starts(), torch.zeros(self.num_envs, device=self._device)
        return self._points, {}

    def step(self, actions: Any) -> Any:
        points, times = (self._points + actions).clamp(-3, 3), self._times + 1
        distances = points.norm(dim=1)
        arrived, is_late = distances < 0.15, times >= 20
        ended = arrived | is_late
        self._points, self._times = self._starts().where(ended[:, None], points), times * ~ended
        return (
            self._points,
            -distances,
            arrived,
            is_late,
            {"final_obs": points, "final_info": {"success": arrived}},
        )

    def _starts(self) -> torch.Tensor:
        return 2 * torch.rand(self.num_envs, 2, generator=self._generator, device=self._device) - 1
