"""PPO's speed beside Stable-Baselines3 and SBX. Run it with `make benchmark-ppo`, on an idle machine.

The libraries take turns, so that a machine's slow spells fall on all of them.
"""

import argparse
import os
import sys
import tempfile
from collections import defaultdict
from statistics import median

from trials import Trial, run_trial, unpin_openblas

NAMES = {
    "corral-fused": "Corral, compiled env",
    "corral-python": "Corral, Python env",
    "corral-torch": "Corral, Python env, engine=torch",
    "sb3": "Stable-Baselines3",
    "sbx": "SBX",
}
PEERS = ("sb3", "sbx")


def compare(env: str, peer_python: str, repeats: int, seconds: float) -> None:
    thread_counts = sorted({1, 2, os.cpu_count() or 1})
    trials: dict[str, dict[object, list[Trial]]] = defaultdict(lambda: defaultdict(list))
    for seed in range(repeats):
        for library in NAMES:
            for threads in thread_counts if library in PEERS else ["auto"]:
                python = peer_python if library in PEERS else sys.executable
                limit = {"OMP_NUM_THREADS": str(threads)} if library in PEERS else {}
                trial = run_trial(python, "ppo_trial.py", library, env, threads, seconds, seed, **limit)
                trials[library][threads].append(trial)
                print(f"{env}, {NAMES[library]}, threads {threads}: {trial.speed:,.0f}/s", file=sys.stderr)

    def median_speed(library: str, threads: object) -> float:
        return median(trial.speed for trial in trials[library][threads])

    best = {library: max(trials[library], key=lambda t: median_speed(library, t)) for library in NAMES}
    print(f"\n| {env} | Threads | Steps/s | Range | x SB3 | x SBX | Peak MB | Cold start, s |")
    print("|---" * 8 + "|")
    for library, threads in best.items():
        speeds, starts, peaks, _ = zip(*trials[library][threads], strict=True)
        ratios = [f"{median(speeds) / median_speed(peer, best[peer]):.2f}" for peer in PEERS]
        cells = [
            NAMES[library],
            str(threads),
            f"{median(speeds):,.0f}",
            f"{min(speeds):,.0f}-{max(speeds):,.0f}",
        ]
        print(
            "|",
            " | ".join([*cells, *ratios, f"{median(peaks):,.0f}", f"{median(starts):.1f}"]),
            "|",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="a Python with benchmarks/peers.txt installed")
    parser.add_argument("--envs", nargs="+", default=["CartPole-v1", "HalfCheetah-v5", "Shop"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=5, help="timed in each trial, after warm-up")
    options = parser.parse_args()

    unpin_openblas()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["NUMBA_CACHE_DIR"] = cache
        first = run_trial(sys.executable, "ppo_trial.py", "corral-fused", options.envs[0], "auto", 0, 0)
        print(f"Corral's first start, with compiling: {first.start_seconds:.1f} s, {first.peak_mb:,.0f} MB")
        for env in options.envs:
            compare(env, options.peer_python, options.repeats, options.seconds)


if __name__ == "__main__":
    main()
