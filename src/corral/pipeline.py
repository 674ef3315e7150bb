"""The one loop: build, restore, step, evaluate, log, checkpoint, stop.

Under torchrun it runs once on each rank. The leader writes and decides, so all ranks stop together.
"""

import gc
import math
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING, Any

from corral import preflight
from corral.core import references, registry
from corral.core.config import RunConfig
from corral.core.errors import CorralError, InputError, Interrupted, exits_as_failures
from corral.core.log import log, rounded, warn_once
from corral.core.protocols import Metrics, Outcomes, outcomes_of
from corral.core.recipes import CONFIG
from corral.runtime import ranks
from corral.runtime.monitoring.callbacks import Callback, named_callback
from corral.runtime.monitoring.progress import Progress
from corral.runtime.monitoring.recorder import Recorder
from corral.runtime.monitoring.trackers import trackers
from corral.runtime.signals import StopSignals
from corral.runtime.storage.checkpoints import Checkpoint
from corral.runtime.storage.run import WARM_START, MovedRun, PathLike, Run, RunFolder, unused_path
from corral.runtime.storage.seeds import SeedsFolder
from corral.runtime.storage.tasks import Tasks
from corral.scoring import training_evaluator

if TYPE_CHECKING:
    from corral.runtime.algorithm import Algorithm

_ON_REQUEST = "a callback's request"


def train(config: RunConfig, out: PathLike | None = None, *, callbacks: Sequence[Callback] = ()) -> Run:
    """Train until a stop rule holds, in the new folder `out` (by default `runs/NAME`)."""
    if not isinstance(config, RunConfig):
        raise InputError(
            f"train takes a config, such as PPOConfig(...) or load_config(recipe), not {config!r}."
        )
    config = config.replace(name=config.label())
    if out is not None:
        ranks.on_leader(RunFolder(out).refuse_if_occupied)
    hooks = _hooks(config, callbacks)
    tasks = ranks.on_leader(lambda: Tasks.at_start(config))
    with StopSignals() as signals, ExitStack() as held:

        def create(config: RunConfig) -> RunFolder:
            folder = RunFolder(ranks.on_leader(lambda: unused_path(config.label())) if out is None else out)

            def write() -> None:
                held.enter_context(folder.locked())
                folder.refuse_if_occupied()
                folder.write_start(config, tasks, steps=0)

            ranks.on_leader(write)
            return folder

        # Building comes first, so that bad input leaves no folder behind. But a warm start needs the folder.
        folder = None
        if config.warm_start_config():
            _import_algorithm(config)
            preflight.check_before_warm_start(config)
            folder = create(config)
        algorithm = held.enter_context(closing(_build(_warm_started(config, folder) if folder else config)))
        config = config.replace(**algorithm.inherited_keys)
        evaluate = training_evaluator(config, algorithm)
        folder = folder or create(config)
        log.info(f"Training {config.label()} in {folder.path}")
        _Loop(folder, config, algorithm, evaluate, hooks, signals, None, tasks.label).run()
    return Run(folder.path)


def resume(
    run: PathLike, /, *, callbacks: Sequence[Callback] = (), trust_code: bool = True, **overrides: Any
) -> Run:
    """Go on from a run's latest whole checkpoint. Overrides become part of its config."""
    if (seeds := SeedsFolder(run)).exists():
        raise InputError(
            f"{seeds.path} holds several seeds. Give one seed-N, or use the command `corral resume`."
        )
    folder = RunFolder.open(run)
    with StopSignals() as signals, ExitStack() as lock:
        ranks.on_leader(lambda: lock.enter_context(folder.locked()))
        config = folder.read_config(overrides, trust_code=trust_code)
        start, damaged = ranks.on_leader(folder.checkpoints.latest_and_damaged)
        tasks = ranks.on_leader(lambda: Tasks.at_start(config))
        if start:
            before = _review_changes(folder, config)
            tasks = ranks.on_leader(lambda: tasks.continuing(start.manifest.task, before, folder.record()))
            if keys := tasks.changed_files(folder.record()):
                log.warning(
                    f"The file in {', '.join(keys)} has changed. If your code reads it, earlier scores were "
                    "on other data, and the best checkpoint may be wrong: use --checkpoint latest."
                )
            score = None if tasks.changed else start.manifest.score
            if reason := config.stop.reached(start.manifest.steps, start.manifest.seconds, score):
                log.info(f"{folder.path} has already reached {reason}. Raise that to train on.")
                return Run(run, trust_code=trust_code)
        hooks = _hooks(config, callbacks)
        to_build = config.resuming_from(str(start.path)) if start else _warm_started(config, folder)
        with closing(_build(to_build)) as algorithm:
            if start:
                ranks.gather(lambda: _restore(algorithm, start, tasks))
            evaluate = training_evaluator(config, algorithm)
            # Only now that the run can go on is anything in its folder changed.
            ranks.on_leader(lambda: folder.rewind(config, tasks, start, damaged))
            origin = "its warm start" if config.warm_start_config() else "the start, as it has no checkpoint"
            origin = f"checkpoint {start.path.name}" if start else origin
            log.info(f"Resuming {folder.path} from {origin}")
            _Loop(folder, config, algorithm, evaluate, hooks, signals, start, tasks.label).run()
    return Run(run, trust_code=trust_code)


