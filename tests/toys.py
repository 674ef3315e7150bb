"""Small real envs, networks and algorithms whose right answers can be worked out by hand."""

import os
import subprocess
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from pettingzoo import ParallelEnv

from corral import A3C, PPO


class Counter(gym.Env):
    """Observes (episode, t) and pays t. Even episodes end after `length` steps; odd ones hit a time limit."""

    observation_space = spaces.Box(0, np.inf, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, reuse_array=False):
        self.length, self.reuse_array = length, reuse_array
        self.array = np.zeros(2, np.float32)

    def observe(self):
        self.array[:] = self.episode, self.t
        return self.array if self.reuse_array else self.array.copy()

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = 0 if seed is not None else self.episode + 1, 0
        return self.observe(), {}

    def step(self, action):
        assert self.t < self.length, "stepped after the end"
        self.t += 1
        is_over, is_even = self.t == self.length, self.episode % 2 == 0
        info = {"is_success": is_even} if is_over else {}
        return self.observe(), float(self.t), is_over and is_even, is_over and not is_even, info


def counters(num_envs, mode, reuse_array=False, processes=False):
    """Env i has episodes of 2 + i steps, so that the envs reset at different times."""
    makers = [lambda i=i: Counter(2 + i, reuse_array) for i in range(num_envs)]
    if processes:
        return AsyncVectorEnv(makers, autoreset_mode=AutoresetMode[mode])
    return SyncVectorEnv(makers, copy=not reuse_array, autoreset_mode=AutoresetMode[mode])


class Constant(gym.Env):
    """Pays `reward` each step, and stops after `limit` steps: by a time limit, unless `terminate`."""

    observation_space = spaces.Box(-1, 1, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, reward=1.0, limit=5, terminate=False):
        self.reward, self.limit, self.terminate = reward, limit, terminate

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.t += 1
        is_over = self.t == self.limit
        return (
            np.ones(1, np.float32),
            self.reward,
            is_over and self.terminate,
            is_over and not self.terminate,
            {},
        )


class Faulty(Constant):
    """Breaks in the way that `fault` names, after `after` steps of its life."""

    def __init__(self, fault=None, after=40):
        super().__init__()
        self.fault, self.after, self.life = fault, after, 0

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.life += 1
        fault = self.fault if self.life > self.after else None
        if fault == "raise":
            raise RuntimeError("the simulator fell over")
        return (
            observation * (np.nan if fault == "observation" else 1),
            np.nan if fault == "reward" else reward,
            *rest,
        )


class Chatty(Constant):
    def reset(self, **arguments):
        print("hello from Python")
        os.write(1, b"hello from C\n")
        return super().reset(**arguments)


