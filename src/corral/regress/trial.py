"""Train, time and score a case, in a process of its own: trial.py FOLDER.

It may run under another release, so it uses only Corral's public names, and is started by its path.
"""

import json
import os
import platform
import resource
import runpy
import sys
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from numba.core import event

import corral

CALIBRATION_SHARE = 0.25
STRETCHES = 9
CURVE_POINTS = 100
_SECONDS_BETWEEN_RSS_SAMPLES = 1.0
_MATRIX = np.linspace(-1, 1, 64 * 64, dtype=np.float32).reshape(64, 64)


def calibrate() -> None:
    """About a millisecond of what small-scale training is made of: the interpreter, and small arrays."""
    rows = _MATRIX
    for _ in range(12):
        rows = np.tanh(rows @ _MATRIX)
        for row in rows[:8]:
            row.clip(-0.5, 0.5).sum()
        sorted({str(number): number for number in range(60)})


class CompileCounter(event.Listener):  # type: ignore[misc]
    count = 0

    def on_start(self, _: Any) -> None:
        self.count += 1

    def on_end(self, _: Any) -> None: ...


class Timing(NamedTuple):
    """One batch of training, and the bursts of calibration after it."""

    steps: int
    seconds: float
    bursts: int
    burst_seconds: float


class Meter(corral.Callback):
    """Times training alone, without the first batch, evaluation or saving.

    Bursts of calibration come between batches, so that both meet the same slow spells of the machine.
    """

    def __init__(self, budget: int | None, is_measured: bool) -> None:
        self._budget, self._is_measured, self._parent = budget, is_measured, os.getppid()
        self.curve: list[tuple[int, float, float | None]] = []
        self.timed: list[Timing] = []
        self.steps = self.worker_bytes = self._largest_batch = 0
        self.seconds = self._owed_seconds = self._next_rss_sample = 0.0

    def speed(self) -> float | None:
        seconds = sum(batch.seconds for batch in self.timed)
        return sum(batch.steps for batch in self.timed) / seconds if self.timed else None

    def calibrated_speed(self) -> float | None:
        """Steps in the time of a burst. The median drops a slow spell that hit only training or bursts."""
        parts = np.array_split(np.reshape(self.timed, (-1, 4)), STRETCHES)
        steps, seconds, bursts, burst_seconds = np.array([part.sum(0) for part in parts]).T
        has_both = (bursts > 0) & (steps > 0)
        speeds = (steps * burst_seconds)[has_both] / (seconds * bursts)[has_both]
        return float(np.median(speeds)) if has_both.any() else None

    def on_start(self, run: Any, algorithm: Any) -> None:
        self._since = time.perf_counter()

    def on_step(self, row: dict[str, Any]) -> bool:
        seconds = time.perf_counter() - self._since
        steps = row["steps"] - self.steps
        if os.getppid() != self._parent:
            sys.exit("The suite has gone.")
        if self._is_measured:
            self._sample_worker_rss()
        if self.curve:
            self.timed.append(Timing(steps, seconds, *self._calibrate(seconds if self._is_measured else 0)))
        self.steps = row["steps"]
        self.seconds += seconds
        self.curve.append((self.steps, self.seconds, row.get("episode_return", row.get("reward"))))
        self._largest_batch = max(self._largest_batch, steps)
        return self._budget is not None and self.steps + self._largest_batch > self._budget

    def on_log(self, row: dict[str, Any]) -> None:
        self._since = time.perf_counter()

    def on_checkpoint(self, path: Path) -> None:
        self._since = time.perf_counter()

    def _calibrate(self, trained_seconds: float) -> tuple[int, float]:
        self._owed_seconds += CALIBRATION_SHARE * trained_seconds
        started, bursts, seconds = time.perf_counter(), 0, 0.0
        thread, process = time.thread_time(), time.process_time()
        while seconds < self._owed_seconds:
            calibrate()
            bursts, seconds = bursts + 1, time.perf_counter() - started
        self._owed_seconds -= seconds
        thread, process = time.thread_time() - thread, time.process_time() - process
        # Leave out time lost to the run's own threads or workers, or it would hide the slowdown they cause.
        return bursts, thread if self.worker_bytes else max(thread, seconds - (process - thread))

    def _sample_worker_rss(self) -> None:
        if self.seconds >= self._next_rss_sample:
            self._next_rss_sample = self.seconds + _SECONDS_BETWEEN_RSS_SAMPLES
            with suppress(psutil.Error):
                sizes = [child.memory_info().rss for child in psutil.Process().children(recursive=True)]
                self.worker_bytes = max(self.worker_bytes, sum(sizes))


def run(spec: dict[str, Any], seed: int, prepared: dict[str, Any], folder: Path) -> dict[str, Any]:
    config = corral.load_config(spec["recipe"], **_stacked([prepared, *spec["layers"], {"seed": seed}]))
    meter = Meter(spec["budget"], spec["is_measured"])
    trained = corral.train(config.replace(log={"progress": False}), folder, callbacks=[meter])
    peak = _peak_bytes()
    if spec["budget"] and meter.steps > spec["budget"]:
        raise corral.InputError(f"A batch took the run to {meter.steps:,} steps, past pass.within_steps.")
    return {
        "seed": seed,
        "score": corral.evaluate(trained, episodes=spec["episodes"]).mean if spec["episodes"] else None,
        "steps": meter.steps,
        "seconds": meter.seconds,
        "speed": meter.speed(),
        "calibrated_speed": meter.calibrated_speed(),
        "peak_mb": (peak + meter.worker_bytes) / 1e6 if spec["is_measured"] else None,
        "yardstick": f"Python {platform.python_version()}, NumPy {np.__version__}",
        "curve": meter.curve[:: -(len(meter.curve) // CURVE_POINTS + 1)][::-1],
    }


def _peak_bytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux that figure starts from the parent's peak, which would hide a leak under it.
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def _stacked(layers: list[dict[str, Any]]) -> dict[str, Any]:
    """One layer of dotted keys, in the order in which they apply."""
    stacked: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            is_group = isinstance(value, dict) and value and all(isinstance(name, str) for name in value)
            inner = {key: value}
            if is_group:
                inner = _stacked([{f"{key}.{name}": item for name, item in value.items()}])
            stacked = {name: item for name, item in stacked.items() if name not in inner} | inner
    return stacked


def _prepare(reference: str | None, folder: Path) -> dict[str, Any]:
    if reference is None:
        return {}
    source, _, name = reference.rpartition(":")
    sys.path.append(str(Path(source).parent))  # A file may import its neighbours.
    found = runpy.run_path(source) if source.endswith(".py") else vars(import_module(source))
    if name not in found:
        raise corral.InputError(f"setup: {source} has no function '{name}'.")
    return found[name](folder) or {}


def main(folder: Path) -> None:
    spec = json.loads((folder / "spec.json").read_text())
    compiles = CompileCounter()
    event.register("numba:compile", compiles)
    sys.path.append(str(Path.cwd()))
    prepared = _prepare(spec["setup"], folder)
    trials = [run(spec, seed, prepared, folder / f"run-{n}") for n, seed in enumerate(spec["seeds"])]
    (folder / "result.json").write_text(json.dumps({"trials": trials, "compiled": compiles.count > 0}))


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]))
    except corral.CorralError as error:
        sys.exit(f"error: {error}")
