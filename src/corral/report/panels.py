"""A section of the page, and what several kinds of section share."""

from collections.abc import Sequence
from dataclasses import dataclass

from markupsafe import Markup

from corral.report import charts
from corral.report.curves import Group

_NAMES = 20


@dataclass
class Panel:
    """Shown in the order of these fields. Only charts are markup: everything else is escaped."""

    title: str
    verdict: str = ""
    text: Sequence[str] = ()
    warnings: Sequence[str] = ()
    legend: Sequence[tuple[str, str]] = ()
    charts: Sequence[Markup] = ()
    table: Sequence[Sequence[str]] = ()


def plot(members: dict[int, Group], x: str, y: str, limits: dict[int, float] | None = None) -> Markup | None:
    bands = {index: band for index, group in members.items() if (band := group.band(x, y))}
    return charts.curves(bands, x, y, limits) if bands else None


def charted(title: str, members: dict[int, Group], plots: Sequence[Markup | None], note: str = "") -> Panel:
    legend = [(charts.colour(index), group.label) for index, group in members.items()]
    return Panel(title, text=[note] if note else [], legend=legend, charts=list(filter(None, plots)))


def listed(names: Sequence[str]) -> str:
    """The first few, and a count of the rest."""
    text = ", ".join(charts.shortened(name, 60) for name in names[:_NAMES])
    return f"{text} and {len(names) - _NAMES:,} more" if len(names) > _NAMES else text


def span(steps: Sequence[float]) -> str:
    low, high = min(steps), max(steps)
    return f"{low:,.0f}" if low == high else f"{low:,.0f} to {high:,.0f}"
