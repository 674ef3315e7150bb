"""Compiled envs for tests. A line that must be named in a message ends with `# here`."""

import math

import numpy as np
from gymnasium import spaces

from corral import CompiledEnv

LEVELS = {"low": 1.0}


class Walk(CompiledEnv):
    """The state is a position and the time. It goes wrong at time 25, in the way that `fault` numbers."""

    observation_space = spaces.Box(-99, 99, (3,))
    action_space = spaces.Discrete(3, start=-1)
    state_size = 2
    info_keys = ("time", "success")

    def __init__(self, goal=2.0, limit=6, fault=0):
        self.goal, self.max_episode_steps, self.fault = goal, limit, fault
        self.prices = [1.0, 2.0, 4.0]

    @property
    def wall(self):
        return -self.goal

    def start(self, state, rng):
        state[0] = rng.integers(-1, 2)

    def advance(self, state, action, rng):
        state += np.array([action, 1.0])
        noise = rng.normal() + rng.exponential(2.0) + rng.poisson(3.0) + rng.poisson(30.0) + rng.uniform(1, 2)
        return noise - self.price(action + 1, state[1] == 25), state[0] >= self.goal

    def price(self, index, is_late):
        fault = self.fault if is_late else 0
        if fault == 1:
            return self.prices[index + 3]  # here: IndexError
        if fault == 2:
            raise ValueError("closed for the day")  # here: ValueError
        if fault == 3:
            return np.float64(1) / (fault - 3)  # here: FloatingPointError
        return math.inf if fault == 4 else self.prices[index]

    def observe(self, state):
        return state[0], state[1], state[0] > 0

    def mask(self, state):
        is_open = not (self.fault == 5 and state[1] == 25)
        return is_open and state[0] > self.wall, is_open, is_open

    def info(self, state):
        return state[1], state[0] >= self.goal


class Plain(CompiledEnv):
    observation_space = spaces.Box(-99, 99, (2,))
    action_space = spaces.Discrete(2)
    state_size, max_episode_steps = 2, 5
    table, levels = np.zeros(2), LEVELS

    def start(self, state, rng):
        state[0] = rng.random()

    def advance(self, state, action, rng):
        state[1] += 1
        return 1.0, False


class Slider(Plain):
    action_space = spaces.Box(np.float32([[0, -4]]), np.float32([[1, 4]]))

    def advance(self, state, action, rng):
        state[:] = action[0]
        action[:] = 0
        return 1.0, False


class Dials(Plain):
    action_space = spaces.MultiDiscrete([2, 3], start=[5, -1])

    def advance(self, state, action, rng):
        state[:] = action
        return 1.0, False

    def mask(self, state):
        return np.array([1, 1, state[0] > 5, 1, 1])


class OwnStep(Plain):
    def step(self, action):
        return super().step(1 - action)


def padded(state):
    return np.pad(state, 1)  # here: CallsHelper


class CallsHelper(Plain):
    def observe(self, state):
        return padded(state)[1:-1]


class Counts(Plain):
    def start(self, state, rng):
        self.steps = 0  # here: Counts


class WritesTable(Plain):
    def start(self, state, rng):
        self.table[0] = 0  # here: WritesTable


class ReadsDict(Plain):
    def start(self, state, rng):
        state[0] = self.levels["low"]  # here: ReadsDict


class ReadsGlobalDict(Plain):
    def start(self, state, rng):
        state[0] = LEVELS["low"]  # here: ReadsGlobalDict


class Unseeded(Plain):
    def start(self, state, rng):
        state[0] = np.random.rand()  # here: Unseeded


class Clips(Plain):
    def start(self, state, rng):
        state[0] = np.clip(rng.normal(), -1, 1)  # here: Clips


class Chooses(Plain):
    def start(self, state, rng):
        state[0] = rng.choice(3)  # here: Chooses


class Overflows(Plain):
    def advance(self, state, action, rng):
        return float((int(action) + 3) ** 50), False


class ObservesTooMuch(Plain):
    def observe(self, state):
        return state[0], state[1], 0.0


class ReturnsState(Plain):
    def start(self, state, rng):
        return np.ones(2)


class ReturnsFive(Plain):
    def advance(self, state, action, rng):
        return state, 1.0, False, False, {}


class AllowsNothing(Plain):
    def mask(self, state):
        return False, False


class OutOfBounds(Plain):
    def advance(self, state, action, rng):
        return state[2], False  # here: OutOfBounds


class Sizeless(Plain):
    state_size = 0


class Rebinds(Plain):
    def advance(self, state, action, rng):
        state = state + 1
        return state[0], False
