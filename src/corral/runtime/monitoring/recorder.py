"""All that a run writes while it trains: metrics, checkpoints and callbacks. Only the leader uses it."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

from corral.core.config import RunConfig
from corral.core.protocols import Metrics
from corral.runtime.monitoring.callbacks import Callback
from corral.runtime.storage.checkpoints import Checkpoint, Manifest
from corral.runtime.storage.run import Run, RunFolder

if TYPE_CHECKING:
    from corral.runtime.algorithm import Algorithm


class Recorder:
    def __init__(
        self,
        folder: RunFolder,
        config: RunConfig,
        algorithm: "Algorithm",
        callbacks: Sequence[Callback],
        start: Checkpoint | None,
        task: str,
    ) -> None:
        self.folder = folder
        self._config = config
        self._algorithm = algorithm
        self._callbacks = callbacks
        self.saved = start.manifest if start else None
        self._latest = start
        self.best: Manifest | None = None
        self._seconds = start.manifest.seconds if start else 0.0
        self._task = task

    def open(self, endings: ExitStack) -> None:
        best = self.folder.checkpoints.best(self._task)
        self.best = best.manifest if best else None
        for callback in self._callbacks:
            callback.on_start(Run(self.folder.path), self._algorithm)
            endings.callback(callback.on_end)
        self._saved_at = time.perf_counter()
        self._origin = self._saved_at - self._seconds

    def seconds(self) -> float:
        """Training time, across resumes."""
        return time.perf_counter() - self._origin

    def on_step(self, row: Metrics) -> bool:
        """Show a step to the callbacks. True if one of them wants the run to end."""
        wants_stop = [callback.on_step(row) for callback in self._callbacks]
        return any(wants_stop)

    def on_evaluation(self, row: Metrics) -> bool:
        """As `on_step`, once the row holds an evaluation."""
        wants_stop = [callback.on_evaluation(row) for callback in self._callbacks]
        return any(wants_stop)

    def record(self, row: Metrics, score: float | None, is_last: bool) -> None:
        """Write a row, and a checkpoint if one is due."""
        self._seconds = row["seconds"]
        self.folder.refuse_if_moved()
        self.folder.metrics.append(row)
        for callback in self._callbacks:
            callback.on_log(row)
        best_score = self.best.score if self.best else None
        is_best = score is not None and (best_score is None or score >= best_score)
        is_due = time.perf_counter() - self._saved_at >= self._config.checkpoint.every_seconds
        if is_last or is_best or is_due:
            self.save(score)
        if is_best:
            self.best = self.saved

    def save(self, score: float | None = None) -> None:
        """`score` is that of an evaluation of these very weights."""
        algorithm = self._algorithm
        if self.saved and self.saved.steps == algorithm.steps:
            return
        manifest = Manifest(
            steps=algorithm.steps,
            updates=algorithm.updates,
            seconds=self._seconds,
            policy=algorithm.policy.kind,
            score=score,
            task=self._task,
        )
        state = algorithm.state_dict()
        self.folder.refuse_if_moved()
        self.folder.metrics.sync()  # A checkpoint must never be ahead of the metrics.
        keep = self._config.checkpoint.keep
        self._latest = self.folder.checkpoints.save(state, manifest, keep, self._latest)
        self.saved, self._saved_at = manifest, time.perf_counter()
        for callback in self._callbacks:
            callback.on_checkpoint(self._latest.path)
