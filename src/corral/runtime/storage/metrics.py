"""`metrics.jsonl`: one JSON object per line, in the order of `steps`."""

import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from corral.core.errors import CorralError
from corral.core.log import log, warn_once
from corral.core.protocols import Metrics
from corral.runtime.storage import files


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, row: Metrics) -> None:
        line = json.dumps({name: _to_json(name, value) for name, value in row.items()})
        unwritten = f"{line}\n".encode()
        with files.writing(self.path):
            # A file object would cost several more system calls, for each of thousands of rows a second.
            descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
            try:
                while unwritten:
                    unwritten = unwritten[os.write(descriptor, unwritten) :]
            finally:
                os.close(descriptor)

    def sync(self) -> None:
        with files.writing(self.path):
            self.path.touch()
            files.sync(self.path)

    def rows(self) -> Iterator[Metrics]:
        return (row for row, _ in self._rows_and_ends())

    def rewind(self, steps: int) -> None:
        """Drop a torn last row, and the rows after `steps`, which a resumed run will write again."""
        kept = 0
        for row, end in self._rows_and_ends():
            if row["steps"] <= steps:
                kept = end
        with files.writing(self.path):
            self.path.touch()
            os.truncate(self.path, kept)

    def set_aside(self) -> None:
        """Start anew, and keep the old rows: they may be all that is left of a run."""
        if self.path.exists():
            with files.writing(self.path):
                kept = files.set_aside(self.path, "abandoned")
            log.info(f"The earlier metrics are now in {kept.name}")

    def _rows_and_ends(self) -> Iterator[tuple[Metrics, int]]:
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for number, line in enumerate(iter(file.readline, b""), start=1):
                if not line.endswith(b"\n") or not line.strip():
                    continue
                try:
                    row = json.loads(line)
                    is_row = type(row["steps"]) in (int, float) and math.isfinite(row["steps"])
                except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
                    is_row = False
                if is_row:
                    yield row, file.tell()
                else:
                    warn_once(f"Line {number} of {self.path} is no metrics row. Skipping it.")


def _to_json(name: str, value: Any) -> Any:
    """JSON has no NaN, and no NumPy or torch numbers."""
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return value
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _to_json(name, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json(name, item) for item in value]
    if not isinstance(value, str | int | float | None):
        raise CorralError(f"The metric '{name}' holds a {type(value).__name__}. Log numbers or text.")
    return None if isinstance(value, float) and not math.isfinite(value) else value
