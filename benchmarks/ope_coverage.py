"""How often intervals cover the truth, and verdicts are right, over many logs: `make benchmark-ope`."""

import argparse
from collections import Counter

import numpy as np
from ope_hard_cases import CASES
from ope_problems import CLIFF_START, PROBLEMS, cliff_policy, cliff_walk

import corral


def coverage(name: str, logs: int, first_seed: int) -> None:
    problem = PROBLEMS[name]()
    results = [
        corral.assess(problem.log(seed), problem.target, horizon=problem.horizon, seed=seed)
        for seed in range(first_seed, first_seed + logs)
    ]
    is_warned = np.array([bool(result.warnings) for result in results])
    print(f"\n{name}: {is_warned.sum()} of {logs} logs draw a warning\n")
    print("| Estimator | Covers | Misses with no warning | Median width / 95% range |\n|---|---|---|---|")
    for estimator in results[0].estimates:
        found = [result.estimates[estimator] for result in results]
        values, lows, highs = np.array([(own.value, own.low, own.high) for own in found]).T
        covers = (lows <= problem.truth) & (problem.truth <= highs)
        width = np.median(highs - lows) / np.ptp(np.quantile(values, [0.025, 0.975]))
        print(f"| {estimator} | {covers.sum()} | {(~covers & ~is_warned).sum()} | {width:.2f} |", flush=True)


def verdicts(name: str, logs: int, first_seed: int) -> None:
    """A log counts as wrong if any of its targets gets a wrong `better` or `worse`."""
    counts: Counter[str] = Counter()
    for seed in range(first_seed, first_seed + logs):
        case = CASES[name](seed)
        # Namesakes are numbered, as in `lambda (2)`, which tells them apart once they are ranked.
        targets = [lambda obs, own=own: own(obs) for own in case.targets]
        results = corral.rank(case.logs, targets, seed=seed, **case.options).targets
        gains = [case.gains[int(own.target.partition("(")[2][:-1] or 1) - 1] for own in results]
        rights = ["better" if gain > 0 else "worse" if gain < 0 else "cannot tell" for gain in gains]
        pairs = [(own.verdict, right) for own, right in zip(results, rights, strict=True)]
        counts["wrong"] += any(given not in (right, "cannot tell") for given, right in pairs)
        counts["right"] += all(given == right for given, right in pairs)
        counts["misranked"] += gains[0] < max(gains)
        counts["warned"] += any(own.warnings for own in results)
    print(f"{name}, of {logs} logs: {', '.join(f'{n} {kind}' for kind, n in counts.items())}", flush=True)


def cliff(seed: int) -> None:
    world = cliff_walk()
    logs = world.log(cliff_policy(0.5), 1000, seed, CLIFF_START)
    print("\n| Cliff walk, target's epsilon | Horizon | Exact | dm | wdr |\n|---|---|---|---|---|")
    for epsilon in (0.2, 0.5, 0.8):
        for horizon in (None, 1000):
            result = corral.assess(logs, cliff_policy(epsilon).__getitem__, horizon=horizon)
            exact = world.value(cliff_policy(epsilon), result.horizon, CLIFF_START)
            figures = [exact, result.estimates["dm"].value, result.estimates["wdr"].value]
            print(
                f"| {epsilon} | {result.horizon} | {' | '.join(f'{own:.3f}' for own in figures)} |",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    names = ["cliff", *PROBLEMS, *CASES]
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    parser.add_argument("--logs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="of the first log")
    options = parser.parse_args()
    for case in options.cases:
        if case == "cliff":
            cliff(options.seed)
        else:
            (coverage if case in PROBLEMS else verdicts)(case, options.logs, options.seed)
