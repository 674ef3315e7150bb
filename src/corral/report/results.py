"""The sections for a result of regress or ope."""

from typing import Any

import numpy as np

from corral.core.log import rounded
from corral.ope import summary
from corral.ope.summary import cells, estimates_table, logged_interval, support_text
from corral.regress.results import Result
from corral.report import charts
from corral.report.curves import Band, Columns, Group
from corral.report.panels import Panel, charted, plot


def of_regress(result: Result) -> list[Panel]:
    rows = [["Case", "Check", "Verdict", "Figures"]]
    changes: dict[str, dict[str, charts.Span]] = {}
    for case in result.cases:
        rows += [[case.name, name, verdict, case.error or detail] for name, verdict, detail in case.rows()]
        for check in case.checks:
            if check.change is not None:
                low, high = (None if end is None else 100 * end for end in (check.low, check.high))
                changes.setdefault(check.name, {})[case.name] = 100 * check.change, low, high
    label = "change in {}, %, with 95% interval"
    plots = [charts.intervals(spans, label.format(name), charts.ZERO) for name, spans in changes.items()]
    notes = [f"{case.name}: {note}" for case in result.cases for note in case.notes]
    text = [f"{result.time}, on {result.machine}.", *notes]
    sections = [Panel(f"Suite: {result.suite}", result.verdict, text, charts=plots, table=rows)]
    y = "training return"
    for case in result.cases:
        variants: dict[str | None, Group] = {}
        for trial in case.trials:
            curve = [{"steps": steps, "seconds": seconds, y: value} for steps, seconds, value in trial.curve]
            variants.setdefault(trial.variant, Group(trial.variant or case.name)).runs.append(Columns(curve))
        members = dict(enumerate(variants.values()))
        sections.append(charted(case.name, members, [plot(members, x, y) for x in ("steps", "seconds")]))
    return [section for section in sections if section.charts or section.table]


def of_ope(result: dict[str, Any]) -> list[Panel]:
    if result["kind"] == "ope":
        return [_assessment(result)]
    targets, basis = result["targets"], result["ranked_by"]
    found = {target["target"]: target["estimates"].get(basis or target["basis"]) for target in targets}
    rows = {name: _span(estimate) for name, estimate in found.items() if estimate}
    label = f"{basis or 'value'}, with 95% interval"
    plots = [charts.intervals(rows, label, _logged(targets[0]))] if rows else []
    text, pairs = ["The best is first. Grey is the logged policy."], result.get("differences")
    ranking = Panel(
        "Ranking", text=text, charts=plots, table=summary.differences_table(pairs) if pairs else []
    )
    return [ranking, *map(_assessment, targets)]


def _assessment(result: dict[str, Any]) -> Panel:
    estimates, logged = result["estimates"], _logged(result)
    differences = {name: _span(row["difference"]) for name, row in estimates.items() if row["difference"]}
    values = {name: _span(row) for name, row in estimates.items()}
    plots = [charts.intervals(values, "value; grey is the logged policy", logged)] if values else []
    if differences:
        plots.append(charts.intervals(differences, "difference from the logged policy", charts.ZERO))
    if folds := [np.array(curve["losses"], float) for curve in result["fqe"]]:
        bands = {fold: Band(np.arange(1, len(loss) + 1), loss, loss, loss) for fold, loss in enumerate(folds)}
        plots.append(charts.curves(bands, "round", "FQE's held-out loss, by fold"))
    question = (
        f"The figures are of {summary.question_text(result)}, from "
        f"{result['episodes']:,} usable episodes and {result['cut_off_episodes']:,} cut off. "
        f"The target is {result['target_mode']}."
    )
    if result["ess"] is not None:
        question += f" The effective sample size is {rounded(result['ess'])}."
    if result.get("support") is not None:  # Earlier results have neither this nor assumptions.
        question += f" The logs support {support_text(result['support'])}."
    assumed = [f"Assumed: {text}" for text in result.get("assumptions", [])]
    missing = [f"{name} was not run: {reason}" for name, reason in result["unavailable"].items()]
    table = estimates_table(estimates)
    if logged:
        table.insert(1, ["logged policy", *cells(logged_interval(result)), "", ""])
    if propensities := result.get("propensities"):
        question += f" {summary.model_text(propensities)}"
        question += f" {overlap}." if (overlap := summary.overlap_text(propensities)) else ""
    text = [*filter(None, [result.get("answer")]), result["explanation"], question]
    text += [*assumed, *result["notes"], *missing, *filter(None, [summary.legend_text(estimates)])]
    title = f"Target: {result['target']}"
    return Panel(title, result["verdict"], text, result["warnings"], charts=plots, table=table)


def _logged(result: dict[str, Any]) -> charts.Span | None:
    return _span(interval) if (interval := logged_interval(result)) else None


def _span(interval: dict[str, Any]) -> charts.Span:
    return interval["value"], interval["low"], interval["high"]
