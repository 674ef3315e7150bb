"""Envs that speak torch tensors."""

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from tensor_env import Reach
from torch.utils._pytree import tree_map_only


class Board(VectorEnv):
    """Pixels, a choice, numbers and masks, in any autoreset mode. It refuses illegal actions."""

    single_observation_space = spaces.Dict(
        camera=spaces.Box(0, 255, (3, 8, 9), np.uint8),
        turn=spaces.Discrete(4, start=1),
        x=spaces.Box(-9, 9, (2,)),
    )
    single_action_space = spaces.Discrete(3, start=5)

    def __init__(self, num_envs, mode="SAME_STEP", fault=None):
        self.num_envs, self.fault = num_envs, fault
        self.metadata = {"autoreset_mode": AutoresetMode[mode]}

    def reset(self, *, seed=None, options=None):
        if options:
            self.t[options["reset_mask"]] = 0
        else:
            self.t, self.life = torch.zeros(self.num_envs, dtype=torch.long), 0
            self.ended = self.t > 0
        return self.observe()

    def observe(self):
        kind = self.t + torch.arange(self.num_envs)
        camera = (kind[:, None] * torch.arange(216) % 251).reshape(-1, 3, 8, 9).to(torch.uint8)
        x = torch.stack([kind.sin(), self.t * (np.nan if self.is_broken("observation") else 0.5)], 1)
        self.masks = (kind[:, None] % 3 != torch.arange(3)) & (not self.is_broken("mask"))
        return {"camera": camera, "turn": self.t + 1, "x": x}, {"action_mask": self.masks}

    def is_broken(self, part):
        return self.fault == part and self.life > 5

    def step(self, actions):
        mode = self.metadata["autoreset_mode"]
        resets = self.ended & (mode is AutoresetMode.NEXT_STEP)
        assert self.fault or (self.masks.gather(1, actions[:, None] - 5)[:, 0] | resets).all()
        self.t, self.life = (self.t + 1) * ~resets, self.life + 1
        rewards = actions * self.t * (np.nan if self.is_broken("reward") else 0.1)
        terminated, truncated = (actions == 7) & (self.t > 1), self.t == 3
        self.ended = terminated | truncated
        observations, info = self.observe()
        if mode is AutoresetMode.SAME_STEP:
            self.t = self.t * ~self.ended
            finals = {"final_obs": observations, "final_info": info}
            observations, info = self.observe()
            info |= finals
        return observations, rewards, terminated, truncated, info


class InNumPy(VectorWrapper):
    """The same env, laid out as Gymnasium's own vector envs are."""

    def reset(self, *, seed=None, options=None):
        options = tree_map_only(np.ndarray, torch.from_numpy, options)
        return self.convert(self.env.reset(seed=seed, options=options))

    def step(self, actions):
        *results, info = self.convert(self.env.step(torch.from_numpy(actions)))
        if "final_obs" in info:
            finals = info["final_obs"]
            info["final_obs"] = [
                tree_map_only(np.ndarray, lambda a, i=i: a[i], finals) for i in range(self.num_envs)
            ]
        return *results, info

    def convert(self, results):
        return tree_map_only(torch.Tensor, lambda tensor: tensor.numpy().copy(), results)


def make(num_envs, name, in_numpy=False, **kwargs):
    env = {"board": Board, "reach": Reach}[name](num_envs, **kwargs)
    return InNumPy(env) if in_numpy else env
