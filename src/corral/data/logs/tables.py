"""From Parquet, CSV and JSON Lines files to tables that hold only the columns with a role."""

import csv
import glob
import json
import os
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import polars as pl
from numpy import ndarray

from corral.core.errors import InputError, check_format, suggest
from corral.core.log import log
from corral.data import csv_header
from corral.data.logs import rllib
from corral.data.logs.roles import NAMES, ColumnRoles

LOG_FORMAT = 1
FORMAT_KEY = "corral_log_format"
_LINES_FOR_NAMES = 100
_SPARE_COLUMNS = 8
_STRAY_QUOTE = 'a double quote is not closed. Write a cell that holds one as in "24"" screen".'
_ROW = "\0row"
_TIDY = pl.all().str.strip_chars().replace("", None)


class Table(NamedTuple):
    source: str
    frame: pl.DataFrame
    roles: dict[str, list[str]]
    rows: ndarray
    """The number by which the user finds each row."""
    unused: list[str]

    def refuse(self, index: int, column: str, problem: str) -> NoReturn:
        raise InputError(f"{self.source}, row {self.rows[index]}, column '{column}': {problem}")


def read_tables(logs: Any, roles: ColumnRoles, policy_batch: str | None) -> Iterator[Table]:
    """`logs` is a file, folder or pattern, a list of those, or what polars makes a table of."""
    paths = [logs] if isinstance(logs, str | os.PathLike) else logs
    if not (isinstance(paths, list | tuple) and all(isinstance(path, str | os.PathLike) for path in paths)):
        rllib.refuse_choice(policy_batch, "the table")
        yield _from_memory(logs, roles)
        return
    files = {file.resolve(): file for path in paths for file in _files(Path(path).expanduser())}
    by_stem: dict[Path, Path] = {}
    for place, file in files.items():
        if (twin := by_stem.setdefault(place.with_suffix(""), file)) != file:
            log.warning(f"Both {twin} and {file} are read. If they hold the same rows, give only one.")
        try:
            if _READERS[file.suffix.lower()] is _read_json:
                yield _read_json(file, roles, policy_batch)
            else:
                rllib.refuse_choice(policy_batch, file)
                yield _READERS[file.suffix.lower()](file, roles)
        except UnicodeDecodeError as error:
            raise InputError(f"{file} {csv_header.NOT_UTF8}") from error
        except UnicodeEncodeError as error:
            raise InputError(f"{file} holds half of a character, such as a cut emoji. Remove it.") from error
        except (OSError, csv.Error, pl.exceptions.PolarsError) as error:
            cause = _STRAY_QUOTE if "malformed" in str(error) else str(error).splitlines()[0][:200]
            raise InputError(f"Cannot read {file}: {cause}") from error


def _files(path: Path) -> list[Path]:
    if path.is_file():
        if path.suffix.lower() not in _READERS:
            raise InputError(f"Cannot read {path}. Save it as one of: {', '.join(_READERS)}.")
        return [path]
    matches = [str(path)] if path.is_dir() else glob.glob(str(path), recursive=True)  # noqa: PTH207
    below = (glob.glob(f"{glob.escape(name)}/**/*", recursive=True) for name in matches)  # noqa: PTH207
    found = [file for file in map(Path, sorted(set(matches).union(*below))) if file.is_file()]
    if files := [file for file in found if file.suffix.lower() in _READERS and file.stat().st_size]:
        if others := sorted(set(found) - set(files)):
            more = f" and {len(others) - 5:,} more" if len(others) > 5 else ""
            listed = ", ".join(map(str, others[:5])) + more
            log.warning(f"Left out, being empty or not {', '.join(_READERS)}: {listed}")
        return files
    if path.is_dir() or found:
        raise InputError(f"{path} holds no logs: files that end in {', '.join(_READERS)}.")
    nearby = [str(other) for other in path.parent.glob("*") if other.suffix.lower() in _READERS]
    raise InputError(f"There is no file {path}.{suggest(str(path), nearby)}")


def _select(source: str, lazy: pl.LazyFrame, header: Sequence[str], roles: ColumnRoles) -> Table:
    """`lazy` has a column for each of `header`, and then the rows' numbers."""
    assigned, stored = roles.assign(header, source), lazy.collect_schema().names()
    wanted = dict.fromkeys(chain(*assigned.values()))
    columns = (pl.nth(header.index(name)).alias(name) for name in wanted)
    frame = lazy.select(*columns, pl.col(stored[-1]).alias(_ROW)).collect(engine="streaming")
    unused = [name for name in header if name and name not in wanted]
    return Table(source, frame.drop(_ROW), assigned, frame[_ROW].to_numpy(), unused)


def _numbered(lazy: pl.LazyFrame, first: int = 1) -> pl.LazyFrame:
    return lazy.with_row_index(_ROW, first).select(pl.exclude(_ROW), _ROW)


def _from_memory(logs: Any, roles: ColumnRoles) -> Table:
    try:
        if not isinstance(logs, pl.DataFrame):
            logs = pl.DataFrame(logs, strict=False, infer_schema_length=None)
    except (TypeError, ValueError, ImportError, pl.exceptions.PolarsError) as error:
        raise InputError(f"The logs must be a path, a data frame or a dict of columns. {error}") from error
    return _select("The table", _numbered(logs.lazy()), logs.columns, roles)


