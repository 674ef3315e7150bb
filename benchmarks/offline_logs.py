"""The logs that offline.py learns from. Each function writes its file once, and gives its path."""

from pathlib import Path

import gymnasium
import numpy as np
import polars as pl

import corral

QUIET = {"log.progress": False, "threads": 1, "seed": 100}


def cartpole(folder: Path) -> Path:
    """5,000 episodes of uniformly random actions."""
    if (file := folder / "cartpole.parquet").exists():
        return file
    env, rng, rows = gymnasium.make("CartPole-v1"), np.random.default_rng(100), []
    for episode in range(5_000):
        (obs, _), is_over = env.reset(seed=10**6 + episode), False
        while not is_over:
            action = int(rng.integers(2))
            following, reward, terminated, truncated, _ = env.step(action)
            rows.append((episode, obs.tolist(), action, reward, following.tolist(), terminated, truncated))
            obs, is_over = following, terminated or truncated
    names = ["episode", "obs", "action", "reward", "next_obs", "terminated", "truncated"]
    pl.DataFrame(rows, names, orient="row").with_columns(action_prob=0.5).write_parquet(file)
    return file


def pendulum(folder: Path) -> Path:
    """250 episodes each of a poor policy and a fair one: SAC, stopped once it passes -1,200 and -600."""
    logs = folder / "pendulum"
    for name, reward in ("poor", -1_200), ("fair", -600):
        if not (file := logs / f"{name}.parquet").exists():
            slowly = {"lr": 3e-4, "eval.every_steps": 100, "report_steps": 100, "stop.steps": 50_000}
            config = corral.load_config("sac-pendulum", **QUIET, **slowly, **{"stop.reward": reward})
            corral.record(corral.train(config, folder / name), file, episodes=250)
    return logs


def halfcheetah(folder: Path) -> Path:
    """200 episodes of a PPO that is stopped at half of its final score."""
    if not (file := folder / "halfcheetah.parquet").exists():
        half = {"stop.reward": 2_700, "eval.every_steps": 20_000, "lr.start": 3e-4, "entropy_coef": 0}
        half |= {"model.activation": "relu", "model.log_std": -1.5, "gamma": 0.98, "gae_lambda": 0.92}
        run = corral.train(corral.load_config("ppo-halfcheetah", **QUIET, **half), folder / "half-trained")
        corral.record(run, file, episodes=200)
    return file
