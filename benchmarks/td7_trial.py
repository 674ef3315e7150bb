"""One timed run of TD7, in its own process: td7_trial.py ENGINE WIDTH THREADS SECONDS SEED."""

import sys

from stopwatch import Stopwatch

import corral

if __name__ == "__main__":
    engine, (width, threads, seconds, seed) = sys.argv[1], map(float, sys.argv[2:])
    model = {"hidden": [int(width)] * 2, "embedding": int(width)}
    config = corral.load_config(
        "td7-halfcheetah", engine=engine, model=model, threads=int(threads), seed=int(seed)
    )
    stopwatch = Stopwatch(seconds, warm_up_steps=300)
    stopwatch.time_corral(config.replace(lr=3e-4, warmup_steps=260, report_steps=20, log={"progress": False}))
    stopwatch.report()
