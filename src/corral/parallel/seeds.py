"""Training and resuming a folder of seeds."""

import shlex
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from corral import pipeline
from corral.control.config.base import ControlConfig
from corral.core.config import RunConfig
from corral.core.errors import InputError
from corral.core.log import log
from corral.core.recipes import read_layer, reviewed_config
from corral.language.config.base import LanguageConfig
from corral.parallel.jobs import Failure, Job, Result, perform
from corral.parallel.pool import Pool, core_count
from corral.runtime import ranks
from corral.runtime.storage.run import RunFolder, is_run
from corral.runtime.storage.seeds import SeedsFolder


def train(folder: SeedsFolder, configs: Sequence[RunConfig], size: int | None) -> Generator[Path, None, None]:
    """Train a new run for each config, and yield the folders of those that finish, in that order."""
    new_folders = [path for path in (folder.path, *folder.path.parents) if not path.exists()]
    ranks.on_leader(lambda: folder.plan(configs))
    jobs = [Job(f"seed {own.seed}", folder.run_path(own.seed), own.to_dict()) for own in configs]
    try:
        yield from _train(folder, jobs, size)
    except InputError:
        if ranks.is_leader() and not any(is_run(job.folder) for job in jobs):  # Bad input leaves nothing.
            for config in configs:
                folder.recipe_path(config.seed).unlink(missing_ok=True)
            with suppress(OSError):
                for path in new_folders:
                    path.rmdir()
        raise


def resume(folder: SeedsFolder, overrides: Mapping[str, Any], at_once: int | None, trust_code: bool) -> None:
    """Go on with each seed that has begun, and start those that have not."""
    if "seed" in overrides:
        raise InputError(f"{folder.path} holds several seeds, so seed= cannot be set. Leave it out.")
    begun, waiting = ranks.on_leader(lambda: (folder.begun(), folder.waiting()))
    jobs = []
    # Every seed is checked before any trains, so that refused overrides leave them all alike.
    for seed in begun:
        run = RunFolder.open(folder.run_path(seed))
        ranks.on_leader(partial(_refuse_if_training, run))
        config = run.read_config(overrides, trust_code=trust_code, will_build=False)
        pipeline.refuse_fixed_changes(run, config)
        jobs.append(Job(f"seed {seed}", run.path, overrides=overrides, trust_code=trust_code))
    for seed in waiting:
        recipe = folder.recipe_path(seed)
        config = reviewed_config(recipe, [read_layer(recipe)], overrides, trust_code=trust_code)
        jobs.append(Job(f"seed {seed}", folder.run_path(seed), config.to_dict()))
    size = pool_size(config, at_once)
    for _ in _train(folder, jobs, size, ", and the same overrides" if overrides else ""):
        pass


def pool_size(config: RunConfig, at_once: int | None) -> int | None:
    """How many runs train at once. None leaves it to the pool, where the config alone cannot tell."""
    if at_once is not None and at_once < 1:
        raise InputError(f"--jobs must be at least 1 (got {at_once}).")
    if ranks.world_size() > 1 and (at_once or 1) > 1:
        raise InputError("Under torchrun all ranks share one run at a time. Leave out --jobs.")
    is_on_server = isinstance(config, LanguageConfig) and config.generation.backend == "vllm"
    if is_on_server and (at_once or 1) > 1:
        raise InputError("Runs that train at once would share one vLLM server's weights. Leave out --jobs.")
    is_on_gpu = config.device not in ("auto", "cpu")
    workers = config.workers.count if isinstance(config, ControlConfig) else 0
    fits_twice = 2 * (config.threads or 1) * max(workers, 1) <= core_count()
    is_alone = ranks.world_size() > 1 or is_on_gpu or isinstance(config, LanguageConfig) or not fits_twice
    return at_once or (1 if is_alone else None)


def _refuse_if_training(run: RunFolder) -> None:
    with run.locked():
        pass


def _train(folder: SeedsFolder, jobs: list[Job], size: int | None, advice: str = "") -> Iterator[Path]:
    how_to_resume = f"corral resume {shlex.quote(str(folder.path))}{advice}"
    unreported = list(jobs)
    results: dict[str, Result] = {}
    try:
        with closing(_results(jobs, size)) as arriving:
            for result in arriving:
                job, failure = result.job, result.failure
                # Overrides that do not fit the first seed's checkpoint must not start the waiting seeds.
                if failure and failure.is_bad_input and job.overrides and job is jobs[0]:
                    raise failure.error(f"{job.label}: {failure.message}")
                results[job.label] = result
                if failure and len(results) < len(jobs) and is_run(job.folder):
                    log.warning(f"{job.label} failed, and the others go on. {failure.message}")
                while unreported and unreported[0].label in results:
                    ended = results[unreported.pop(0).label]
                    if not ended.failure:
                        yield ended.job.folder
    except KeyboardInterrupt:
        log.info(f"Go on with all the seeds: {how_to_resume}")
        for job in unreported:
            if job.label in results and not results[job.label].failure:
                yield job.folder
        raise
    finally:
        if ranks.is_leader():
            folder.tidy()
    failures = {job.label: failure for job in jobs if (failure := results[job.label].failure)}
    if failures:
        has_begun = any(is_run(job.folder) for job in jobs)
        raise _summary(failures, len(jobs), has_begun, how_to_resume)


def _results(jobs: list[Job], size: int | None) -> Generator[Result, None, None]:
    if size == 1 or len(jobs) == 1:
        for job in jobs:
            result = perform(job)
            if result.failure and ranks.world_size() > 1:  # The other ranks may be anywhere by now.
                raise result.failure.error(result.failure.message)
            yield result
    else:
        with Pool(size, most=len(jobs)) as pool:
            yield from pool.train(jobs)


def _summary(failures: dict[str, Failure], total: int, has_begun: bool, how_to_resume: str) -> Exception:
    first = next(iter(failures.values()))
    is_bad_input = len(failures) == total and all(own.is_bad_input for own in failures.values())
    if is_bad_input and not has_begun:
        return first.error(first.message)
    labels_by_cause: dict[str, list[str]] = {}
    for label, failure in failures.items():
        labels_by_cause.setdefault(failure.message, []).append(label)
    lines = [
        f"{len(failures)} of {total} seeds failed.",
        *(f"{', '.join(labels)}: {cause}" for cause, labels in labels_by_cause.items()),
        f"Once that is fixed, go on with: {how_to_resume}",
    ]
    return first._replace(is_bad_input=is_bad_input).error("\n".join(lines))
