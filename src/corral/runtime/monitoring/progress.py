"""Progress on stderr: a bar on a terminal, and plain lines anywhere else."""

import sys
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, TaskProgressColumn, TextColumn
from rich.progress import Progress as Bar

from corral.core.config import RunConfig
from corral.core.log import figure, log
from corral.core.protocols import Metrics
from corral.runtime.monitoring.callbacks import Callback
from corral.runtime.storage.run import Run

SECONDS_BETWEEN_LINES = 10


class Progress(Callback):
    def __init__(self, config: RunConfig, steps: int, seconds: float) -> None:
        """`steps` and `seconds` are where this start takes the run up."""
        self._config = config
        self._start = steps, seconds
        self._next_line = seconds
        self._score: float | None = None
        self._bar: Bar | None = None

    def on_start(self, run: Run, algorithm: Any) -> None:
        console = Console(stderr=True)
        if sys.stderr.isatty() and console.is_interactive:
            columns = (
                BarColumn(bar_width=None),
                TaskProgressColumn(),
                TextColumn("{task.description}", markup=False),
            )
            # The user's own prints belong on stdout, and go through the bar only if they would tear it.
            self._bar = Bar(
                *columns, console=console, refresh_per_second=4, redirect_stdout=sys.stdout.isatty()
            )
            has_end = self._config.stop.steps or self._config.stop.seconds
            self._task = self._bar.add_task("", total=1 if has_end else None)
            self._bar.start()

    def on_log(self, row: Metrics) -> None:
        score = row.get(f"eval_{self._config.eval.metric}")
        self._score = self._score if score is None else score
        if self._bar:
            self._bar.update(self._task, completed=self._fraction_done(row), description=self._describe(row))
        elif score is not None or row["seconds"] >= self._next_line:
            self._next_line = row["seconds"] + SECONDS_BETWEEN_LINES
            log.info(self._describe(row))

    def on_end(self) -> None:
        if self._bar:
            self._bar.stop()

    def _fraction_done(self, row: Metrics) -> float:
        stop = self._config.stop
        shares = [
            row[key] / limit for key, limit in (("steps", stop.steps), ("seconds", stop.seconds)) if limit
        ]
        return min(max(shares, default=0), 1)

    def _describe(self, row: Metrics) -> str:
        stop, headline = self._config.stop, self._config.headline
        speed = (row["steps"] - self._start[0]) / (row["seconds"] - self._start[1])
        waits = [(stop.steps - row["steps"]) / speed] if stop.steps and speed else []
        waits += [stop.seconds - row["seconds"]] if stop.seconds else []
        parts = [
            f"{row['steps']:,} steps",
            f"{headline.removeprefix('episode_')} {figure(row.get(headline))}",
        ]
        parts += [f"eval {figure(self._score)}"] if self._score is not None else []
        parts += [f"{speed:,.0f}/s" if speed >= 10 else f"{1 / speed:.2f} s/step"] if speed else []
        parts += [f"{timedelta(seconds=round(min(max(min(waits), 0), 1e12)))} left"] if waits else []
        return "  ".join(parts)
