"""`search.json`, which holds all that a search needs to go on."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from corral.core.errors import InputError, LaterFormat, check_format
from corral.runtime.storage import files

SEARCH_FORMAT = 1
RECORD = "search.json"
UNTUNED = -1
"""In place of a trial's number, for the recipe as it is."""


class Trial(BaseModel):
    number: int
    state: Literal["complete", "pruned", "failed", "running"] = "running"
    values: dict[str, Any]
    score: float | None = None
    """Its last evaluation, once it is complete or pruned."""
    steps: int = 0
    curve: list[tuple[int, float]] = []
    """Steps and score, for each evaluation."""
    error: str | None = None
    seconds: float = 0.0


class Finalist(BaseModel):
    number: int
    seeds: list[int]
    scores: list[float]
    """For each seed, the final policy's mean on fresh episodes."""
    mean: float
    low: float | None
    high: float | None


class Record(BaseModel):
    format: int = SEARCH_FORMAT
    kind: Literal["search"] = "search"
    name: str
    metric: str
    space: dict[str, str]
    trials: list[Trial] = []
    finalists: list[Finalist] = []
    """The best first."""
    winner: int | None = None
    untuned: Finalist | None = None
    """The recipe with no searched value, on the finalists' seeds. None if it fails."""
    disqualified: dict[int, str] = {}
    """By number, the finalists that failed on a fresh seed, and why."""
    seconds: float = 0.0
    """Spent so far, across resumes."""
    config: dict[str, Any]
    """What each trial's values go on top of."""
    digests: dict[str, str]
    """By key, those of the code and data that the config names."""

    @classmethod
    def read(cls, folder: Path) -> "Record":
        try:
            values = json.loads((folder / RECORD).read_bytes())
            check_format(values["format"], SEARCH_FORMAT, folder / RECORD)
            record = cls(**values)
            if [trial.number for trial in record.trials] != list(range(len(record.trials))):
                raise ValueError("The trials are not numbered from 0.")
        except LaterFormat:
            raise
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise InputError(
                f"{folder / RECORD} is damaged. Restore it from a copy, or give --out a new folder."
            ) from error
        return record

    def write(self, folder: Path) -> None:
        files.write_atomically(folder / RECORD, json.dumps(self.model_dump()) + "\n")

    def in_state(self, *states: str) -> list[Trial]:
        return [trial for trial in self.trials if trial.state in states]
