"""Running one trial in a process of its own, so that its start and its memory are its own too."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

MAX_RSS_UNITS_PER_MB = 2**20 if sys.platform == "darwin" else 2**10


class Trial(NamedTuple):
    speed: float
    """Steps a second."""
    start_seconds: float
    """From launching Python to the end of the first batch's updates."""
    peak_mb: float
    length: float | None
    """Of the mean completion."""


def unpin_openblas() -> None:
    """Some machines pin it to older kernels than their CPU runs, and the trials would inherit that."""
    os.environ.pop("OPENBLAS_CORETYPE", None)


def run_trial(python: str, script: str, *arguments: object, **environment: str) -> Trial:
    launched = time.time()
    with tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(
            [python, Path(__file__).with_name(script), *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            env=os.environ | environment,
        )
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            raise SystemExit(f"The trial {arguments} failed:\n{errors.read()}")
    result = json.loads(output.splitlines()[-1])
    peak_mb = usage.ru_maxrss / MAX_RSS_UNITS_PER_MB
    return Trial(result["speed"], result["first_batch_at"] - launched, peak_mb, result.get("length"))


def take_turns(title: str, contenders: Mapping[str, Sequence[Callable[[int], Trial]]], repeats: int) -> None:
    """Print a table of speeds, as ratios to the last contender. Each is shown at the best of its settings.

    A setting takes a seed and runs a trial. They take turns, so that a machine's slow spells fall on all.
    """
    speeds = {name: [[] for _ in settings] for name, settings in contenders.items()}
    for seed in range(repeats):
        for name, settings in contenders.items():
            for index, setting in enumerate(settings):
                speeds[name][index].append(speed := setting(seed).speed)
                print(f"{title}, {name}, setting {index + 1}: {speed:,.1f}/s", file=sys.stderr)
    best = {name: max(runs, key=median) for name, runs in speeds.items()}
    baseline = list(best)[-1]
    print(f"\n| {title} | Steps/s | Range | x {baseline} |\n|---|---|---|---|")
    for name, runs in best.items():
        ratio = median(runs) / median(best[baseline])
        print(
            f"| {name} | {median(runs):,.0f} | {min(runs):,.0f}-{max(runs):,.0f} | {ratio:.2f} |", flush=True
        )


def setting(
    python: str, script: str, *arguments: object, threads: int | None = None
) -> Callable[[int], Trial]:
    """The script is given the seed as its last argument."""
    limit = {"OMP_NUM_THREADS": str(threads)} if threads else {}
    return lambda seed: run_trial(python, script, *arguments, seed, **limit)
