"""Train each published recipe on three seeds, and score it on fresh episodes: `make scores`."""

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
    "dqn-cartpole": ("dqn-cartpole", {}),
    "sac-pendulum": ("sac-pendulum", {}),
    "sac-halfcheetah": ("sac-halfcheetah", {"stop.steps": 60_000}),
    "maddpg-two-step": ("maddpg-two-step", {}),
    "maddpg-speaker-listener": ("maddpg-speaker-listener", {}),
    "maddpg-speaker-listener-independent": ("maddpg-speaker-listener", {"local_critics": True}),
    "maddpg-spread": ("maddpg-spread", {}),
    "maddpg-spread-independent": ("maddpg-spread", {"local_critics": True}),
    "maddpg-adversary": ("maddpg-adversary", {}),
    "ppo-acrobot-defaults": (
        "ppo",
        {"env": "Acrobot-v1", "stop.steps": 198_656},
    ),  # The last batch under 200k.
}


def measure(name: str, seeds: list[int]) -> str:
    recipe, overrides = CASES[name]
    episodes = 500 if recipe in ("maddpg-speaker-listener", "maddpg-spread") else 100
    best, final, rows = [], [], []
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            run = corral.train(corral.load_config(recipe, seed=seed, **overrides), folder)
            best.append(corral.evaluate(run, episodes=episodes).mean)
            final.append(corral.evaluate(run, episodes=episodes, checkpoint="latest").mean)
            rows.append(run.metrics()[-1])
    scores = [
        f"{fmean(means):,.1f} ({' / '.join(f'{mean:,.1f}' for mean in means)})" for means in (best, final)
    ]
    steps = max(row["steps"] for row in rows)
    return f"| {name} | {steps:,} | {' | '.join(scores)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    logging.getLogger("corral").setLevel(logging.WARNING)
    options = parser.parse_args()
    print("| Case | Steps | Best checkpoint: mean (seeds) | Final policy: mean (seeds) |")
    print("|---" * 4 + "|")
    for name in options.cases:
        print(measure(name, options.seeds), flush=True)


if __name__ == "__main__":
    main()
