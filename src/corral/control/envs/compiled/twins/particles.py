"""Twins of two of mpe2's particle worlds."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy import ndarray

from corral.control.envs.compiled.twins.base import Twin

_DT, _KEPT_SPEED, _THRUST = 0.1, 0.75, 5.0
_CONTACT_FORCE, _CONTACT_MARGIN = 100.0, 1e-3
_MOVES = 5
_DIAMETER = 0.3  # Of spread's agents.


class Joint:
    """A real env with its agents' numbers joined, as its twin has them."""

    def __init__(self, env: Any) -> None:
        self._env, self.raw, self.agents = env, env.unwrapped, tuple(env.possible_agents)
        self.observation_space = spaces.Tuple(map(env.observation_space, self.agents))
        self.action_space = spaces.Tuple(map(env.action_space, self.agents))
        self.close = env.close

    def reset(self, seed: int) -> tuple[ndarray, dict]:
        return self._joined(self._env.reset(seed=seed)[0]), {}

    def step(self, action: Any) -> tuple[ndarray, ndarray, bool, bool, dict]:
        observations, rewards, *flags, _ = self._env.step(dict(zip(self.agents, action, strict=True)))
        terminated, truncated = (any(own.values()) for own in flags)
        return self._joined(observations), self._joined(rewards), terminated, truncated, {}

    def _joined(self, by_agent: Any) -> ndarray:
        return np.hstack([by_agent[name] for name in self.agents])


class _Particles(Twin):
    def __init__(self, real: Joint) -> None:
        super().__init__(real)
        self.agents, self.max_episode_steps = real.agents, real.raw.max_cycles
        self.is_continuous = bool(real.raw.continuous_actions)

    def push(self, action: ndarray, first: int, axis: int) -> float:
        """The force along an axis, from the move that starts at `action[first]`."""
        if self.is_continuous:
            return _THRUST * (action[first + 2 + 2 * axis] - action[first + 1 + 2 * axis])
        return _THRUST * (int(action[first] == 2 + 2 * axis) - int(action[first] == 1 + 2 * axis))


