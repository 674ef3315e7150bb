"""Progress on stderr: a bar on a terminal, and plain lines anywhere else."""

import sys
from contextlib import suppress
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, TaskProgressColumn, TextColumn
from rich.progress import Progress as Bar

from corral.core.config import RunConfig
from corral.core.log import log, rounded
from corral.core.protocols import Metrics
from corral.runtime.monitoring.callbacks import Callback
from corral.runtime.storage.run import Run

SECONDS_BETWEEN_LINES = 10
SECONDS_BETWEEN_BARS = 0.1


class Progress(Callback):
    def __init__(self, config: RunConfig, steps: int, seconds: float) -> None:
        """`steps` and `seconds` are what the run had reached when this process started or resumed it."""
        self._config = config
        self._start_steps, self._start_seconds = steps, seconds
        self._next_line = seconds
        self._score: float | None = None
        self._bar: Bar | None = None
        self._latest_row: Metrics | None = None

    def on_start(self, run: Run, algorithm: Any) -> None:
        console = Console(stderr=True)
        if sys.stderr.isatty() and console.is_interactive:
            description = TextColumn("{task.description}", markup=False)
            columns = (BarColumn(bar_width=None), TaskProgressColumn(), description)
            # The user's own prints belong on stdout, and go through the bar only if they would tear it.
            redirect = sys.stdout.isatty()
            self._bar = Bar(*columns, console=console, refresh_per_second=4, redirect_stdout=redirect)
            has_end = self._config.stop.steps or self._config.stop.seconds
            self._task = self._bar.add_task("", total=1 if has_end else None)
            self._bar.start()

    def on_log(self, row: Metrics) -> None:
        score = row.get(f"eval_{self._config.eval.metric}")
        if score is not None:
            self._score = score
        self._latest_row = row
        if score is not None or row["seconds"] >= self._next_line:
            self._next_line = row["seconds"] + (SECONDS_BETWEEN_BARS if self._bar else SECONDS_BETWEEN_LINES)
            self._show(row)

    def on_end(self) -> None:
        if self._bar:
            if self._latest_row:
                self._show(self._latest_row)
            with suppress(OSError):  # The terminal may have closed.
                self._bar.stop()

    def _show(self, row: Metrics) -> None:
        if self._bar:
            self._bar.update(self._task, completed=self._fraction_done(row), description=self._describe(row))
        else:
            log.info(self._describe(row))

    def _fraction_done(self, row: Metrics) -> float:
        limits = {"steps": self._config.stop.steps, "seconds": self._config.stop.seconds}
        fractions = [row[key] / limit for key, limit in limits.items() if limit]
        return min(max(fractions, default=0), 1)

    def _describe(self, row: Metrics) -> str:
        stop, headline = self._config.stop, self._config.headline
        speed = (row["steps"] - self._start_steps) / (row["seconds"] - self._start_seconds)
        parts = [f"{row['steps']:,} steps"]
        parts.append(f"{headline.removeprefix('episode_')} {rounded(row.get(headline))}")
        if self._score is not None:
            metric = self._config.eval.metric
            name = "eval" if headline.endswith(metric) else f"eval {metric}"
            parts.append(f"{name} {rounded(self._score)}")
        if speed:
            parts.append(f"{speed:,.0f}/s" if speed >= 10 else f"{1 / speed:.2f} s/step")
        waits = [(stop.steps - row["steps"]) / speed] if stop.steps and speed else []
        if stop.seconds:
            waits.append(stop.seconds - row["seconds"])
        if waits:
            seconds_left = min(max(min(waits), 0), 1e12)
            parts.append(f"{timedelta(seconds=round(seconds_left))} left")
        return "  ".join(parts)
