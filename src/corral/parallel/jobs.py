"""One run to train, and what came of it."""

import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from corral import pipeline, scoring
from corral.control.config.offline import OfflineConfig
from corral.core.config import RunConfig
from corral.core.errors import CorralError, InputError, describe, exits_as_failures, plain_os_errors
from corral.core.recipes import config_from
from corral.runtime.monitoring.callbacks import Callback
from corral.runtime.storage.run import Run


@dataclass(frozen=True)
class Job:
    label: str
    """Starts each line that its process prints."""
    folder: Path
    settings: Mapping[str, Any] | None = None
    """The config of a new run, as plain data. None resumes the run in `folder`."""
    overrides: Mapping[str, Any] = field(default_factory=dict)
    """For a run that resumes."""
    trust_code: bool = True
    episodes: int = 0
    """How many fresh episodes the final policy then plays."""
    is_quiet: bool = False
    """Whether its process logs only warnings."""


def has_only_logs(config: RunConfig) -> bool:
    """Then there are no fresh episodes, and a final policy's score is its estimate from held-out logs."""
    return isinstance(config, OfflineConfig) and not config.env.id


class Failure(NamedTuple):
    """An exception as text, because the user's own class may not survive the journey between processes."""

    message: str
    is_bad_input: bool = False
    traceback: str = ""

    def error(self, message: str) -> CorralError:
        """An error of the same kind, with this one as the cause that `--debug` shows."""
        error = InputError(message) if self.is_bad_input else CorralError(message)
        error.__cause__ = CorralError(self.traceback) if self.traceback else None
        return error


class Result(NamedTuple):
    job: Job
    failure: Failure | None = None
    score: float | None = None
    """The mean `eval.metric` of the job's `episodes`."""


def perform(job: Job, callbacks: Sequence[Callback] = ()) -> Result:
    """Do a job in this process. Only a signal raises."""
    try:
        with plain_os_errors(), exits_as_failures():
            if job.settings is None:
                pipeline.resume(job.folder, callbacks=callbacks, trust_code=job.trust_code, **job.overrides)
            else:
                pipeline.train(config_from(job.settings), job.folder, callbacks=callbacks)
            if not job.episodes:
                return Result(job)
            run = Run(job.folder, trust_code=job.trust_code)
            if has_only_logs(run.config):
                return Result(
                    job, score=[row["eval_return"] for row in run.metrics() if "eval_return" in row][-1]
                )
            score = scoring.evaluate(job.folder, episodes=job.episodes, checkpoint="latest")
            return Result(job, score=score.mean)
    except Exception as error:
        message = str(error) if isinstance(error, CorralError) else describe(error)
        is_bad_input = isinstance(error, InputError)
        return Result(job, Failure(message, is_bad_input, traceback.format_exc().rstrip()))
