"""Reading rows of prompts from a file, a function or the hub."""

import ast
import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from corral.core import references
from corral.core.errors import InputError, describe, suggest
from corral.core.log import log
from corral.data import csv_header

MAX_FILE_BYTES = 2**32
MAX_CELL_CHARACTERS = 2**24

_HUB_NAME = re.compile(r"[\w-]+/[\w.-]+|[\w-]+")
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?")
_LOCAL_NUMBER = re.compile(r"-?[\d.\s]+(,\d+)?")


class Record(NamedTuple):
    place: str
    """Where the user finds the row, for messages."""
    columns: dict[str, Any]


def is_remote(source: Any) -> bool:
    if references.is_code(source) or Path(source).exists():
        return False
    return bool(_HUB_NAME.fullmatch(source)) and Path(source).suffix.lower() not in _READERS


def is_dataset(source: Any) -> bool:
    """On the hub, or in a folder laid out as it is there."""
    return is_remote(source) or (isinstance(source, str) and Path(source).is_dir())


def read_records(source: Any, subset: str | None, split: str, prompt_column: str) -> list[Record]:
    if references.is_code(source):
        records = _from_function(source)
    elif is_dataset(source):
        records = _from_hub(source, subset, split)
    else:
        records = _from_file(Path(source), prompt_column)
    if not records:
        raise InputError(f"{references.to_text(source)} has no rows.")
    return records


def find_column(name: str, present: Iterable[str]) -> str | None:
    """The column of that name, or the only one that differs from it in just case and spaces."""
    alike = [column for column in present if column.strip().lower() == name.strip().lower()]
    if name in alike:
        return name
    return alike[0] if len(alike) == 1 else None


def _from_function(source: Any) -> list[Record]:
    function, name = references.resolve(source, "data.path"), references.name_of(source)
    try:
        rows = list(function())
    except Exception as error:
        raise InputError(f"data.path: {name}() failed with {describe(error)}") from error
    return _numbered(f"{name}()", rows)


def _from_hub(name: str, subset: str | None, split: str) -> list[Record]:
    from datasets import load_dataset

    try:
        rows = load_dataset(name, subset, split=split)
    except Exception as error:
        problem = f"Cannot load the split '{split}' of the dataset {name}."
        raise InputError(f"{problem} {describe(error)}") from error
    return _numbered(f"{name} ({split})", rows)


def _from_file(file: Path, prompt_column: str) -> list[Record]:
    if not file.is_file():
        nearby = [str(other) for other in file.parent.glob("*") if other.suffix.lower() in _READERS]
        raise InputError(f"There is no file {file}.{suggest(str(file), nearby)}")
    if file.suffix.lower() not in _READERS:
        raise InputError(f"Cannot read {file}. Save it as one of: {', '.join(_READERS)}.")
    if file.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{file} is larger than the limit of 4 GB: prompts are held in memory.")
    try:
        return list(_READERS[file.suffix.lower()](file, prompt_column))
    except UnicodeDecodeError as error:
        raise InputError(f"{file} {csv_header.NOT_UTF8}") from error
    except csv.Error as error:
        raise InputError(f"Cannot read {file}: {error}.") from error
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror or error}.") from error


