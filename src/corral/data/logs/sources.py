"""From files, data frames and dicts to tables. Only the columns that have a role are converted."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from corral.core.errors import InputError, check_format
from corral.core.log import log
from corral.data import csv_file, files, json_file
from corral.data.logs import minari, rllib
from corral.data.logs.roles import NAMES, ColumnRoles
from corral.data.logs.table import Cells, Table, are_strings, from_json, headings, make_table, plain, tidy

LOG_FORMAT = 1
FORMAT_KEY = "corral_log_format"
_LINES_FOR_NAMES = 100
_SPARE_COLUMNS = 8
_IN_MEMORY = "The table"


def read_tables(logs: Any, roles: ColumnRoles, policy_batch: str | None) -> Iterator[Table]:
    """`logs` is a file, folder or pattern, a list of those, a data frame, columns or rows."""
    paths = [logs] if isinstance(logs, str | os.PathLike) else logs
    if not (isinstance(paths, list | tuple) and all(isinstance(path, str | os.PathLike) for path in paths)):
        rllib.refuse_choice(policy_batch, "the table")
        if folder := minari.folder_of_object(logs):
            yield _from_memory(minari.read(folder, logs.episode_indices), roles, str(folder))
        else:
            yield _from_memory(logs, roles)
        return
    folders = {path: minari.find_folder(path) for path in map(Path, paths)}
    for folder in dict.fromkeys(own.resolve() for own in folders.values() if own):
        log.info(f"Reading the Minari data set in {folder}")
        rllib.refuse_choice(policy_batch, folder)
        yield _from_memory(minari.read(folder), roles, str(folder))
    for file in files.find_files([path for path, folder in folders.items() if not folder]):
        kind = files.format_of(file)
        with files.reading(file, pl.exceptions.PolarsError):
            if kind == "json":
                yield _read_json(file, roles, policy_batch)
            else:
                rllib.refuse_choice(policy_batch, file)
                yield _read_csv(file, roles) if kind == "csv" else _read_parquet(file, roles)


def _from_memory(logs: Any, roles: ColumnRoles, source: str = _IN_MEMORY) -> Table:
    try:
        header, columns = _columns_of(logs)
        assigned = roles.assign(header, source)
        wanted = headings(assigned)
        values = {str(at): _without_pandas(columns[header.index(name)]) for at, name in enumerate(wanted)}
        frame = pl.DataFrame(values, strict=False, infer_schema_length=None)
    except InputError:
        raise
    except (TypeError, ValueError, OverflowError, ImportError, pl.exceptions.PolarsError) as error:
        raise InputError(f"The logs must be a path, a data frame or a dict of columns. {error}") from error
    cells = {name: Cells(plain(frame.to_series(at)), is_typed=True) for at, name in enumerate(wanted)}
    return make_table(source, header, assigned, cells.__getitem__, np.arange(len(frame)) + 1)


def _columns_of(logs: Any) -> tuple[list[str], list[Any]]:
    if hasattr(logs, "iloc") and logs.ndim == 2:  # A pandas frame, whose named index is columns too.
        levels = [name for name in logs.index.names if name is not None and name not in logs.columns]
        pairs = [*((name, logs.index.get_level_values(name).to_series()) for name in levels), *logs.items()]
    elif isinstance(logs, Mapping):
        pairs = list(logs.items())
    elif isinstance(logs, list | tuple) and all(isinstance(row, Mapping) for row in logs):
        pairs = [(name, [row.get(name) for row in logs]) for name in dict.fromkeys(chain.from_iterable(logs))]
    else:
        if not isinstance(logs, pl.DataFrame):
            logs = pl.DataFrame(logs, strict=False, infer_schema_length=None)
        pairs = [(column.name, column) for column in logs.get_columns()]
    return [str(name) for name, _ in pairs], [column for _, column in pairs]


def _without_pandas(column: Any) -> Any:
    """Through NumPy or Python's own values, since polars needs pyarrow to read pandas."""
    if hasattr(column, "iloc"):
        if getattr(column.dtype, "tz", None):
            column = column.dt.tz_convert(None)
        if column.dtype in ("datetime64[s]", "timedelta64[s]"):  # polars has no such unit.
            column = column.dt.as_unit("ms")
        if isinstance(column.dtype, np.dtype) and column.dtype != object:
            return pl.Series(column.to_numpy(), nan_to_null=True)
        column = column.astype(object).where(column.notna(), None).to_numpy()
    if isinstance(column, list) or (isinstance(column, np.ndarray) and column.dtype == object):
        if len(column) and all(isinstance(cell, np.ndarray) for cell in column):
            is_even = len({cell.shape for cell in column}) == 1 and column[0].dtype != object
            return np.stack(list(column)) if is_even else [cell.tolist() for cell in column]
        return [cell.tolist() if hasattr(cell, "tolist") else cell for cell in column]
    return column


def _read_parquet(file: Path, roles: ColumnRoles) -> Table:
    with file.open("rb") as stream:
        version = pl.read_parquet_metadata(stream).get(FORMAT_KEY, str(LOG_FORMAT))
    check_format(int(version) if version.isdecimal() else version, LOG_FORMAT, file)
    lazy = pl.scan_parquet(file, glob=False, hive_partitioning=False)
    try:
        header = lazy.collect_schema().names()
    except pl.exceptions.ComputeError:
        lazy = pl.scan_parquet(_without_arrow_schema(file))
        header = lazy.collect_schema().names()
    assigned = roles.assign(header, str(file))
    wanted, schema = headings(assigned), lazy.collect_schema()
    lists = [name for name in wanted if schema[name].is_nested()]
    cells, count = {}, lazy.select(pl.len()).collect().item()
    # Lists are read one by one and made one piece, so that NumPy needs no second copy of them all.
    for names in [[name] for name in lists] + [[name for name in wanted if name not in lists]]:
        for column in lazy.select(pl.nth(list(map(header.index, names)))).collect().get_columns():
            cells[column.name] = Cells(plain(column.rechunk()), is_typed=True)
    return make_table(str(file), header, assigned, cells.__getitem__, np.arange(count) + 1)


