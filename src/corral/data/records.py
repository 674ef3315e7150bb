"""A table as rows of Python values, from a file, a function or the hub: the form that prompts take."""

import json
import pickle
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from corral.core import references
from corral.core.errors import InputError, describe
from corral.core.log import log
from corral.data import csv_file, files, json_file, names

MAX_FILE_BYTES = 2**32

_HUB_NAME = re.compile(r"[\w-]+/[\w.-]+|[\w-]+")
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?")
_LOCAL_NUMBER = re.compile(r"-?[\d.\s]+(,\d+)?")

_Rows = Iterator[tuple[str, int, dict[str, Any]]]
"""Each row's unit ("row" or "line"), number and columns."""


class Record(NamedTuple):
    place: str
    """Where the user finds the row, for messages."""
    columns: dict[str, Any]


class Records:
    """Rows that stay in the form in which their source holds them, until one is asked for."""

    def __init__(self, source: str, rows: Any) -> None:
        self._source, self._rows = source, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Record:
        return self._record(index, self._rows[index])

    def __iter__(self) -> Iterator[Record]:
        return (self._record(index, row) for index, row in enumerate(self._rows))

    def _record(self, index: int, row: Any) -> Record:
        place = f"{self._source}, row {index + 1}"
        if not isinstance(row, Mapping):
            raise InputError(f'{place}: a row must name its columns, as in {{"prompt": "..."}}.')
        return Record(place, dict(row))


class _FileRecords(Records):
    """Each row is packed into bytes, since as Python objects it takes several times its size."""

    def __init__(self, file: Path, rows: _Rows) -> None:
        super().__init__(file.name, [])
        self._numbers = array("q")
        for unit, number, columns in rows:
            try:
                self._rows.append(pickle.dumps((unit, columns)))
            except RecursionError as error:
                raise InputError(f"{file}, {unit} {number}: a value is too deep to read.") from error
            self._numbers.append(number)

    def _record(self, index: int, row: Any) -> Record:
        unit, columns = pickle.loads(row)  # Only bytes that __init__ made.
        return Record(f"{self._source}, {unit} {self._numbers[index]}", columns)


def is_remote(source: Any) -> bool:
    if references.is_code(source) or Path(source).exists():
        return False
    return bool(_HUB_NAME.fullmatch(source)) and Path(source).suffix.lower() not in files.FORMATS


def is_dataset(source: Any) -> bool:
    """On the hub, or in a folder laid out as it is there."""
    return is_remote(source) or (isinstance(source, str) and Path(source).is_dir())


def read_records(source: Any, subset: str | None, split: str, prompt_column: str) -> Records:
    if references.is_code(source):
        records = _from_function(source)
    elif is_dataset(source):
        records = _from_hub(source, subset, split)
    else:
        records = _from_file(Path(source), prompt_column)
    if not records:
        raise InputError(f"{references.to_text(source)} has no rows.")
    return records


def _from_function(source: Any) -> Records:
    function, name = references.resolve(source, "data.path"), references.name_of(source)
    try:
        table = function()
        rows = table.to_dict("records") if hasattr(table, "iloc") else list(table)
    except Exception as error:
        raise InputError(f"data.path: {name}() failed with {describe(error)}") from error
    return Records(f"{name}()", [dict(row) if isinstance(row, Mapping) else row for row in rows])


def _from_hub(name: str, subset: str | None, split: str) -> Records:
    from datasets import load_dataset

    try:
        return Records(f"{name} ({split})", load_dataset(name, subset, split=split))
    except Exception as error:
        problem = f"Cannot load the split '{split}' of the dataset {name}."
        raise InputError(f"{problem} {describe(error)}") from error


def _from_file(file: Path, prompt_column: str) -> Records:
    kind = files.format_of(file)
    if file.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{file} is larger than the limit of 4 GB: prompts are held in memory.")
    with files.reading(file):
        if kind == "csv":
            return _FileRecords(file, _csv_rows(file, prompt_column))
        return _FileRecords(file, json_file.read_rows(file) if kind == "json" else _parquet_rows(file))


def _parquet_rows(file: Path) -> _Rows:
    from pyarrow import ArrowException, parquet

    try:
        batches = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False).iter_batches(1024)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
            yield "row", number, row
    except ArrowException as error:
        raise InputError(f"{file} is not a Parquet file: {error}") from error


