"""How often `corral regress` catches a planted fault, and how often it accuses unchanged code.

Each round has seeds and a baseline of its own. Run it with `make benchmark-regress`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

SEEDS_A_ROUND = 4
CHECKS = {"tiny-lr": "learning", "flipped-advantage": "learning", "slowdown": "speed", "leak": "memory"}
RUNS = ("unchanged", *CHECKS, "unchanged")


def regress(suite: Path, fault: str, *flags: object) -> dict:
    command = [sys.executable, "-m", "corral", "regress", suite, "--json", *flags]
    done = subprocess.run(
        list(map(str, command)), env=os.environ | {"FAULT": fault}, capture_output=True, cwd=suite.parent
    )
    if not done.stdout:
        raise SystemExit(done.stderr.decode())
    return json.loads(done.stdout)["cases"][0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    verdicts: dict[str, Counter] = defaultdict(Counter)
    for turn in range(options.rounds):
        first = options.first_seed + turn * SEEDS_A_ROUND
        case = {
            "name": "cartpole",
            "recipe": "ppo-cartpole",
            "overrides": {
                "algorithm": f"{Path(__file__).with_name('faulty.py').resolve()}:PPO",
                "eval.episodes": 0,
                # Slow settings, so that a short trial lasts long enough to be timed.
                "env.compiled": False,
                "minibatch_size": 64,
                "epochs": 10,
                "lr.start": 1e-3,
                "entropy_coef": 0,
            },
            "seeds": list(range(first, first + SEEDS_A_ROUND)),
            "episodes": 10,
            "pass": {"reward": 200, "within_steps": 21_000},
        }
        with tempfile.TemporaryDirectory() as folder:
            suite, baseline = Path(folder, "suite.yaml"), Path(folder, "baseline.json")
            suite.write_text(json.dumps({"cases": [case]}))
            regress(suite, "unchanged", "--out", baseline)
            for fault in RUNS:
                result = regress(suite, fault, "--baseline", baseline)
                checks = {check["name"]: check for check in result["checks"]}
                # A fault counts as caught only by the check that it should trip.
                verdict = checks.get(CHECKS.get(fault), result)["verdict"]
                verdicts[fault][verdict] += 1
                print(
                    turn,
                    fault,
                    verdict,
                    *(own["detail"] for own in checks.values()),
                    sep=" | ",
                    file=sys.stderr,
                )
    columns = ("regressed", "inconclusive", "fine", "failed")
    print(f"| Code | {' | '.join(columns)} |\n{'|---' * 5}|")
    for fault, counts in verdicts.items():
        print(f"| {fault} | {' | '.join(str(counts[column]) for column in columns)} |")


if __name__ == "__main__":
    main()
