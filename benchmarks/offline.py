"""BC and IQL: their scores from logs alone, IQL's speed and memory, and the verdicts on what it learns."""

import argparse
import json
import logging
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import offline_logs
import polars as pl
from stopwatch import Stopwatch
from trials import run_trial, setting, take_turns, unpin_openblas

import corral

SEEDS = (0, 1, 2)
UPDATES = 30_000  # On HalfCheetah, for both libraries.
TASKS = {
    "cartpole": ("CartPole-v1", {}),
    "pendulum": ("Pendulum-v1", {}),
    "halfcheetah": ("HalfCheetah-v5", {"updates_per_step": UPDATES // 50}),
}
QUIET = {"log.progress": False}


def scores(folder: Path, peer_python: str | None) -> None:
    """Of the final policy. The env plays no part in training."""
    for task, (env, keys) in TASKS.items():
        logs = getattr(offline_logs, task)(folder)
        for name in "iql", "bc":
            config = corral.load_config(
                name, logs=str(logs), env=env, **keys, **QUIET, **{"eval.episodes": 0}
            )
            with tempfile.TemporaryDirectory() as runs:
                trained = [corral.train(config.replace(seed=seed), f"{runs}/{seed}") for seed in SEEDS]
                means = [round(corral.evaluate(run, checkpoint="latest").mean) for run in trained]
            print(task, name, means, flush=True)
    print(
        "halfcheetah logging policy",
        round(corral.evaluate(folder / "half-trained", checkpoint="latest").mean),
    )
    for seed in SEEDS if peer_python else ():
        trial = [peer_python, Path(__file__).with_name("d3rlpy_trial.py"), "score", logs, UPDATES, seed]
        output = subprocess.run(list(map(str, trial)), capture_output=True, text=True, check=True).stdout
        print("halfcheetah d3rlpy", round(json.loads(output.splitlines()[-1])["score"]), flush=True)


def speed(folder: Path, peer_python: str) -> None:
    logs = offline_logs.halfcheetah(folder)
    contenders = {
        "Corral": [setting(sys.executable, "offline.py", "trial", logs, 8)],
        "d3rlpy": [setting(peer_python, "d3rlpy_trial.py", "speed", logs, 8, threads=own) for own in (1, 2)],
    }
    take_turns("IQL's updates", contenders, repeats=3)


def trial(logs: str, seconds: str, seed: str) -> None:
    """At d3rlpy's default sizes."""
    keys = {"model.hidden": [256, 256], "lr": 3e-4, "updates_per_step": 50, "logs.test_share": 0}
    config = corral.load_config("iql", logs=logs, seed=int(seed), **keys, **QUIET, **{"eval.episodes": 0})
    stopwatch = Stopwatch(float(seconds))

    class Timer(corral.Callback):
        def on_step(self, row: dict) -> bool:
            return stopwatch.batch_done(row["updates"])

    with tempfile.TemporaryDirectory() as run:
        corral.train(config.replace(stop={"steps": None}), run, callbacks=[Timer()])
    stopwatch.report()


def memory(folder: Path) -> None:
    """The peak for a million rows of HalfCheetah's widths, above that for a thousand."""
    rng, peaks = np.random.default_rng(0), []
    for rows in 1_000, 1_000_000:
        states = rng.standard_normal((rows + 1, 17), np.float32)
        columns = {
            "episode": np.arange(rows) // 1000 if rows > 1000 else np.arange(rows) // 10,
            "obs": states[:-1],
            "next_obs": states[1:],
            "action": rng.uniform(-1, 1, (rows, 6)).astype(np.float32),
            "reward": rng.random(rows),
        }
        pl.DataFrame(columns).write_parquet(file := folder / "wide.parquet")
        peaks.append(run_trial(sys.executable, "offline.py", "trial", file, 2, 0).peak_mb)
    arrays = sum(column.nbytes for column in columns.values()) / 2**20
    print(
        f"The arrays have {arrays:.0f} MB. The peak rises by {peaks[1] - peaks[0]:.0f} MB, to {peaks[1]:.0f}."
    )


def offers(file: Path, seed: int, gain: float, rows: int = 2_000) -> None:
    """One of three offers, by region, adds `gain` to a chance of buying. Age matters whatever is offered."""
    rng = np.random.default_rng(seed)
    region, age = rng.integers(3, size=rows), rng.integers(18, 80, rows)
    chances = np.where((age > 50)[:, None], [0.5, 0.25, 0.25], [0.2, 0.4, 0.4])
    offer = (rng.random((rows, 1)) > chances.cumsum(1)).sum(1)
    columns = {
        "region": np.array(["north", "south", "west"])[region],
        "age": age,
        "action": np.array(["call", "coupon", "mail"])[offer],
        "reward": 1 * (rng.random(rows) < age / 200 + gain * (offer == region)),
        "action_prob": chances[np.arange(rows), offer],
    }
    pl.DataFrame(columns).write_csv(file)


def verdicts(folder: Path) -> None:
    """Train on a CSV file, and judge the run on the same file."""
    for gain, count in (0, 100), (0.3, 20):
        found = Counter[str]()
        for seed in range(count):
            offers(file := folder / "offers.csv", seed, gain)
            config = corral.load_config("iql", logs={"path": file, "columns": {"obs": "region,age"}}, **QUIET)
            with tempfile.TemporaryDirectory() as run:
                found[corral.assess(file, corral.train(config, run)).verdict] += 1
        print(f"With a gain of {gain}: {dict(found)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", choices=["scores", "speed", "memory", "verdicts"])
    parser.add_argument("--peer-python", help="One that has d3rlpy")
    parser.add_argument("--folder", type=Path, default=Path("runs/offline-logs"), help="Keeps the logs")
    arguments = parser.parse_args()
    if "speed" in arguments.jobs and not arguments.peer_python:
        parser.error("speed needs --peer-python")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    unpin_openblas()
    logging.getLogger("corral").setLevel(logging.ERROR)
    # Memory goes first: a trial's peak starts from this process's, which the other jobs raise.
    for job in sorted(arguments.jobs, key=lambda job: job != "memory"):
        globals()[job](arguments.folder, *([arguments.peer_python] if job in ("scores", "speed") else []))


if __name__ == "__main__":
    if sys.argv[1:2] == ["trial"]:
        trial(*sys.argv[2:])
    else:
        main()
