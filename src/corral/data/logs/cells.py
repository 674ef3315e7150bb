"""From a table's columns to arrays. A cell that cannot be read is refused by its file, row and column."""

import json
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy import ndarray

from corral.core.errors import InputError
from corral.data.logs import rllib
from corral.data.logs.tables import Table

_TRUTHS = {"true": 1, "t": 1, "yes": 1, "y": 1, "false": 0, "f": 0, "no": 0, "n": 0}
_DECIMAL_COMMA = r"^[+-]?\d*,\d+([eE][+-]?\d+)?$"
_THOUSANDS_COMMA = r"^[+-]?[1-9]\d{0,2},\d{3}$"
_THOUSANDS_POINT = r"^[+-]?[1-9]\d{0,2}(\.\d{3})+$"
_ACCOUNTING_NEGATIVE = r"^\(([\d.,]+)\)$"
_ENTRY = r"([-+.\d]|true|false|nan|inf|null)"
_LIKE_A_LIST = rf"""(?i)^(\[[\s\[]*({_ENTRY}|[]"'])|\([\s(]*{_ENTRY}[^,]*,|{rllib.PACKED_PREFIX})"""
_AMBIGUOUS_NUMBER = "may be a decimal or thousands. Write numbers as in 1250.5."
_LONGEST_EXACT = 1e15  # A longer number is an id, which a float would round into its neighbours.
_LIKE_A_NUMBER = r"^[+\-\x{2212}$€£]?[\d\s.,;']+[%€]?$"
_LIKE_A_NUMERIC_ACTION = f"{_DECIMAL_COMMA}|^\u2212[\\d.,]+$"
_NOT_A_NUMBER = r"(?i)^([+-]?(nan|inf|infinity)|#(n/a|value!|div/0!|ref!|num!))$"


class Block(NamedTuple):
    values: ndarray
    """[rows, width] of numbers, or of objects if any column is text."""
    names: list[str]
    """The column, or the key within it, that each entry of a row comes from."""

    def ordered_like(self, other: "Block") -> "Block":
        """With the entries in `other`'s order, since JSON objects may list the same keys in any order."""
        if self.names == other.names or sorted(self.names) != sorted(other.names):
            return self
        order, wanted = (np.argsort(names, kind="stable") for names in (self.names, other.names))
        return Block(self.values[:, order[np.argsort(wanted)]], other.names)


def refuse_first(table: Table, column: str, is_bad: ndarray | pl.Series, problem: str) -> None:
    """Refuse the first bad cell, if there is one. The message gives its content, and then `problem`."""
    if is_bad.any():
        bad = is_bad.fill_null(False).to_numpy() if isinstance(is_bad, pl.Series) else is_bad
        index = int(np.argmax(bad))
        cell = table.frame[column][index]
        content = str(cell.to_list() if isinstance(cell, pl.Series) else cell)
        table.refuse(index, column, f"{content[:60]} {problem}")


def labels(table: Table, column: str) -> pl.Series:
    cells = _filled(table, column)
    if cells.dtype.is_float():
        refuse_first(table, column, ~cells.is_finite(), "is not a finite number.")
    if cells.dtype.is_nested():
        table.refuse(0, column, "a list cannot name anything. Give one number or name in each row.")
    return cells


def numbers(table: Table, column: str) -> ndarray:
    cells = _filled(table, column)
    if _holds_lists(cells) and not (cells.dtype == pl.String and cells.str.starts_with("(").any()):
        values = _lists(table, column, cells)
        if values.shape[1] != 1:
            table.refuse(0, column, f"one number is needed, not a list of {values.shape[1]}.")
        return values[:, 0].astype(np.float64)
    return _finite(table, column, _floats(table, column, cells))


def flags(table: Table, column: str) -> ndarray:
    values = _floats(table, column, _filled(table, column))
    refuse_first(table, column, (values != 0) & (values != 1), "is not true, false, 1 or 0.")
    return values == 1


