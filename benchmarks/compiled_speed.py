"""PPO, SAC and DQN beside rejax, and MAPPO beside JaxMARL: `make benchmark-compiled`, on an idle machine."""

import argparse
import sys

from compiled_trial import CASES
from trials import setting, take_turns, unpin_openblas


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="a Python with benchmarks/peers.txt installed")
    parser.add_argument("--cases", nargs="+", choices=[*CASES, "mappo"], default=[*CASES, "mappo"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=5, help="timed in each trial, after warm-up")
    options = parser.parse_args()
    unpin_openblas()
    if "mappo" in options.cases:
        script, seconds = "mappo_trial.py", options.seconds
        peer = [setting(options.peer_python, script, "jaxmarl", seconds, threads=n) for n in (1, 2)]
        contenders = {"Corral": [setting(sys.executable, script, "corral", seconds)], "JaxMARL": peer}
        take_turns("MAPPO on spread", contenders, options.repeats)
    for name in filter(CASES.__contains__, options.cases):
        script, arguments = "compiled_trial.py", (name, options.seconds)
        contenders = {
            "Corral, compiled env": [setting(sys.executable, script, "corral", *arguments)],
            "Corral, Python env": [setting(sys.executable, script, "corral-python", *arguments)],
            "rejax": [setting(options.peer_python, script, "rejax", *arguments, threads=n) for n in (1, 2)],
        }
        take_turns(CASES[name].title, contenders, options.repeats)


if __name__ == "__main__":
    main()
