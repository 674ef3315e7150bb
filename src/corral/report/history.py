"""What a run's checkpoints and resumes say about its scores."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from corral.core.errors import CorralError
from corral.runtime.storage import tasks
from corral.runtime.storage.checkpoints import Checkpoint, Manifest
from corral.runtime.storage.run import RunFolder


class History(NamedTuple):
    task_since: float
    """Scores up to this step may be of another task, from before a resume. It is -1 if none is."""
    best: tuple[int, float] | None
    """The steps and score of the best checkpoint."""


def read_history(folder: RunFolder, record: Mapping[str, Any]) -> History:
    task_since = -1
    # A record does not say which resume changed the task, and an early one not whether any did.
    if len(record["starts"]) > 1 and len(tasks.recorded(record)) != 1:
        last = record["starts"][-1]
        if isinstance(last, dict) and isinstance(last.get("steps"), int):
            task_since = last["steps"]
    best = _best_manifest(folder, task_since)
    return History(task_since, (best.steps, best.score) if best and best.score is not None else None)


def _best_manifest(folder: RunFolder, task_since: float) -> Manifest | None:
    """Of the checkpoint that `corral eval` takes. No weights are read."""
    for path in sorted(folder.checkpoints.folder.glob("step-*"), reverse=True):
        with suppress(CorralError):  # It is damaged, or a live run has just dropped it.
            latest = Checkpoint.open(path).manifest
            best = folder.checkpoints.best(latest.task) if latest.steps > task_since else None
            return best.manifest if best else None
    return None