def _warm_started(config: RunConfig, folder: RunFolder) -> RunConfig:
    """Train the config's warm start, if it has one, or what is left of that. Gives the config to build."""
    if not (first := config.warm_start_config()):
        return config
    path = folder.path / WARM_START
    if is_begun := ranks.on_leader((path / CONFIG).is_file):
        stored, wanted = RunFolder(path).stored_config(), first.to_dict()
        for key in "data", "tools", "lr", "prompts_per_step", "stop", "seed":
            if stored[key] != wanted[key]:
                raise InputError(
                    f"The warm start began with other settings in {key}. To redo it, delete {path}."
                )
    try:
        if is_begun:
            resume(path, **dict(first))
        else:
            train(first, path)
    except BaseException:
        log.info(f"That was the warm start. To finish it and go on: corral resume {folder.shell_path}")
        raise
    return config.starting_from(str(path))


@exits_as_failures()
def _build(config: RunConfig) -> "Algorithm":
    _import_algorithm(config)
    return config.build()


def _import_algorithm(config: RunConfig) -> None:
    """Importing torch makes countless objects that live for good. Searching them for garbage takes 0.3 s."""
    if "torch" in sys.modules or not gc.isenabled() or gc.get_freeze_count():
        return
    gc.disable()
    try:
        registry.algorithm_for(config)
    finally:
        gc.freeze()  # With `unfreeze`, this moves them to the oldest generation without a search.
        gc.unfreeze()
        gc.enable()


@exits_as_failures()
def _restore(algorithm: "Algorithm", start: Checkpoint, tasks: Tasks) -> None:
    state = start.read_all()
    if "env.id" in tasks.changed and isinstance(state.get("env"), str):
        state["env"] = ""  # An old checkpoint knows its env only by a name, which another may share.
    algorithm.load_state_dict(state)
    if tasks.changed:
        log.warning(
            f"Since the last checkpoint there is a change in {', '.join(tasks.changed)}, so earlier scores "
            "no longer count, and the best checkpoint is chosen anew."
        )


