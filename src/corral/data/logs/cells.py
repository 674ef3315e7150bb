"""From a table's column to an array of numbers, flags or lists."""

import numpy as np
import polars as pl
from numpy import ndarray

from corral.core.errors import InputError
from corral.data.csv_file import THOUSANDS_POINT
from corral.data.logs import rllib
from corral.data.logs.table import Cells, Table, plain

DECIMAL_COMMA = r"^[+-]?\d*,\d+([eE][+-]?\d+)?$"
ACCOUNTING_NEGATIVE = r"^\(([\d.,]+)\)$"
UNIT = "[$€£¥%]"
_TRUTHS = {"true": 1, "t": 1, "yes": 1, "y": 1, "false": 0, "f": 0, "no": 0, "n": 0}
_THOUSANDS_COMMA = r"^[+-]?[1-9]\d{0,2},\d{3}$"
_DECIMAL_POINT = r"^[+-]?\d*\.\d+([eE][+-]?\d+)?$"
_ENTRY = r"([-+.\d]|true|false|nan|inf|null)"
_LIKE_A_LIST = rf"""(?i)^(\[[\s\[]*({_ENTRY}|[]"'])|\([\s(]*{_ENTRY}[^,]*,|{rllib.PACKED_PREFIX})"""
_AMBIGUOUS_NUMBER = "may be a decimal or thousands. Write numbers as in 1250.5."
_ROWS_FOR_LOCALE = 1000


def filled(table: Table, column: str) -> pl.Series:
    cells = table.columns[column].values
    if cells.null_count():
        index = cells.is_null().arg_true()[0]
        others = f", as are {cells.null_count() - 1:,} more" if cells.null_count() > 1 else ""
        table.refuse(index, column, f"the cell is empty{others}. Fill it, or remove its row or episode.")
    if cells.dtype == pl.Binary and cells.bin.starts_with(rllib.PACKED_PREFIX.encode()).all():
        return cells.cast(pl.String)
    return cells.cast(pl.String) if isinstance(cells.dtype, pl.Categorical | pl.Enum) else cells


def labels(table: Table, column: str) -> pl.Series:
    cells = filled(table, column)
    if cells.dtype.is_float():
        table.refuse_first(column, ~cells.is_finite(), "is not a finite number.")
    if cells.dtype.is_nested():
        table.refuse(0, column, "a list cannot name anything. Give one number or name in each row.")
    return cells


def numbers(table: Table, column: str) -> ndarray:
    cells = filled(table, column)
    if holds_lists(cells) and not (cells.dtype == pl.String and cells.str.starts_with("(").any()):
        values = lists(table, column, cells)
        if values.shape[1] != 1:
            table.refuse(0, column, f"one number is needed, not a list of {values.shape[1]}.")
        return signed(table, column, values[:, 0].astype(np.float64))
    return signed(table, column, finite(table, column, cells))


def amounts(texts: pl.Series) -> ndarray | None:
    """A column of currency or percentages as numbers, with NaN for its gaps. None for any other."""
    table = Table("", {"": Cells(texts, is_typed=False)}, {}, np.arange(len(texts)), [])
    present = texts.drop_nulls()
    if not (len(present) and present.str.contains(UNIT).all()):
        return None
    values = np.full(len(texts), np.nan)
    try:
        values[texts.is_not_null().to_numpy()] = finite(table, "", present)
    except InputError:
        return None
    return values


def _without_unit(cells: pl.Series) -> tuple[pl.Series, bool]:
    """As a spreadsheet saves a column of currency or of percentages, and whether it is the latter."""
    unit = cells.head(1).str.extract(f"({UNIT})")[0] if cells.dtype == pl.String else None
    if not (unit and cells.str.contains(rf"^[-(\s]*[{unit}]|[{unit}]\)?$").all()):
        return cells, False
    bare = cells.str.replace(unit, "", literal=True).str.replace_all(r"\s", "").replace("-", "0")
    # A mark parts thousands if it stands twice in some number, or before the other mark.
    for thousands, decimal in ",.", ".,":
        if bare.str.contains(rf"\d[{thousands}]\d{{3}}[,.]\d").any():
            is_grouped = bare.str.contains(rf"^[-(]*\d{{1,3}}([{thousands}]\d{{3}})+([{decimal}]\d+)?\)?$")
            bare = bare.str.replace_all(thousands, "", literal=True).zip_with(is_grouped, bare)
    return bare, unit == "%"


