"""A CSV file as people save it: a title may stand above the header, and delimiters vary."""

import csv
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from corral.core.errors import InputError

MAX_LINES_ABOVE_HEADER = 20
MAX_CELL_CHARACTERS = 2**24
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
    with file.open(encoding="utf-8-sig") as stream:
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


class CsvTable:
    """The rows under a header, read anew in each pass."""

    def __init__(self, file: Path, header: CsvLine, unit: str) -> None:
        """`unit` is how rows are numbered: by "line" as in an editor, or by "row" as in a spreadsheet."""
        self._file, self._above, self.unit = file, header.above, unit
        # One column alone has no delimiter, and its text may hold any of them.
        self.delimiter = header.delimiter if len(header.cells) > 1 else "\x1f"
        self.warnings: list[str] = []
        self.header = [name.strip() for name in next(self._records(), (0, False, []))[2]]

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        """Each row that is not blank, with its number and a cell for each heading."""
        width = len(self.header)
        self.warnings = []
        for number, spans_lines, cells in islice(self._records(), 1, None):
            if spans_lines and not self.warnings:
                self._check_quotes(number, cells)
            if len(cells) != width:
                if any(map(str.strip, cells[width:])):
                    raise InputError(
                        f"{self._place(number)}: there are more cells ({len(cells)}) than headings ({width})."
                        f" Put double quotes around a cell that holds {self.delimiter!r}."
                    )
                cells = (cells + [""] * width)[:width]
            if cells[0].strip() or any(map(str.strip, cells)):
                yield number, cells

    def _records(self) -> Iterator[tuple[int, bool, list[str]]]:
        by_line, number, lines = self.unit == "line", self._above + 1, 0
        with self._file.open(encoding="utf-8-sig") as stream:
            body = islice(stream, self._above, None)
            reader = csv.reader(body, delimiter=self.delimiter, strict=True, skipinitialspace=True)
            try:
                for cells in reader:
                    span = reader.line_num - lines
                    yield number, span > 1, cells
                    lines += span
                    number += span if by_line else 1
            except csv.Error as error:
                advice = 'Check its quotes, and write a cell that holds a double quote as in "24"" screen".'
                raise InputError(f"{self._place(number)}: {error}. {advice}") from error

    def _check_quotes(self, number: int, cells: list[str]) -> None:
        for at, cell in enumerate(cells):
            if "\n" in cell and _holds_rows(cell, self.delimiter, at, len(self.header)):
                count = cell.count("\n")
                self.warnings.append(
                    f"{self._place(number)}: a double quote makes one cell of the next {count:,} lines, "
                    'which look like rows. If they are, write a cell that is only a quote as """".'
                )
                return

    def _place(self, number: int) -> str:
        return f"{self._file}, {self.unit} {number}"


def _holds_rows(cell: str, delimiter: str, at: int, width: int) -> bool:
    """Whether a cell of several lines, in column `at`, is what two stray quotes would make of whole rows."""
    first, *inner, last = cell.split("\n")
    opens_alone, closes_alone = first[:1] in ("", delimiter), last[-1:] in ("", delimiter)
    if opens_alone and closes_alone and (first or last or width == 1):
        return True
    counts = [line.count(delimiter) for line in inner if line.strip()]
    if width == 1 or (not counts and width == 2 and delimiter == ","):
        return False  # Prose has this shape too.
    ends_fit = first.count(delimiter) == width - 1 - at and (closes_alone or last.count(delimiter) == at)
    return ends_fit and counts.count(width - 1) >= 0.9 * len(counts)
