"""Figures as SVG, from Matplotlib."""

import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from corral.report.curves import Band

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a4fbf", "#555555")
STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # A name with dollar signs stays as it is.
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#999999",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#ececec",
    "legend.frameon": False,
}

Span = tuple[float, float | None, float | None]


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def draw_band(axes: Axes, band: Band, index: int, label: str | None = None) -> None:
    marker = "o" if len(band.x) < 25 else ""
    shade = colour(index)
    axes.plot(band.x, band.middle, color=shade, linewidth=1.6, marker=marker, markersize=3.5, label=label)
    axes.fill_between(band.x, band.low, band.high, color=shade, alpha=0.18, linewidth=0)


def curves(bands: Mapping[int, Band], x: str, y: str, limits: Mapping[int, float] | None = None) -> Markup:
    """Each band and each dashed limit has the colour of its number."""
    with matplotlib.rc_context(STYLE):
        axes = _axes(5.2, 3.0)
        for index, band in bands.items():
            draw_band(axes, band, index)
        for index, limit in (limits or {}).items():
            axes.axhline(limit, color=colour(index), linestyle="--", linewidth=1)
        axes.set(xlabel=x, ylabel=y)
        if x == "steps":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        return _svg(axes)


def shares(rows: Mapping[str, Mapping[str, float]]) -> Markup:
    """A bar for each row, split among its parts."""
    with matplotlib.rc_context(STYLE):
        axes = _axes(10.6, 1.0 + 0.36 * len(rows))
        starts = [0.0] * len(rows)
        parts = dict.fromkeys(part for row in rows.values() for part in row)
        for part, shade in zip(parts, ("#3d5a80", "#98c1d9", "#b7a6d9", "#ee9b5f", "#cccccc"), strict=True):
            widths = [100 * row[part] / (sum(row.values()) or 1) for row in rows.values()]
            if any(widths):
                axes.barh(range(len(rows)), widths, left=starts, height=0.6, color=shade, label=part)
            starts = [start + width for start, width in zip(starts, widths, strict=True)]
        _name_rows(axes, list(rows))
        axes.set(xlim=(0, 100), xlabel="% of the run's time")
        axes.legend(ncols=5, loc="lower left", bbox_to_anchor=(0, 1))
        return _svg(axes)


def intervals(rows: Mapping[str, Span], x: str, reference: Span | None = None) -> Markup:
    with matplotlib.rc_context(STYLE):
        axes = _axes(5.2, 0.9 + 0.3 * len(rows))
        if reference:
            value, low, high = reference
            axes.axvline(value, color="#555555", linewidth=1)
            if low is not None and high is not None:
                axes.axvspan(low, high, color="#555555", alpha=0.12, linewidth=0)
        for place, (value, low, high) in enumerate(rows.values()):
            ends = [value, value] if low is None or high is None else [low, high]
            axes.plot(ends, [place, place], color=colour(0))
            axes.plot(value, place, "o", color=colour(0), markersize=5)
        _name_rows(axes, list(rows))
        axes.set(xlabel=x)
        return _svg(axes)


def _axes(width: float, height: float) -> Axes:
    return Figure((width, height), layout="constrained").subplots()


def _name_rows(axes: Axes, names: Sequence[str]) -> None:
    shortened = [name if len(name) <= 36 else f"{name[:16]}…{name[-19:]}" for name in names]
    axes.set_yticks(range(len(names)), shortened)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.grid(axis="y", visible=False)


def _svg(axes: Axes) -> Markup:
    text = io.StringIO()
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return Markup(re.sub(r"^.*?(?=<svg)", "", text.getvalue(), flags=re.DOTALL))
