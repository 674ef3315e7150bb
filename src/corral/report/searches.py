"""The sections for a search."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from markupsafe import Markup

from corral.core import yaml
from corral.core.log import rounded
from corral.report import charts
from corral.report.comparing.verdicts import against_untuned, judge
from corral.report.curves import LARGEST
from corral.report.panels import Panel, listed
from corral.report.search_file import Finalist, Search, Trial

_ROWS = 100
_DRAWN_TRIALS = 300
_DRAWN_KEYS = 24

_COLOURS = {
    "pruned": "#b5b5b5",
    "running": "#56b4e9",
    "complete": "#0072b2",
    "failed": "#b3261e",
    "finalist": "#009e73",
    "winner": "#e69f00",
}
"""In the order of drawing."""
_STATES_IN_TABLE = ("complete", "running", "pruned", "failed")


def of_search(search: Search) -> list[Panel]:
    if not search.trials:
        return [_outcome(search)]
    drawn, notes = _drawn_trials(search)
    panels = [_against_keys(search, drawn, notes), _trials(search, drawn, notes)]
    return [_outcome(search), *(panel for panel in panels if panel.charts or panel.table)]


def _outcome(search: Search) -> Panel:
    title = f"Search: {search.name}"
    states: Counter[str] = Counter(trial.state for trial in search.trials)
    counts = ", ".join(f"{states[state]:,} {state}" for state in _STATES_IN_TABLE if states[state])
    text, warnings = [f"Trials: {counts or 'none yet'}."], []
    winner = next((own for own in search.finalists if own.number == search.winner), None)
    if search.winner is None:
        warnings.append("There is no winner: the search is unfinished, or its trials or finalists failed.")
    else:
        values = next(trial.values for trial in search.trials if trial.number == search.winner)
        chosen = ", ".join(f"{key}={_exact(value)}" for key, value in values.items())
        text.insert(0, f"Trial {search.winner} won, with {chosen}.")
    for number, cause in search.disqualified.items():
        warnings.append(
            f"Trial {number} was a finalist, but failed on a fresh seed: {charts.shortened(cause, 300)}"
        )
    if winner:
        text.insert(1, f"On fresh seeds its mean {search.metric} is {_mean_text(winner)}.")
        if search.untuned and (sides := _whole_scores(winner, search.untuned)):
            text.insert(2, against_untuned(sides[0], sides[1], len(search.finalists)))
    if not search.finalists:
        return Panel(title, text=text, warnings=warnings)
    text.append("The finalists were trained again on fresh seeds. Intervals are 95%, across seeds.")
    if winner and len(search.finalists) > 1:
        text.append("A difference from the winner has Welch's interval, widened for all pairs of finalists.")
        text.append(
            "The winner was picked by these scores, so in a close field its own is a little optimistic."
        )
    table = [["Trial", "Seeds", "Scores", "Mean", "Against the winner"]]
    rows = {str(own.number): own for own in search.finalists}
    if search.untuned:
        rows["untuned"] = search.untuned
    for name, own in rows.items():
        scores = [", ".join(map(str, own.seeds)), ", ".join(map(rounded, own.scores)), _mean_text(own)]
        standing = _against_winner(own, winner, math.comb(len(rows), 2))
        table.append([name, *scores, standing])
    spans = {
        f"trial {name}" if name.isdecimal() else name: (own.mean, own.low, own.high)
        for name, own in rows.items()
        if own.mean is not None
    }
    plots = [charts.intervals(spans, f"{charts.shortened(search.metric)} on fresh seeds")] if spans else []
    return Panel(title, text=text, warnings=warnings, charts=plots, table=table)


def _against_winner(finalist: Finalist, winner: Finalist | None, comparisons: int) -> str:
    if finalist is winner:
        return "the winner"
    if winner is None:
        return ""
    if not (sides := _whole_scores(finalist, winner)):
        return "not compared, as a seed has no score"
    judgement = judge(sides[0], sides[1], comparisons)
    return f"{judgement.verdict}: {judgement.difference_text()}"


def _whole_scores(*candidates: Finalist) -> list[list[float]] | None:
    """None unless every seed of each has a score."""
    sides = [[score for score in own.scores if score is not None] for own in candidates]
    return sides if all(sides) and list(map(len, sides)) == [len(own.seeds) for own in candidates] else None


def _against_keys(search: Search, drawn: Sequence[Trial], notes: Sequence[str]) -> Panel:
    drawn = [trial for trial in drawn if trial.score is not None or trial.state == "failed"]
    keys = [key for key in search.space if any(key in trial.values for trial in drawn)]
    plots = [_against_key(search, key, drawn) for key in keys[:_DRAWN_KEYS]]
    text = [
        "A dot is a trial, in which the other keys varied too. A pruned or running trial has had fewer "
        "steps, and a cross is one that failed.",
        *notes,
    ]
    if left_out := keys[_DRAWN_KEYS:]:
        text.append(f"Left out, to keep the page short: {listed(left_out)}.")
    return Panel(f"Score by key: {search.name}", text=text, legend=_legend(search, drawn), charts=plots)


def _against_key(search: Search, key: str, drawn: Sequence[Trial]) -> Markup:
    trials = [trial for trial in drawn if key in trial.values]
    values, spec = [trial.values[key] for trial in trials], search.space[key]
    are_numbers = all(type(value) in (int, float) and abs(value) < LARGEST for value in values)

    def dots(places: Sequence[float]) -> list[charts.Dot]:
        return [
            charts.Dot(place, None if own.state == "failed" else own.score, _COLOURS[_role(search, own)])
            for place, own in zip(places, trials, strict=True)
        ]

    if are_numbers and ":" in spec:
        is_log = spec.startswith("log:") and min(values) > 0
        return charts.scatter(dots(values), key, search.metric, "log" if is_log else "linear")
    names = list(dict.fromkeys(map(_exact, sorted(values, key=_choice_order))))
    return charts.scatter(dots([names.index(_exact(value)) for value in values]), key, search.metric, names)


def _choice_order(value: Any) -> tuple[list[float], str]:
    """Numbers, and lists of them, go by size."""
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, int | float)], str(value)


def _trials(search: Search, drawn: Sequence[Trial], notes: Sequence[str]) -> Panel:
    lines, with_curves = [], []
    for trial in drawn:
        if points := [(steps, score) for steps, score in trial.curve if score is not None]:
            role = _role(search, trial)
            lines.append(charts.Line(points, _COLOURS[role], 2.0 if role in ("winner", "finalist") else 0.8))
            with_curves.append(trial)
    text = [
        "Each trial is one seed, so the highest scores here owe something to luck. "
        "Complete trials come first, by score.",
        *notes,
    ]
    ranked = sorted(search.trials, key=_rank)
    if len(ranked) > _ROWS:
        text.append(f"The table leaves out the last {len(ranked) - _ROWS:,}, which are in search.json.")
    has_errors = any(trial.error for trial in ranked[:_ROWS])
    table = [["Trial", "State", "Score", "Steps", *search.space, *(["Error"] if has_errors else [])]]
    for trial in ranked[:_ROWS]:
        row = [str(trial.number), _role(search, trial), rounded(trial.score), f"{trial.steps:,}"]
        row += _value_cells(search, trial.values)
        table.append([*row, charts.shortened(trial.error or "", 300)] if has_errors else row)
    plots = [charts.lines(lines, search.metric)] if lines else []
    legend = _legend(search, with_curves)
    return Panel(f"Trials: {search.name}", text=text, legend=legend, charts=plots, table=table)


def _rank(trial: Trial) -> tuple[int, float]:
    return _STATES_IN_TABLE.index(trial.state), math.inf if trial.score is None else -trial.score


def _drawn_trials(search: Search) -> tuple[list[Trial], list[str]]:
    """In the order of drawing, with a note if some are left out. The best alone would hide bad regions."""
    stride = math.ceil(len(search.trials) / _DRAWN_TRIALS)
    drawn = [
        trial
        for place, trial in enumerate(search.trials)
        if place % stride == 0 or _role(search, trial) != trial.state
    ]
    drawn.sort(key=lambda trial: list(_COLOURS).index(_role(search, trial)))
    return drawn, [f"Charts show one trial in {stride}, and the finalists."] if stride > 1 else []


def _role(search: Search, trial: Trial) -> str:
    if trial.number == search.winner:
        return "winner"
    return "finalist" if any(own.number == trial.number for own in search.finalists) else trial.state


def _legend(search: Search, trials: Sequence[Trial]) -> list[tuple[str, str]]:
    roles = {_role(search, trial) for trial in trials}
    return [(colour, role) for role, colour in reversed(_COLOURS.items()) if role in roles]


def _mean_text(finalist: Finalist) -> str:
    if finalist.low is None or finalist.high is None:
        return rounded(finalist.mean)
    return f"{rounded(finalist.mean)} ({rounded(finalist.low)} to {rounded(finalist.high)})"


def _value_cells(search: Search, values: dict[str, Any]) -> list[str]:
    cells = {key: rounded(value) if type(value) is float else _exact(value) for key, value in values.items()}
    return [cells.get(key, "") for key in search.space]


def _exact(value: Any) -> str:
    """As a recipe would have it, so that null and the text "null" stay apart."""
    return yaml.dump(value, inline=True).strip()
