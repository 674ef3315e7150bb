"""Observations and actions: columns of numbers, lists, structs or names, side by side."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy import ndarray

from corral.data.logs import cells
from corral.data.logs.table import Cells, Table

_LONGEST_EXACT = 1e15  # A longer number is an id, which a float would round into its neighbours.
_LIKE_A_NUMBER = rf"^[+\-\x{{2212}}]?{cells.UNIT}?[\d\s.,;']+{cells.UNIT}?$|^\({cells.UNIT}?[\d.,]+\)$"
# An action such as 10% or $5 is a name, whereas an observation like that is a number.
_LIKE_A_NUMERIC_ACTION = f"{cells.DECIMAL_COMMA}|^\u2212[\\d.,]+$"
_NOT_A_NUMBER = r"(?i)^([+-]?(nan|inf|infinity)|#(n/a|value!|div/0!|ref!|num!))$"
_LEADING_ZERO = r"^0\d+$"
_CALL = r"(?i)\b((np|numpy|torch|tf|jnp)\.\w+|\w*(array|tensor)|decimal)[(:]"
_PRINTED_LIST = rf"^[\[(<].*{_CALL}|{_CALL}.*[\[,]|^[\w.]+\(\[[-+.\d\[(]"
_PRINTED_FRACTION = rf"(?s){_CALL}.*\d(\.|e-)\d"


class Block(NamedTuple):
    values: ndarray
    """[rows, width] of numbers, or of objects if any column holds names."""
    names: list[str]
    """The column, or the key within it, that each entry of a row comes from."""
    as_typed: ndarray | None = None
    """Where `values` has numbers for what the source holds as text, the same with that text."""

    def take(self, rows: ndarray) -> "Block":
        return Block(self.values[rows], self.names, None if self.as_typed is None else self.as_typed[rows])

    def as_numbers(self) -> ndarray:
        """With numbers for text such as "01", if all of it is like that."""
        with suppress(ValueError):
            return self.values.astype(np.float64) if self.values.dtype == object else self.values
        return self.values


class _Part(NamedTuple):
    table: Table
    column: str
    values: ndarray | pl.Series
    """[rows, width] of numbers, or text that may yet be numbers."""
    is_typed: bool
    keys: tuple[str, ...] = ()
    """The way to it through the column's structs."""

    @property
    def name(self) -> str:
        return self.keys[0] if self.keys else self.column

    @property
    def width(self) -> int:
        return self.values.shape[1] if isinstance(self.values, ndarray) else 1


def read_block(tables: Sequence[Table], roles: Sequence[str]) -> Block:
    """The rows of every table for the first role, and then for the next.

    Whether text is numbers or names is decided over all of them, so it does not depend on where files end.
    """
    is_action = roles[0].split()[0] in ("action", "chosen")
    pieces = [_parts_of(table, role, is_action) for role in roles for table in tables]
    pieces = [_ordered_like(piece, pieces[0]) for piece in pieces]
    by_start: dict[int, list[_Part]] = defaultdict(list)
    for piece in pieces:
        for start, part in _with_starts(piece):
            by_start[start].append(part)
    named = {start for start, parts in by_start.items() if _are_names(parts, is_action)}
    for at, piece in enumerate(pieces):
        _refuse_other_names(piece, pieces[at - at % len(tables)])
        _refuse_other_shape(piece, pieces[0], named)
    typed = {start for start, parts in by_start.items() if all(map(_is_typed_text, parts))}
    as_typed = _joined(pieces, named | typed) if typed - named and not is_action else None
    return Block(_joined(pieces, named), _names(pieces[0]), as_typed)


def _parts_of(table: Table, role: str, is_action: bool) -> list[_Part]:
    parts = []
    for column in table.roles[role]:
        own = table.columns[column]._replace(values=cells.filled(table, column))
        parts += _parts(table, column, own, is_action)
    return parts


def _parts(table: Table, column: str, own: Cells, is_action: bool) -> list[_Part]:
    values = own.values
    if isinstance(values.dtype, pl.Struct) or (values.dtype == pl.String and values[0].startswith("{")):
        if not (fields := table.fields(column, own)):
            table.refuse(0, column, "the object has no keys.")
        for field in fields.values():
            table.refuse_first(column, field.values.is_null(), "lacks a key.")
        inner = [(key, part) for key in fields for part in _parts(table, column, fields[key], is_action)]
        return [part._replace(keys=(key, *part.keys)) for key, part in inner]
    if cells.holds_lists(values):
        return [_Part(table, column, cells.lists(table, column, values), own.is_typed)]
    if (values.dtype.is_numeric() or values.dtype == pl.Boolean) and not (is_action and _holds_ids(values)):
        return [_Part(table, column, cells.finite(table, column, values)[:, None], own.is_typed)]
    try:
        texts = values.cast(pl.String)
    except pl.exceptions.PolarsError:
        table.refuse(0, column, f"numbers or text are needed, and the column's type is {values.dtype}.")
    words = texts.filter(~texts.cast(pl.Float64, strict=False).is_finite().fill_null(False))
    # As an action, tensor(2) is as good a name as 2.
    printed = _PRINTED_FRACTION if is_action else f"{_PRINTED_LIST}|{_PRINTED_FRACTION}"
    for pattern, problem in (
        (_NOT_A_NUMBER, "is not a finite number."),
        (printed, "is a printed Python object. Save plain numbers, as .tolist() gives, or write Parquet."),
    ):
        if words.str.contains(pattern).any():
            table.refuse_first(column, texts.str.contains(pattern), problem)
    return [_Part(table, column, texts, own.is_typed)]