def block(table: Table, columns: list[str], *, may_mix: bool = False) -> Block:
    """Columns of numbers, lists or text, side by side. `may_mix` lets text have numbers among its names."""
    parts = [part for column in columns for part in _parts(table, column, _filled(table, column), may_mix)]
    arrays = [array for _, array in parts]
    names = [name for name, array in parts for _ in range(array.shape[1])]
    return Block(arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis=1), names)


def _parts(table: Table, column: str, cells: pl.Series, may_mix: bool) -> list[tuple[str, ndarray]]:
    if cells.dtype == pl.String and cells[0].startswith("{"):
        cells = _objects(table, column, cells)
    if isinstance(cells.dtype, pl.Struct):
        fields = cells.struct.unnest()
        lacks_key = fields.select(pl.any_horizontal(pl.all().is_null())).to_series()
        refuse_first(table, column, lacks_key, "lacks a key.")
        return [(key.name, values) for key in fields for _, values in _parts(table, column, key, may_mix)]
    if _holds_lists(cells):
        return [(column, _lists(table, column, cells))]
    if may_mix and _holds_ids(cells):
        return [(column, cells.cast(pl.String).to_numpy()[:, None])]
    if cells.dtype.is_numeric() or cells.dtype == pl.Boolean:
        return [(column, numbers(table._replace(frame=cells.to_frame(column)), column)[:, None])]
    try:
        texts = cells.cast(pl.String)
    except pl.exceptions.PolarsError:
        table.refuse(0, column, f"numbers or text are needed, and the column's type is {cells.dtype}.")
    refuse_first(table, column, texts.str.contains(_NOT_A_NUMBER), "is not a finite number.")
    # An action such as 10% or $5 is a name, whereas an observation like that is a badly written number.
    like_a_number = _LIKE_A_NUMERIC_ACTION if may_mix else f"{_LIKE_A_NUMBER}|{_ACCOUNTING_NEGATIVE}"
    is_number = texts.cast(pl.Float64, strict=False).is_not_null() | texts.str.contains(like_a_number)
    is_truth = texts.str.to_lowercase().is_in(["true", "false"])
    if is_truth.all() or (is_number.all() if may_mix else 2 * is_number.sum() > len(texts)):
        return [(column, _finite(table, column, _floats(table, column, texts))[:, None])]
    return [(column, texts.to_numpy()[:, None])]


def _holds_ids(cells: pl.Series) -> bool:
    if not (cells.dtype.is_integer() or cells.dtype == pl.String):
        return False
    whole = cells.cast(pl.Int128, strict=False)
    return not whole.null_count() and bool((whole.abs() >= _LONGEST_EXACT).any())


def _filled(table: Table, column: str) -> pl.Series:
    cells = table.frame[column]
    if cells.null_count():
        index = cells.is_null().arg_true()[0]
        table.refuse(index, column, "the cell is empty. Fill it, or remove its episode.")
    if cells.dtype == pl.Binary and cells.bin.starts_with(rllib.PACKED_PREFIX.encode()).all():
        return cells.cast(pl.String)
    return cells


def _floats(table: Table, column: str, cells: pl.Series) -> ndarray:
    """NaN where a cell is no number."""
    if not (cells.dtype.is_numeric() or cells.dtype in (pl.String, pl.Boolean)):
        table.refuse(0, column, f"a number is needed, and the column's type is {cells.dtype}.")
    if cells.dtype == pl.String and _has_decimal_commas(table):
        refuse_first(table, column, cells.str.contains(_THOUSANDS_POINT), _AMBIGUOUS_NUMBER)
    values = cells.cast(pl.Float64, strict=False)
    if values.null_count():
        texts = cells.str.to_lowercase().str.strip_chars().str.replace("\u2212", "-", literal=True)
        texts = texts.str.replace(_ACCOUNTING_NEGATIVE, "-$1")
        has_comma = texts.str.contains(_DECIMAL_COMMA)
        if has_comma.any():
            may_be_thousands = texts.filter(has_comma).str.contains(_THOUSANDS_COMMA).all()
            if may_be_thousands or texts.str.contains(r"\.").any():
                refuse_first(table, column, has_comma, _AMBIGUOUS_NUMBER)
            texts = texts.str.replace(",", ".", literal=True)
        values = texts.cast(pl.Float64, strict=False).fill_null(texts.replace_strict(_TRUTHS, default=None))
    return values.to_numpy()


