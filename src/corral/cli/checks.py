"""The verbs that compare runs, and show what came of them."""

import signal
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

from corral.core.errors import CorralError, InputError, Interrupted, expanded, require_extra, suggest
from corral.core.log import log, table

if TYPE_CHECKING:
    from corral.regress.results import Result


def regress(
    suite: str,
    /,
    *,
    baseline: Path | None = None,
    out: Path | None = None,
    smoke: bool = False,
    strict: bool = False,
    case: tuple[str, ...] = (),
    against: str | None = None,
    junit: Path | None = None,
    json: bool = False,
) -> None:
    """Tell whether a change made learning, speed or memory worse.

    Args:
        suite: A YAML file of cases, or quick, perf or full.
        baseline: An earlier --out file to compare with.
        out: Write the result as JSON.
        smoke: Only check that every case runs.
        strict: Fail on an inconclusive case too.
        case: Run only this case. Repeat it for several.
        against: Compare with another environment's Python, in turns.
        junit: Write the verdicts as JUnit XML.
        json: Print one JSON object.
    """
    from corral.regress import results, runner
    from corral.regress import suite as suites
    from corral.runtime.storage import files
    from corral.runtime.storage.run import DEFAULT_PARENT

    baseline, out, junit = (path and expanded(path) for path in (baseline, out, junit))
    cases = suites.load(suite)
    names = [entry.name for entry in cases]
    if unknown := [name for name in case if name not in names]:
        raise InputError(f"The suite has no case '{unknown[0]}'.{suggest(unknown[0], names)}")
    cases = [entry for entry in cases if entry.name in (case or names)]
    cases = [suites.against(entry, against) for entry in cases] if against else cases
    if baseline and (smoke or against):
        raise InputError(f"--baseline cannot go with {'--smoke' if smoke else '--against'}. Leave one out.")
    earlier = results.read(baseline) if baseline else None
    if earlier and earlier.smoke:
        raise InputError(f"{baseline} comes from --smoke, which measures nothing. Make it again without.")
    if earlier and not any(old.name in (case or names) for old in earlier.cases):
        raise InputError(f"{baseline} is of the suite {earlier.suite}, and has none of these cases.")
    _check_outputs(baseline, out, junit, smoke)
    journal = Path(f"{out or DEFAULT_PARENT / Path(suite).stem}.partial")
    for path in filter(None, (journal, junit)):
        with files.writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
    # nohup has SIGHUP ignored.
    numbers = [
        number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) != signal.SIG_IGN
    ]
    before = {number: signal.signal(number, _interrupt) for number in numbers}
    try:
        result = runner.run_suite(suite, cases, earlier, journal, smoke=smoke, measure=bool(baseline or out))
    except KeyboardInterrupt:
        log.info("Interrupted. The same command goes on from the last finished trial.")
        raise
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    print(result.model_dump_json() if json else "\n".join(_lines(result)))
    if out:
        files.write_atomically(out, result.model_dump_json() + "\n")
    if junit:
        files.write_atomically(junit, result.to_junit(strict))
    journal.unlink(missing_ok=True)
    if failures := result.failures(strict):
        raise CorralError(", ".join(f"{failure.name} {failure.verdict}" for failure in failures))


def report(*sources: Path, out: Path) -> None:
    """Write one HTML file that shows runs, searches, or the results of regress or ope.

    Args:
        sources: Runs, searches, folders of them, or JSON files from regress --out or ope --json.
        out: The HTML file.
    """
    require_extra("report", "report")
    from corral.report import page

    if not sources:
        raise InputError("Give what to show: corral report RUN_OR_RESULT... --out FILE.html")
    page.write([expanded(source) for source in sources], expanded(out))
    print(out)


def _interrupt(number: int, _: object) -> None:
    raise Interrupted(number)


def _check_outputs(baseline: Path | None, out: Path | None, junit: Path | None, smoke: bool) -> None:
    from corral.regress import results

    paths = [path.resolve() for path in (baseline, out, junit) if path]
    if len(set(paths)) < len(paths):
        raise InputError("--baseline, --out and --junit each need a file of their own.")
    if junit and junit.suffix.lower() != ".xml":
        raise InputError(f"--junit needs a name that ends in .xml (got {junit}).")
    if out and out.exists() and out.stat().st_size:
        try:
            is_measured = not results.read(out).smoke
        except InputError as error:
            raise InputError(f"--out replaces only an earlier result. {error}") from error
        if smoke and is_measured:
            raise InputError(f"{out} holds measurements, which --smoke would lose. Give --out a new name.")


def _lines(result: "Result") -> list[str]:
    rows = [["Case", "Check", "Verdict", ""]]
    for case in result.cases:
        rows += [["" if index else case.name, *row] for index, row in enumerate(case.rows())]
    lines = table(rows)
    for case in result.cases:
        lines += [f"{case.name}: {note}" for note in case.notes]
        if case.error:
            lines += ["", f"{case.name} failed.", textwrap.indent(case.error, "  ")]
    return lines