def _holds_ids(values: pl.Series) -> bool:
    if not (values.dtype.is_integer() or values.dtype == pl.String):
        return False
    whole = values.cast(pl.Int128, strict=False)
    return not whole.null_count() and bool((whole.abs() >= _LONGEST_EXACT).any())


def _is_typed_text(part: _Part) -> bool:
    return part.is_typed and isinstance(part.values, pl.Series) and not _is_negated(part)


def _is_negated(part: _Part) -> bool:
    return part.table.columns[part.column].is_negated


def _are_names(parts: list[_Part], is_action: bool) -> bool:
    """Whether the text that the tables have for one entry is names, and not numbers."""
    written = [part.values for part in parts if isinstance(part.values, pl.Series)]
    if not written or any(map(_is_negated, parts)):
        return False
    texts = pl.concat(written)
    numbers = texts.cast(pl.Float64, strict=False)
    words = texts.filter(numbers.is_null())
    if len(words) == len(texts) and words.str.contains("(?i)^(true|false)$").all():
        return False
    odd = words.filter(~words.str.contains(_LIKE_A_NUMERIC_ACTION if is_action else _LIKE_A_NUMBER))
    if is_action and (len(odd) or _holds_ids(texts)):
        return True
    if all(map(_is_typed_text, parts)):
        merges = not len(words) and numbers.n_unique() < texts.str.strip_suffix(".0").n_unique()
        is_padded = not is_action and texts.str.contains(_LEADING_ZERO).any()
        # Codes, such as 10115 beside SW1A. A fraction or a "?" shows numbers with gaps instead.
        are_codes = len(odd) > 0 and texts.str.contains(r"^\w[\w -]*$").all()
        if merges or is_padded or are_codes:
            return True
    return 2 * len(odd) >= len(texts)


def _with_starts(piece: list[_Part]) -> Iterator[tuple[int, _Part]]:
    return zip(np.cumsum([0, *(part.width for part in piece)]).tolist(), piece, strict=False)


def _names(piece: list[_Part]) -> list[str]:
    return [part.name for part in piece for _ in range(part.width)]


def _ordered_like(piece: list[_Part], first: list[_Part]) -> list[_Part]:
    """JSON objects may list the same keys in any order, and obs and next_obs may each be one."""
    own, wanted = ([".".join(part.keys) or part.column for part in parts] for parts in (piece, first))
    if sorted(own) != sorted(wanted):
        return piece
    order, places = (np.argsort(names, kind="stable") for names in (own, wanted))
    return [piece[at] for at in order[np.argsort(places)]]


def _refuse_other_names(piece: list[_Part], first: list[_Part]) -> None:
    own, wanted = ({part.name for part in parts} for parts in (piece, first))
    if own & wanted and own != wanted:
        problem = f"'{min(own ^ wanted)}' is in only one of this and {first[0].table.source}."
        piece[0].table.refuse(0, piece[0].column, problem)


def _refuse_other_shape(piece: list[_Part], first: list[_Part], named: set[int]) -> None:
    singles = {start for start, part in _with_starts(piece) if part.width == 1}
    if len(_names(piece)) != len(_names(first)) or named - singles:
        like = f"'{first[0].column}' in {first[0].table.source}, with {len(_names(first))} entries"
        piece[0].table.refuse(0, piece[0].column, f"it must have the length and types of {like}.")


def _joined(pieces: list[list[_Part]], named: set[int]) -> ndarray:
    rows = []
    for piece in pieces:
        arrays = [_text(part) if start in named else _numbers(part) for start, part in _with_starts(piece)]
        rows.append(arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis=1))
    return rows[0] if len(rows) == 1 else np.concatenate(rows)


def _text(part: _Part) -> ndarray:
    if isinstance(part.values, pl.Series):
        return part.values.to_numpy()[:, None]
    # This file has numbers where another has names.
    return pl.Series(part.values[:, 0]).cast(pl.String).str.strip_suffix(".0").to_numpy()[:, None]


def _numbers(part: _Part) -> ndarray:
    values = part.values
    if isinstance(values, pl.Series):
        values = cells.finite(part.table, part.column, values)[:, None]
    return cells.signed(part.table, part.column, values)
