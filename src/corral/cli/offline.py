"""The verbs that write logs, and judge policies from them."""

import json as json_format
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

from corral.cli.plumbing import keys, stdout_to_stderr, table
from corral.core.errors import InputError, require_extra
from corral.core.log import figure

if TYPE_CHECKING:
    from corral.ope.intervals import Interval
    from corral.ope.results import Assessment, Ranking

_WIDTH = 110


def record(
    run: Path,
    /,
    *overrides: str,
    episodes: int,
    out: Path,
    mode: str = "stochastic",
    checkpoint: str = "best",
) -> None:
    """Play a run's policy, and log each step with its action's probability.

    Args:
        run: The run's folder.
        overrides: Config keys to change for these episodes, as in seed=1.
        episodes: How many to play.
        out: The new Parquet file.
        mode: stochastic, or epsilon:E for the likeliest action with a chance E of a uniform one.
        checkpoint: best, latest, or a checkpoint's folder.
    """
    require_extra("ope", "record")
    from corral.ope import recording

    changes = keys(overrides, reserved=["episodes", "mode", "checkpoint"])
    with stdout_to_stderr():
        path = recording.record(run, out, episodes=episodes, mode=mode, checkpoint=checkpoint, **changes)
    print(path)


def ope(
    *logs: str,
    policy: tuple[str, ...] = (),
    target_column: tuple[str, ...] = (),
    target_mode: str | None = None,
    gamma: float = 0.99,
    horizon: int | None = None,
    column: tuple[str, ...] = (),
    estimators: str | None = None,
    assume_ended: bool = False,
    checkpoint: str = "best",
    policy_batch: str | None = None,
    seed: int = 0,
    json: bool = False,
) -> None:
    """Estimate from logs whether a policy is better than the one that wrote them.

    Args:
        logs: Files, folders or patterns of Parquet, CSV or JSON Lines.
        policy: A run, uniform, uniform:N or file.py:function. Repeat it to rank several.
        target_column: A column with the target's probability of each logged action.
        target_mode: greedy, stochastic or epsilon:E. By default a run is greedy, and a function stochastic.
        gamma: The discount of each later step's reward.
        horizon: How many steps of an episode count. By default the longest episode's.
        column: Which column plays a role, as in reward=click or obs=age,country. Repeat it for each.
        estimators: Only these, as in is,wis. By default is, pdis, wis, wpdis, dm, dr and wdr.
        assume_ended: Take episodes that were cut off as ended.
        checkpoint: best, latest, or a checkpoint's folder.
        policy_batch: Whose steps to read from RLlib's multi-agent batches.
        seed: Seeds FQE.
        json: Print one JSON object.
    """
    require_extra("ope", "ope")
    from corral.ope.assessor import ESTIMATORS
    from corral.ope.questions import rank

    if not logs:
        raise InputError("Give the logs: corral ope LOGS --policy RUN.")
    columns: dict[str, list[str]] = {}
    for role, equals, name in (word.partition("=") for word in column):
        if not equals:
            raise InputError(f"--column takes ROLE=NAME, as in reward=click, not '{role}'.")
        columns.setdefault(role, []).append(name)
    with stdout_to_stderr():
        ranking = rank(
            logs,
            policy,
            target_columns=target_column,
            gamma=gamma,
            horizon=horizon,
            columns=columns,
            target_mode=target_mode,
            estimators=ESTIMATORS if estimators is None else estimators.lower().replace(",", " ").split(),
            assume_ended=assume_ended,
            checkpoint=checkpoint,
            policy_batch=policy_batch,
            seed=seed,
        )
    if json:
        print(json_format.dumps((ranking if len(ranking.targets) > 1 else ranking.targets[0]).to_dict()))
    else:
        print("\n".join(_report(ranking)))


def _report(ranking: "Ranking") -> list[str]:
    first = ranking.targets[0]
    cut_off = f", {first.cut_off_episodes:,} cut off" * bool(first.cut_off_episodes)
    shared = [note for note in first.notes if all(note in own.notes for own in ranking.targets)]
    lines = [
        f"Logs      {first.steps:,} steps: {first.episodes:,} usable episodes{cut_off}",
        f"Question  the return up to step {first.horizon:,}, with gamma {first.gamma:g}",
    ]
    if first.behavior_value is not None:
        lines.append(
            f"Logged    {figure(first.behavior_value)}"
            + _span(first.behavior_low, first.behavior_high, " (95%: {})")
        )
    lines += [_wrapped("Note", note) for note in shared]
    for own in ranking.targets:
        lines += ["", f"Target    {own.target}, {own.target_mode}", *_section(own, shared)]
    if len(ranking.targets) > 1:
        rows = [["", f"Ranked by {ranking.ranked_by or 'each basis'}", "Value", "95% interval", "Verdict"]]
        for place, own in enumerate(ranking.targets, start=1):
            estimate = own.estimates.get(ranking.ranked_by or own.basis or "")
            rows.append([str(place), own.target, *_cells(estimate), own.verdict])
        lines += ["", *table(rows)]
    return lines


def _section(result: "Assessment", said: list[str]) -> list[str]:
    lines = [_wrapped("Note", note) for note in result.notes if note not in said]
    if result.ess is not None:
        lines.append(
            f"Weights   effective sample size {figure(result.ess)}, mean {figure(result.mean_weight)}"
        )
    for number, curve in enumerate(result.fqe, start=1):
        losses, state = curve["losses"], "converged" if curve["converged"] else "still moving"
        fall = f"held-out loss {figure(losses[0])} to {figure(losses[-1])}"
        lines.append(f"FQE {number}     {state} after {len(losses)} rounds, {fall}")
    if result.estimates:
        rows = [[name, *_cells(own), *_cells(own.difference)] for name, own in result.estimates.items()]
        lines += [
            "",
            *table([["Estimator", "Value", "95% interval", "Difference", "95% interval"], *rows]),
            "",
        ]
    for reason in dict.fromkeys(result.unavailable.values()):
        names = ", ".join(name for name, own in result.unavailable.items() if own == reason)
        lines.append(_wrapped("Not run", f"{names}: {reason}"))
    lines += [_wrapped("Warning", warning) for warning in result.warnings]
    return [*lines, _wrapped("Verdict", f"{result.verdict}. {result.explanation}")]


def _cells(interval: "Interval | None") -> list[str]:
    return (
        [figure(interval.value), _span(interval.low, interval.high, "{}") or "-"] if interval else ["-", "-"]
    )


def _span(low: float | None, high: float | None, form: str) -> str:
    return "" if low is None else form.format(f"{figure(low)} to {figure(high)}")


def _wrapped(label: str, text: str) -> str:
    return textwrap.fill(f"{label:10}{text}", _WIDTH, subsequent_indent=" " * 10, break_on_hyphens=False)
