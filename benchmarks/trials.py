"""Running one trial in a process of its own, so that its start and its memory are its own too."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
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