def signed(table: Table, column: str, values: ndarray) -> ndarray:
    return 0.0 - values.astype(np.float64) if table.columns[column].is_negated else values


def flags(table: Table, column: str) -> ndarray:
    values = floats(table, column, filled(table, column))
    table.refuse_first(column, (values != 0) & (values != 1), "is not true, false, 1 or 0.")
    return values == 1


def finite(table: Table, column: str, cells: pl.Series) -> ndarray:
    bare, is_percent = _without_unit(cells)
    values = floats(table, column, bare)
    table.refuse_first(column, ~np.isfinite(values), "is not a finite number. Write numbers as in 1250.5.")
    return values / 100 if is_percent else values


def floats(table: Table, column: str, cells: pl.Series) -> ndarray:
    """NaN where a cell is no number."""
    if not (cells.dtype.is_numeric() or cells.dtype in (pl.String, pl.Boolean)):
        table.refuse(0, column, f"a number is needed, and the column's type is {cells.dtype}.")
    if cells.dtype == pl.String and _points_may_be_thousands(table, cells):
        table.refuse_first(column, cells.str.contains(THOUSANDS_POINT), _AMBIGUOUS_NUMBER)
    values = cells.cast(pl.Float64, strict=False)
    if values.null_count():
        texts = cells.str.to_lowercase().str.strip_chars().str.replace("\u2212", "-", literal=True)
        texts = texts.str.replace(ACCOUNTING_NEGATIVE, "-$1")
        has_comma = texts.str.contains(DECIMAL_COMMA)
        if has_comma.any():
            may_be_thousands = texts.filter(has_comma).str.contains(_THOUSANDS_COMMA).all()
            if may_be_thousands or texts.str.contains(r"\.").any():
                table.refuse_first(column, has_comma, _AMBIGUOUS_NUMBER)
            texts = texts.str.replace(",", ".", literal=True)
        values = texts.cast(pl.Float64, strict=False).fill_null(texts.replace_strict(_TRUTHS, default=None))
    return values.to_numpy()


def _points_may_be_thousands(table: Table, cells: pl.Series) -> bool:
    """Decimal commas say so. Semicolons do too, unless some number can only have a decimal point."""
    texts = [other.values for other in table.columns.values() if other.values.dtype == pl.String]
    texts = [other.head(_ROWS_FOR_LOCALE).str.replace(rf"\s?{UNIT}\s?", "") for other in texts]
    if any(other.str.contains(DECIMAL_COMMA).any() for other in texts):
        return True
    if not table.has_semicolons or _shows_decimal_point(cells):
        return False
    # Whoever writes 950 without decimals would not write 1.25 as 1.250, whatever other columns do.
    is_whole = cells.str.contains(r"^[+-]?\d+$")
    stands_out = is_whole.any() and cells.str.contains(r"\.\d\d0$|^[+-]?\d{3}$").any()
    return stands_out or not any(map(_shows_decimal_point, texts))


def _shows_decimal_point(texts: pl.Series) -> bool:
    return bool((texts.str.contains(_DECIMAL_POINT) & ~texts.str.contains(THOUSANDS_POINT)).any())


def holds_lists(cells: pl.Series) -> bool:
    if cells.dtype == pl.String:
        return bool(cells.head(100).str.contains(_LIKE_A_LIST).any())
    return isinstance(cells.dtype, pl.List | pl.Array)


def lists(table: Table, column: str, cells: pl.Series) -> ndarray:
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
        table.refuse_first(column, (lengths == 0).any(1), "is an empty list.")
        is_ragged = (lengths != usual).any(1)
        table.refuse_first(column, is_ragged, f"is ragged: other rows' lists hold {usual} entries.")
        cells = plain(cells.explode())
        width *= usual
    if isinstance(cells.dtype, pl.Struct):
        table.refuse(0, column, "a list must hold numbers.")
    is_small = cells.dtype in (pl.Float32, pl.UInt8) and not cells.null_count()
    values = (cells if is_small else cells.cast(pl.Float64, strict=False)).to_numpy().reshape(-1, width)
    table.refuse_first(column, ~np.isfinite(values).all(1), "holds an entry that is not a finite number.")
    return values


def _unpacked(table: Table, column: str, cells: pl.Series) -> pl.Series:
    arrays = []
    for index, text in enumerate(cells):
        try:
            arrays.append(rllib.unpack(text).ravel().astype(np.float32))
        except InputError as error:
            table.refuse(index, column, str(error))
    return pl.Series(arrays, dtype=pl.List(pl.Float32))
