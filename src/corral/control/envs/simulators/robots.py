"""ManiSkill's simulators as one vector env."""

from collections.abc import Sequence
from typing import Any

import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor


class Robots(VectorEnv):
    """Simulators of one size as one env, which resets each finished episode in the same step."""

    def __init__(self, simulators: Sequence[Any], partial_resets: bool) -> None:
        first = simulators[0].unwrapped
        self.simulators, self._size = simulators, first.num_envs
        self._device = first.device
        self.num_envs = len(simulators) * self._size
        self.single_observation_space = simulators[0].get_wrapper_attr("single_observation_space")
        self.single_action_space = simulators[0].get_wrapper_attr("single_action_space")
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP, "render_fps": first.control_freq}
        self.ignore_terminations = not partial_resets

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        # A batched simulator would otherwise keep the objects of a fixed seed, for evaluation too.
        options = {"reconfigure": True} if self._size > 1 else None
        seeded = enumerate(self.simulators, start=seed or 0)
        return self._concatenate([simulator.reset(seed=s, options=options)[0] for s, simulator in seeded]), {}

    def step(self, actions: Any) -> Any:
        shares = zip(self.simulators, actions.split(self._size), strict=True)
        steps = [simulator.step(share) for simulator, share in shares]
        parts, *results, infos = map(list, zip(*steps, strict=True))
        observations, rewards, terminated, truncated = map(self._concatenate, (parts, *results))
        keys = [
            key for key, own in infos[0].items() if isinstance(own, Tensor) and own.shape == (self._size,)
        ]
        last_info = {key: self._concatenate([own[key] for own in infos]) for key in keys}
        info = dict(last_info)
        if self.ignore_terminations:
            terminated = torch.zeros_like(terminated)
        # ManiSkill resets by index, so with partial resets the host must learn which envs have ended.
        for index, ended in enumerate((terminated | truncated).split(self._size)):
            finished = ended.nonzero()[:, 0]
            if len(finished):
                parts[index] = self.simulators[index].reset(options={"env_idx": finished})[0]
                info |= {"final_obs": observations, "final_info": last_info}
        if "final_obs" in info:
            observations = self._concatenate(parts)
        return observations, rewards, terminated, truncated, info

    def render(self) -> Any:
        return self.simulators[0].render()

    def close_extras(self, **_: Any) -> None:
        for simulator in self.simulators:
            simulator.close()

    def _concatenate(self, parts: Sequence[Any]) -> Any:
        """Join tensors, or dicts of them. Always a copy, because a simulator may write to its buffers again.

        A simulator on the CPU may render on a GPU, so its pixels are brought to where its state is.
        """
        if isinstance(parts[0], Tensor):
            return torch.cat(list(parts)).to(self._device)
        return {key: self._concatenate([part[key] for part in parts]) for key in parts[0]}
