"""A3C and PPO from pixels beside Stable-Baselines3, and what a second worker gains."""

import argparse
import sys
from functools import partial

from trials import setting, take_turns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="a Python with benchmarks/peers.txt installed")
    parser.add_argument("--cases", nargs="+", default=["a3c", "pong", "scaling"])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    ours, peer = (
        partial(setting, python, "workers_trial.py") for python in (sys.executable, options.peer_python)
    )

    if "a3c" in options.cases:
        contenders = {
            "A3C, 2 workers": [ours("corral_a3c", 2, 5)],
            "A3C, workers.count=0": [ours("corral_a3c", 0, 5)],
            "SB3's A2C": [peer("sb3_a2c", "-", 5, threads=threads) for threads in (1, 2)],
        }
        take_turns("CartPole-v1", contenders, options.repeats)
    if "pong" in options.cases:
        sb3 = [peer("sb3_pong", kind, 15) for kind in ("DummyVecEnv", "SubprocVecEnv")]
        take_turns("PPO on Pong", {"Corral": [ours("corral_pong", "-", 15)], "SB3": sb3}, options.repeats)
    for algorithm in ("a3c", "ppo") * ("scaling" in options.cases):
        contenders = {
            name: [ours("corral_burning", f"{algorithm},{name[0]}", 5)] for name in ("2 workers", "1 worker")
        }
        take_turns(f"{algorithm.upper()}, 1 ms a step", contenders, options.repeats)


if __name__ == "__main__":
    main()
