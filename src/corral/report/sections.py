"""The sections for runs."""

import json
from collections.abc import Sequence
from itertools import compress
from statistics import median
from typing import Any

from corral.core import yaml
from corral.core.log import log, rounded
from corral.report import charts, metrics
from corral.report.comparing import comparisons
from corral.report.curves import Group
from corral.report.panels import Panel, charted, plot, span
from corral.runtime.storage.run import RunFolder

_SAMPLES = 4


def of_runs(groups: Sequence[Group], warnings: Sequence[str]) -> list[Panel]:
    for warning in warnings:
        log.warning(warning)
    tasks = [(task.rpartition("/")[2], members) for task, members in _by_task(groups)]
    sections = [_summary(groups, warnings, has_one_task=len(tasks) == 1)]
    for (task, members), further in zip(tasks, metrics.of_tasks(tasks), strict=True):
        plots = [plot(members, x, y) for y in metrics.learning_keys(members) for x in ("steps", "seconds")]
        note = "A line is the median over seeds, and its band runs from the lowest to the highest."
        sections += comparisons.of_groups(task, list(members.values()))
        if any(plots):
            sections.append(charted(f"Learning: {task}", members, plots, note))
        sections += further
    rest = [_time(groups), _kl(groups), _differences(groups), *map(_samples, groups)]
    return sections + [section for section in rest if section.charts or section.table]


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


def _summary(groups: Sequence[Group], warnings: Sequence[str], *, has_one_task: bool) -> Panel:
    heading = ["Name", "Algorithm", "Seeds", "Steps", "Seconds", "Last in training"]
    rows = [[*heading, "Metric", "Last evaluation", "Best checkpoint"]]
    for group in groups:
        seeds = f"seed {group.seeds[0]}" if len(group.seeds) == 1 else ", ".join(map(str, group.seeds))
        counts = [rounded(median(group.finals(key) or [0])) for key in ("steps", "seconds")]
        training = _spread(group.finals(group.training_key))
        row = [group.label, str(group.config.get("algorithm")), seeds, *counts, training]
        rows.append([*row, *_evaluation_cells(group)])
    text = ["Runs are pooled only when name, config and code agree. Figures are medians, and their range."]
    if any(group.evaluation_key not in ("eval_return", "eval_reward") for group in groups):
        text.append("The last figure in training is not of the metric, but of the return, reward or loss.")
    if not has_one_task:
        text.append("Runs of different envs, prompts or logs are drawn apart, and are not compared.")
    if any(history.best for group in groups for history in group.histories):
        text.append(
            "The best checkpoint was chosen on the same episodes that gave its score, so that score is "
            "optimistic. For a score on fresh episodes, run corral eval, or without an env corral ope."
        )
    return Panel("Runs", text=text, warnings=warnings, table=rows)


def _evaluation_cells(group: Group) -> list[str]:
    """The metric, its last score and that of the best checkpoint."""
    last = [float(scores[-1, 1]) for scores in group.evaluations() if len(scores)]
    best = [history.best for history in group.histories if history.best]
    cells = [_spread(last), _spread([score for _, score in best])]
    if best:
        cells[1] += f"\nat step {span([steps for steps, _ in best])}"
    for place, count in enumerate([len(last), len(best)]):
        if 0 < count < len(group.runs):
            cells[place] += f"\nin {count} of {len(group.runs)} runs"
    return [str(group.config.get("eval.metric")) if last or best else "", *cells]


def _kl(groups: Sequence[Group]) -> Panel:
    members = {index: group for index, group in enumerate(groups) if group.finals("kl")}
    targets = [group.config.get("target_kl") for group in groups]
    limits = {index: target for index, target in enumerate(targets) if isinstance(target, float)}
    plots = []
    for key in ("kl", "early_stop", "reference_kl", "kl_loss"):
        # With one update a batch, the KL to the policy that sampled is always 0, and is left out.
        is_shown = bool(limits) if key == "early_stop" else any(group.total(key) for group in groups)
        if is_shown:
            plots.append(plot(members, "steps", key, limits if key == "kl" else None))
    note = "A dashed line is target_kl. early_stop is 1 for a batch whose updates the KL ended."
    return charted("KL and early stops", members, plots, note if limits else "")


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
    table = [["Step", "Prompt", "Completion", "Reward", "Advantage"]]
    for row in rows:
        for sample in row["samples"][:_SAMPLES]:
            prompt, completion = _text(sample.get("prompt")), _text(sample.get("completion"))
            advantage = sample.get("advantage")  # In an older run, a reward may have logged text as this.
            shown = rounded(advantage if isinstance(advantage, float) else None)
            table.append([rounded(row["steps"]), prompt, completion, _rewards(sample), shown])
    return Panel(f"Completions: {group.label}", table=table)


def _spread(values: Sequence[float]) -> str:
    extremes = f"\n({rounded(min(values))} to {rounded(max(values))})" if len(values) > 1 else ""
    return rounded(median(values)) + extremes if values else ""


def _rewards(sample: dict[str, Any]) -> str:
    """The total and, if there are several, each."""
    scores = sample.get("rewards")
    each = scores.items() if isinstance(scores, dict) and len(scores) > 1 else ()
    return "\n".join([rounded(sample.get("reward")), *(f"{name}: {rounded(score)}" for name, score in each)])


def _text(content: Any) -> str:
    if not isinstance(content, list):
        return str(content)
    lines = []
    for message in content:
        calls = message.get("tool_calls")
        functions = [call.get("function", call) for call in calls] if isinstance(calls, list) else []
        if message.get("content") or not functions:
            lines.append(f"{message.get('role')}: {message.get('content')}")
        for function in functions:
            arguments = json.dumps(function.get("arguments"), ensure_ascii=False)
            lines.append(
                f"{message.get('role')} calls {function.get('name') or 'in no valid form'}: {arguments}"
            )
    return "\n".join(lines)
