"""All that a run writes while it trains: metrics, checkpoints and callbacks. Only the leader uses it."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

from corral.core.config import RunConfig
from corral.core.protocols import Metrics, State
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

    def record(self, row: Metrics, score: float | None, is_last: bool) -> bool:
        """Write a row, and say whether a checkpoint is due."""
        self._seconds = row["seconds"]
        self.folder.refuse_if_moved()
        self.folder.metrics.append(row)
        for callback in self._callbacks:
            callback.on_log(row)
        is_due = time.perf_counter() - self._saved_at >= self._config.checkpoint.every_seconds
        return is_last or is_due or self._is_best(score)

    def _is_best(self, score: float | None) -> bool:
        best_score = self.best.score if self.best else None
        return score is not None and (best_score is None or score >= best_score)

    def has_unsaved_steps(self) -> bool:
        return not self.saved or self.saved.steps != self._algorithm.steps

    def save(self, score: float | None = None, state: State | None = None) -> None:
        """`score` is that of an evaluation of these very weights. The state is by default the algorithm's."""
        algorithm = self._algorithm
        if not self.has_unsaved_steps():
            return
        manifest = Manifest(
            steps=algorithm.steps,
            updates=algorithm.updates,
            seconds=self._seconds,
            policy=algorithm.policy.kind,
            score=score,
            task=self._task,
        )
        state = state or algorithm.state_dict()
        self.folder.refuse_if_moved()
        self.folder.metrics.sync()  # A checkpoint must never be ahead of the metrics.
        keep = self._config.checkpoint.keep
        self._latest = self.folder.checkpoints.save(state, manifest, keep, self._latest)
        self.saved, self._saved_at = manifest, time.perf_counter()
        if self._is_best(score):
            self.best = manifest
        for callback in self._callbacks:
            callback.on_checkpoint(self._latest.path)
