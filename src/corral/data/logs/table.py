"""One source's columns that have a role. A cell that cannot be read is refused by its row and column."""

import json
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple, NoReturn

import numpy as np
import polars as pl
from numpy import ndarray

from corral.core.errors import InputError, suggest
from corral.data import names
from corral.data.logs.roles import Column


class Cells(NamedTuple):
    values: pl.Series
    """Unnamed, since polars takes some names for regular expressions."""
    is_typed: bool
    """Whether the source says which cells are text. In a CSV file all are, and so nothing is said."""
    is_negated: bool = False


class Table(NamedTuple):
    source: str
    columns: dict[str, Cells]
    roles: dict[str, list[str]]
    rows: ndarray
    """The number by which the user finds each row."""
    unused: list[str]
    has_semicolons: bool = False
    warnings: Sequence[str] = ()

    def refuse(self, index: int, column: str, problem: str) -> NoReturn:
        raise InputError(f"{self.source}, row {self.rows[index]}, column '{column}': {problem}")

    def refuse_first(self, column: str, is_bad: ndarray | pl.Series, problem: str) -> None:
        """Refuse the first bad cell, if there is one. The message gives its content, and then `problem`."""
        if is_bad.any():
            bad = is_bad.fill_null(False).to_numpy() if isinstance(is_bad, pl.Series) else is_bad
            index = int(np.argmax(bad))
            cell = self.columns[column].values[index]
            content = str(cell.to_list() if isinstance(cell, pl.Series) else cell)
            self.refuse(index, column, f"{content[:60]} {problem}")

    def fields(self, column: str, cells: Cells) -> dict[str, Cells]:
        """The fields of a column of structs, or of JSON objects."""
        if isinstance(cells.values.dtype, pl.Struct):
            parts = cells.values.struct.unnest().get_columns()
            return {part.name: Cells(plain(part), is_typed=True) for part in parts}
        rows = []
        for index, text in enumerate(cells.values):
            try:
                rows.append({} if text is None else dict(json.loads(text).items()))
            except (ValueError, TypeError, AttributeError, RecursionError):
                self.refuse(index, column, f'{str(text)[:60]} is not a JSON object, such as {{"speed": 2}}.')
        return {key: from_json([row.get(key) for row in rows]) for key in dict.fromkeys(chain(*rows))}


def headings(roles: dict[str, list[Column]]) -> list[str]:
    return list(dict.fromkeys(column.heading for column in chain(*roles.values())))


def make_table(
    source: str,
    header: Sequence[str],
    roles: dict[str, list[Column]],
    read: Callable[[str], Cells],
    rows: ndarray,
) -> Table:
    """`read` gives the cells under a heading."""
    stored = {heading: read(heading) for heading in headings(roles)}
    named = {role: [column.name for column in columns] for role, columns in roles.items()}
    table = Table(source, {}, named, rows, [name for name in header if name and name not in stored])
    for column in dict.fromkeys(chain(*roles.values())):
        cells = stored[column.heading]
        if column.field and len(rows):
            cells = _field(table, column.name, cells, column.field)
        table.columns[column.name] = cells._replace(is_negated=column.is_negated)
    return table


def _field(table: Table, column: str, cells: Cells, path: str) -> Cells:
    fields = table.fields(column, cells)
    for key, rest in [(path, ""), *names.splits(path)]:
        if found := names.find_column(key, list(fields)):
            return _field(table, column, fields[found], rest) if rest else fields[found]
    raise InputError(f"{table.source} has no field '{path}' for '{column}'.{suggest(path, fields)}")


def plain(values: pl.Series) -> pl.Series:
    """Without a name, and without an Arrow extension type, which only labels how values are stored."""
    values = values.alias("")
    if values.dtype == pl.Object:  # Such as a UUID or an interval, which names something.
        return pl.Series([None if value is None else str(value) for value in values], dtype=pl.String)
    if not isinstance(values.dtype, pl.BaseExtension):
        return values
    is_ragged = values.dtype.ext_name().endswith(("variable_shape_tensor", "variable_shaped_tensor"))
    return values.ext.storage().struct.field("data").alias("") if is_ragged else values.ext.storage()


def tidy(texts: pl.Series) -> pl.Series:
    return texts.alias("").str.strip_chars().replace("", None)


def from_json(values: Sequence[Any]) -> Cells:
    """Every value as text, as from a CSV file, so that one bad cell can be named."""
    texts = [value if value is None or isinstance(value, str) else json.dumps(value) for value in values]
    return Cells(tidy(pl.Series(texts, dtype=pl.String)), is_typed=are_strings(values))


def are_strings(values: Sequence[Any]) -> bool:
    return all(value is None or isinstance(value, str) for value in values)