def _read_parquet(file: Path, roles: ColumnRoles) -> Table:
    with file.open("rb") as stream:
        version = pl.read_parquet_metadata(stream).get(FORMAT_KEY, str(LOG_FORMAT))
    check_format(int(version) if version.isdecimal() else version, LOG_FORMAT, file)
    lazy = pl.scan_parquet(file, glob=False, hive_partitioning=False)
    return _select(str(file), _numbered(lazy), lazy.collect_schema().names(), roles)


def _read_csv(file: Path, roles: ColumnRoles) -> Table:
    with file.open(encoding="utf-8-sig", newline="") as stream:
        lines = csv_header.top_lines(stream)
    # With no header, the error lists the cells of the fullest line.
    top = csv_header.find_header(lines, roles.is_header) or max(lines, key=lambda line: line.filled)
    header = top.cells
    roles.assign(header, str(file))
    lazy = pl.scan_csv(
        file,
        separator=top.delimiter,
        eol_char="\r" if top.text.endswith("\r") else "\n",
        has_header=False,
        skip_lines=top.above + 1,
        schema={str(index): pl.String for index in range(len(header) + _SPARE_COLUMNS)},
        missing_columns="insert",
        truncate_ragged_lines=True,
        extra_columns="ignore",
        raise_if_empty=False,
        glob=False,
    )
    cells = _numbered(lazy.select(_TIDY), top.above + 2)
    cells = cells.filter(pl.any_horizontal(pl.exclude(_ROW).is_not_null()))
    spare = pl.nth(range(len(header), len(header) + _SPARE_COLUMNS))
    is_crowded = pl.any_horizontal(spare.is_not_null())
    crowded = cells.filter(is_crowded).select(_ROW).head(1).collect(engine="streaming")
    if len(crowded):
        raise InputError(
            f"{file}, row {crowded.item()}: there are more cells than the {len(header)} headings. "
            f"Put double quotes around a cell that holds {top.delimiter!r}."
        )
    return _select(str(file), cells, header, roles)


def _read_json(file: Path, roles: ColumnRoles, policy_batch: str | None) -> Table:
    """Every value is read as text, as from a CSV file, so that one bad cell can be named."""
    first = [value for _, value in islice(_json_values(file), _LINES_FOR_NAMES)]
    if first and isinstance(first[0], dict) and rllib.is_batch(first[0]):
        return _from_rows(file, rllib.rows(file, _json_values(file), policy_batch), roles)
    rllib.refuse_choice(policy_batch, file)
    if all(isinstance(row, dict) for row in first):
        names = dict.fromkeys(name for row in first for name in row)
        late = [name for name in chain(*NAMES.values()) if name not in names]  # May appear in later lines.
        try:
            frame = pl.read_ndjson(file.read_bytes(), schema=dict.fromkeys([*names, *late], pl.String))
        except pl.exceptions.PolarsError:
            pass  # Python's parser is slower, but reads NaN, and says where a fault is.
        else:
            frame = frame.drop(name for name in late if frame[name].null_count() == len(frame))
            return _select(str(file), _numbered(frame.lazy().select(_TIDY)), frame.columns, roles)
    lists = (value if isinstance(value, list) else [value] for _, value in _json_values(file))
    return _from_rows(file, enumerate(chain.from_iterable(lists), start=1), roles)


def _json_values(file: Path) -> Iterator[tuple[int, Any]]:
    """A value a line, with its number, or one list over the whole file."""
    with file.open(encoding="utf-8-sig") as stream:
        for number, line in enumerate(stream, start=1):
            try:
                if line.strip():
                    yield number, json.loads(line + stream.read() if line.lstrip()[0] == "[" else line)
            except json.JSONDecodeError as error:
                at = number + error.doc.rstrip().count("\n", 0, error.pos)
                raise InputError(f"{file}, line {at}: not valid JSON Lines: {error.msg}.") from error
            except (RecursionError, ValueError) as error:
                place = f"{file}, line {number}"
                raise InputError(f"{place}: a value is too deep or too long to read.") from error


def _from_rows(file: Path, numbered: Iterator[tuple[int, Any]], roles: ColumnRoles) -> Table:
    numbers, rows = [], []
    for number, row in numbered:
        if not isinstance(row, dict):
            raise InputError(f'{file}, row {number}: a row must name its columns, as in {{"reward": 1}}.')
        numbers.append(number)
        rows.append(row)
    header = list(dict.fromkeys(name for row in rows for name in row))
    assigned = roles.assign(header, str(file))
    texts = {name: [_as_text(row.get(name)) for row in rows] for name in chain(*assigned.values())}
    frame = pl.DataFrame(texts, dict.fromkeys(texts, pl.String)).select(_TIDY)
    unused = [name for name in header if name not in texts]
    return Table(str(file), frame, assigned, np.array(numbers), unused)


def _as_text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value)


_READERS: dict[str, Any] = {
    ".parquet": _read_parquet,
    ".csv": _read_csv,
    ".tsv": _read_csv,
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".json": _read_json,
}
