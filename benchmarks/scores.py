"""Train each published recipe on three seeds, and score it on 100 fresh episodes: `make scores`."""

import argparse
import logging
import tempfile
from statistics import fmean

import corral

CASES = {
    "ppo-cartpole": ("ppo-cartpole", {}),
    "ppo-pendulum": ("ppo-pendulum", {}),
    "ppo-halfcheetah": ("ppo-halfcheetah", {}),
    "a3c-cartpole": ("a3c-cartpole", {}),
    "a3c-cartpole-ray": ("a3c-cartpole", {"workers.backend": "ray"}),
    "ppo-acrobot-defaults": (
        "ppo",
        {"env": "Acrobot-v1", "stop.steps": 198_656},
    ),  # The last batch under 200k.
}
SEEDS = (0, 1, 2)


def measure(name: str) -> str:
    recipe, overrides = CASES[name]
    best, final, rows = [], [], []
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as folder:
            run = corral.train(corral.load_config(recipe, seed=seed, **overrides), folder)
            best.append(corral.evaluate(run).mean)
            final.append(corral.evaluate(run, checkpoint="latest").mean)
            rows.append(run.metrics()[-1])
    scores = [
        f"{fmean(means):,.1f} ({' / '.join(f'{mean:,.1f}' for mean in means)})" for means in (best, final)
    ]
    steps = max(row["steps"] for row in rows)
    return f"| {name} | {steps:,} | {' | '.join(scores)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    logging.getLogger("corral").setLevel(logging.WARNING)
    names = parser.parse_args().cases
    print("| Case | Steps | Best checkpoint: mean (seeds) | Final policy: mean (seeds) |")
    print("|---" * 4 + "|")
    for name in names:
        print(measure(name), flush=True)


if __name__ == "__main__":
    main()
