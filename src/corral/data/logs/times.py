"""The column `t`, as numbers that put rows in order: steps, or dates and times."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import polars as pl
from numpy import ndarray

from corral.data.logs import cells
from corral.data.logs.table import Table

_DATE = r"^(?<a>\d{1,4})[-/.](?<b>\d{1,2})[-/.](?<c>\d{1,4})"
_CLOCK = r"(?<hour>\d{1,2}):(?<minute>\d\d)(?::(?<second>\d\d(?:[.,]\d+)?))?\s*(?:(?<half>[ap])\.?m\.?)?"
_ZONE = r"(?:utc|gmt|z)?\s*(?:(?<sign>[+-])(?<zone_hour>\d\d?)(?::?(?<zone_minute>\d\d))?)?(?:\s*utc)?"
_TIME = rf"{_DATE}(?:[t,\s]+{_CLOCK})?\s*{_ZONE}$"
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"(?<month>{'|'.join(_MONTHS)})[a-z]*\.?"
_NAMED_DATES = (
    rf"^(?<day>\d\d?)[ -]{_MONTH}[ -](?<year>\d{{4}})",
    rf"^{_MONTH} (?<day>\d\d?),? (?<year>\d{{4}})",
)
_ORDERS = ("abc", "cab", "cba")  # Which part is the year, the month and the day.
_ADVICE = "Write times as in 2024-01-31T09:30:00."


def read_times(tables: Sequence[Table]) -> ndarray:
    columns = [(table, table.roles["t"][0]) for table in tables]
    parts = [cells.labels(table, column) for table, column in columns]
    if len({part.dtype for part in parts}) == 1 and parts[0].dtype.is_temporal():
        return pl.concat(parts).to_physical().cast(pl.Int64).to_numpy()
    readings = [_readings(table, column, part) for (table, column), part in zip(columns, parts, strict=True)]
    shared = [order for order in _ORDERS if all(order in own for own in readings)]
    if not shared:
        tables[-1].refuse(0, columns[-1][1], f"the files write their dates in different ways. {_ADVICE}")
    times, *others = (np.concatenate([own[order] for own in readings]) for order in shared)
    for other in others:
        # Only the order of times matters, so 01/02/2024 may be either day unless that changes it.
        if not np.array_equal(times, other) and (differs := _ranks(times) != _ranks(other)).any():
            edges = np.cumsum([len(part) for part in parts])[:-1]
            for (table, column), own in zip(columns, np.split(differs, edges), strict=True):
                table.refuse_first(column, own, f"may have its day or its month first. {_ADVICE}")
    return times


def _ranks(times: ndarray) -> ndarray:
    return np.unique(times, return_inverse=True)[1]


def _readings(table: Table, column: str, times: pl.Series) -> dict[str, ndarray]:
    """The times under each order of a date's parts that fits all of them. Dates count microseconds."""
    if times.dtype == pl.String and _with_numbered_months(times.head(1)).str.contains(_DATE).all():
        with suppress(pl.exceptions.PolarsError):  # ISO 8601 needs no more than this.
            if times.str.contains(r"^\d{4}-\d\d-\d\d").all():
                times = times.str.to_datetime(time_zone="UTC", time_unit="us")
        if times.dtype == pl.String:
            return _written_times(table, column, times)
    if isinstance(times.dtype, pl.Datetime | pl.Date):
        times = times.dt.epoch("us")
    elif times.dtype == pl.String and not (whole := times.cast(pl.Int64, strict=False)).null_count():
        times = whole  # A float would round nanoseconds into ties.
    if times.dtype.is_temporal() or times.dtype.is_integer():
        return dict.fromkeys(_ORDERS, times.to_physical().cast(pl.Int64, wrap_numerical=True).to_numpy())
    return dict.fromkeys(_ORDERS, cells.numbers(table, column))


def _with_numbered_months(texts: pl.Series) -> pl.Series:
    """In lower case, and with 2024-1-30 for 30 Jan 2024."""
    texts = texts.str.to_lowercase()
    for pattern in _NAMED_DATES:
        texts = texts.str.replace(pattern, "${year}-${month}-${day}")
    return texts.str.replace_many(list(_MONTHS), [str(number) for number in range(1, 13)])


def _written_times(table: Table, column: str, texts: pl.Series) -> dict[str, ndarray]:
    parts = _with_numbered_months(texts).str.extract_groups(_TIME).struct.unnest()
    table.refuse_first(column, parts["a"].is_null(), f"is not a time that Corral reads. {_ADVICE}")

    def number(name: str) -> ndarray:
        return parts[name].str.replace(",", ".").cast(pl.Float64, strict=False).fill_null(0).to_numpy()

    half = parts["half"].fill_null("").to_numpy()
    hours = np.where(half == "", number("hour"), number("hour") % 12 + 12 * (half == "p"))
    offsets = (60 * number("zone_hour") + number("zone_minute")) * np.where(parts["sign"] == "-", -1, 1)
    seconds = 60 * (60 * hours + number("minute") - offsets) + number("second")
    readings, unread = {}, []
    for order in _ORDERS:
        year, month, day = (parts[name] for name in order)
        year = year.str.replace(r"^(\d\d)$", "20${1}")
        dates = (year + "-" + month + "-" + day).str.to_date("%Y-%m-%d", strict=False)
        unread.append(dates.is_null() | (year.str.len_chars() != 4))
        if not unread[-1].any():
            readings[order] = dates.dt.epoch("us").to_numpy() + np.round(1e6 * seconds).astype(np.int64)
    if not readings:
        table.refuse_first(column, min(unread, key=pl.Series.sum), f"is no date like the others. {_ADVICE}")
    return readings