def _read_json(file: Path, prompt_column: str) -> Iterator[Record]:
    """A list of rows, or rows one after another, whichever suffix the file has."""
    text = file.read_text(encoding="utf-8-sig")
    decoder, space = json.JSONDecoder(), re.compile(r"\s*")
    end = counted = 0
    line = 1
    while (start := space.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", counted, start)
        counted = start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InputError(f"{file}, line {error.lineno}: not valid JSON: {error.msg}.") from error
        except (RecursionError, ValueError) as error:
            raise InputError(f"{file}, line {line}: a value is too deep or too long to read.") from error
        if isinstance(value, list):
            yield from _numbered(file.name, value)
        else:
            yield _record(f"{file.name}, line {line}", value)


def _read_parquet(file: Path, prompt_column: str) -> list[Record]:
    from pyarrow import ArrowException, parquet

    try:
        rows = parquet.ParquetFile(file).read().to_pylist()
    except ArrowException as error:
        raise InputError(f"{file} is not a Parquet file: {error}") from error
    return _numbered(file.name, rows)


def _read_csv(file: Path, prompt_column: str) -> Iterator[Record]:
    text = file.read_text(encoding="utf-8-sig")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    skipped, delimiter = _find_header(file, text, prompt_column)
    body = io.StringIO(text.split("\n", skipped)[-1])
    reader = csv.reader(body, delimiter=delimiter, strict=True, skipinitialspace=True)
    try:
        rows = [(skipped + reader.line_num, cells) for cells in reader if any(map(str.strip, cells))]
    except csv.Error as error:
        raise InputError(f"{file}, line {skipped + reader.line_num}: {error}. Check its quotes.") from error
    header = [name.strip() for name in rows.pop(0)[1]] if rows else []
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise InputError(f"{file} has two columns named '{repeated[0]}'. Rename one.")
    for line, cells in rows:
        if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
            log.warning(
                f"{file}, line {line}: a quoted cell spans tabs and lines. A stray quote may join rows."
            )
        if any(map(str.strip, cells[len(header) :])):
            raise InputError(
                f"{file}, line {line}: {len(cells)} cells under {len(header)} headings. "
                f"Put double quotes around text that holds {delimiter!r}."
            )
    columns = {}
    for at, name in enumerate(header):
        if not name:
            continue
        columns[name] = _typed([cells[at] if at < len(cells) else "" for _, cells in rows])
        texts = [value for value in columns[name] if isinstance(value, str)]
        if delimiter == ";" and all(map(_LOCAL_NUMBER.fullmatch, texts)) and "," in "".join(texts):
            example = next(text for text in texts if "," in text)
            raise InputError(
                f"{file}: in the column '{name}', '{example}' may be a decimal, thousands or a list. "
                "Write numbers as in 1250.5, and a list with a space after each comma."
            )
    for index, (line, _) in enumerate(rows):
        yield Record(f"{file.name}, line {line}", {name: values[index] for name, values in columns.items()})


def _find_header(file: Path, text: str, prompt_column: str) -> tuple[int, str]:
    """How many lines lie above the row that names the prompt column, and that row's delimiter."""
    lines = csv_header.top_lines(text.split("\n", csv_header.MAX_LINES_ABOVE_HEADER + 1))
    names_prompt = partial(find_column, prompt_column)
    if not (header := csv_header.find_header(lines, names_prompt)):
        return 0, lines[0].delimiter
    titles = lines[: header.above]
    filled = (sum(bool(cell.strip()) for cell in title.text.split(header.delimiter)) for title in titles)
    if max(filled, default=0) >= max(len(header.cells), 2):
        return 0, lines[0].delimiter  # An earlier line is as full, so it is the header, and this is data.
    if rival := csv_header.find_header(titles, names_prompt):
        raise InputError(
            f"{file}: line {rival.above + 1} or line {header.above + 1} could be the header. Remove the "
            "first if it is a title, or put double quotes around the second if it is a prompt."
        )
    # One column alone has no delimiter, and its text may hold any of them.
    return header.above, header.delimiter if len(header.cells) > 1 else "\x1f"


def _typed(cells: list[str]) -> list[Any]:
    """A column becomes numbers, or lists, if all its cells are. "025" and "2.50" stay text."""
    for parse in (_number, _listed):
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            return [parse(cell.strip()) if cell.strip() else None for cell in cells]
    return [cell if cell.strip() else None for cell in cells]


def _number(cell: str) -> int | float:
    if _PLAIN_NUMBER.fullmatch(cell) and str(number := json.loads(cell)) == cell:
        return number
    raise ValueError(cell)


def _listed(cell: str) -> list[Any]:
    """Messages or texts, as JSON or as pandas writes them. [1, 2] may be an interval, so it is not one."""
    if not re.fullmatch(r"""\[\s*[{"'].*\]""", cell, re.DOTALL):
        raise ValueError(cell)
    with suppress(ValueError):
        return json.loads(cell)
    return list(ast.literal_eval(cell))


def _record(place: str, row: Any) -> Record:
    if not isinstance(row, Mapping):
        raise InputError(f'{place}: a row must name its columns, as in {{"prompt": "..."}}.')
    return Record(place, dict(row))


def _numbered(source: str, rows: Iterable[Any]) -> list[Record]:
    return [_record(f"{source}, row {number}", row) for number, row in enumerate(rows, start=1)]


_READERS: dict[str, Callable[[Path, str], Iterable[Record]]] = {
    ".jsonl": _read_json,
    ".json": _read_json,
    ".csv": _read_csv,
    ".tsv": _read_csv,
    ".parquet": _read_parquet,
}
