"""How often intervals cover the truth with estimated propensities, and for slates."""

import argparse
from collections import Counter
from collections.abc import Callable
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray
from ope_problems import draw
from scipy.special import expit, softmax
from trials import unpin_openblas

import corral

TRUTH_ROWS = 2_000_000


class Problem(NamedTuple):
    log: Callable[[int], dict[str, ndarray]]
    target: Callable[[Any], ndarray]
    truth: float
    options: dict[str, Any]


def _bandit(logged: Callable[[ndarray], ndarray], visits: int) -> Problem:
    """The logged policy and the rewards go by the same features, so ignoring that would mislead."""

    def means(obs: ndarray) -> ndarray:
        return (
            obs[:, [0]] + np.abs(obs[:, [1]]) + np.column_stack([obs[:, 0], -obs[:, 1], 0.3 + 0 * obs[:, 2]])
        )

    def target(obs: ndarray) -> ndarray:
        return 0.1 + 0.7 * np.eye(3)[np.where(obs[:, 0] > 0.3, 0, np.where(obs[:, 1] < 0, 1, 2))]

    def log(seed: int, rows: int = 2_000) -> dict[str, ndarray]:
        rng, user = np.random.default_rng(seed), np.arange(rows) // visits
        obs = rng.uniform(-1, 1, (rows, 4))
        obs[:, 0] = obs[user * visits, 0]
        action, noise = draw(logged(obs), rng), rng.standard_normal(rows)
        reward = means(obs)[np.arange(rows), action] + 0.5 * noise + 0.5 * rng.standard_normal(rows)[user]
        return {"obs": obs, "action": action, "reward": reward, "cluster": user}

    obs = np.random.default_rng(0).uniform(-1, 1, (TRUTH_ROWS, 4))
    return Problem(log, target, (target(obs) * means(obs)).sum(1).mean(), {"estimate_propensities": True})


def linear() -> Problem:
    return _bandit(lambda obs: softmax(obs[:, :2] @ np.array([[1, -0.5, 0], [0, 0.8, -0.6]]), 1), visits=1)


def rules() -> Problem:
    """Thresholds that interact, with 45% exploration, and users who come five times."""

    def logged(obs: ndarray) -> ndarray:
        is_high, is_far = obs[:, 0] > 0, np.abs(obs[:, 1]) > 0.5
        return 0.15 + 0.55 * np.eye(3)[np.where(is_high & is_far, 0, np.where(is_high | is_far, 1, 2))]

    return _bandit(logged, visits=5)


def three_steps() -> Problem:
    """A dose raises a level, which pays, and costs 0.2. The logged policy doses more when it is low."""

    def target(level: ndarray) -> ndarray:
        return np.column_stack([1 - (dose := np.where(level < 0.5, 0.8, 0.3)), dose])

    def play(chance: Callable[[ndarray], ndarray], count: int, seed: int) -> dict[str, ndarray]:
        rng, steps = np.random.default_rng(seed), []
        level = rng.standard_normal(count)
        for t in range(3):
            dose = 1 * (rng.random(count) < chance(level))
            after = 0.7 * level + 0.5 * dose + 0.3 * rng.standard_normal(count)
            steps.append((np.arange(count), np.full(count, t), level, dose, after - 0.2 * dose))
            level = after
        return dict(
            zip(
                ("episode", "t", "obs", "action", "reward"),
                map(np.concatenate, zip(*steps, strict=True)),
                strict=True,
            )
        )

    truth = play(lambda level: target(level)[:, 1], TRUTH_ROWS, 0)["reward"].sum() / TRUTH_ROWS
    options = {"estimate_propensities": True, "gamma": 1}
    return Problem(lambda seed: play(lambda level: expit(-0.8 * level), 700, seed), target, truth, options)


def slates(estimator: str, count: int = 2_000) -> Problem:
    """3 of 5 items for 4 kinds of user, by Plackett-Luce. For rips, a good item above takes clicks away."""
    rng = np.random.default_rng(0)
    appeal, every = rng.uniform(0.1, 0.7, (4, 5)), np.array(list(permutations(range(5), 3)))
    clicks = appeal[:, every] * [1, 0.7, 0.5]
    if estimator == "rips":
        clicks[..., 1:] *= np.cumprod(1 - appeal[:, every[:, :-1]], 2)

    def tables(scores: ndarray) -> tuple[ndarray, ndarray]:
        """[users, slates] probabilities, and [users, slates, positions, items] for the estimator."""
        is_shown = np.eye(5)[every]
        left = np.exp(scores)[:, None, None] * (1 - is_shown.cumsum(1) + is_shown)
        given_above = left / left.sum(3, keepdims=True)
        whole = (given_above * is_shown).sum(3).prod(2)
        marginal = np.einsum("us,spi->upi", whole, is_shown)[:, None].repeat(len(every), 1)
        return whole, given_above if estimator == "rips" else marginal

    (logged, logged_table), (wanted, target_table) = tables(rng.normal(0, 0.4, (4, 5))), tables(3 * appeal)

    def log(seed: int) -> dict[str, ndarray]:
        rng = np.random.default_rng(seed)
        users = rng.integers(4, size=count)
        user, slate, position = users.repeat(3), draw(logged[users], rng).repeat(3), np.tile(range(3), count)
        item = every[slate, position]
        return {
            "episode": np.arange(count).repeat(3),
            "rank": position + 1,
            "obs": user,
            "action": item,
            "reward": rng.random(3 * count) < clicks[user, slate, position],
            "action_prob": logged_table[user, slate, position, item],
            "new": target_table[user, slate, position, item],
        }

    options = {"columns": {"position": "rank"}, "estimators": [estimator], "target_column": "new"}
    return Problem(log, None, (wanted * clicks.sum(2)).sum(1).mean(), options)


PROBLEMS = {
    "linear": linear,
    "rules": rules,
    "three-steps": three_steps,
    "iips": lambda: slates("iips"),
    "rips": lambda: slates("rips"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--logs", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=1)
    arguments = parser.parse_args()
    unpin_openblas()
    for name in arguments.problems:
        problem, covered, warned = PROBLEMS[name](), Counter[str](), 0
        for seed in range(arguments.first_seed, arguments.first_seed + arguments.logs):
            result = corral.assess(problem.log(seed), problem.target, **problem.options)
            for key, estimate in result.estimates.items():
                covered[key] += int(estimate.low <= problem.truth <= estimate.high)
            warned += bool(result.warnings)
        counts = ", ".join(f"{key} {count}" for key, count in covered.items())
        print(f"{name}: of {arguments.logs} logs, {warned} warned. Covered: {counts}", flush=True)


if __name__ == "__main__":
    main()
