"""A search: trials until the budget is spent, then the best few again on fresh seeds."""

import math
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from corral.core import yaml
from corral.core.config import RunConfig
from corral.core.errors import CorralError, InputError
from corral.core.log import log, rounded
from corral.functional.intervals import mean_interval
from corral.parallel.jobs import Failure, Job, Result
from corral.parallel.messages import Evaluated
from corral.parallel.pool import Pool
from corral.runtime.seeds import derive_seed
from corral.runtime.storage import files
from corral.runtime.storage.run import is_run
from corral.runtime.storage.seeds import SeedsFolder
from corral.scoring import DEFAULT_EPISODES
from corral.tune import strategy
from corral.tune.folder import SearchFolder
from corral.tune.record import UNTUNED, Finalist, Record, Trial
from corral.tune.space import Space

_FAILURES_BEFORE_CHECKING = 3
_FAILURES_BEFORE_GIVING_UP = 20


class Budget(NamedTuple):
    trials: int | None
    seconds: float | None
    finalists: int
    repeats: int
    """The fresh seeds of each finalist."""


class Search:
    def __init__(
        self,
        config: RunConfig,
        space: Space,
        budget: Budget,
        folder: SearchFolder,
        record: Record,
        pool: Pool,
    ) -> None:
        self._config, self._space, self._budget = config, space, budget
        self._folder, self._record, self._pool = folder, record, pool
        self._origin = time.monotonic() - record.seconds
        self._running: dict[Path, tuple[Trial, float]] = {}
        """By its folder, each trial that is training, and when it began."""
        self._pruned: set[int] = set()
        self._first_failure: Failure | None = None

    def run(self) -> None:
        self._train_trials(_FAILURES_BEFORE_CHECKING)
        if self._has_only_failed():
            self._check_recipe()
            self._train_trials(_FAILURES_BEFORE_GIVING_UP)
        if self._has_only_failed():
            failure = self._first_failure or Failure(str(self._record.trials[0].error))
            raise failure.error(
                f"All {len(self._record.trials)} trials failed, though the recipe trains by itself. "
                f"Change what is searched. The first failure: {failure.message}"
            )
        self._train_trials()  # The first to work may have ended after the others were given up.
        self._train_finalists()

    # Trials

    def _train_trials(self, failures_allowed: int = 0) -> None:
        """Until the budget is spent, or that many have failed and none has worked."""
        for result in self._pool.train(self._trial_jobs(failures_allowed), self._on_evaluation):
            trial, began = self._running.pop(result.job.folder)
            trial.seconds += time.monotonic() - began
            unscored = None if trial.curve else Failure("It was interrupted in its only evaluation.")
            self._end(trial, result.failure or unscored)

    def _trial_jobs(self, failures_allowed: int) -> Iterator[Job]:
        trials = self._record.trials
        for trial in self._record.in_state("running"):  # Those that an earlier process left.
            yield self._trial_job(trial)
        while self._has_budget() and not self._pool.received:
            if self._has_only_failed() and len(self._record.in_state("failed")) >= failures_allowed:
                return
            seed = derive_seed(self._config.seed, "sampler", len(trials))
            trial = Trial(number=len(trials), values=strategy.suggest(self._space, trials, seed))
            trials.append(trial)
            try:
                job = self._trial_job(trial)
            except InputError as error:  # Values that are valid alone, but not together.
                self._end(trial, Failure(str(error), is_bad_input=True))
                continue
            self._save()
            yield job

    def _trial_job(self, trial: Trial) -> Job:
        # A seed for each, or the search would learn what suits one seed.
        seed = derive_seed(self._config.seed, "trial", trial.number)
        job = self._job(f"trial {trial.number}", self._folder.trial_path(trial.number), trial.values, seed)
        self._running[job.folder] = trial, time.monotonic()
        return job

    def _job(self, label: str, folder: Path, values: dict[str, Any], seed: int, episodes: int = 0) -> Job:
        config = self._config.replace(**values, seed=seed)
        settings = None if is_run(folder) else config.to_dict()
        return Job(label, folder, settings, episodes=episodes, is_quiet=True)

    def _on_evaluation(self, job: Job, evaluated: Evaluated) -> bool:
        trial, _ = self._running[job.folder]
        # A trial that has resumed goes over the steps since its checkpoint again.
        earlier = [point for point in trial.curve if point[0] < evaluated.steps]
        trial.curve, trial.steps = [*earlier, (evaluated.steps, evaluated.score)], evaluated.steps
        if not evaluated.is_last and strategy.should_prune(trial, self._record.in_state("complete")):
            self._pruned.add(trial.number)
        self._save()
        return trial.number in self._pruned

    def _end(self, trial: Trial, failure: Failure | None) -> None:
        if failure:
            trial.state, trial.error = "failed", failure.message
            self._first_failure = self._first_failure or failure
            outcome = "failed"
        else:
            trial.state = "pruned" if trial.number in self._pruned else "complete"
            trial.score = trial.curve[-1][1]
            outcome = f"{self._record.metric} {rounded(trial.score)}"
            if trial.state == "pruned":
                outcome += f", pruned at {trial.steps:,} steps"
        self._save()
        self._folder.drop_checkpoints(trial.number)
        log.info(f"trial {trial.number}: {outcome}  {as_overrides(trial.values)}")
        if failure:
            log.info(f"trial {trial.number}: {failure.message}")

    def _has_only_failed(self) -> bool:
        return not self._record.in_state("complete", "pruned")

    def _check_recipe(self) -> None:
        """Tell a broken recipe from bad luck in the first values."""
        log.info("No trial has worked yet, so the recipe is tried by itself")
        with TemporaryDirectory(prefix=files.TEMPORARY_PREFIX, dir=self._folder.path) as scratch:
            job = self._job("recipe", Path(scratch), {}, self._config.seed)
            (result,) = self._pool.train([job])
        if result.failure:
            raise result.failure.error(
                f"The recipe fails without any searched value: {result.failure.message}"
            )

    def _has_budget(self) -> bool:
        budget, trials = self._budget, self._record.trials
        if budget.trials is not None and len(trials) >= budget.trials:
            return False
        if budget.seconds is None or not trials:
            return True
        # Time is kept for one more trial and then the finalists and the untuned recipe, at the leaders' pace.
        leaders = strategy.finalists(self._space, trials, budget.finalists)
        seconds_each = fmean(trial.seconds for trial in leaders) if leaders else 0
        rounds = 1 + math.ceil((budget.finalists + 1) * budget.repeats / self._pool.size)
        return self._seconds() + rounds * seconds_each < budget.seconds

    # Finalists

    def _train_finalists(self) -> None:
        """With them the recipe as it is, since a search may find nothing better."""
        record, seeds = self._record, self._fresh_seeds()
        leaders = strategy.finalists(self._space, record.trials, self._budget.finalists)
        earlier = [*record.finalists, *([record.untuned] if record.untuned else [])]
        known = {own.number: own for own in earlier if own.seeds == seeds}
        numbers = [trial.number for trial in leaders]
        untrained = [number for number in (*numbers, UNTUNED) if number not in known]
        jobs = {(number, seed): self._finalist_job(number, seed) for number in untrained for seed in seeds}
        if jobs:
            log.info(f"Training on fresh seeds: {', '.join(map(_label, untrained))}")
        results: dict[Path, Result] = {}
        for result in self._pool.train(jobs.values()):
            results[result.job.folder] = result
            outcome = result.failure.message if result.failure else f"{record.metric} {rounded(result.score)}"
            log.info(f"{result.job.label}: {outcome}")
            self._save()
        record.disqualified = {}
        for number in untrained:
            own = [results[jobs[number, seed].folder] for seed in seeds]
            failure = next((result.failure for result in own if result.failure), None)
            if not failure:
                known[number] = _finalist(number, seeds, [result.score or 0.0 for result in own])
            elif number != UNTUNED:
                record.disqualified[number] = failure.message
        record.untuned = known.get(UNTUNED)
        self._name_winner([known[number] for number in numbers if number in known])

    def _fresh_seeds(self) -> list[int]:
        """The same for every finalist, and unrelated to those of the trials."""
        return [derive_seed(self._config.seed, "finalist", index) for index in range(self._budget.repeats)]

    def _finalist_job(self, number: int, seed: int) -> Job:
        folder = SeedsFolder(self._folder.finalist_path(number)).run_path(seed)
        values = {} if number == UNTUNED else self._record.trials[number].values
        return self._job(f"{_label(number)}, seed {seed}", folder, values, seed, DEFAULT_EPISODES)

    def _name_winner(self, finalists: list[Finalist]) -> None:
        record = self._record
        record.finalists = sorted(finalists, key=lambda own: -own.mean)
        record.winner = record.finalists[0].number if finalists else None
        if record.winner is not None:
            values = record.trials[record.winner].values
            best = self._config.replace(**values, name=f"{record.name}-tuned")
            self._folder.write_best(best, f"Trial {record.winner} of a search: {as_overrides(values)}")
        self._save()
        if record.winner is None:
            raise CorralError(
                "Every finalist failed on a fresh seed, so there is no winner. Give the command again with "
                f"more --finalists or --trials. The first failure: {next(iter(record.disqualified.values()))}"
            )

    def _seconds(self) -> float:
        return time.monotonic() - self._origin

    def _save(self) -> None:
        self._record.seconds = self._seconds()
        self._folder.write(self._record)


def _label(number: int) -> str:
    return "the untuned recipe" if number == UNTUNED else f"trial {number}"


def _finalist(number: int, seeds: list[int], scores: list[float]) -> Finalist:
    low, high = mean_interval(scores)
    return Finalist(number=number, seeds=seeds, scores=scores, mean=fmean(scores), low=low, high=high)


def as_overrides(values: dict[str, Any]) -> str:
    """As the words that `corral train` takes."""
    return " ".join(f"{key}={yaml.dump(value, inline=True).strip()}" for key, value in values.items())
