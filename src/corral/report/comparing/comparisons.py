"""The section that says whether one group of seeds beats another."""

from collections.abc import Sequence
from itertools import combinations
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from corral.core.log import rounded
from corral.report.comparing import settings
from corral.report.comparing.verdicts import MIN_SEEDS, judge
from corral.report.curves import Columns, Group
from corral.report.panels import Panel, listed, span

_STEP_TOLERANCE = 1.05
"""Batches of different sizes pass a limit by different amounts, so steps within this ratio count as one."""
_GROUPS_IN_FULL = 5
"""With more, the table keeps to the pairs of the group with the highest score."""


class _Side(NamedTuple):
    label: str
    metric: str
    evaluations: list[ndarray]
    """For each distinct seed, rows of steps and score."""
    settings: settings.Settings
    is_finished: bool


class _Pair(NamedTuple):
    first: _Side
    second: _Side
    points: ndarray
    """The steps and score of one evaluation for each seed, the first side's first."""


def of_groups(task: str, groups: Sequence[Group]) -> list[Panel]:
    """For groups that trained on one env or file of prompts. It is empty if there is nothing to compare."""
    title = f"Comparison: {task}"
    if len(groups) < 2 or not any(len(line) for group in groups for line in group.evaluations()):
        return []
    sides, warnings = _sides(groups)
    pairs: list[_Pair] = []
    comparisons, text = 0, []
    sets = _comparable_sets(sides)
    for members in sets:
        if members is not sets[0]:
            warnings.append(_unlike(sets[0], members))
        shown = list(combinations(members, 2))
        # Pairs that go unshown count too, because the scores decide which are shown.
        comparisons += len(shown)
        if len(members) > _GROUPS_IN_FULL:
            leader = max(members, key=lambda side: fmean(line[-1, 1] for line in side.evaluations))
            text.append(f"Of {len(shown):,} pairs, only those of {leader.label}, the highest, are shown.")
            shown = [(leader, side) for side in members if side is not leader]
        for first, second in shown:
            if (points := _at_shared_step([*first.evaluations, *second.evaluations])) is not None:
                pairs.append(_Pair(first, second, points))
            else:
                warnings.append(
                    f"{first.label} and {second.label} are not compared: there is no step at which all their "
                    "runs were evaluated. Give them the same stop.steps or eval.every_steps."
                )
    if not pairs:
        return [Panel(title, warnings=warnings)]
    method = "Means are over seeds, of the last evaluation, and the difference has Welch's 95% interval."
    if comparisons > 1:
        method += f" The intervals are widened so that all {comparisons:,} hold together 95% of the time."
    if any("data.path" in group.config for group in groups):
        text.append(
            "The intervals cover the luck of the seeds, but not that of a fixed set of held-out prompts."
        )
    keys = [key for group in groups for key in group.runs[0].numeric_keys()]
    if any(key.startswith("episode_return_") for key in keys) and "eval_win" not in keys:
        warnings.append(
            "Each run's agents played among themselves. Where they compete, a higher score may only mean "
            "weaker opponents."
        )
    heading = [
        "A",
        "B",
        "Metric",
        "At step",
        "Mean of A",
        "Mean of B",
        "A minus B",
        "Verdict on A",
        "In words",
    ]
    table = [heading, *(_row(pair, comparisons) for pair in pairs)]
    return [Panel(title, text=[method, *text], warnings=warnings, table=table)]


def _sides(groups: Sequence[Group]) -> tuple[list[_Side], list[str]]:
    """The groups whose scores can be compared, and why the others cannot."""
    sides: list[_Side] = []
    refused: dict[str, list[str]] = {}
    for group in groups:
        # Two runs of one seed are not independent. The one that got further stands for both.
        runs = sorted(zip(group.seeds, group.evaluations(), strict=False), key=lambda run: len(run[1]))
        evaluations = list({str(seed): line for seed, line in runs}.values())
        if obstacle := _obstacle(group, evaluations):
            refused.setdefault(obstacle, []).append(group.label)
        else:
            metric = str(group.config.get("eval.metric"))
            is_finished = all(_is_finished(group, run) for run in group.runs)
            sides.append(_Side(group.label, metric, evaluations, settings.of_group(group), is_finished))
    return sides, [f"No verdict on {listed(labels)}: {reason}" for reason, labels in refused.items()]


