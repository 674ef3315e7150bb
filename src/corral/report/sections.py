"""What the page says of runs, and of each kind of result."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from statistics import median
from typing import Any

import numpy as np
from markupsafe import Markup

from corral.core import yaml
from corral.core.log import log, rounded
from corral.ope.results import cells, estimates_table, logged_interval, support_text
from corral.regress.results import Result
from corral.report import charts
from corral.report.curves import Band, Columns, Group
from corral.runtime.storage.run import RunFolder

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


def of_runs(groups: Sequence[Group], warnings: Sequence[str]) -> list[Panel]:
    for warning in warnings:
        log.warning(warning)
    sections = [_summary(groups, warnings)]
    for task, members in _by_task(groups):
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
            variants.setdefault(trial.variant, Group(trial.variant or case.name)).runs.append(Columns(curve))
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


def _by_task(groups: Sequence[Group]) -> list[tuple[str, dict[int, Group]]]:
    """Curves of different envs or prompts share no axis."""
    keys = [next(filter(group.config.get, ("env.id", "data.path", "env")), "") for group in groups]
    names = [str(group.config.get(key, group.label)) for group, key in zip(groups, keys, strict=True)]
    digests = [group.digests.get(key) for group, key in zip(groups, keys, strict=True)]
    # A run that has no digest on record joins those that name the same.
    by_name = {name: digest for name, digest in zip(names, digests, strict=True) if digest}
    tasks: dict[str, tuple[str, dict[int, Group]]] = {}
    for index, (name, digest) in enumerate(zip(names, digests, strict=True)):
        tasks.setdefault(digest or by_name.get(name, name), (name, {}))[1][index] = groups[index]
    return list(tasks.values())


def _summary(groups: Sequence[Group], warnings: Sequence[str]) -> Panel:
    rows = [["Name", "Algorithm", "Seeds", "Steps", "Seconds", "Last in training", "Last evaluation"]]
    for group in groups:
        counts = [rounded(median(group.finals(key) or [0])) for key in ("steps", "seconds")]
        scores = [_spread(group.finals(key(group))) for key in (_training_metric, _eval_metric)]
        seeds = ", ".join(map(str, group.seeds))
        rows.append([group.label, str(group.config.get("algorithm")), seeds, *counts, *scores])
    note = "Runs are pooled only when name, config and code agree. Figures are medians, and their range."
    return Panel("Runs", text=[note], warnings=warnings, table=rows)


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
    rows = []
    for key in dict.fromkeys(key for config in configs for key in config):
        holders = [config.get("algorithm") for config in configs if key in config]
        shown = [yaml.dump(config[key], inline=True).strip() if key in config else "" for config in configs]
        compared = [_can_have(config, key, holders) for config in configs]
        if len(set(compress(shown, compared))) > 1:
            rows.append([key, *shown])
    for key in dict.fromkeys(key for group in groups for key in group.digests):
        pairs = {(str(group.config.get(key)), group.digests[key]) for group in groups if key in group.digests}
        if len(pairs) > len(dict(pairs)):  # One name stands for different things.
            rows.append([f"{key} digest", *(group.digests.get(key, "") for group in groups)])
    heading = ["Key", *(group.label for group in groups)]
    return Panel("Config differences", table=[heading, *rows] if rows else [])


def _can_have(config: dict[str, Any], key: str, holders: list[Any]) -> bool:
    """Another algorithm's config lacks some keys, and that alone is no difference."""
    has_another_form = any(own.startswith(f"{key}.") or key.startswith(f"{own}.") for own in config)
    return config.get("algorithm") in holders or has_another_form or ".kwargs." in key


def _samples(group: Group) -> Panel:
    """A few completions from the first, the middle and the last of the rows that have any."""
    logged = group.runs[0].rows_with_samples
    if not logged:
        return Panel("Completions")  # Being empty, it is not shown.
    wanted = {logged[0], logged[(len(logged) - 1) // 2], logged[-1]}
    rows = [row for index, row in enumerate(RunFolder(group.paths[0]).metrics.rows()) if index in wanted]
    table = [["Step", "Prompt", "Completion", "Reward"]]
    for row in rows:
        for sample in row["samples"][:_SAMPLES]:
            prompt, completion = _text(sample.get("prompt")), _text(sample.get("completion"))
            table.append([rounded(row["steps"]), prompt, completion, rounded(sample.get("reward"))])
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
