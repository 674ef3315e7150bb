"""Hooks into the training loop."""

from pathlib import Path
from typing import Any

from corral.core import references
from corral.core.config import CallConfig
from corral.core.errors import InputError, describe
from corral.core.protocols import Metrics
from corral.runtime.storage.run import Run


class Callback:
    """Override the hooks you need, and pass an instance to `train` or name the class in `log.callbacks`."""

    def on_start(self, run: Run, algorithm: Any) -> None:
        """Before the first step. On a resume, the algorithm is already restored."""

    def on_step(self, row: Metrics) -> bool | None:
        """After each step, before any evaluation. Add to `row` to log more; return True to end the run."""
        return None

    def on_evaluation(self, row: Metrics) -> bool | None:
        """After each evaluation, whose means `row` holds as `eval_NAME`. Return True to end the run."""
        return None

    def on_log(self, row: Metrics) -> None:
        """After a row is written, with its evaluation if there was one."""

    def on_checkpoint(self, path: Path) -> None:
        """After a checkpoint is in place."""

    def on_end(self) -> None:
        """Always called, after an error or a signal too."""


def named_callback(call: CallConfig) -> Callback:
    """From an entry of `log.callbacks`."""
    make, name = references.resolve(call.name, "log.callbacks"), references.name_of(call.name)
    try:
        callback = make(**call.kwargs)
    except Exception as error:
        raise InputError(f"log.callbacks: cannot make {name}. {describe(error)}") from error
    if not isinstance(callback, Callback):
        raise InputError(f"log.callbacks: {name} must be a subclass of corral.Callback.")
    return callback
