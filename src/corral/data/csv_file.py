"""A CSV file as people save it: a title may stand above the header, and delimiters vary.

The csv module splits prompts, whose free text may hold any quote. Logs are long, so polars splits them.
"""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple, NoReturn

from corral.core.errors import InputError

MAX_LINES_ABOVE_HEADER = 20
MAX_CELL_CHARACTERS = 2**24
QUOTE_ADVICE = 'Check its quotes, and write a cell that holds one as in "24"" screen".'
SPREADSHEET_ERRORS = ("#N/A", "#VALUE!", "#DIV/0!", "#REF!", "#NUM!", "#NAME?")
THOUSANDS_POINT = r"^[+-]?[1-9]\d{0,2}(\.\d{3})+$"
"""1.250, which is over a thousand where cells are parted by semicolons because decimals have commas."""


class CsvLine(NamedTuple):
    above: int
    """How many lines come before it."""
    text: str
    delimiter: str
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def reach(self) -> int:
        """How many cells it has, up to the last that is filled."""
        return max((at + 1 for at, cell in enumerate(self.cells) if cell), default=0)


def top_lines(file: Path) -> list[CsvLine]:
    """The lines that might be the header, each split at the delimiter that it uses most."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    with file.open(encoding="utf-8-sig", newline="") as stream:
        texts = list(islice(stream, MAX_LINES_ABOVE_HEADER + 1)) or [""]
    lines = []
    for above, text in enumerate(texts):
        delimiter = max(",;\t", key=text.count)
        cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
        lines.append(CsvLine(above, text, delimiter, [cell.strip() for cell in cells]))
    return lines


def find_header(lines: Sequence[CsvLine], names_key_column: Callable[[list[str]], object]) -> CsvLine | None:
    """The first of the widest lines that name the key column. A title may name it too, but is narrower."""
    found = (line for line in lines if names_key_column(line.cells))
    return max(found, key=lambda line: line.reach, default=None)


def likeliest_header(lines: Sequence[CsvLine]) -> CsvLine:
    """The first line that is as wide as the table. It may lack a heading, as over pandas' index."""
    fullest = max(lines, key=lambda line: line.filled)
    return next(line for line in lines if line.reach >= fullest.reach and 2 * line.filled >= fullest.filled)


def with_whole_headings(file: Path, header: CsvLine) -> CsvLine:
    """The header with all its cells, where a quoted heading goes on in the next line."""
    cells = next(_split(file, header), (0, []))[1]
    return header._replace(cells=[cell.strip() for cell in cells])


def read_rows(file: Path, header: CsvLine) -> Iterator[tuple[int, list[str]]]:
    """Each row under the header that is not blank, with its line and a cell for each heading."""
    width = len(header.cells)
    for line, cells in islice(_split(file, header), 1, None):
        if any(map(str.strip, cells[width:])):
            refuse_crowded(f"{file}, line {line}", header)
        if any(map(str.strip, cells)):
            yield line, (cells + [""] * width)[:width]


def _split(file: Path, header: CsvLine) -> Iterator[tuple[int, list[str]]]:
    line = header.above + 1
    with file.open(encoding="utf-8-sig") as stream:
        body = islice(stream, header.above, None)
        reader = csv.reader(body, delimiter=header.delimiter, strict=True, skipinitialspace=True)
        try:
            for cells in reader:
                yield line, cells
                line = header.above + 1 + reader.line_num
        except csv.Error as error:
            raise InputError(f"{file}, line {line}: {error}. {QUOTE_ADVICE}") from error


def refuse_crowded(place: str, header: CsvLine) -> NoReturn:
    raise InputError(
        f"{place}: there are more cells than the {len(header.cells)} headings. "
        f"Put double quotes around a cell that holds {header.delimiter!r}."
    )


def stray_quote_warning(place: str, cells: Sequence[str | None], header: CsvLine) -> str | None:
    for at, cell in enumerate(cells):
        lines = re.split(r"\r\n?|\n", cell) if cell and ("\n" in cell or "\r" in cell) else []
        if lines and _are_rows(lines, header.delimiter, at, len(header.cells)):
            return (
                f"{place}: a double quote makes one cell of the next {len(lines) - 1:,} lines, which look "
                f"like rows. {QUOTE_ADVICE}"
            )
    return None


def _are_rows(lines: list[str], delimiter: str, at: int, width: int) -> bool:
    """Whether the lines of a cell in column `at` are what two stray quotes would make of whole rows."""
    first, *inner, last = lines
    opens_alone, closes_alone = first[:1] in ("", delimiter), last[-1:] in ("", delimiter)
    if opens_alone and closes_alone and (first or last or width == 1):
        return True
    counts = [line.count(delimiter) for line in inner if line.strip()]
    if width == 1 or (not counts and width == 2 and delimiter == ","):
        return False  # Prose has this shape too.
    ends_fit = first.count(delimiter) == width - 1 - at and (closes_alone or last.count(delimiter) == at)
    return ends_fit and counts.count(width - 1) >= 0.9 * len(counts)
