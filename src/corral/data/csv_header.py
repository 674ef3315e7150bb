"""The top of a CSV file as people save it: a title may stand above the header, and delimiters vary."""

import csv
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

MAX_LINES_ABOVE_HEADER = 20
NOT_UTF8 = "is not UTF-8 text. Save it as UTF-8 (in Excel, 'CSV UTF-8')."


class CsvLine(NamedTuple):
    above: int
    """How many lines come before it."""
    text: str
    delimiter: str
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def top_lines(texts: Iterable[str]) -> list[CsvLine]:
    """The lines that might be the header, each split at the delimiter that it uses most."""
    lines = []
    for above, text in enumerate(list(islice(texts, MAX_LINES_ABOVE_HEADER + 1)) or [""]):
        delimiter = max(",;\t", key=text.count)
        cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
        lines.append(CsvLine(above, text, delimiter, [cell.strip() for cell in cells]))
    return lines


def find_header(lines: Sequence[CsvLine], names_key_column: Callable[[list[str]], object]) -> CsvLine | None:
    """The fullest line that names the key column. A title may name it too, but fills fewer cells."""
    found = (line for line in lines if names_key_column(line.cells))
    return max(found, key=lambda line: line.filled, default=None)
