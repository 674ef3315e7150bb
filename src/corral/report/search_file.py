"""The `search.json` that `corral tune` writes."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, ValidationError, model_validator

from corral.core.errors import InputError, check_format, plain_os_errors
from corral.report.curves import LARGEST
from corral.tune.record import RECORD, SEARCH_FORMAT

NAME = RECORD


def _finite_or_none(value: float | None) -> float | None:
    return value if value is not None and abs(value) < LARGEST else None


Score = Annotated[float | None, AfterValidator(_finite_or_none)]
Steps = Annotated[int, Field(ge=0, lt=2**63)]


class Trial(BaseModel):
    number: int
    state: Literal["complete", "pruned", "failed", "running"]
    values: dict[str, Any]
    score: Score
    steps: Steps
    curve: list[tuple[Steps, Score]]
    error: str | None = None


class Finalist(BaseModel):
    number: int
    seeds: list[int]
    scores: list[Score]
    mean: Score
    low: Score
    high: Score


class Search(BaseModel):
    name: str
    metric: str
    space: dict[str, str]
    trials: list[Trial]
    finalists: list[Finalist]
    winner: int | None
    untuned: Finalist | None = None
    disqualified: dict[int, str] = {}
    """By number, the finalists that failed on a fresh seed, and why."""

    @model_validator(mode="after")
    def _check_numbers(self) -> Self:
        named = {finalist.number for finalist in self.finalists}
        if self.winner is not None:
            named.add(self.winner)
        if unknown := named - {trial.number for trial in self.trials}:
            raise ValueError(f"there is no trial {min(unknown)}")
        return self


@plain_os_errors()
def is_search(file: Path) -> bool:
    """Whether a file of this name is Corral's, even if it is damaged."""
    return file.is_file() and re.search(rb'"kind"\s*:\s*"search"', file.read_bytes()) is not None


def parse(values: dict[str, Any], file: Path) -> Search:
    check_format(values.get("format"), SEARCH_FORMAT, file)
    try:
        return Search.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"])) or "winner or finalists"
        raise InputError(
            f"{file} is damaged at {place} ({fault['msg']}). Restore it, or run corral tune again."
        ) from None
