"""What the page says of runs, and of each kind of result."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np
from markupsafe import Markup

from corral.core import yaml
from corral.core.log import rounded
from corral.ope.results import cells, estimates_table, logged_interval, support_text
from corral.regress.results import Result
from corral.report import charts
from corral.report.curves import Band, Group

_SAMPLES = 4
_ZERO: charts.Span = (0, None, None)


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


def of_runs(groups: Sequence[Group]) -> list[Panel]:
    sections = [_summary(groups)]
    tasks: dict[str, dict[int, Group]] = {}  # Curves of different tasks share no axis.
    for index, group in enumerate(groups):
        task = group.config.get("env.id") or group.config.get("data.path") or group.config.get("env")
        tasks.setdefault(str(task or group.label), {})[index] = group
    for task, members in tasks.items():
        metrics = [*map(_training_metric, members.values()), *map(_eval_metric, members.values())]
        plots = [_plot(members, x, y) for y in dict.fromkeys(metrics) for x in ("steps", "seconds")]
        note = "A line is the median over seeds, and its band runs from the lowest to the highest."
        sections.append(_charted(f"Learning: {task.rpartition('/')[2]}", members, plots, note))
    sections += [_time(groups), _kl(groups), _differences(groups), *map(_samples, groups)]
    return [section for section in sections if section.charts or section.table]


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
    plots = [charts.intervals(spans, label.format(name), _ZERO) for name, spans in changes.items()]
    notes = [f"{case.name}: {note}" for case in result.cases for note in case.notes]
    text = [f"{result.time}, on {result.machine}.", *notes]
    sections = [Panel(f"Suite: {result.suite}", result.verdict, text, charts=plots, table=rows)]
    y = "training return"
    for case in result.cases:
        variants: dict[str | None, Group] = {}
        for trial in case.trials:
            curve = [{"steps": steps, "seconds": seconds, y: value} for steps, seconds, value in trial.curve]
            variants.setdefault(trial.variant, Group(trial.variant or case.name)).runs.append(curve)
        members = dict(enumerate(variants.values()))
        sections.append(_charted(case.name, members, [_plot(members, x, y) for x in ("steps", "seconds")]))
    return [section for section in sections if section.charts or section.table]


def of_ope(result: dict[str, Any]) -> list[Panel]:
    if result["kind"] == "ope":
        return [_assessment(result)]
    targets, basis = result["targets"], result["ranked_by"]
    found = {target["target"]: target["estimates"].get(basis or target["basis"]) for target in targets}
    rows = {name: _span(estimate) for name, estimate in found.items() if estimate}
    label = f"{basis or 'value'}, with 95% interval"
    plots = [charts.intervals(rows, label, _logged(targets[0]))] if rows else []
    ranking = Panel("Ranking", text=["The best is first. Grey is the logged policy."], charts=plots)
    return [ranking, *map(_assessment, targets)]


def _assessment(result: dict[str, Any]) -> Panel:
    estimates, logged = result["estimates"], _logged(result)
    differences = {name: _span(row["difference"]) for name, row in estimates.items() if row["difference"]}
    values = {name: _span(row) for name, row in estimates.items()}
    plots = [charts.intervals(values, "value; grey is the logged policy", logged)] if values else []
    if differences:
        plots.append(charts.intervals(differences, "difference from the logged policy", _ZERO))
    if folds := [np.array(curve["losses"], float) for curve in result["fqe"]]:
        bands = {fold: Band(np.arange(1, len(loss) + 1), loss, loss, loss) for fold, loss in enumerate(folds)}
        plots.append(charts.curves(bands, "round", "FQE's held-out loss, by fold"))
    question = (
        f"The return up to step {result['horizon']:,} with gamma {result['gamma']:g}, from "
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
    text = [result["explanation"], question, *assumed, *result["notes"], *missing]
    title = f"Target: {result['target']}"
    return Panel(title, result["verdict"], text, result["warnings"], charts=plots, table=table)


def _summary(groups: Sequence[Group]) -> Panel:
    rows = [["Name", "Algorithm", "Seeds", "Steps", "Seconds", "Last in training", "Last evaluation"]]
    for group in groups:
        counts = [rounded(median(group.finals(key) or [0])) for key in ("steps", "seconds")]
        scores = [_spread(group.finals(key(group))) for key in (_training_metric, _eval_metric)]
        seeds = ", ".join(map(str, group.seeds))
        rows.append([group.label, str(group.config.get("algorithm")), seeds, *counts, *scores])
    note = "Runs are pooled only when name, config and code agree. Figures are medians, and their range."
    return Panel("Runs", text=[note], table=rows)


def _kl(groups: Sequence[Group]) -> Panel:
    members = {index: group for index, group in enumerate(groups) if group.finals("kl")}
    targets = [group.config.get("target_kl") for group in groups]
    limits = {index: target for index, target in enumerate(targets) if isinstance(target, float)}
    plots = []
    for key in ("kl", "early_stop", "reference_kl", "kl_loss"):
        # With one update a batch, the KL to the policy that sampled is always 0, and is left out.
        is_shown = bool(limits) if key == "early_stop" else any(group.total(key) for group in groups)
        if is_shown:
            plots.append(_plot(members, "steps", key, limits if key == "kl" else None))
    note = "A dashed line is target_kl. early_stop is 1 for a batch whose updates the KL ended."
    return _charted("KL and early stops", members, plots, note if limits else "")


def _time(groups: Sequence[Group]) -> Panel:
    rows = {}
    for group in groups:
        if ends := group.finals("seconds"):
            acting = group.total("rollout_seconds")
            updating = group.total("update_seconds")
            evaluating = group.total("evaluation_seconds")
            rest = max(sum(ends) / len(group.runs) - acting - updating - evaluating, 0)
            is_split = bool(acting or updating)
            rows[group.label] = {
                "collecting": acting,
                "updating": updating,
                "training, not split": 0 if is_split else rest,
                "evaluating": evaluating,
                "saving and the rest": rest if is_split else 0,
            }
    return Panel("Where the time went", charts=[charts.shares(rows)] if rows else [])


def _differences(groups: Sequence[Group]) -> Panel:
    configs = [{**group.config, "code digest": group.code} for group in groups]
    # Another algorithm's config lacks some keys, and that alone is no difference.
    algorithms_differ = len({config.get("algorithm") for config in configs}) > 1
    rows = []
    for key in dict.fromkeys(key for config in configs for key in config):
        shown = [yaml.dump(config[key], inline=True).strip() if key in config else "" for config in configs]
        is_same = len(set(filter(None, shown))) == 1 and (all(shown) or algorithms_differ)
        if not is_same:
            rows.append([key, *shown])
    heading = ["Key", *(group.label for group in groups)]
    return Panel("Config differences", table=[heading, *rows] if rows else [])


def _samples(group: Group) -> Panel:
    """A few completions from the first, the middle and the last of the rows that have any."""
    logged = [row for row in group.runs[0] if isinstance(row.get("samples"), list) and row["samples"]]
    if not logged:
        return Panel("Completions")  # Being empty, it is not shown.
    table = [["Step", "Prompt", "Completion", "Reward"]]
    for index in np.unique(np.linspace(0, len(logged) - 1, 3).astype(int)):
        for sample in logged[index]["samples"][:_SAMPLES]:
            prompt, completion = _text(sample.get("prompt")), _text(sample.get("completion"))
            table.append([rounded(logged[index]["steps"]), prompt, completion, rounded(sample.get("reward"))])
    return Panel(f"Completions: {group.label}", table=table)


def _training_metric(group: Group) -> str:
    return "reward" if group.finals("reward") else "episode_return"


def _eval_metric(group: Group) -> str:
    return f"eval_{group.config.get('eval.metric')}"


def _plot(members: dict[int, Group], x: str, y: str, limits: dict[int, float] | None = None) -> Markup | None:
    bands = {index: band for index, group in members.items() if (band := group.band(x, y))}
    return charts.curves(bands, x, y, limits) if bands else None


def _charted(title: str, members: dict[int, Group], plots: list[Markup | None], note: str = "") -> Panel:
    legend = [(charts.colour(index), group.label) for index, group in members.items()]
    return Panel(title, text=[note] if note else [], legend=legend, charts=list(filter(None, plots)))


def _logged(result: dict[str, Any]) -> charts.Span | None:
    return _span(interval) if (interval := logged_interval(result)) else None


def _span(interval: dict[str, Any]) -> charts.Span:
    return interval["value"], interval["low"], interval["high"]


def _spread(values: Sequence[float]) -> str:
    extremes = f" ({rounded(min(values))} to {rounded(max(values))})" if len(values) > 1 else ""
    return rounded(median(values)) + extremes if values else ""


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(f"{message.get('role')}: {message.get('content')}" for message in content)
    return str(content)