class _Loop:
    def __init__(
        self,
        folder: RunFolder,
        config: RunConfig,
        algorithm: "Algorithm",
        evaluate: Callable[[int, int], Outcomes],
        callbacks: list[Callback],
        signals: StopSignals,
        start: Checkpoint | None,
        task: str,
    ) -> None:
        self.config, self.algorithm, self.evaluate, self.signals = config, algorithm, evaluate, signals
        self.seconds = start.manifest.seconds if start else 0.0
        progress = [Progress(config, algorithm.steps, self.seconds)] if config.log.progress else []
        self.recorder = Recorder(folder, config, algorithm, [*callbacks, *progress], start, task)
        self.how_to_resume = f"corral resume {folder.shell_path}"

    def run(self) -> None:
        try:
            with ExitStack() as endings:
                ranks.on_leader(lambda: self.recorder.open(endings))
                reason = self._advance_until_stopped()
        except Exception as error:
            if ranks.is_leader() and not isinstance(error, MovedRun):
                error.add_note(self._after_failure())
            raise
        except Interrupted:
            log.info(f"Abandoned the step. Go on from the last checkpoint with: {self.how_to_resume}")
            raise
        progress = f"{self.algorithm.steps:,} steps in {self.seconds:,.1f} s"
        if reason:
            log.info(f"Stopped at {reason}, after {progress}.{self._describe_best()}")
        else:
            log.info(f"Interrupted and saved, after {progress}. Go on with: {self.how_to_resume}")
        if self.signals.received:
            raise Interrupted(self.signals.received)

    def _advance_until_stopped(self) -> str | None:
        """The stop rule that ended the run, or None if a signal did."""
        try:
            reason = None
            if self.config.eval.at_start and not self.recorder.saved:
                reason = self._conclude(self._row({self.config.headline: None}), None, is_due=True)
            while not reason and not self._is_signalled():
                reason = self._advance()
        except BaseException as error:
            if self.algorithm.failed_intact:
                self._save_after(error)
            # Ctrl-C also kills an env's own processes. The error that follows is then no failure.
            if self.algorithm.failed_intact and self.signals.received:
                return None
            raise
        with self.signals.saving():
            self._save()
        return reason

    def _save(self, score: float | None = None) -> None:
        if not self.algorithm._is_sharded:
            ranks.on_leader(lambda: self.recorder.save(score))
        elif ranks.on_leader(self.recorder.has_unsaved_steps):
            from corral.runtime.shards import save_together  # It imports torch.

            save_together(self.algorithm.state_dict(), partial(self.recorder.save, score))

    def _save_after(self, error: BaseException) -> None:
        with self.signals.saving():
            if self.algorithm._is_sharded:
                if isinstance(error, Exception):  # An interrupt finds each rank in another place.
                    self._save()
            elif ranks.is_leader():
                self.recorder.save()

    def _advance(self) -> str | None:
        algorithm, every_steps = self.algorithm, self.config.eval.every_steps
        before = algorithm.steps
        with exits_as_failures():
            row = self._row(algorithm.step())
        if algorithm.steps == before:
            warn_once("step() did not advance self.steps, so stop.steps and evaluations come no nearer.")
        if ranks.on_leader(lambda: self.recorder.on_step(row)):
            reason: str | None = _ON_REQUEST
        else:
            reason = self.config.stop.reached(algorithm.steps, self.seconds, None)
        return self._conclude(row, reason, is_due=algorithm.steps // every_steps > before // every_steps)

    def _conclude(self, row: Metrics, reason: str | None, is_due: bool) -> str | None:
        """Evaluate if it is time, record the row, and return any reason to stop."""
        score = None
        try:
            if self.config.eval.episodes and (is_due or reason):
                with self.algorithm.collecting(), exits_as_failures():
                    score = self._evaluate(row)
                    if ranks.on_leader(lambda: self.recorder.on_evaluation(row)):
                        reason = reason or _ON_REQUEST
        except BaseException:
            if ranks.is_leader():
                self.recorder.record(row, None, is_last=False)
            raise
        reason = reason or self.config.stop.reached(self.algorithm.steps, self.seconds, score)
        with self.signals.saving():
            if ranks.on_leader(lambda: self.recorder.record(row, score, is_last=reason is not None)):
                self._save(score)
        return reason

    def _evaluate(self, row: Metrics) -> float:
        """Add an evaluation to `row`. Each plays the same episodes, so that scores can be compared."""
        settings, started = self.config.eval, self.seconds
        outcomes = self.evaluate(settings.episodes, self.algorithm.selection_seed)
        score = fmean(outcomes_of(settings.metric, outcomes))
        row |= {f"eval_{name}": fmean(values) for name, values in outcomes.items()}
        row |= {"seconds": self._tick(), "evaluation_seconds": self.seconds - started}
        if not math.isfinite(score):
            raise CorralError(f"The evaluation's {settings.metric} is {score}.")
        return score

    def _row(self, metrics: Metrics) -> Metrics:
        counters = {"steps": self.algorithm.steps, "updates": self.algorithm.updates}
        return {**counters, "seconds": self._tick(), **metrics}

    def _tick(self) -> float:
        self.seconds = ranks.on_leader(self.recorder.seconds)
        return self.seconds

    def _is_signalled(self) -> bool:
        if number := max(ranks.gather(lambda: self.signals.received or 0)):
            self.signals.received = number
        return bool(number)

    def _after_failure(self) -> str:
        saved = self.recorder.saved
        if saved and self.config.stop.reached(saved.steps, saved.seconds, saved.score):
            return f"Training is saved: corral eval {self.recorder.folder.shell_path} --checkpoint latest"
        origin = f"the checkpoint at {saved.steps:,} steps" if saved else "the start"
        return f"Once that is fixed, go on from {origin} with: {self.how_to_resume}"

    def _describe_best(self) -> str:
        best = self.recorder.best
        metric = self.config.eval.metric
        return f" Best {metric}: {rounded(best.score)}, at {best.steps:,} steps." if best else ""


def _hooks(config: RunConfig, callbacks: Sequence[Callback]) -> list[Callback]:
    """The callbacks of a run, after the checks that need no algorithm."""
    if not isinstance(callbacks, Sequence) or not all(isinstance(item, Callback) for item in callbacks):
        raise InputError("callbacks must be a list of instances of corral.Callback.")
    for key, value in config.to_dict().items():
        # Warn only of a live object. A stored run that already has the mark fails when it needs the code.
        if references.UNIMPORTABLE in repr(value) and references.UNIMPORTABLE not in repr(
            getattr(config, key)
        ):
            warnings.warn(
                f"The code in `{key}` cannot be imported by another process, so resuming or evaluating this "
                "run needs it passed again. Define it at the top level of a file (a script also needs a "
                "__main__ guard). A table in memory counts as code: save it as a file.",
                stacklevel=3,
            )
    return [*callbacks, *map(named_callback, config.log.callbacks), *trackers(config.log)]


def refuse_fixed_changes(folder: RunFolder, config: RunConfig) -> RunConfig:
    """Refuse the overrides that a resumed run would ignore. Returns the config as it was before them."""
    stored = {**folder.stored_config(), "algorithm": references.to_text(config.algorithm)}
    before, wanted = type(config).from_dict(stored), config.fixed_values()
    for key, value in before.fixed_values().items():
        if value != wanted[key]:
            raise InputError(
                f"{key} cannot change in the middle of a run (it is {value}). "
                f"To start a new run from this policy, train with init_from={folder.shell_path}."
            )
    return before


def _review_changes(folder: RunFolder, config: RunConfig) -> RunConfig:
    """As `refuse_fixed_changes`, and point out a change that may surprise."""
    before = refuse_fixed_changes(folder, config)
    if before.stop.steps != config.stop.steps and (keys := config.run_long_schedules()):
        log.info(f"The schedule of {' and '.join(keys)} now stretches over the new stop.steps")
    return before
