"""Simulated logs whose targets' true values are known."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy import ndarray

GAMMA = 0.99


@dataclass
class World:
    """A table of states. The last is the end, which pays nothing and is never left."""

    moves: ndarray
    """[states, actions, next states] probabilities."""
    rewards: ndarray
    """[states, actions] means."""
    noise: float = 0.0

    def value(self, policy: ndarray, horizon: int, start: int = 0) -> float:
        values = np.zeros(len(policy))
        for _ in range(horizon):
            values = (policy * (self.rewards + GAMMA * self.moves @ values)).sum(1)
        return float(values[start])

    def log(self, policy: ndarray, episodes: int, seed: int, start: int = 0) -> dict[str, ndarray]:
        rng, end, steps = np.random.default_rng(seed), len(policy) - 1, []
        names, states = np.arange(episodes), np.full(episodes, start)
        while len(names):
            actions = draw(policy[states], rng)
            following = draw(self.moves[states, actions], rng)
            rewards = self.rewards[states, actions] + self.noise * rng.standard_normal(len(names))
            steps.append((names, states, actions, rewards, following == end, policy[states, actions]))
            names, states = names[following != end], following[following != end]
        roles = "episode", "obs", "action", "reward", "terminated", "action_prob"
        return dict(zip(roles, map(np.concatenate, zip(*steps, strict=True)), strict=True))


def draw(probabilities: ndarray, rng: np.random.Generator) -> ndarray:
    return (probabilities.cumsum(1)[:, :-1] < rng.random((len(probabilities), 1))).sum(1)


def epsilon_greedy(best: ndarray, actions: int, epsilon: float) -> ndarray:
    return (1 - epsilon) * np.eye(actions)[best] + epsilon / actions


CLIFF_START = 36


def cliff_walk() -> World:
    """4 x 12, with a wall for the cliff: -1 a step, and 10 at the goal. Actions: up, right, down, left."""
    moves, rewards = np.zeros((48, 4, 48)), np.full((48, 4), -1.0)
    for state, action in np.ndindex(47, 4):
        row, column = np.add(divmod(state, 12), [(-1, 0), (0, 1), (1, 0), (0, -1)][action])
        is_open = 0 <= row < 4 and 0 <= column < 12 and not (row == 3 and 0 < column < 11)
        moves[state, action, 12 * row + column if is_open else state] = 1
    rewards[moves[:, :, 47] == 1] = 10
    moves[47, :, 47], rewards[47] = 1, 0
    return World(moves, rewards)


def cliff_policy(epsilon: float) -> ndarray:
    """Up from the start, right along every row, and down the last column."""
    best = np.where(np.arange(48) % 12 == 11, 2, 1)
    best[CLIFF_START] = 0
    return epsilon_greedy(best, 4, epsilon)


class Problem(NamedTuple):
    log: Callable[[int], dict[str, ndarray]]
    target: Callable[[ndarray], ndarray]
    truth: float
    horizon: int
    logged_truth: float


def maze(logged_epsilon: float, target_epsilon: float, ending: float) -> Problem:
    """300 episodes among 8 random states, with noisy rewards. A step is the last with the chance `ending`."""
    rng = np.random.default_rng(0)
    moves = np.concatenate([rng.dirichlet(np.ones(8), (9, 3)) * (1 - ending), np.full((9, 3, 1), ending)], 2)
    rewards = rng.uniform(0, 2, (9, 3))
    moves[8], rewards[8] = np.eye(9)[8], 0
    world, horizon = World(moves, rewards, noise=0.5), round(1.5 / ending)
    logged, target = (epsilon_greedy(rewards.argmax(1), 3, own) for own in (logged_epsilon, target_epsilon))
    truth, logged_truth = world.value(target, horizon), world.value(logged, horizon)
    return Problem(
        lambda seed: world.log(logged, 300, seed), target.__getitem__, truth, horizon, logged_truth
    )


def shop(click_rate: float) -> Problem:
    """200 users of 5 kinds, who each come about 10 times, and each have a keenness of their own."""
    rng = np.random.default_rng(0)
    rates = click_rate * rng.uniform(0.3, 1.7, (5, 4))
    logged, target = rng.dirichlet(np.full(4, 8.0), 5), epsilon_greedy(rates.argmax(1), 4, 0.5)

    def log(seed: int) -> dict[str, ndarray]:
        rng = np.random.default_rng(seed)
        users = np.repeat(np.arange(200), rng.geometric(0.1, 200))
        kinds, keenness = rng.integers(5, size=200)[users], rng.uniform(0.1, 1.9, 200)[users]
        actions = draw(logged[kinds], rng)
        clicks = rng.random(len(users)) < keenness * rates[kinds, actions]
        return {
            "cluster": users,
            "obs": kinds,
            "action": actions,
            "reward": clicks,
            "action_prob": logged[kinds, actions],
        }

    truth, logged_truth = (float((own * rates).sum(1).mean()) for own in (target, logged))
    return Problem(log, target.__getitem__, truth, 1, logged_truth)


PROBLEMS = {
    "maze": lambda: maze(0.7, 0.5, ending=0.25),
    "repeat-users": lambda: shop(0.3),
    "poor-overlap": lambda: maze(1.0, 0.1, ending=0.15),
    "rare-clicks": lambda: shop(0.008),
}
