"""How the defaults are chosen, and their scores beside those of Stable-Baselines3's defaults.

`search` runs `corral tune` on each task that is not held out. It then trains the defaults, each task's
winner and the consensus of the best trials on all those tasks. `compare` has other seeds, and every task.
"""

import argparse
import json
import logging
import os
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from statistics import fmean, median_low
from typing import Any, NamedTuple

import gymnasium
from trials import unpin_openblas

import corral
from corral.report.comparing.verdicts import judge

SEEDS, TUNING_SEEDS = range(5), range(100, 103)
GOOD = {
    "Acrobot-v1": -100,
    "CartPole-v1": 475,
    "FrozenLake-v1": 0.7,
    "FrozenLake8x8-v1": 0.85,
    "Hopper-v5": 3_800,
    "LunarLander-v3": 200,
    "MountainCar-v0": -110,
    "Pendulum-v1": -150,
    "Walker2d-v5": 4_000,
}
"""The return that is normalised to 1: Gymnasium's threshold, where it has one. Random actions get 0."""


class Task(NamedTuple):
    env: str
    steps: int
    is_held_out: bool = False


ON_POLICY_TASKS = [
    Task("CartPole-v1", 51_200),
    Task("Pendulum-v1", 102_400),
    Task("LunarLander-v3", 102_400),
    Task("Hopper-v5", 102_400),
    Task("Acrobot-v1", 51_200, is_held_out=True),
    Task("Walker2d-v5", 102_400, is_held_out=True),
]
TASKS = {
    "ppo": ON_POLICY_TASKS,
    "a3c": [task._replace(steps=2 * task.steps) for task in ON_POLICY_TASKS],
    "dqn": [
        Task("CartPole-v1", 50_000),
        Task("MountainCar-v0", 100_000),
        Task("LunarLander-v3", 100_000),
        Task("Acrobot-v1", 50_000),
        Task("FrozenLake-v1", 50_000, is_held_out=True),
        Task("FrozenLake8x8-v1", 50_000, is_held_out=True),
    ],
}
SPACES = {
    "ppo": [
        *("lr=log:2e-4:3e-3", "gae_lambda=0.85:0.98", "clip=0.1:0.3"),
        *("minibatch_size=64,128,256", "epochs=5,10,20", "model.activation=tanh,relu"),
    ],
    "a3c": [
        "lr=log:3e-4:5e-3",
        "gae_lambda=0.8:1",
        "rollout_steps=5,10,20,40",
        "normalize_advantages=false,true",
    ],
    "dqn": [
        *("lr=log:1e-4:2e-3", "target_every_updates=log:25:1000", "replay.n_step=1:5"),
        *("model.layer_norm=false,true", "model.dueling=false,true", "normalize_observations=false,true"),
    ],
}
"""No discount, which is part of the problem, and no schedule, which needs a run's length."""


@cache
def random_return(name: str) -> float:
    env, total = gymnasium.make(name), 0.0
    env.action_space.seed(0)
    for seed in range(100):
        env.reset(seed=seed)
        is_over = False
        while not is_over:
            _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            total, is_over = total + float(reward), terminated or truncated
    return total / 100


def normalised(task: Task, score: float) -> float:
    return (score - random_return(task.env)) / (GOOD[task.env] - random_return(task.env))


def shared_keys(algorithm: str, task: Task) -> dict[str, Any]:
    """A3C runs without workers, so that a seed repeats."""
    keys = {"env": task.env, "stop.steps": task.steps, "threads": 1}
    return keys | ({"workers": 0} if algorithm == "a3c" else {})


def final_score(algorithm: str, task: Task, seed: int, keys: dict[str, Any]) -> float:
    quiet = {"eval.episodes": 0, "log.progress": False}
    config = corral.load_config(algorithm, seed=seed, **shared_keys(algorithm, task), **quiet, **keys)
    with tempfile.TemporaryDirectory() as run:
        return corral.evaluate(corral.train(config, run), checkpoint="latest").mean


