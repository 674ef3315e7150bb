"""A policy's link to the user's table: named columns of text and numbers in, and named actions out."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces
from numpy import ndarray

from corral.core.errors import InputError, has_extra
from corral.core.log import warn_once
from corral.data.names import MISSING, MISSING_TO_PANDAS, normalize

_MOST_TEXTS, _FEWEST_ROWS, _MOST_OTHERS = 512, 2, 0.1


class Column(NamedTuple):
    name: str
    width: int
    texts: list[str] | None
    """The values that have an input each, or None for numbers. One more input stands for all others."""
    fill: float | None = None
    """The number that stands in for a missing one, if the logs lacked any."""
    extremes: Sequence[float] | None = None
    """The lowest and the highest in training, for a column of single numbers."""

    def space(self) -> Space:
        if self.texts is not None:
            return spaces.Discrete(len(self.texts) + 1)
        return spaces.Box(-np.inf, np.inf, (self.width,) if self.width > 1 else ())

    def encode(self, values: ndarray) -> ndarray:
        """[rows, width] as numbers."""
        if self.texts is None:
            try:
                numbers = values.astype(np.float32)
            except (TypeError, ValueError) as error:
                if (amounts := _amounts(values)) is None:
                    raise InputError(f"The policy reads '{self.name}' as numbers: {error}") from None
                numbers = amounts.astype(np.float32)
            if self.fill is None and np.isnan(numbers).any():
                raise InputError(f"'{self.name}' lacks a value, as it never did in the policy's own logs.")
            return (
                numbers if self.fill is None else np.where(np.isnan(numbers), np.float32(self.fill), numbers)
            )
        places = {text: place for place, text in enumerate(self.texts)}
        # Spaces around a text count only if they did in training. The reader of CSV files drops them.
        texts = (text if text in places else text.strip() for text in map(as_text, values[:, 0]))
        return np.array([[places.get(text, len(places))] for text in texts], np.float32)


def _amounts(values: ndarray) -> ndarray | None:
    """Currency and percentages, as the reader of logs takes them. A policy loads without that reader."""
    if not has_extra("ope"):
        return None
    import polars as pl

    from corral.data.logs.cells import amounts

    texts = [None if text == MISSING else text.strip() for text in map(as_text, values.ravel())]
    numbers = amounts(pl.Series(texts, dtype=pl.String))
    return None if numbers is None else numbers.reshape(values.shape)


def as_text(value: Any) -> str:
    """A CSV file cannot tell 7 from "7"."""
    if value is None or str(value) in ("", "<NA>", "NaT") or value != value:
        return MISSING
    if isinstance(value, float | np.floating):
        return str(np.float32(value) if value % 1 else int(value)) if np.isfinite(value) else str(value)
    return str(value)


def columns_of(names: Sequence[str], values: ndarray, trained: ndarray) -> list[Column]:
    """`names` has one for each entry of a row of `values`. Only the `trained` rows give texts inputs."""
    columns, start = list[Column](), 0
    for name, entries in groupby(names):
        width, texts, fill, extremes = len(list(entries)), None, None, None
        if any(isinstance(value, str) for value in values[0, start : start + width]):
            seen, counts = np.unique(values[trained, start].astype(str), return_counts=True)
            commonest = np.argsort(-counts, kind="stable")[:_MOST_TEXTS]
            texts = sorted(seen[commonest[counts[commonest] >= _FEWEST_ROWS]].tolist())
        elif width == 1:
            numbers = values[:, start].astype(np.float32)
            present = numbers[trained][~np.isnan(numbers[trained])]
            if np.isnan(numbers).any():
                fill = float(np.median(present)) if len(present) else 0.0
            extremes = [float(present.min()), float(present.max())] if len(present) else None
        if (texts is not None and width > 1) or name in (column.name for column in columns):
            raise InputError(f"'{name}' stands for several things in obs. Give each a column of its own.")
        columns.append(Column(name, width, texts, fill, extremes))
        start += width
    return columns


def space_of(columns: Sequence[Column]) -> Space:
    """Numbers alone are one vector, as an env would give them."""
    if all(column.texts is None for column in columns):
        return spaces.Box(-np.inf, np.inf, (sum(column.width for column in columns),))
    return spaces.Dict([(column.name, column.space()) for column in columns])


def from_logs(columns: Sequence[Column], names: Sequence[str], values: ndarray) -> ndarray:
    """The numbers of the logs' observations: by name, or in order if no column has a name that is known."""
    keys = np.array(list(map(normalize, names)))
    found = [np.flatnonzero(keys == normalize(column.name)) for column in columns]
    widths = [column.width for column in columns]
    if not any(map(len, found)) and sum(widths) == len(names):
        found = np.split(np.arange(len(names)), np.cumsum(widths)[:-1])
        if any(names):
            pairs = f"{','.join(dict.fromkeys(names))} as {','.join(column.name for column in columns)}"
            warn_once(f"No column has a name that the policy knows, so it reads {pairs}, in that order.")
    if list(map(len, found)) != widths:
        wanted, given = ",".join(column.name for column in columns), ",".join(dict.fromkeys(names))
        raise InputError(f"The policy reads {sum(widths)} values from {wanted}. Here obs is {given}.")
    is_plain = values.dtype != object and all(column.texts is None for column in columns)
    if (
        is_plain
        and np.array_equal(np.concatenate(found), np.arange(len(names)))
        and not np.isnan(values.sum())
    ):
        return values.astype(np.float32, copy=False)
    parts = [column.encode(values[:, at]) for column, at in zip(columns, found, strict=True)]
    for column, part in zip(columns, parts, strict=True):
        if column.texts is not None and (share := np.mean(part == len(column.texts))) > _MOST_OTHERS:
            warn_once(
                f"In {share:.0%} of the rows, '{column.name}' has a value that training seldom or never saw."
            )
    return np.hstack(parts)