def _csv_rows(file: Path, prompt_column: str) -> _Rows:
    header = csv_file.with_whole_headings(file, _find_header(file, prompt_column))
    if repeated := [name for name in header.cells if name and header.cells.count(name) > 1]:
        raise InputError(f"{file} has two columns named '{repeated[0]}'. Rename one.")
    columns = {at: _CsvColumn(name) for at, name in enumerate(header.cells) if name}
    stray = None
    errors: dict[int, str] = {}
    for line, cells in csv_file.read_rows(file, header):
        stray = stray or csv_file.stray_quote_warning(f"{file}, line {line}", cells, header)
        for at, column in columns.items():
            column.see(cells[at].strip())
            if cells[at] in csv_file.SPREADSHEET_ERRORS:
                errors.setdefault(
                    at, f"{file}, line {line}: '{column.name}' is {cells[at]}, which is read as text."
                )
    for warning in filter(None, [stray, *errors.values()]):
        log.warning(warning)
    if header.delimiter == ";":
        for column in columns.values():
            column.check_separators(file)
    for line, cells in csv_file.read_rows(file, header):
        yield "line", line, {column.name: column.parse(cells[at]) for at, column in columns.items()}


def _find_header(file: Path, prompt_column: str) -> csv_file.CsvLine:
    """A prompt is free text, which may itself look like a header."""
    lines = csv_file.top_lines(file)
    names_prompt = partial(_names_column, prompt_column)
    if not (header := csv_file.find_header(lines, names_prompt)):
        return next((line for line in lines if line.filled), lines[0])
    titles = lines[: header.above]
    filled = (sum(bool(cell.strip()) for cell in title.text.split(header.delimiter)) for title in titles)
    if max(filled, default=0) >= max(len(header.cells), 2):
        return lines[0]  # An earlier line is as full, so it is the header, and this is data.
    if rival := csv_file.find_header(titles, names_prompt):
        raise InputError(
            f"{file}: line {rival.above + 1} or line {header.above + 1} could be the header. Remove the "
            "first if it is a title, or put double quotes around the second if it is a prompt."
        )
    # One column alone has no delimiter, and its text may hold any of them.
    return header if len(header.cells) > 1 else header._replace(delimiter="\x1f")


def _names_column(name: str, cells: Iterable[str]) -> bool:
    return any(names.matching(column, cells) for column in (name, *dict(names.splits(name))))


class _CsvColumn:
    """A column becomes numbers, or lists, if all its cells are. "025" and "2.50" stay text."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._parsers: list[Callable[[str], Any]] = [_number, _listed]
        self._is_numeric, self._has_decimal_point = True, False
        self._with_comma = self._with_point = ""

    def see(self, cell: str) -> None:
        if not cell:
            return
        self._parsers = [parse for parse in self._parsers if _accepts(parse, cell)]
        self._is_numeric = self._is_numeric and bool(_LOCAL_NUMBER.fullmatch(cell))
        if self._is_numeric and "," in cell:
            self._with_comma = self._with_comma or cell
        elif self._is_numeric and re.match(csv_file.THOUSANDS_POINT, cell):
            self._with_point = self._with_point or cell
        elif self._is_numeric and "." in cell:
            self._has_decimal_point = True

    def check_separators(self, file: Path) -> None:
        place = f"{file}: in the column '{self.name}',"
        if self._is_numeric and self._with_comma:
            raise InputError(
                f"{place} '{self._with_comma}' may be a decimal, thousands or a list. "
                "Write numbers as in 1250.5, and a list with a space after each comma."
            )
        if self._is_numeric and self._with_point and not self._has_decimal_point:
            log.warning(f"{place} '{self._with_point}' counts as a decimal. Write thousands as in 1250.")

    def parse(self, cell: str) -> Any:
        if not cell.strip():
            return None
        return self._parsers[0](cell.strip()) if self._parsers else cell


def _accepts(parse: Callable[[str], Any], cell: str) -> bool:
    try:
        parse(cell)
    except names.PARSE_ERRORS:
        return False
    return True


def _number(cell: str) -> int | float:
    if _PLAIN_NUMBER.fullmatch(cell) and str(number := json.loads(cell)) == cell:
        return number
    raise ValueError(cell)


def _listed(cell: str) -> list[Any]:
    """Messages or texts. [1, 2] may be an interval, so it is not one."""
    if not re.fullmatch(r"""\[\s*[{"'].*\]""", cell, re.DOTALL):
        raise ValueError(cell)
    return list(names.parse_nested(cell))