class Strict(gym.Env):
    """Random observations from any space, and a refusal of any action outside its own."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        reward = float(np.tanh(np.sum(action, dtype=float)) + self.np_random.normal())
        terminated, truncated = self.np_random.random(2) < 0.05
        return self.observation_space.sample(), reward, bool(terminated), bool(truncated), {}


ACTION_SPACES = {
    "discrete": lambda: spaces.Discrete(5, start=-2),
    "multi_discrete": lambda: spaces.MultiDiscrete([[2, 4], [3, 1]], start=[[0, -1], [5, 7]]),
    "multi_binary": lambda: spaces.MultiBinary((2, 2)),
    "box": lambda: spaces.Box(
        np.float32([-1, 10, -np.inf, 3, 0.1, -3e38]), np.float32([0.3, 500, np.inf, np.inf, 0.1, 3e38])
    ),
    "scalar_box": lambda: spaces.Box(0.1, 0.7, (), np.float64),
}

OBSERVATION_SPACES = {
    "vector": lambda: spaces.Box(-2, 2, (3,)),
    "image": lambda: spaces.Box(0, 255, (2, 3, 2), np.uint8),
    "scalar": lambda: spaces.Box(-1, 1, ()),
    "discrete": lambda: spaces.Discrete(4, start=3),
    "text": lambda: spaces.Text(4, charset="cab"),
    "one_of": lambda: spaces.OneOf([spaces.Discrete(3), spaces.Box(-1, 1, (2,))]),
    "nested": lambda: spaces.Dict(
        [
            ("z", spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2)])),
            (
                "a",
                spaces.Dict({"grid": spaces.MultiDiscrete([[2, 3]], start=[[1, -1]]), "x": spaces.Box(0, 1)}),
            ),
        ]
    ),
}


def strict(observations="vector", actions="discrete"):
    return Strict(OBSERVATION_SPACES[observations](), ACTION_SPACES[actions]())


class Masked(gym.Env):
    """Allows `legal` random options in each choice, gives the mask by `source`, and refuses the others."""

    def __init__(self, source="info", sizes=(6,), legal=2):
        self.source, self.sizes, self.legal = source, sizes, legal
        self.action_space = spaces.Discrete(sizes[0]) if len(sizes) == 1 else spaces.MultiDiscrete(sizes)
        self.observation_space = spaces.Box(-1, 1, (2,))
        if source == "observation":
            self.observation_space = spaces.Dict(
                x=self.observation_space, action_mask=spaces.MultiBinary(sum(sizes))
            )
        if source == "method":
            self.action_masks = lambda: np.concatenate(self.masks)

    def observe(self, legal):
        self.masks = tuple((self.np_random.permutation(size) < legal).astype(np.int8) for size in self.sizes)
        x = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        if self.source == "observation":
            return {"x": x, "action_mask": np.concatenate(self.masks)}, {}
        mask = self.masks if len(self.sizes) > 1 else self.masks[0]
        return x, {"action_mask": mask} if self.source == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(self.legal)

    def step(self, action):
        assert all(mask[choice] for mask, choice in zip(self.masks, np.ravel(action), strict=True)), "illegal"
        is_over = bool(self.np_random.random() < 0.2)
        observation, info = self.observe(0 if is_over else self.legal)
        return observation, float(np.sum(action)), is_over, False, info


def masked_vector(num_envs, mode, **kwargs):
    return SyncVectorEnv([lambda: Masked(**kwargs)] * num_envs, autoreset_mode=AutoresetMode[mode])


class Bandit(gym.Env):
    """One step: action 1 pays 1, and action 0 nothing."""

    observation_space = spaces.Box(-1, 1, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), float(action), True, False, {"is_success": action == 1}


class Recall(gym.Env):
    """Shows -1 or 1, then `delay` blanks. The last action pays 1 if it names the sign: 0.5 without memory."""

    observation_space = spaces.Box(-1, 1, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, delay=3):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.t = int(self.np_random.integers(2)), 0
        return np.float32([2 * self.cue - 1, 0]), {}

    def step(self, action):
        self.t += 1
        is_over = self.t > self.delay
        return (
            np.float32([0, self.t == self.delay]),
            float(is_over and action == self.cue),
            is_over,
            False,
            {},
        )


class Spot(gym.Env):
    """One step, which pays 1 for naming the quarter of a noisy picture that has a bright spot.

    With `flip`, a number beside the picture says whether to name the opposite quarter.
    """

    action_space = spaces.Discrete(4)

    def __init__(self, flip=False):
        self.flip = flip
        picture = spaces.Box(0, 255, (14, 18, 3), np.uint8)
        self.observation_space = spaces.Dict(camera=picture, flip=spaces.Box(0, 1)) if flip else picture

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        picture = self.np_random.integers(60, size=(14, 18, 3), dtype=np.uint8)
        quarter, row, column, is_flipped = self.np_random.integers([4, 5, 7, 1 + self.flip])
        row, column = row + 7 * (quarter // 2), column + 9 * (quarter % 2)
        picture[row : row + 3, column : column + 3, 1] = 255
        self.answer = 3 - quarter if is_flipped else quarter
        self.observation = {"camera": picture, "flip": np.float32([is_flipped])} if self.flip else picture
        return self.observation, {}

    def step(self, action):
        return self.observation, float(action == self.answer), True, False, {}


class Gate(Counter):
    """The process that steps it first waits for as long as the file `closed` exists."""

    def step(self, action):
        with open("first", "a") as file:  # noqa: PTH123
            file.write(f"{os.getpid()}\n" * (file.tell() == 0))
        while Path("first").read_text().split()[0] == str(os.getpid()) and Path("closed").exists():
            time.sleep(0.02)
        return super().step(action)


class WithAChild(Constant):
    """Starts a process once it is stepped, and never ends it."""

    child = None

    def step(self, action):
        WithAChild.child = WithAChild.child or subprocess.Popen(["sleep", "600"])
        return super().step(action)


class Frames(gym.Env):
    """Each frame is different. Episodes last 3 to 8 steps, and end either way."""

    observation_space = spaces.Dict(camera=spaces.Box(0, 255, (5, 6, 3), np.uint8), x=spaces.Box(0, 1))
    action_space = spaces.Discrete(2)

    def observe(self):
        camera = self.np_random.integers(256, size=(5, 6, 3), dtype=np.uint8)
        return {"camera": camera, "x": self.np_random.random(1, np.float32)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(3, 9)
        return self.observe(), {}

    def step(self, action):
        self.left -= 1
        is_over, is_terminal = self.left == 0, self.np_random.random() < 0.5
        return self.observe(), self.np_random.random(), is_over and is_terminal, is_over, {}


def stacked(depth=3):
    return gym.wrappers.FrameStackObservation(Frames(), depth)


class Target(gym.Env):
    """One step, which pays more the nearer the action is to (2, -30), inside uneven bounds."""

    observation_space = spaces.Box(-1, 1, (1,), np.float32)
    action_space = spaces.Box(np.float32([1, -100]), np.float32([5, 0]))

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return np.ones(1, np.float32), -float(np.abs((action - [2, -30]) / [2, 50]).sum()), True, False, {}


class Party(ParallelEnv):
    """Unlike agents, who come and go over 4 steps. Each is paid its number + 1 for each step that it acts in.

    guest_0 is terminated by step 2 and guest_1 joins then. cook meets a time limit with step 3, and the
    rest with step 4. An observation starts with the step's number. guest_1 may take only action 2.
    """

    possible_agents = ["host", "guest_0", "guest_1", "cook"]
    metadata = {}
    state_space = spaces.Box(0, 9, (2,))

    def observation_space(self, agent):
        return spaces.Box(0, 9, (3 if agent == "host" else 2,))

    def action_space(self, agent):
        box = spaces.Box(np.float32([1, -100]), np.float32([5, 0]))
        return {"host": box, "cook": spaces.MultiDiscrete([2, 3])}.get(agent, spaces.Discrete(3))

    def state(self):
        return np.float32([self.t, 1])

    def observe(self, agents):
        observations = {
            a: np.float32([self.t, *self.rng.random(self.observation_space(a).shape[0] - 1)]) for a in agents
        }
        masks = {"guest_0": np.int8([1, 1, 1]), "guest_1": np.int8([0, 0, 1])}
        return observations, {a: {"action_mask": masks[a]} if a in masks else {} for a in agents}

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.t, self.agents = 0, ["host", "guest_0", "cook"]
        return self.observe(self.agents)

    def step(self, actions):
        assert set(actions) == set(self.agents) and actions.get("guest_1", 2) == 2
        assert all(self.action_space(agent).contains(action) for agent, action in actions.items())
        self.t += 1
        rewards = {agent: self.possible_agents.index(agent) + 1 for agent in actions}
        known = self.agents + ["guest_1"] * (self.t == 2)
        terminations = {agent: (agent, self.t) == ("guest_0", 2) for agent in known}
        truncations = {agent: (agent, self.t) == ("cook", 3) or self.t == 4 for agent in known}
        self.agents = [agent for agent in known if not (terminations[agent] or truncations[agent])]
        observations, infos = self.observe(known)
        return observations, rewards, terminations, truncations, infos


class Solo(ParallelEnv):
    """Any Gymnasium env, as a team of one."""

    possible_agents = ["solo"]
    metadata = {}

    def __init__(self, name, **kwargs):
        self.env = globals()[name](**kwargs)

    def observation_space(self, agent):
        return self.env.observation_space

    def action_space(self, agent):
        return self.env.action_space

    def reset(self, seed=None, options=None):
        self.agents = ["solo"]
        return tuple({"solo": part} for part in self.env.reset(seed=seed))

    def step(self, actions):
        result = self.env.step(actions["solo"])
        self.agents = [] if result[2] or result[3] else self.agents
        return tuple({"solo": part} for part in result)


def boxed(name, **kwargs):
    """A toy with a Box in place of its two actions: the upper half is action 1."""
    return gym.wrappers.TransformAction(
        globals()[name](**kwargs), lambda a: int(a[0] > 0), spaces.Box(-1, 1, (1,))
    )


def pendulum():
    return gym.make("Pendulum-v1", max_episode_steps=9)


class Gated(torch.nn.Module):
    def __init__(self, inputs, outputs, width=8):
        super().__init__()
        self.body = torch.nn.Sequential(
            torch.nn.Linear(inputs, 2 * width), torch.nn.GLU(), torch.nn.Dropout(0.5)
        )
        self.head = torch.nn.Linear(width, outputs)

    def forward(self, observations):
        return self.head(self.body(observations))


class Contrarian(PPO):
    """Seeks the lowest return."""

    def loss(self, batch, prediction):
        return super().loss(batch._replace(advantages=-batch.advantages), prediction)


class ContrarianA3C(A3C):
    def loss(self, batch, prediction):
        return super().loss(batch._replace(advantages=-batch.advantages), prediction)
