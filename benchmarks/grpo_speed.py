"""GRPO's time for a step beside TRL's. Run it with `make benchmark-grpo GSM8K=FILE`, on an idle machine.

A short trial of each of TRL's settings finds its best. Then that and Corral take turns.
"""

import argparse
import json
import os
import sys
from statistics import median

from trials import Trial, run_trial

CORES = os.cpu_count() or 1
# Threads, and options. Gradient checkpointing, which is on by default in TRL, only costs time here.
TRL_SETTINGS = [
    (CORES, {"rows": 16}),
    (CORES, {"rows": 8}),
    (CORES, {"rows": 4}),
    (CORES, {"rows": 8, "cache_implementation": "static"}),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="a Python with benchmarks/peers.txt installed")
    parser.add_argument("--prompts", required=True, help="GSM8K's test.jsonl")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--steps", type=int, default=2, help="timed in each trial, after one to warm up")
    options = parser.parse_args()

    def trial(library: str, steps: int, threads: int, settings: dict) -> Trial:
        python = sys.executable if library == "corral" else options.peer_python
        arguments = library, options.prompts, threads, steps + 1, json.dumps(settings)
        result = run_trial(python, "grpo_trial.py", *arguments, OMP_NUM_THREADS=str(threads))
        print(f"{library} {settings or ''}: {1 / result.speed:.1f} s, {result.peak_mb:,.0f} MB", flush=True)
        return result

    best = max(TRL_SETTINGS, key=lambda setting: trial("trl", 1, *setting).speed)
    turns = [
        (trial("corral", options.steps, CORES, {}), trial("trl", options.steps, *best))
        for _ in range(options.repeats)
    ]
    own, peer = zip(*turns, strict=True)
    # Only one step, since it takes minutes on a CPU that lacks bfloat16.
    bf16 = (trial("corral", 1, CORES, {"bf16": True}),)
    print("\n| Library | Seconds a step | Range | x TRL | Peak MB | Mean new tokens |\n" + "|---" * 6 + "|")
    peer_seconds = median(1 / each.speed for each in peer)
    for name, trials in {"Corral": own, "Corral, model.bf16=true": bf16, f"TRL, {best[1]}": peer}.items():
        seconds = [1 / each.speed for each in trials]
        times = f"{median(seconds):.1f} | {min(seconds):.1f}-{max(seconds):.1f}"
        sizes = f"{max(each.peak_mb for each in trials):,.0f} | {median(each.length for each in trials):.1f}"
        print(f"| {name} | {times} | {peer_seconds / median(seconds):.2f} | {sizes} |")


if __name__ == "__main__":
    main()