class Spread(_Particles):
    """The state holds pairs of x and y: each agent's position, each one's velocity, and the landmarks."""

    arguments = ("N", "local_ratio", "max_cycles", "continuous_actions")

    def __init__(self, real: Joint) -> None:
        super().__init__(real)
        self.count, self.local_ratio = len(real.agents), float(real.raw.local_ratio)
        self.state_size = 6 * self.count

    def start(self, state: ndarray, rng: Any) -> None:
        for first in (0, 4 * self.count):
            for entry in range(first, first + 2 * self.count):
                state[entry] = rng.uniform(-1.0, 1.0)

    def advance(self, state: ndarray, action: ndarray, rng: Any) -> tuple[ndarray, bool]:
        count = self.count
        forces = np.empty(2 * count)
        for entry in range(2 * count):
            forces[entry] = self.push(action, entry // 2 * (_MOVES if self.is_continuous else 1), entry % 2)
        for one in range(count):
            for other in range(one + 1, count):
                distance = _distance(state, one, other)
                overlap = (_DIAMETER - distance) / _CONTACT_MARGIN
                depth = _CONTACT_MARGIN * (max(overlap, 0.0) + math.log1p(math.exp(-abs(overlap))))
                for axis in range(2):
                    force = (
                        _CONTACT_FORCE * depth * (state[2 * one + axis] - state[2 * other + axis]) / distance
                    )
                    forces[2 * one + axis] += force
                    forces[2 * other + axis] -= force
        for entry in range(2 * count):
            state[entry] += _DT * state[2 * count + entry]
            state[2 * count + entry] = _KEPT_SPEED * state[2 * count + entry] + _DT * forces[entry]
        return self.rewards(state), False

    def rewards(self, state: ndarray) -> ndarray:
        uncovered = 0.0
        for landmark in range(2 * self.count, 3 * self.count):
            nearest = math.inf
            for agent in range(self.count):
                nearest = min(nearest, _distance(state, agent, landmark))
            uncovered += nearest
        rewards = np.full(self.count, -(1 - self.local_ratio) * uncovered)
        for one in range(self.count):
            for other in range(self.count):
                if one != other and _distance(state, one, other) < _DIAMETER:
                    rewards[one] -= self.local_ratio
        return rewards

    def observe(self, state: ndarray) -> ndarray:
        """For each: its velocity, its position, where the landmarks and the others lie, and their silence."""
        count = self.count
        seen = np.zeros((count, 6 * count))
        for agent in range(count):
            for axis in range(2):
                place = state[2 * agent + axis]
                seen[agent, axis], seen[agent, 2 + axis] = state[2 * (count + agent) + axis], place
                for landmark in range(count):
                    seen[agent, 4 + 2 * landmark + axis] = state[2 * (2 * count + landmark) + axis] - place
                for slot in range(count - 1):
                    other = slot if slot < agent else slot + 1
                    seen[agent, 4 + 2 * (count + slot) + axis] = state[2 * other + axis] - place
        return seen.ravel()

    def scatter(self, state: ndarray, rng: np.random.Generator) -> None:
        state[:] = rng.uniform(-1, 1, len(state)) * rng.choice([0.3, 2])  # In the smaller, agents collide.

    def impose(self, state: ndarray, real: Joint) -> None:
        world, (positions, velocities, landmarks) = real.raw.world, state.reshape(3, -1, 2).copy()
        for agent, position, velocity in zip(world.agents, positions, velocities, strict=True):
            agent.state.p_pos, agent.state.p_vel = position, velocity
        for landmark, position in zip(world.landmarks, landmarks, strict=True):
            landmark.state.p_pos = position


class SpeakerListener(_Particles):
    """The state: the listener's position and velocity, three landmarks, the message and the goal's index."""

    arguments = ("max_cycles", "continuous_actions")
    state_size = 14

    def start(self, state: ndarray, rng: Any) -> None:
        state[13] = rng.integers(3)
        for entry in (0, 1, 0, 1, 4, 5, 6, 7, 8, 9):  # The first two place the speaker, whom nobody sees.
            state[entry] = rng.uniform(-1.0, 1.0)

    def advance(self, state: ndarray, action: ndarray, rng: Any) -> tuple[tuple[float, float], bool]:
        for axis in range(2):
            state[axis] += _DT * state[2 + axis]
            force = self.push(action, 3 if self.is_continuous else 1, axis)
            state[2 + axis] = _KEPT_SPEED * state[2 + axis] + _DT * force
        for word in range(3):
            state[10 + word] = action[word] if self.is_continuous else int(action[0] == word)
        reward = -(_distance(state, 0, 2 + int(state[13])) ** 2)
        return (reward, reward), False

    def observe(self, state: ndarray) -> ndarray:
        """The goal's colour, and then the listener's velocity, where the landmarks lie, and the message."""
        seen = np.empty(14)
        for index in range(3):
            seen[index], seen[11 + index] = 0.65 if index == state[13] else 0.15, state[10 + index]
        for axis in range(2):
            seen[3 + axis] = state[2 + axis]
            for landmark in range(3):
                seen[5 + 2 * landmark + axis] = state[4 + 2 * landmark + axis] - state[axis]
        return seen

    def scatter(self, state: ndarray, rng: np.random.Generator) -> None:
        state[:] = *rng.uniform(-2, 2, 13), rng.integers(3)

    def impose(self, state: ndarray, real: Joint) -> None:
        world, (position, velocity, *landmarks) = real.raw.world, state[:10].reshape(-1, 2).copy()
        speaker, listener = world.agents
        speaker.goal_b, speaker.state.c = world.landmarks[int(state[13])], state[10:13].copy()
        listener.state.p_pos, listener.state.p_vel = position, velocity
        for landmark, place in zip(world.landmarks, landmarks, strict=True):
            landmark.state.p_pos = place


def _distance(state: ndarray, one: int, other: int) -> float:
    """Between two of the state's pairs."""
    return math.sqrt(
        (state[2 * one] - state[2 * other]) ** 2 + (state[2 * one + 1] - state[2 * other + 1]) ** 2
    )
