"""PPO, SAC and DQN beside rejax. Run it with `make benchmark-compiled`, on an idle machine."""

import argparse
import os
import sys

from compiled_trial import CASES
from trials import setting, take_turns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="a Python with benchmarks/peers.txt installed")
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=6, help="timed in each trial, after warm-up")
    options = parser.parse_args()
    # Some machines pin OpenBLAS to older kernels than their CPU runs, and the trials would inherit that.
    os.environ.pop("OPENBLAS_CORETYPE", None)
    for name in options.cases:
        script, arguments = "compiled_trial.py", (name, options.seconds)
        contenders = {
            "Corral": [setting(sys.executable, script, "corral", *arguments)],
            "rejax": [setting(options.peer_python, script, "rejax", *arguments, threads=n) for n in (1, 2)],
        }
        take_turns(CASES[name].title, contenders, options.repeats)


if __name__ == "__main__":
    main()
