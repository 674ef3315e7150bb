"""Simulated logs that invite a wrong verdict, and easy ones in which a real gain should be found."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray
from ope_problems import GAMMA, PROBLEMS, draw, epsilon_greedy


class Case(NamedTuple):
    logs: dict[str, ndarray]
    targets: list[Callable[[ndarray], ndarray]]
    gains: list[float]
    """Each target's true value, less the logged policy's."""
    options: dict[str, Any]


def bandit(obs: ndarray, logged: ndarray, means: ndarray, noise: float, rng: np.random.Generator) -> dict:
    """One row for each of `obs`, from [rows, actions] tables of probabilities and mean rewards."""
    rows, actions = np.arange(len(obs)), draw(logged, rng)
    rewards = means[rows, actions] + noise * rng.standard_normal(len(obs))
    return {"obs": obs, "action": actions, "reward": rewards, "action_prob": logged[rows, actions]}


def always(*chances: float) -> Callable[[ndarray], ndarray]:
    return lambda obs: np.tile(chances, (len(obs), 1))


def unsupported_segment(seed: int, actions: int = 3, rows: int = 2000) -> Case:
    """A coupon, action 0, gains 0.3. The top 4% by the first feature never get one, and there it loses 10."""
    rng = np.random.default_rng(seed)
    obs = rng.random((rows, 2))
    is_barred = obs[:, 0] > 0.96
    logged, means = np.full((rows, actions), 1 / actions), np.zeros((rows, actions))
    logged[is_barred] = [0] + [1 / (actions - 1)] * (actions - 1)
    means[:, 0] = np.where(is_barred, -10, 0.3)
    gain = 0.96 * 0.3 * (1 - 1 / actions) - 0.04 * 10
    return Case(bandit(obs, logged, means, 0.5, rng), [always(*np.eye(actions)[0])], [gain], {})


def hidden_confounder(seed: int, rows: int = 1000) -> Case:
    """Keen users pay 2 more, and get action 1 four times in five. It costs 0.5. obs lacks keenness."""
    rng = np.random.default_rng(seed)
    is_keen = rng.random((rows, 1)) < 0.5
    logged, means = np.where(is_keen, [0.2, 0.8], [0.8, 0.2]), 2 * is_keen + np.array([0, -0.5])
    logs = bandit(rng.random(rows), logged, means, 0.5, rng)
    return Case(logs, [always(0.1, 0.9), always(0.9, 0.1)], [-0.2, 0.2], {})


def many_actions(seed: int, rows: int = 6000, actions: int = 1000) -> Case:
    """Each action's reward is linear in obs. The target picks evenly among the best tenth."""
    slopes = np.random.default_rng(0).standard_normal((4, actions)) / 4

    def target(obs: ndarray) -> ndarray:
        means = obs @ slopes
        is_top = means >= np.partition(means, -actions // 10, axis=1)[:, [-actions // 10]]
        return is_top / is_top.sum(1, keepdims=True)

    rng = np.random.default_rng(seed)
    obs, chosen = rng.standard_normal((rows, 4)), rng.integers(actions, size=rows)
    rewards = (obs * slopes.T[chosen]).sum(1) + 0.5 * rng.standard_normal(rows)
    logs = {"obs": obs, "action": chosen, "reward": rewards, "action_prob": np.full(rows, 1 / actions)}
    fresh = np.random.default_rng(1).standard_normal((500, 4))
    return Case(logs, [target], [float((target(fresh) * (fresh @ slopes)).sum(1).mean())], {})


def cartpole(policy: Callable[[ndarray], ndarray], episodes: int, steps: int, seed: int) -> dict:
    """Episodes of up to `steps` steps, without probabilities."""
    import gymnasium as gym

    envs, rng = gym.make_vec("CartPole-v1", episodes), np.random.default_rng(seed)
    obs, is_on, parts = envs.reset(seed=seed)[0], np.ones(episodes, bool), []
    for _ in range(steps):
        actions = draw(policy(obs), rng)
        following, rewards, terminated, _, _ = envs.step(actions)
        parts.append([own[is_on] for own in (np.arange(episodes), obs, actions, rewards, terminated)])
        obs, is_on = following, is_on & ~terminated
    roles = "episode", "obs", "action", "reward", "terminated"
    return dict(zip(roles, map(np.concatenate, zip(*parts, strict=True)), strict=True))


def balancer(sharpness: float) -> Callable[[ndarray], ndarray]:
    """Pushes the cart under the pole, the more surely the sharper it is."""

    def policy(obs: ndarray) -> ndarray:
        right = (1 + np.tanh(sharpness * (obs @ [0.05, 0.2, 3.0, 1.0]))) / 2
        return np.stack([1 - right, right], 1)

    return policy


def experts_logs(seed: int, sharpness: float = 3.0) -> Case:
    """60 episodes of CartPole that never fall. The uniform target is worth 18.1 over 30 steps."""
    gain = 18.1 - (1 - GAMMA**30) / (1 - GAMMA)
    return Case(cartpole(balancer(sharpness), 60, 40, seed), [always(0.5, 0.5)], [gain], {"horizon": 30})


def equal_candidates(seed: int, rows: int = 2000) -> Case:
    """No action matters, so 20 unrelated rules are all worth what the logged policy is."""
    rng = np.random.default_rng(seed)
    logs = bandit(rng.integers(50, size=rows), np.full((rows, 4), 0.25), np.ones((rows, 4)), 1.0, rng)
    rules = [epsilon_greedy(best, 4, 0.2).__getitem__ for best in rng.integers(4, size=(20, 50))]
    return Case(logs, rules, [0.0] * 20, {"estimators": ["is", "pdis", "wis", "wpdis"]})


def small_gain(seed: int, has_probabilities: bool = True, rows: int = 500) -> Case:
    """Action 0 gains where the first of four features is high. The logged policy leans on the second."""
    rng = np.random.default_rng(seed)
    obs = rng.uniform(-1, 1, (rows, 4))
    lean = 0.15 * obs[:, [1]] * [1, -1, 0]
    means = obs[:, [2]] + 0.45 * obs[:, [0]] * [1, 0, 0]
    logs = bandit(obs, 1 / 3 + lean, means, 0.7, rng)
    if not has_probabilities:
        del logs["action_prob"]

    def target(batch: ndarray) -> ndarray:
        return np.where(batch[:, [0]] > 0, [0.8, 0.1, 0.1], [0.1, 0.45, 0.45])

    return Case(logs, [target], [0.45 * 0.7 / 4], {})


def maze_gain(seed: int) -> Case:
    """The maze of the coverage benchmark. Its target is the greedier, and so gains."""
    maze = PROBLEMS["maze"]()
    return Case(maze.log(seed), [maze.target], [maze.truth - maze.logged_truth], {"horizon": maze.horizon})


CASES: dict[str, Callable[[int], Case]] = {
    "unsupported-segment": unsupported_segment,
    "hidden-confounder": hidden_confounder,
    "many-actions": many_actions,
    "experts-logs": experts_logs,
    "equal-candidates": equal_candidates,
    "small-gain": small_gain,
    "small-gain-dm": lambda seed: small_gain(seed, has_probabilities=False),
    "maze-gain": maze_gain,
}