def from_record(columns: Sequence[Column], record: Any) -> tuple[ndarray, bool]:
    """The numbers of a dict, a row or a data frame, and whether it holds many observations."""
    held = {
        normalize(str(key)): key for key in (record.columns if hasattr(record, "columns") else record.keys())
    }
    parts, are_many = [], set()
    for column in columns:
        is_negated = normalize(column.name) not in held and column.name.startswith("-")
        name = column.name.removeprefix("-") if is_negated else column.name
        if normalize(name) not in held:
            raise InputError(f"The observation lacks '{name}', which the policy reads.")
        given = record[held[normalize(name)]]
        if hasattr(given, "fillna"):  # The missing values of pandas are neither None nor NaN.
            _warn_of_lost_texts(column, given)
            given = given.astype(object).where(given.notna(), None)
        values = np.array(given.to_list() if hasattr(given, "to_list") else given, object)
        is_many = values.ndim > (column.width > 1)
        if values.size != (len(values) if is_many else 1) * column.width:
            raise InputError(f"'{column.name}' must have {column.width} values in each observation.")
        values = -values.astype(np.float32) if is_negated else values
        parts.append(column.encode(values.reshape(-1, column.width)))
        are_many.add(is_many)
        _warn_of_new_values(column, parts[-1])
    if len(are_many) > 1 or len(set(map(len, parts))) > 1:
        raise InputError("Give every column one value, or equally many.")
    return np.hstack(parts), are_many.pop()


def _warn_of_lost_texts(column: Column, series: Any) -> None:
    lost = [text for text in column.texts or () if text in MISSING_TO_PANDAS and not series.eq(text).any()]
    if lost and series.isna().any():
        warn_once(
            f"'{column.name}' has gaps and no '{lost[0]}', which was a value in training. pandas.read_csv "
            "takes that for a gap, unless you give it keep_default_na=False and na_values=['']."
        )


def _warn_of_new_values(column: Column, encoded: ndarray) -> None:
    """The messages name nothing that varies, or a server would repeat them for each batch."""
    if column.texts is not None and (share := np.mean(encoded == len(column.texts))):
        warn_once(
            f"'{column.name}' has values that training seldom or never saw, in "
            f"{'many' if share > _MOST_OTHERS else 'a few'} rows. They count as one. It knows: "
            f"{', '.join(column.texts[:8])}{', ...' if len(column.texts) > 8 else '.'}"
        )
    if column.extremes and encoded.size:
        low, high = column.extremes
        if np.mean((encoded < 2 * low - high) | (encoded > 2 * high - low)) > _MOST_OTHERS:
            warn_once(
                f"'{column.name}' lies far outside training's range of {low:.4g} to {high:.4g}. "
                "Is it in another unit?"
            )
