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
from pathlib import Path
from tempfile import TemporaryDirectory

from corral.core import recipes
from corral.core.errors import CorralError, InputError
from corral.core.log import log
from corral.regress import judging, results
from corral.regress.results import CaseResult, Result, Trial
from corral.regress.suite import Case, Variant
from corral.runtime.storage import files
from corral.runtime.storage.provenance import code_digest

_LINES_OF_A_CRASH = 12
_SMOKE = {"stop.seconds": 1e-9, "eval.at_start": False, "eval.episodes": 1}

Job = tuple[str | None, tuple[int, ...]]
"""A variant, and the seeds that one process trains."""


def run_suite(
    name: str, cases: Sequence[Case], baseline: Result | None, journal: Path, *, smoke: bool, measure: bool
) -> Result:
    """`journal` holds the finished trials until the whole suite is done."""
    definitions = [case.model_dump(mode="json", by_alias=True) for case in cases]
    result = Result(
        suite=Path(name).stem,
        time=datetime.now(UTC).isoformat(timespec="seconds"),
        machine=f"{platform.machine()}, {os.cpu_count()} cores",
        identity=_identity([definitions, [_recipe_of(case) for case in cases], smoke, measure]),
        smoke=smoke,
        cases=[
            CaseResult(name=case.name, definition=own) for case, own in zip(cases, definitions, strict=True)
        ],
    )
    if journal.exists():
        result = _continued(result, journal)
    if baseline and baseline.machine != result.machine:
        log.warning(f"The baseline is from another kind of machine ({baseline.machine}).")
    for case, own in zip(cases, result.cases, strict=True):
        jobs = _jobs(case, smoke, is_measured := not smoke and (measure or bool(case.variants)))
        done = len(own.trials) // len(jobs[0][1])
        for number, job in enumerate(jobs[done:], start=done + 1):
            log.info(f"{case.name}: trial {number} of {len(jobs)}" if len(jobs) > 1 else case.name)
            try:
                own.trials += _trials(case, job, smoke, is_measured)
            except CorralError as error:
                which = f"{job[0]}, " * bool(job[0]) + f"seed {' or '.join(map(str, job[1]))}"
                own.error, own.verdict = f"With {which}: {error}", "failed"
                break
            files.write_atomically(journal, result.model_dump_json())
    for case, own in zip(cases, result.cases, strict=True):
        if not (smoke or own.error):
            judging.judge(case, own, baseline)
    result.verdict = judging.worst(own.verdict for own in result.cases)
    return result


def _recipe_of(case: Case) -> object:
    with suppress(InputError):  # Another environment may know it.
        return recipes.recipe_layers(case.recipe, Path())
    return None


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
        return [(name, seeds) for name in names]
    # A B, B A, A B: a machine that drifts favours neither.
    return [(name, (seed,)) for turn, seed in enumerate(seeds) for name in names[:: (-1) ** turn]]


def _trials(case: Case, job: Job, smoke: bool, is_measured: bool, may_repeat: bool = True) -> list[Trial]:
    name, seeds = job
    variant = Variant() if name is None else case.variants[name]
    order = {
        "recipe": case.recipe,
        "setup": case.setup,
        "layers": [*case.layers(variant), _SMOKE if smoke else {}],
        "seeds": seeds,
        "budget": None if smoke else case.bar.within_steps,
        "episodes": 0 if smoke else case.episodes,
        "is_measured": is_measured,
    }
    with TemporaryDirectory(prefix="corral-") as folder:
        Path(folder, "order.json").write_text(json.dumps(order))
        _execute(variant.python or sys.executable, Path(folder), case.timeout_seconds * len(seeds))
        outcome = json.loads(Path(folder, "result.json").read_text())
    if outcome["compiled"] and is_measured and may_repeat:
        log.info(f"{case.name}: that trial compiled kernels, which takes memory, so it runs again")
        return _trials(case, job, smoke, is_measured, may_repeat=False)
    return [Trial(variant=name, **trial) for trial in outcome["trials"]]


def _execute(python: str, folder: Path, seconds: float) -> None:
    command = [python, "-P", str(Path(__file__).with_name("trial.py")), str(folder)]
    # Another environment must import its own Corral.
    variables = {
        name: own for name, own in os.environ.items() if name != "PYTHONPATH" or python == sys.executable
    }
    with (folder / "output").open("wb") as output:
        process = subprocess.Popen(
            command,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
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
