"""Running a suite's trials, each in a process of its own, and going on after an interruption."""

import hashlib
import json
import os
import platform
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from corral.core import identity, recipes
from corral.core.errors import CorralError, InputError
from corral.core.log import log
from corral.regress import judging, results
from corral.regress.results import CaseResult, Result, Trial
from corral.regress.suite import Case, Variant
from corral.runtime.storage import files
from corral.runtime.storage.provenance import code_digest

_LINES_OF_A_CRASH = 12
_SMOKE = {"stop.seconds": 1e-9, "eval.at_start": False, "eval.episodes": 1}


class Job(NamedTuple):
    """What one process trains."""

    variant: str | None
    seeds: tuple[int, ...]


def run_suite(
    name: str, cases: Sequence[Case], baseline: Result | None, journal: Path, *, smoke: bool, measure: bool
) -> Result:
    """`journal` holds the finished trials until the whole suite is done."""
    definitions = [case.model_dump(mode="json", by_alias=True) for case in cases]
    blank = [
        CaseResult(name=case.name, definition=definition, digests=_digests(case))
        for case, definition in zip(cases, definitions, strict=True)
    ]
    settings = [definitions, [_recipe_of(case) for case in cases], [case.digests for case in blank]]
    result = Result(
        suite=Path(name).stem,
        time=datetime.now(UTC).isoformat(timespec="seconds"),
        machine=f"{platform.machine()}, {os.cpu_count()} cores",
        identity=_identity([*settings, smoke, measure]),
        smoke=smoke,
        cases=blank,
    )
    if journal.exists():
        result = _continued(result, journal)
    if baseline and baseline.machine != result.machine:
        log.warning(f"The baseline is from another kind of machine ({baseline.machine}).")
    for case, case_result in zip(cases, result.cases, strict=True):
        is_measured = not smoke and (measure or bool(case.variants))
        jobs = _jobs(case, smoke, is_measured)
        done = len(case_result.trials) // len(jobs[0].seeds)
        for number, job in enumerate(jobs[done:], start=done + 1):
            log.info(f"{case.name}: trial {number} of {len(jobs)}" if len(jobs) > 1 else case.name)
            try:
                case_result.trials += _trials(case, job, smoke, is_measured)
            except CorralError as error:
                variant = f"{job.variant}, " if job.variant else ""
                case_result.error = f"With {variant}seed {' or '.join(map(str, job.seeds))}: {error}"
                case_result.verdict = "failed"
                break
            files.write_atomically(journal, result.model_dump_json())
    for case, case_result in zip(cases, result.cases, strict=True):
        if not (smoke or case_result.error):
            judging.judge(case, case_result, baseline)
    result.verdict = judging.worst(case_result.verdict for case_result in result.cases)
    return result


def _recipe_of(case: Case) -> list[recipes.Layer]:
    with suppress(InputError):  # Another environment may know it.
        return recipes.recipe_layers(case.recipe, Path())
    return []


def _digests(case: Case) -> dict[str, str]:
    variants = {name: variant.overrides for name, variant in case.variants.items()}
    layers = [*_recipe_of(case), case.overrides, {"setup": case.setup, "variants": variants}]
    return {key: digest for layer in layers for key, digest in identity.digests_of_code_in(layer).items()}


def _identity(settings: list[object]) -> str:
    return hashlib.sha256(ascii([settings, code_digest(settings)]).encode()).hexdigest()[:12]


def _continued(fresh: Result, journal: Path) -> Result:
    earlier = results.read(journal)
    if earlier.identity != fresh.identity:
        log.info("The code or the suite has changed since the interrupted run, so this one starts over")
        return fresh
    log.info(f"Going on after {sum(len(case.trials) for case in earlier.cases)} trials, from {journal}")
    for case in earlier.cases:  # What crashed gets another try.
        case.error, case.verdict = None, "unchecked"
    return earlier


def _jobs(case: Case, smoke: bool, is_measured: bool) -> list[Job]:
    names: list[str | None] = [*case.variants] or [None]
    seeds = case.seeds[:1] if smoke else case.seeds * case.repeats
    if not is_measured:  # Only peak memory needs a new process for each.
        return [Job(name, seeds) for name in names]
    orders = cycle([names, names[::-1]])  # A B, B A, A B: a machine that drifts favours neither.
    return [Job(name, (seed,)) for seed, order in zip(seeds, orders, strict=False) for name in order]


def _trials(case: Case, job: Job, smoke: bool, is_measured: bool, may_repeat: bool = True) -> list[Trial]:
    name, seeds = job
    variant = Variant() if name is None else case.variants[name]
    spec = {
        "recipe": case.recipe,
        "setup": case.setup,
        "layers": [*case.layers(variant), _SMOKE if smoke else {}],
        "seeds": seeds,
        "budget": None if smoke else case.bar.within_steps,
        "episodes": 0 if smoke else case.episodes,
        "is_measured": is_measured,
    }
    with TemporaryDirectory(prefix="corral-") as folder:
        Path(folder, "spec.json").write_text(json.dumps(spec))
        _execute(variant.python or sys.executable, Path(folder), case.timeout_seconds * len(seeds))
        outcome = json.loads(Path(folder, "result.json").read_text())
    if outcome["compiled"] and is_measured and may_repeat:
        log.info(f"{case.name}: that trial compiled kernels, which takes memory, so it runs again")
        return _trials(case, job, smoke, is_measured, may_repeat=False)
    return [Trial(variant=name, **trial) for trial in outcome["trials"]]


def _execute(python: str, folder: Path, seconds: float) -> None:
    command = [python, "-P", str(Path(__file__).with_name("trial.py")), str(folder)]
    env = dict(os.environ)
    if python != sys.executable:  # Another environment must import its own Corral.
        env.pop("PYTHONPATH", None)
    with (folder / "output").open("wb") as output:
        process = subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            raise CorralError(f"it ran past its timeout_seconds, after {seconds:g} seconds.") from None
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    if status or not (folder / "result.json").exists():
        ending = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
        lines = (folder / "output").read_bytes()[-8000:].decode(errors="replace").splitlines()
        raise CorralError("\n".join([f"its process {ending}:", *lines[-_LINES_OF_A_CRASH:]]))
