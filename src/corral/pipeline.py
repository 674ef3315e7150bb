"""The one loop: build, restore, step, evaluate, log, checkpoint, stop."""

import math
import time
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, closing
from statistics import fmean
from typing import TYPE_CHECKING, Any

from corral.core import references
from corral.core.config import RunConfig
from corral.core.errors import CorralError, InputError, Interrupted, suggest
from corral.core.log import log
from corral.core.protocols import Metrics
from corral.runtime.callbacks import Callback
from corral.runtime.checkpoints import Checkpoint, Manifest
from corral.runtime.progress import Progress, figure
from corral.runtime.run import PathLike, Run, RunFolder, unused_path
from corral.runtime.seeds import derive_seed
from corral.runtime.signals import StopSignals
from corral.runtime.trackers import trackers

if TYPE_CHECKING:
    from corral.runtime.algorithm import Algorithm


def train(config: RunConfig, out: PathLike | None = None, *, callbacks: Sequence[Callback] = ()) -> Run:
    """Train until a stop rule holds, in the new folder `out` (by default `runs/NAME`)."""
    if not isinstance(config, RunConfig):
        raise InputError(
            f"train takes a config, such as PPOConfig(...) or load_config(recipe), not {config!r}."
        )
    config = config.replace(name=config.label())
    if out is not None:
        RunFolder(out).refuse_if_occupied()
    hooks = _hooks(config, callbacks)
    _warn_of_unimportable_code(config)
    # Building comes first, so that bad input leaves no folder behind.
    with StopSignals() as signals, closing(config.build()) as algorithm:
        folder = RunFolder(unused_path(config.label()) if out is None else out)
        with folder.locked():
            folder.refuse_if_occupied()
            folder.write_start(config, steps=0)
            log.info(f"Training {config.label()} in {folder.path}")
            _Loop(folder, config, algorithm, hooks, signals, None).run()
    return Run(folder.path)


def resume(run: PathLike, /, *, callbacks: Sequence[Callback] = (), **overrides: Any) -> Run:
    """Go on from a run's latest whole checkpoint. Overrides become part of its config."""
    folder = RunFolder.open(run)
    with StopSignals() as signals, folder.locked():
        config = folder.read_config(overrides)
        start, damaged = folder.checkpoints.survey()
        if start:
            _review_changes(folder, config)
            is_same_task = start.manifest.task == config.task()
            score = start.manifest.score if is_same_task else None
            if reason := _stop_rule(config, start.manifest.steps, start.manifest.seconds, score):
                log.info(f"{folder.path} has already reached {reason}. Raise that to train on.")
                return Run(folder.path)
        hooks = _hooks(config, callbacks)
        _warn_of_unimportable_code(config)
        with closing((config.replace(init_from=None) if start else config).build()) as algorithm:
            if start:
                algorithm.load_state_dict(start.read_all())
            # Only now that the run can go on is anything in its folder changed.
            folder.checkpoints.tidy(damaged)
            if start:
                folder.metrics.rewind(algorithm.steps)
            else:
                folder.metrics.set_aside()
            folder.write_start(config, algorithm.steps)
            origin = f"checkpoint {start.path.name}" if start else "the start, as it has no checkpoint"
            log.info(f"Resuming {folder.path} from {origin}")
            _Loop(folder, config, algorithm, hooks, signals, start).run()
    return Run(folder.path)


