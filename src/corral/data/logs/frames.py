"""The logs as the user's own data frame, with its names, types and missing values."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl
from numpy import ndarray

from corral.core.errors import InputError
from corral.data.logs import cells
from corral.data.logs.blocks import Block, read_block
from corral.data.logs.roles import FRAME
from corral.data.logs.table import Table
from corral.data.names import MISSING, MISSING_TO_PANDAS, matching

_MOST_NAMED_AMOUNTS = 20  # A few, such as 10% and 20%, are names that a rule may compare with.
_NO_NUMBER = r"(?i)^(na|n/a|#n/a|nan|null|none)$"


class Frame(NamedTuple):
    columns: pl.DataFrame
    """In the files' order."""
    original: Any
    """The same from the user's own pandas frame, whose types polars would not give back. Or None."""
    order: ndarray
    untyped: list[str]
    """The columns of a CSV file."""

    @classmethod
    def of(cls, source: Any, tables: Sequence[Table], order: ndarray) -> Self:
        names = tables[0].roles[FRAME]
        parts = [
            {name: _typed(table, _namesake(name, table, tables[0])) for name in names} for table in tables
        ]
        for table in tables:
            for name in table.roles[FRAME]:
                _namesake(name, tables[0], table)
        try:
            columns = pl.concat(list(map(pl.DataFrame, parts)), how="vertical_relaxed")
        except pl.exceptions.PolarsError as error:
            raise InputError(f"The files' columns differ in their types: {error}") from error
        original = None
        if hasattr(source, "iloc"):
            original = source.loc[:, [str(name) in names for name in source.columns]]
            levels = [name for name in source.index.names if str(name) in names and name not in original]
            original = original.assign(**{name: source.index.get_level_values(name) for name in levels})
        return cls(columns, original, order, [name for name in names if not tables[0].columns[name].is_typed])

    def hidden_from_pandas(self) -> dict[str, list[str]]:
        """By column, the texts that `as_pandas` turns into gaps."""
        texts = [self.columns[name] for name in self.untyped if self.columns[name].dtype == pl.String]
        found = {own.name: sorted(own.filter(own.is_in(MISSING_TO_PANDAS)).unique()) for own in texts}
        return {name: hidden for name, hidden in found.items() if hidden and self.original is None}

    def as_pandas(self) -> Any:
        """From a CSV file, with the gaps that `pandas.read_csv` finds, which a model may have learned."""
        if self.original is not None:
            return self.original.copy()
        texts = [pl.col(name) for name in self.untyped if self.columns[name].dtype == pl.String]
        frame = self.columns.with_columns(own.replace(MISSING_TO_PANDAS, None) for own in texts).to_pandas()
        for name in frame.columns[frame.dtypes == "object"]:
            frame[name] = frame[name].where(frame[name].notna(), np.nan)
        return frame


def _namesake(name: str, table: Table, other: Table) -> str:
    if not (found := matching(name, table.roles[FRAME])):
        raise InputError(f"{table.source} has no column '{name}', as {other.source} has.")
    return found[0]


def _typed(table: Table, column: str) -> pl.Series:
    """Text formats are parsed, as far as a whole column allows."""
    values, is_typed, _ = table.columns[column]
    if is_typed or values.dtype != pl.String:
        return values
    if values.null_count() == len(values):
        return values.cast(pl.Float64)
    texts = values.set(values.str.contains(_NO_NUMBER).fill_null(False), None)
    present = texts.drop_nulls()
    if not len(present):
        return values
    if present.str.contains("(?i)^(true|false)$").all():
        return texts.str.to_lowercase() == "true"
    if not present.cast(pl.Int64, strict=False).null_count():
        return texts.cast(pl.Int64)
    if present.n_unique() > _MOST_NAMED_AMOUNTS and (amounts := cells.amounts(texts)) is not None:
        return pl.Series(amounts, nan_to_null=True)
    if cells.holds_lists(values):
        with suppress(InputError):
            return pl.Series(cells.lists(table, column, values))
    elif present.str.contains(r"\d|(?i)^[+-]?inf$").all():
        numbers = pl.Series(cells.floats(table, column, texts), nan_to_null=True)
        if numbers.null_count() == texts.null_count():
            return numbers
    return values


def block_with_gaps(tables: Sequence[Table]) -> Block:
    """As `read_block` gives obs and next_obs, where a column of single values may lack some."""
    roles = [role for role in ("obs", "next_obs") if role in tables[0].roles]
    patched = [table._replace(columns=dict(table.columns)) for table in tables]
    gaps, start = [], 0
    for role in roles:
        for table, copy in zip(tables, patched, strict=True):
            for name, column in zip(tables[0].roles["obs"], table.roles[role], strict=False):
                own = table.columns[column]
                if own.values.dtype.is_nested() or cells.holds_lists(own.values):
                    continue
                typed = _typed(table, column)
                is_missing = (typed.fill_nan(None) if typed.dtype.is_float() else typed).is_null()
                if is_missing.any():
                    # The reader sees a value of the column's own kind there, and then it is taken out.
                    present = own.values.filter(~is_missing)
                    stand_in = present[:1] if len(present) else pl.Series([0])
                    filled = pl.concat([stand_in, present.cast(stand_in.dtype)])
                    copy.columns[column] = own._replace(values=filled[(~is_missing).cum_sum()])
                    gaps.append((start + is_missing.arg_true().to_numpy(), name))
            start += len(table.rows)
    block = read_block(patched, roles)
    values = np.array(block.values) if gaps else block.values
    for rows, name in gaps:
        for entry in np.flatnonzero(np.array(block.names) == name):
            values[rows, entry] = MISSING if isinstance(values[0, entry], str) else np.nan
    return Block(values, block.names)
