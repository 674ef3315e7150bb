"""How soon `corral train` answers a Ctrl-C, and how soon it has saved and gone. Medians of 3."""

import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

RECIPES = "ppo-cartpole", "ppo-halfcheetah", "dqn-cartpole", "sac-pendulum", "sac-halfcheetah"


def interrupt(recipe: str, after_seconds: float) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "corral", "train", recipe, "stop.steps=1000000000", "--out", folder]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        metrics = Path(folder, "metrics.jsonl")
        while not (metrics.exists() and metrics.stat().st_size) and process.poll() is None:
            time.sleep(0.1)
        time.sleep(after_seconds)
        sent = time.perf_counter()
        process.send_signal(signal.SIGINT)
        assert any(line.startswith("Stopping after") for line in process.stderr)
        answered = time.perf_counter()
        process.communicate()
        return answered - sent, time.perf_counter() - sent


if __name__ == "__main__":
    print("| Recipe | Answers, s | Has saved and exited, s |\n|---|---|---|")
    for recipe in RECIPES:
        answers, exits = zip(*(interrupt(recipe, seconds) for seconds in (1.0, 1.7, 2.4)), strict=True)
        print(f"| {recipe} | {median(answers):.2f} | {median(exits):.2f} |", flush=True)