def peer_score(algorithm: str, task: Task, seed: int, options: argparse.Namespace) -> float:
    """The peer takes an hour in all, so its scores are kept."""
    kept = options.folder / "peer" / f"{algorithm}-{task.env}-{task.steps}-{seed}"
    if not kept.exists():
        trial = [Path(__file__).with_name("defaults_trial.py"), algorithm, task.env, task.steps, seed]
        one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
        score = subprocess.check_output([options.peer_python, *map(str, trial)], text=True, env=one_thread)
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(score)
    return float(kept.read_text())


def best_trials(algorithm: str, task: Task, options: argparse.Namespace) -> list[dict[str, Any]]:
    """The values of a search's best quarter, its winner first."""
    folder = options.folder / f"{algorithm}-{task.env}"
    keys = shared_keys(algorithm, task) | {"seed": 100, "eval.every_steps": task.steps // 2}
    command = [sys.executable, "-m", "corral", "tune", algorithm, *(f"{k}={v}" for k, v in keys.items())]
    command += ["--search", *SPACES[algorithm], "--trials", "24", "--finalists", "1", "--repeats", "1"]
    subprocess.run([*command, "--jobs", str(options.jobs), "--out", folder], check=True, capture_output=True)
    trials = json.loads((folder / "search.json").read_text())["trials"]
    complete = [trial for trial in trials if trial["state"] == "complete"]
    return [trial["values"] for trial in sorted(complete, key=lambda trial: -trial["score"])[:6]]


def search(algorithm: str, options: argparse.Namespace) -> None:
    tasks = [task for task in TASKS[algorithm] if not task.is_held_out]
    best = {task.env: best_trials(algorithm, task, options) for task in tasks}
    pooled = [values for trials in best.values() for values in trials]
    consensus = {key: median_low(values[key] for values in pooled) for key in pooled[0]}
    candidates = {"defaults": {}, "consensus": consensus} | {env: trials[0] for env, trials in best.items()}
    for name, keys in candidates.items():
        means = [
            fmean(normalised(task, final_score(algorithm, task, seed, keys)) for seed in TUNING_SEEDS)
            for task in tasks
        ]
        print(
            f"{algorithm}, {name}: {fmean(means):.2f} {[round(mean, 2) for mean in means]} {keys}", flush=True
        )


def compare(algorithm: str, options: argparse.Namespace) -> None:
    print(
        f"\n| {algorithm} | Steps | Corral | Stable-Baselines3 | Difference | Verdict |\n" + "|---" * 6 + "|"
    )
    own_means, peer_means = [], []
    for task in TASKS[algorithm]:
        own = [normalised(task, final_score(algorithm, task, seed, {})) for seed in SEEDS]
        peer = [normalised(task, peer_score(algorithm, task, seed, options)) for seed in SEEDS]
        own_means.append(fmean(own))
        peer_means.append(fmean(peer))
        found = judge(own, peer)
        interval = "" if found.low is None else f" ({found.low:.2f} to {found.high:.2f})"
        print(
            f"| {task.env}{', held out' * task.is_held_out} | {task.steps:,} | {fmean(own):.2f} "
            f"| {fmean(peer):.2f} | {found.difference:.2f}{interval} | {found.verdict} |",
            flush=True,
        )
    print(f"| Mean | | {fmean(own_means):.2f} | {fmean(peer_means):.2f} | | |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["search", "compare"])
    parser.add_argument("algorithms", nargs="+", choices=TASKS)
    parser.add_argument("--peer-python", default=sys.executable, help="One that has Stable-Baselines3")
    parser.add_argument(
        "--folder", type=Path, default=Path("runs/defaults"), help="Keeps searches and scores"
    )
    parser.add_argument("--jobs", type=int, default=1, help="Trials at once")
    options = parser.parse_args()
    if options.job == "compare" and "a3c" in options.algorithms:
        parser.error("Stable-Baselines3 has no A3C")
    unpin_openblas()
    logging.getLogger("corral").setLevel(logging.ERROR)
    for algorithm in options.algorithms:
        (search if options.job == "search" else compare)(algorithm, options)


if __name__ == "__main__":
    main()
