"""Figures as SVG, from Matplotlib."""

import io
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, NullFormatter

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
ZERO: Span = (0, None, None)

_SMALL = (3.5, 2.3)
"""Inches. Three fit in a row of the page."""


class Dot(NamedTuple):
    x: float
    y: float | None
    """None puts a cross at the foot of the chart."""
    colour: str


class Line(NamedTuple):
    points: Sequence[tuple[float, float]]
    colour: str
    width: float


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def shortened(name: str, length: int = 36) -> str:
    """On one line, with only characters that a font can be asked for."""
    name = "".join(character if character.isprintable() else " " for character in name)
    return name if len(name) <= length else f"{name[: length // 2 - 2]}…{name[-(length // 2 + 1) :]}"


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
        axes.set(xlabel=x, ylabel=shortened(y))
        if x == "steps":
            _label_steps(axes)
        return _svg(axes)


def small_curves(bands: Mapping[int, Band], title: str) -> Markup:
    with matplotlib.rc_context(STYLE):
        axes = _small_axes(title)
        # Fixed margins line the charts up, and spare a layout pass that doubles the time of each.
        _figure(axes).set_layout_engine(None)
        axes.set_position((0.19, 0.2, 0.76, 0.68))
        for index, band in bands.items():
            draw_band(axes, band, index)
        _label_steps(axes)
        return _svg(axes)


def lines(drawn: Sequence[Line], y: str) -> Markup:
    """Against steps. Later lines lie on top."""
    with matplotlib.rc_context(STYLE):
        axes = _axes(10.6, 3.4)
        for line in drawn:
            steps, values = zip(*line.points, strict=True)
            axes.plot(steps, values, "o-", color=line.colour, linewidth=line.width, ms=3, markevery=[-1])
        axes.set(ylabel=shortened(y))
        _label_steps(axes)
        return _svg(axes)


def scatter(dots: Sequence[Dot], x: str, y: str, scale: Literal["linear", "log"] | list[str]) -> Markup:
    """With a list of names for a scale, a dot's x is its place in that list."""
    with matplotlib.rc_context(STYLE):
        axes = _small_axes(x)
        for shade in dict.fromkeys(dot.colour for dot in dots):
            if scored := [(dot.x, dot.y) for dot in dots if dot.colour == shade and dot.y is not None]:
                axes.plot(*zip(*scored, strict=True), "o", color=shade, markersize=4.5, alpha=0.85)
            if places := [dot.x for dot in dots if dot.colour == shade and dot.y is None]:
                axes.plot(
                    places, [0.03] * len(places), "x", color=shade, transform=axes.get_xaxis_transform()
                )
        axes.margins(y=0.12)  # Room for the crosses, below every dot.
        if scale == "log":
            _use_log_scale(axes)
        elif isinstance(scale, list):
            names = [shortened(name, 18) for name in scale]
            axes.set_xticks(range(len(names)), names, fontsize=8)
            axes.set_xlim(-0.5, len(names) - 0.5)
            if len(names) * max(map(len, names)) > 36:
                axes.tick_params(axis="x", labelrotation=90)
                _figure(axes).set_figheight(_SMALL[1] + 0.06 * max(map(len, names)))
        axes.set(ylabel=shortened(y, 24))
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


def _figure(axes: Axes) -> Figure:
    assert isinstance(axes.figure, Figure)
    return axes.figure


def _small_axes(title: str) -> Axes:
    axes = _axes(*_SMALL)
    axes.set_title(shortened(title), loc="right" if len(title) > 30 else "center", fontsize=10)
    axes.tick_params(labelsize=9)
    axes.xaxis.set_major_locator(MaxNLocator(5))
    return axes


def _label_steps(axes: Axes) -> None:
    axes.set(xlabel="steps")
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)  # Or half a step would read 500m.
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _use_log_scale(axes: Axes) -> None:
    """With plain numbers: Matplotlib's own labels are TeX, which `STYLE` turns off."""
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    if high < 100 * low:
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)) if high > 10 * low else MaxNLocator(4))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())


def _name_rows(axes: Axes, names: Sequence[str]) -> None:
    axes.set_yticks(range(len(names)), [shortened(name) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.grid(axis="y", visible=False)


def _svg(axes: Axes) -> Markup:
    text = io.StringIO()
    _figure(axes).savefig(text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return Markup(re.sub(r"^.*?(?=<svg)", "", text.getvalue(), flags=re.DOTALL))
