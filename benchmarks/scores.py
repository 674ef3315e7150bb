"""The docs' table of scores, from cases of the `full` suite: `make scores`.

`corral regress full` judges the same cases by their best checkpoints. This also scores the final policies.
"""

import argparse
import logging
import tempfile
from statistics import fmean

import corral
from corral.regress import suite

CASES = {case.name: case for case in suite.load("full")}


def measure(case: suite.Case, seeds: list[int] | None) -> str:
    best, final, rows = [], [], []
    for seed in seeds or case.seeds:
        with tempfile.TemporaryDirectory() as folder:
            run = corral.train(corral.load_config(case.recipe, seed=seed, **case.overrides), folder)
            best.append(corral.evaluate(run, episodes=case.episodes).mean)
            final.append(corral.evaluate(run, episodes=case.episodes, checkpoint="latest").mean)
            rows.append(run.metrics()[-1])
    digits = 1 if max(map(abs, best)) > 1 else 2
    scores = [
        f"{fmean(means):,.{digits}f} ({' / '.join(f'{mean:,.{digits}f}' for mean in means)})"
        for means in (best, final)
    ]
    steps = max(row["steps"] for row in rows)
    return f"| {case.name} | {steps:,} | {' | '.join(scores)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, help="in place of each case's own")
    logging.getLogger("corral").setLevel(logging.WARNING)
    options = parser.parse_args()
    print("| Case | Steps | Best checkpoint: mean (seeds) | Final policy: mean (seeds) |")
    print("|---" * 4 + "|")
    for name in options.cases:
        print(measure(CASES[name], options.seeds), flush=True)


if __name__ == "__main__":
    main()
