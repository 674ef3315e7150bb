"""What a suite measured and concluded: the `--out` file, which is also a baseline."""

import json
import re
from pathlib import Path
from typing import Any, Literal, get_args
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from pydantic import BaseModel, ValidationError

from corral.core.errors import InputError, check_format

RESULT_FORMAT = 1
MAX_BYTES = 200_000_000

Verdict = Literal["failed", "regressed", "inconclusive", "fine", "unchecked"]
WORST_FIRST: tuple[Verdict, ...] = get_args(Verdict)
CheckName = Literal["learning", "speed", "memory"]


class Trial(BaseModel):
    """One seed, trained once."""

    variant: str | None = None
    seed: int
    score: float | None
    steps: int
    seconds: float
    speed: float | None
    """Steps a second."""
    calibrated_speed: float | None
    """Steps in the time of one burst of the calibration workload."""
    peak_mb: float | None
    yardstick: str
    """What the calibration workload ran on."""
    curve: list[tuple[int, float, float | None]]
    """Steps, seconds and the training return."""


class Check(BaseModel):
    name: CheckName
    verdict: Verdict
    value: float | None = None
    reference: float | None = None
    change: float | None = None
    """As a share of the reference, with its 95% interval."""
    low: float | None = None
    high: float | None = None
    detail: str


class CaseResult(BaseModel):
    name: str
    definition: dict[str, Any]
    digests: dict[str, str] = {}
    """By key, those of the code that the case names."""
    trials: list[Trial] = []
    error: str | None = None
    checks: list[Check] = []
    notes: list[str] = []
    verdict: Verdict = "unchecked"

    def rows(self) -> list[list[str]]:
        """For a table: a check, its verdict and its figures."""
        shown = [check for check in self.checks if check.value is not None or check.verdict != "unchecked"]
        rows = [[check.name, check.verdict, check.detail] for check in shown]
        return rows or [["runs", "failed" if self.error else "fine", ""]]

    def latest(self) -> list[Trial]:
        """The trials that are judged: those of the second variant, if there are two."""
        variants = list(self.definition.get("variants") or [None])
        return [trial for trial in self.trials if trial.variant == variants[-1]]


class Result(BaseModel):
    kind: Literal["regress"] = "regress"
    format: int = RESULT_FORMAT
    suite: str
    time: str
    machine: str
    identity: str
    """A digest of the suite and the code, which must not change under an interrupted suite."""
    smoke: bool
    cases: list[CaseResult] = []
    verdict: Verdict = "unchecked"

    def failures(self, strict: bool) -> list[CaseResult]:
        failing = ("failed", "regressed", "inconclusive") if strict else ("failed", "regressed")
        return [case for case in self.cases if case.verdict in failing]

    def to_junit(self, strict: bool) -> str:
        tags = {case.name: "skipped" for case in self.cases if case.verdict == "inconclusive"}
        tags |= {case.name: "error" if case.error else "failure" for case in self.failures(strict)}
        counts = {"errors": "error", "failures": "failure", "skipped": "skipped"}
        totals = {name: str(list(tags.values()).count(tag)) for name, tag in counts.items()}
        suite = Element("testsuite", totals, name=self.suite, tests=str(len(self.cases)))
        for case in self.cases:
            seconds = f"{sum(trial.seconds for trial in case.trials):.1f}"
            test = SubElement(suite, "testcase", classname=self.suite, name=case.name, time=seconds)
            lines = [f"{check.name}: {check.verdict}. {check.detail}" for check in case.checks]
            message = {"message": str(case.verdict)} if case.name in tags else {}
            SubElement(test, tags.get(case.name, "system-out"), message).text = case.error or "\n".join(lines)
        indent(suite)
        xml = tostring(suite, "unicode", xml_declaration=True)
        # XML forbids the colour codes that a crash log may hold.
        return re.sub("[\x00-\x08\x0b\x0c\x0e-\x1f]", "", xml) + "\n"


def read_json(path: Path) -> Any:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes.")
        return json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (UnicodeError, json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not the JSON of a result: {error}") from error


def read(path: Path) -> Result:
    values = read_json(path)
    if not isinstance(values, dict) or values.get("kind") != "regress":
        raise InputError(f"{path} is not a file that `corral regress --out` wrote.")
    check_format(values.get("format"), RESULT_FORMAT, path)
    try:
        return Result.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise InputError(f"{path} is damaged at {place}: {first['msg']}.") from None