class _Loop:
    def __init__(
        self,
        folder: RunFolder,
        config: RunConfig,
        algorithm: "Algorithm",
        callbacks: list[Callback],
        signals: StopSignals,
        start: Checkpoint | None,
    ) -> None:
        self.folder, self.config, self.algorithm, self.signals = folder, config, algorithm, signals
        self.saved = start
        self.score: float | None = None
        """Of the policy as it is now."""
        self.best = folder.checkpoints.best(config.task())
        self.seconds = start.manifest.seconds if start else 0.0
        progress = [Progress(config, algorithm.steps, self.seconds)] if config.log.progress else []
        self.callbacks = [*callbacks, *progress]

    def run(self) -> None:
        how_to_resume = f"corral resume {self.folder.shell_path}"
        try:
            with ExitStack() as endings:
                for callback in self.callbacks:
                    callback.on_start(Run(self.folder.path), self.algorithm)
                    endings.callback(callback.on_end)
                reason = self._advance_until_stopped()
        except Exception as error:
            error.add_note(self._after_failure(how_to_resume))
            raise
        progress = f"{self.algorithm.steps:,} steps in {self.seconds:,.1f} s"
        if reason:
            log.info(f"Stopped at {reason}, after {progress}.{self._describe_best()}")
        else:
            log.info(f"Interrupted and saved, after {progress}. Go on with: {how_to_resume}")
        if self.signals.received:
            raise Interrupted(self.signals.received)

    def _advance_until_stopped(self) -> str | None:
        """The stop rule that ended the run, or None if a signal did."""
        self._origin = time.perf_counter() - self.seconds
        self._next_save = self.seconds + self.config.checkpoint.every_seconds
        try:
            while not self.signals.received:
                if reason := self._advance():
                    return reason
        except BaseException:
            if not self.algorithm.failed_intact:
                raise
            if not self.signals.received:  # A signal to the whole process group kills an env's processes too.
                self._save()
                raise
        self._save()
        return None

    def _advance(self) -> str | None:
        config, algorithm = self.config, self.algorithm
        evaluations_before = algorithm.steps // config.eval.every_steps
        metrics = algorithm.step()
        row = {"steps": algorithm.steps, "updates": algorithm.updates, "seconds": self._tick(), **metrics}
        wishes = [callback.on_step(row) for callback in self.callbacks]
        reason = (
            "a callback's request" if any(wishes) else _stop_rule(config, algorithm.steps, self.seconds, None)
        )

        self.score = None
        is_due = reason or algorithm.steps // config.eval.every_steps > evaluations_before
        try:
            if config.eval.episodes and is_due:
                with algorithm.collecting():
                    self.score = self._evaluate(row)
        finally:
            self._log(row)

        reason = reason or _stop_rule(config, algorithm.steps, self.seconds, self.score)
        best_score = self.best.manifest.score if self.best else None
        is_best = self.score is not None and (best_score is None or self.score >= best_score)
        if reason or is_best or self.seconds >= self._next_save:
            self._save()
            self.best = self.saved if is_best else self.best
        return reason

    def _evaluate(self, row: Metrics) -> float:
        """Add an evaluation to `row`. Each plays the same episodes, so that scores can be compared."""
        settings, started = self.config.eval, self.seconds
        outcomes = self.algorithm.evaluate(settings.episodes, derive_seed(self.config.seed, "selection"))
        if settings.metric not in outcomes:
            raise InputError(f"Unknown eval.metric '{settings.metric}'.{suggest(settings.metric, outcomes)}")
        row |= {f"eval_{name}": fmean(values) for name, values in outcomes.items()}
        row |= {"seconds": self._tick(), "evaluation_seconds": self.seconds - started}
        if not math.isfinite(score := row[f"eval_{settings.metric}"]):
            raise CorralError(f"The evaluation's {settings.metric} is {score}.")
        return score

    def _log(self, row: Metrics) -> None:
        self.folder.metrics.append(row)
        for callback in self.callbacks:
            callback.on_log(row)

    def _save(self) -> None:
        algorithm = self.algorithm
        if self.saved and self.saved.manifest.steps == algorithm.steps:
            return
        manifest = Manifest(
            steps=algorithm.steps,
            updates=algorithm.updates,
            seconds=self.seconds,
            policy=algorithm.policy.kind,
            score=self.score,
            task=self.config.task(),
        )
        self.folder.metrics.sync()  # A checkpoint must never be ahead of the metrics.
        self.saved = self.folder.checkpoints.save(
            algorithm.state_dict(), manifest, self.config.checkpoint.keep
        )
        self._next_save = time.perf_counter() - self._origin + self.config.checkpoint.every_seconds
        for callback in self.callbacks:
            callback.on_checkpoint(self.saved.path)

    def _tick(self) -> float:
        self.seconds = time.perf_counter() - self._origin
        return self.seconds

    def _after_failure(self, how_to_resume: str) -> str:
        saved = self.saved.manifest if self.saved else None
        if saved and _stop_rule(self.config, saved.steps, saved.seconds, saved.score):
            return f"Training is done and saved: corral eval {self.folder.shell_path} --checkpoint latest"
        origin = f"the checkpoint at {saved.steps:,} steps" if saved else "the start"
        return f"Once that is fixed, go on from {origin} with: {how_to_resume}"

    def _describe_best(self) -> str:
        if self.best is None:
            return ""
        best = self.best.manifest
        return f" Best {self.config.eval.metric}: {figure(best.score)}, at {best.steps:,} steps."


def _stop_rule(config: RunConfig, steps: int, seconds: float, score: float | None) -> str | None:
    for key, value in (("reward", score), ("steps", steps), ("seconds", seconds)):
        limit = getattr(config.stop, key)
        if limit is not None and value is not None and value >= limit:
            return f"stop.{key}={limit}"
    return None


def _hooks(config: RunConfig, callbacks: Sequence[Callback]) -> list[Callback]:
    if not isinstance(callbacks, Sequence) or not all(isinstance(item, Callback) for item in callbacks):
        raise InputError("callbacks must be a list of instances of corral.Callback.")
    return [*callbacks, *trackers(config.log)]


def _warn_of_unimportable_code(config: RunConfig) -> None:
    for key, value in config.dotted_values():
        if callable(value):
            warnings.warn(
                f"{key} cannot be imported by another process, so resuming or evaluating this run needs it "
                "passed again. Define it at the top level of a file (a script also needs a __main__ guard).",
                stacklevel=3,
            )


def _review_changes(folder: RunFolder, config: RunConfig) -> None:
    """Refuse the overrides that a resumed run would ignore, and point out one that may surprise."""
    stored = {**folder.stored_config(), "algorithm": references.to_text(config.algorithm)}
    before, after = dict(type(config).from_dict(stored).dotted_values()), dict(config.dotted_values())
    for key in config.fixed_keys:
        if before[key] != after[key]:
            raise InputError(
                f"{key} cannot change in the middle of a run (it is {before[key]}). "
                f"To start a new run from this policy, train with init_from={folder.shell_path}."
            )
    if before["stop.steps"] != after["stop.steps"] and (keys := config.run_long_schedules()):
        log.info(f"The schedule of {' and '.join(keys)} now stretches over the new stop.steps")