def _has_decimal_commas(table: Table) -> bool:
    columns = (column for column in table.frame.head(1000) if column.dtype == pl.String)
    return any(column.str.contains(_DECIMAL_COMMA).any() for column in columns)


def _finite(table: Table, column: str, values: ndarray) -> ndarray:
    refuse_first(table, column, ~np.isfinite(values), "is not a finite number, written as in 1250.5.")
    return values


def _holds_lists(cells: pl.Series) -> bool:
    if cells.dtype == pl.String:
        return bool(cells.head(100).str.contains(_LIKE_A_LIST).any())
    return isinstance(cells.dtype, pl.List | pl.Array)


def _lists(table: Table, column: str, cells: pl.Series) -> ndarray:
    """Nested lists are read flat. In text, commas or spaces part the numbers."""
    if cells.dtype == pl.String and cells[0].startswith(rllib.PACKED_PREFIX):
        cells = _unpacked(table, column, cells)
    elif cells.dtype == pl.String:
        cells = cells.str.to_lowercase().str.replace_many(["true", "false"], ["1", "0"])
        cells = cells.str.extract_all(r"[^\s,\[\]()]+")
    width = 1
    while isinstance(cells.dtype, pl.List | pl.Array):
        cells = cells.arr.to_list() if isinstance(cells.dtype, pl.Array) else cells
        lengths = cells.list.len().fill_null(0).to_numpy().reshape(-1, width)
        usual = int(np.median(lengths)) if lengths.size > 2 else int(lengths.flat[0])
        refuse_first(table, column, (lengths == 0).any(1), "is an empty list.")
        is_ragged = (lengths != usual).any(1)
        refuse_first(table, column, is_ragged, f"is ragged: other rows' lists hold {usual} entries.")
        cells = cells.explode()
        width *= usual
    if isinstance(cells.dtype, pl.Struct):
        table.refuse(0, column, "a list must hold numbers.")
    is_small = cells.dtype in (pl.Float32, pl.UInt8) and not cells.null_count()
    values = (cells if is_small else cells.cast(pl.Float64, strict=False)).to_numpy().reshape(-1, width)
    refuse_first(table, column, ~np.isfinite(values).all(1), "holds an entry that is not a finite number.")
    return values


def _unpacked(table: Table, column: str, cells: pl.Series) -> pl.Series:
    arrays = []
    for index, text in enumerate(cells):
        try:
            arrays.append(rllib.unpack(text).ravel().astype(np.float32))
        except InputError as error:
            table.refuse(index, column, str(error))
    return pl.Series(arrays, dtype=pl.List(pl.Float32))


def _objects(table: Table, column: str, cells: pl.Series) -> pl.Series:
    """JSON objects, as a struct of each key's text."""
    rows = []
    for index, text in enumerate(cells):
        try:
            items = json.loads(text).items()
            rows.append({key: value if isinstance(value, str) else json.dumps(value) for key, value in items})
        except (ValueError, AttributeError, RecursionError):
            table.refuse(index, column, f'{text[:60]} is not a JSON object, such as {{"speed": 2}}.')
    if not (keys := dict.fromkeys((key for row in rows for key in row), pl.String)):
        table.refuse(0, column, "the object has no keys.")
    return pl.DataFrame(rows, keys).to_struct()