def _without_arrow_schema(file: Path) -> bytes:
    """Ray Data may put pickles in it, which polars rejects. Parquet's own schema is enough."""
    before, key, after = file.read_bytes().rpartition(b"ARROW:schema")
    return before + key.lower() + after


def _read_csv(file: Path, roles: ColumnRoles) -> Table:
    lines = csv_file.top_lines(file)
    top = csv_file.find_header(lines, roles.is_header) or csv_file.likeliest_header(lines)
    assigned, width = roles.assign(top.cells, str(file)), len(top.cells)
    wanted = {name: str(top.cells.index(name)) for name in headings(assigned)}
    line_end = "\r" if top.text.endswith("\r") else "\n"
    lazy = pl.scan_csv(
        file,
        separator=top.delimiter,
        eol_char=line_end,
        has_header=False,
        skip_lines=top.above + 1,
        schema={str(index): pl.String for index in range(width + _SPARE_COLUMNS)},
        missing_columns="insert",
        truncate_ragged_lines=True,
        extra_columns="ignore",
        raise_if_empty=False,
        glob=False,
    ).with_row_index("row", top.above + 2)
    cells, spare = pl.nth(range(1, 1 + width)), pl.nth(range(1 + width, 1 + width + _SPARE_COLUMNS))
    rows = lazy.select(
        "row",
        pl.col(*wanted.values()).str.strip_chars().replace("", None),
        is_filled=pl.any_horizontal(cells.str.strip_chars() != ""),
        is_crowded=pl.any_horizontal(spare.str.strip_chars() != ""),
        spans_lines=pl.any_horizontal(cells.str.contains(line_end, literal=True)),
    )
    try:
        frame = rows.filter(pl.col("is_filled") | pl.col("is_crowded")).collect(engine="streaming")
    except pl.exceptions.ComputeError as error:
        if "malformed" not in str(error):
            raise
        raise InputError(f"{file}: a double quote is not closed. {csv_file.QUOTE_ADVICE}") from error
    if frame["is_crowded"].any():
        csv_file.refuse_crowded(f"{file}, row {frame.filter('is_crowded')['row'][0]}", top)
    warnings = []
    if frame["spans_lines"].any():
        suspects = lazy.filter(pl.col("row").is_in(frame.filter("spans_lines")["row"].implode()))
        records = suspects.collect(engine="streaming").iter_rows()
        found = (csv_file.stray_quote_warning(f"{file}, row {row}", own, top) for row, *own in records)
        warnings = list(islice(filter(None, found), 1))

    def read(name: str) -> Cells:
        texts = frame[wanted[name]].alias("")
        if f"{top.delimiter} " in top.text:  # After a space, polars keeps a cell's quotes.
            texts = texts.str.replace(r'^"(.*)"$', "$1")
        return Cells(texts, is_typed=False)

    table = make_table(str(file), top.cells, assigned, read, frame["row"].to_numpy())
    return table._replace(has_semicolons=top.delimiter == ";", warnings=warnings)


def _read_json(file: Path, roles: ColumnRoles, policy_batch: str | None) -> Table:
    first = list(islice(json_file.read_rows(file), 1))
    rows = ((row.number, row.columns) for row in json_file.read_rows(file))
    if first and rllib.is_batch(first[0].columns):
        return _from_rows(file, rllib.rows(file, rows, policy_batch), roles)
    rllib.refuse_choice(policy_batch, file)
    if first and first[0].unit == "line":
        with suppress(pl.exceptions.PolarsError):  # Python's parser is slower, but reads NaN, and says more.
            return _read_json_lines(file, roles)
    return _from_rows(file, rows, roles)


def _read_json_lines(file: Path, roles: ColumnRoles) -> Table:
    first = [row.columns for row in islice(json_file.read_rows(file), _LINES_FOR_NAMES)]
    early = dict.fromkeys(chain(*first))
    late = [name for name in chain(*NAMES.values()) if name not in early]  # May appear in later lines.
    frame = pl.read_ndjson(file.read_bytes(), schema=dict.fromkeys([*early, *late], pl.String))
    texts = {column.name: column for column in frame.get_columns()}
    header = [*early, *(name for name in late if texts[name].null_count() < len(frame))]

    def read(name: str) -> Cells:
        return Cells(tidy(texts[name]), is_typed=are_strings([row.get(name) for row in first]))

    return make_table(str(file), header, roles.assign(header, str(file)), read, np.arange(len(frame)) + 1)


def _from_rows(file: Path, numbered: Iterable[tuple[int, dict[str, Any]]], roles: ColumnRoles) -> Table:
    pairs = list(numbered)
    header = list(dict.fromkeys(name for _, row in pairs for name in row))

    def read(name: str) -> Cells:
        return from_json([row.get(name) for _, row in pairs])

    numbers = np.array([number for number, _ in pairs])
    return make_table(str(file), header, roles.assign(header, str(file)), read, numbers)
