"""What the page says of runs, and of each kind of result."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import numpy as np
from markupsafe import Markup

from corral.core import yaml
from corral.core.log import figure
from corral.ope.results import cells, estimates_table, logged_interval
from corral.regress.results import Result
from corral.report import charts
from corral.report.curves import Band, Group

_SAMPLES = 4


@dataclass
class Section:
    """Shown in the order of these fields. Only charts are markup: everything else is escaped."""

    title: str
    verdict: str = ""
    text: Sequence[str] = ()
    warnings: Sequence[str] = ()
    legend: Sequence[tuple[str, str]] = ()
    charts: Sequence[Markup] = ()
    table: Sequence[Sequence[str]] = field(default_factory=list)


def of_runs(groups: Sequence[Group]) -> list[Section]:
    sections = [_summary(groups)]
    tasks: dict[str, dict[int, Group]] = {}  # Curves of different tasks share no axis.
    for index, group in enumerate(groups):
        task = group.config.get("env.id") or group.config.get("data.path") or group.config.get("env")
        tasks.setdefault(str(task or group.label), {})[index] = group
    for task, members in tasks.items():
        metrics = [*map(_headline, members.values()), *map(_scored, members.values())]
        plots = [_plot(members, x, y) for y in dict.fromkeys(metrics) for x in ("steps", "seconds")]
        note = "A line is the median over seeds, and its band runs from the lowest to the highest."
        sections.append(_charted(f"Learning: {task.rpartition('/')[2]}", members, plots, note))
    everyone = dict(enumerate(groups))
    limits = {
        i: limit for i, own in everyone.items() if isinstance(limit := own.config.get("target_kl"), float)
    }
    with_kl = {index: own for index, own in everyone.items() if own.finals("kl")}
    keys = ["kl", *["early_stop"] * bool(limits), "reference_kl", "kl_loss"]
    # With one update a batch, the KL to the policy that sampled is always 0.
    keys = [key for key in keys if key == "early_stop" or any(own.total(key) for own in groups)]
    plots = [_plot(with_kl, "steps", key, limits if key == "kl" else None) for key in keys]
    note = "A dashed line is target_kl. early_stop is 1 for a batch whose updates the KL ended." * bool(
        limits
    )
    sections += [_time(groups), _charted("KL and early stops", with_kl, plots, note), _differences(groups)]
    sections += map(_samples, groups)
    return [section for section in sections if section.charts or section.table]


def of_regress(result: Result) -> list[Section]:
    rows = [["Case", "Check", "Verdict", "Figures"]]
    changes: dict[str, dict[str, charts.Span]] = {}
    for case in result.cases:
        rows += [[case.name, name, verdict, case.error or detail] for name, verdict, detail in case.rows()]
        for check in case.checks:
            if check.change is not None:
                low, high = (None if own is None else 100 * own for own in (check.low, check.high))
                changes.setdefault(check.name, {})[case.name] = 100 * check.change, low, high
    plots = [
        charts.intervals(own, f"change in {name}, %, with 95% interval", (0, None, None))
        for name, own in changes.items()
    ]
    notes = [f"{case.name}: {note}" for case in result.cases for note in case.notes]
    text = [f"{result.time}, on {result.machine}.", *notes]
    sections = [Section(f"Suite: {result.suite}", result.verdict, text, charts=plots, table=rows)]
    for case in result.cases:
        variants: dict[str | None, Group] = {}
        for trial in case.trials:
            curve = [
                dict(zip(("steps", "seconds", "training return"), own, strict=True)) for own in trial.curve
            ]
            variants.setdefault(trial.variant, Group(trial.variant or case.name)).runs.append(curve)
        members = dict(enumerate(variants.values()))
        sections.append(
            _charted(case.name, members, [_plot(members, x, "training return") for x in ("steps", "seconds")])
        )
    return [section for section in sections if section.charts or section.table]


def of_ope(result: dict[str, Any]) -> list[Section]:
    if result["kind"] == "ope":
        return [_assessment(result)]
    targets, basis = result["targets"], result["ranked_by"]
    found = {own["target"]: own["estimates"].get(basis or own["basis"]) for own in targets}
    rows = {name: _span(own) for name, own in found.items() if own}
    plot = (
        [charts.intervals(rows, f"{basis or 'value'}, with 95% interval", _logged(targets[0]))]
        if rows
        else []
    )
    return [
        Section("Ranking", text=["The best is first. Grey is the logged policy."], charts=plot),
        *map(_assessment, targets),
    ]


def _assessment(result: dict[str, Any]) -> Section:
    estimates, logged = result["estimates"], _logged(result)
    differences = {name: _span(own["difference"]) for name, own in estimates.items() if own["difference"]}
    values = {name: _span(own) for name, own in estimates.items()}
    plots = [charts.intervals(values, "value; grey is the logged policy", logged)] if values else []
    plots += (
        [charts.intervals(differences, "difference from the logged policy", (0, None, None))]
        if differences
        else []
    )
    losses = [np.array(curve["losses"], float) for curve in result["fqe"]]
    bands = {i: Band(np.arange(1, len(own) + 1), own, own, own) for i, own in enumerate(losses)}
    plots += [charts.curves(bands, "round", "FQE's held-out loss, by fold")] if bands else []
    question = (
        f"The return up to step {result['horizon']:,} with gamma {result['gamma']:g}, from "
        f"{result['episodes']:,} usable episodes and {result['cut_off_episodes']:,} cut off. "
        f"The target is {result['target_mode']}."
    )
    question += f" The effective sample size is {figure(result['ess'])}." if result["ess"] is not None else ""
    missing = [f"{name} was not run: {reason}" for name, reason in result["unavailable"].items()]
    heading, *rows = estimates_table(estimates)
    rows = [["logged policy", *cells(logged_interval(result)), "", ""], *rows] if logged else rows
    return Section(
        f"Target: {result['target']}",
        result["verdict"],
        [result["explanation"], question, *result["notes"], *missing],
        result["warnings"],
        charts=plots,
        table=[heading, *rows],
    )


def _summary(groups: Sequence[Group]) -> Section:
    rows = [["Name", "Algorithm", "Seeds", "Steps", "Seconds", "Last in training", "Last evaluation"]]
    for group in groups:
        counts = [figure(median(group.finals(key) or [0])) for key in ("steps", "seconds")]
        scores = [_spread(group.finals(key(group))) for key in (_headline, _scored)]
        rows.append(
            [
                group.label,
                str(group.config.get("algorithm")),
                ", ".join(map(str, group.seeds)),
                *counts,
                *scores,
            ]
        )
    note = "Runs are pooled only when name, config and code agree. Figures are medians, and their range."
    return Section("Runs", text=[note], table=rows)


def _time(groups: Sequence[Group]) -> Section:
    rows = {}
    for group in groups:
        if ends := group.finals("seconds"):
            acting, updating, evaluating = (
                group.total(f"{own}_seconds") for own in ("rollout", "update", "evaluation")
            )
            rest = max(sum(ends) / len(group.runs) - acting - updating - evaluating, 0)
            is_split = bool(acting or updating)
            rows[group.label] = {
                "collecting": acting,
                "updating": updating,
                "training, not split": rest * (not is_split),
                "evaluating": evaluating,
                "saving and the rest": rest * is_split,
            }
    return Section("Where the time went", charts=[charts.shares(rows)] if rows else [])


def _differences(groups: Sequence[Group]) -> Section:
    configs = [{**group.config, "code digest": group.code} for group in groups]
    rows = []
    for key in dict.fromkeys(key for config in configs for key in config):
        shown = [yaml.dump(config[key], inline=True).strip() if key in config else "" for config in configs]
        is_shared = len(set(filter(None, shown))) == 1
        is_particular = len({config.get("algorithm") for config in configs}) > 1  # Others lack the key.
        rows += [] if is_shared and (all(shown) or is_particular) else [[key, *shown]]
    return Section(
        "Config differences", table=[["Key", *(group.label for group in groups)], *rows] if rows else []
    )


def _samples(group: Group) -> Section:
    logged = [row for row in group.runs[0] if isinstance(row.get("samples"), list) and row["samples"]]
    chosen = (
        [logged[index] for index in np.unique(np.linspace(0, len(logged) - 1, 3).astype(int))]
        if logged
        else []
    )
    rows = [
        [
            figure(row["steps"]),
            _text(own.get("prompt")),
            _text(own.get("completion")),
            figure(own.get("reward")),
        ]
        for row in chosen
        for own in row["samples"][:_SAMPLES]
    ]
    return Section(
        f"Completions: {group.label}",
        table=[["Step", "Prompt", "Completion", "Reward"], *rows] if rows else [],
    )


def _headline(group: Group) -> str:
    return "reward" if group.finals("reward") else "episode_return"


def _scored(group: Group) -> str:
    return f"eval_{group.config.get('eval.metric')}"


def _plot(members: dict[int, Group], x: str, y: str, limits: dict[int, float] | None = None) -> Markup | None:
    bands = {index: band for index, group in members.items() if (band := group.band(x, y))}
    return charts.curves(bands, x, y, limits) if bands else None


def _charted(title: str, members: dict[int, Group], plots: Sequence[Markup | None], *text: str) -> Section:
    legend = [(charts.colour(index), group.label) for index, group in members.items()]
    return Section(
        title, text=[line for line in text if line], legend=legend, charts=[plot for plot in plots if plot]
    )


def _logged(result: dict[str, Any]) -> charts.Span | None:
    return _span(interval) if (interval := logged_interval(result)) else None


def _span(interval: dict[str, Any]) -> charts.Span:
    return interval["value"], interval["low"], interval["high"]


def _spread(values: Sequence[float]) -> str:
    extremes = f" ({figure(min(values))} to {figure(max(values))})" if len(values) > 1 else ""
    return figure(median(values)) + extremes if values else ""


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(f"{message.get('role')}: {message.get('content')}" for message in content)
    return str(content)
