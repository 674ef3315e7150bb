"""Whether FQE puts five saved policies in the order of their true returns: `make benchmark-ope`.

The five come from one training run, spread as evenly as it allows. The logs are a fifth from each.
"""

import argparse
import logging
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
from scipy.stats import spearmanr

import corral

GAMMA = 0.99
CASES = {
    "cartpole": (
        "ppo",
        {"env": "CartPole-v1", "rollout_steps": 16, "epochs": 1, "stop.steps": 20_000}
        | {"lr": 3e-4, "minibatch_size": 64, "gae_lambda": 0.95, "clip": 0.2},
        "epsilon:0.3",
    ),
    "pendulum": ("ppo-pendulum", {"stop.steps": 100_000}, "stochastic"),
}


def true_value(checkpoint: Path, env_id: str, episodes: int, horizon: int, seed: int) -> float:
    policy, envs = corral.load_policy(checkpoint), gym.make_vec(env_id, episodes)
    observations, returns, is_on = envs.reset(seed=seed)[0], np.zeros(episodes), np.ones(episodes, bool)
    for step in range(horizon):
        observations, rewards, terminated, truncated, _ = envs.step(policy.act(observations))
        returns += GAMMA**step * rewards * is_on
        if not (is_on := is_on & ~terminated & ~truncated).any():
            break
    return float(returns.mean())


def measure(name: str, seed: int, folder: Path) -> None:
    recipe, overrides, mode = CASES[name]
    keep_all = {"checkpoint": {"every_seconds": 0, "keep": 1000}, "eval.episodes": 0}
    config = corral.load_config(recipe, seed=seed, **overrides, **keep_all)
    run, env_id = corral.train(config, folder / "run"), str(config.env.id)
    saved = sorted(run.path.glob("checkpoints/step-*"))
    saved = [saved[index] for index in np.unique(np.geomspace(1, len(saved), 25).astype(int) - 1)]
    rough = np.array([true_value(own, env_id, 20, 500, seed=0) for own in saved])
    chosen: list[Path] = []
    for level in np.linspace(rough.min(), rough.max(), 5):
        chosen.append(next(saved[i] for i in np.argsort(np.abs(rough - level)) if saved[i] not in chosen))
    for index, own in enumerate(chosen):
        corral.record(
            run, folder / f"logs/{index}.parquet", episodes=40, mode=mode, checkpoint=own, seed=index
        )
    results = [corral.assess(folder / "logs", own, estimators=["dm"]) for own in chosen]
    truths = [true_value(own, env_id, 100, results[0].horizon, seed=1000) for own in chosen]
    estimates = [result.estimates["dm"] for result in results]
    correlation = spearmanr(truths, [own.value for own in estimates])[0]
    print(f"\n{name}, seed {seed}: rank correlation {correlation:.2f}")
    for truth, own, result in zip(truths, estimates, results, strict=True):
        warned = ", with a warning" * bool(result.warnings)
        print(f"true {truth:.1f}, dm {own.value:.1f} ({own.low:.1f} to {own.high:.1f}){warned}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    options = parser.parse_args()
    logging.getLogger("corral").setLevel(logging.WARNING)
    for case in options.cases:
        for own_seed in options.seeds:
            with tempfile.TemporaryDirectory() as scratch:
                measure(case, own_seed, Path(scratch))