def _obstacle(group: Group, evaluations: Sequence[ndarray]) -> str | None:
    if len(evaluations) < 2:
        return f"one seed cannot show how much is luck. Train {MIN_SEEDS} or more, with --seeds."
    if not all(map(len, evaluations)):
        return "a run has no evaluation, and the rest alone could mislead. Resume it, or set eval.episodes."
    if group.config.get("eval.logs.path"):
        return (
            "the scores are estimates from logs, whose error all seeds share. Compare them with corral ope."
        )
    goal, limit = group.config.get("stop.reward"), group.config.get("stop.steps")
    for steps, score in (line[-1] for line in evaluations):
        is_complete = isinstance(limit, int) and steps >= limit
        if isinstance(goal, int | float) and score >= goal and not is_complete:
            return (
                "a run stopped at stop.reward, so its last score was picked for being high. "
                "Resume with stop.reward=null to compare scores."
            )
    return None


def _is_finished(group: Group, run: Columns) -> bool:
    for key in ("steps", "seconds"):
        limit = group.config.get(f"stop.{key}")
        if isinstance(limit, int | float) and (run.points("steps", key)[:, 1] >= limit).any():
            return True
    return False


def _comparable_sets(sides: Sequence[_Side]) -> list[list[_Side]]:
    sets: list[list[_Side]] = []
    for side in sides:
        for members in sets:
            if not any(settings.differences(side.settings, member.settings) for member in members):
                members.append(side)
                break
        else:
            sets.append([side])
    return sets


def _unlike(first: Sequence[_Side], second: Sequence[_Side]) -> str:
    keys = [key for side in first for key in settings.differences(second[0].settings, side.settings)]
    names = [listed([side.label for side in members]) for members in (first, second)]
    return (
        f"No verdict on {names[1]} against {names[0]}: "
        f"their evaluations differ in {listed(list(dict.fromkeys(keys)))}. Train both with the same."
    )


def _at_shared_step(evaluations: Sequence[ndarray]) -> ndarray | None:
    """Each run's last evaluation, or if those lie apart, its own at the latest step that all share."""
    last = np.array([line[-1] for line in evaluations])
    shortest = evaluations[int(last[:, 0].argmin())]
    if _lie_together(last):
        return last
    for steps in shortest[::-1, 0]:
        points = np.array([line[np.abs(line[:, 0] - steps).argmin()] for line in evaluations])
        if _lie_together(points):
            return points
    return None


def _lie_together(points: ndarray) -> bool:
    """Step 0 does not count: nothing was learned by then."""
    return bool(0 < points[:, 0].max() <= _STEP_TOLERANCE * points[:, 0].min())


def _row(pair: _Pair, comparisons: int) -> list[str]:
    first, second, points = pair
    scores = [part.tolist() for part in np.split(points[:, 1], [len(first.evaluations)])]
    judgement = judge(scores[0], scores[1], comparisons)
    claim = {
        "better": f"{first.label} beats {second.label}",
        "worse": f"{second.label} beats {first.label}",
        "cannot tell": "Neither is shown to be better",
    }[judgement.verdict]
    ends = [line[-1, 0] for line in (*first.evaluations, *second.evaluations)]
    if np.array_equal(ends, points[:, 0]):
        words = f"{claim}."
    else:
        words = (
            f"{claim} at this step, the latest at which all runs were evaluated. "
            f"Some went on, to {max(ends):,.0f}, and may end otherwise."
        )
    if not (first.is_finished and second.is_finished):
        words += " Some runs have not reached their stop rule."
    means = [f"{rounded(fmean(own))}\n{len(own)} seeds" for own in scores]
    figures = [first.metric, span(points[:, 0].tolist()), *means, judgement.difference_text()]
    return [first.label, second.label, *figures, judgement.verdict, f"{words} {judgement.remark}".strip()]
