"""An off-policy evaluation as `corral ope` prints it."""

import textwrap

from corral.cli.plumbing import table
from corral.core.log import figure
from corral.ope.results import Assessment, Ranking, cells, estimates_table, logged_interval

_WIDTH = 110


def summary(ranking: Ranking) -> list[str]:
    first = ranking.targets[0]
    cut_off = f", {first.cut_off_episodes:,} cut off" * bool(first.cut_off_episodes)
    shared = [note for note in first.notes if all(note in own.notes for own in ranking.targets)]
    lines = [
        f"Logs      {first.steps:,} steps: {first.episodes:,} usable episodes{cut_off}",
        f"Question  the return up to step {first.horizon:,}, with gamma {first.gamma:g}",
    ]
    if logged := logged_interval(first.to_dict()):
        value, span = cells(logged)
        lines.append(f"Logged    {value}" + f" (95%: {span})" * (logged["low"] is not None))
    lines += [_wrapped("Note", note) for note in shared]
    for own in ranking.targets:
        lines += ["", f"Target    {own.target}, {own.target_mode}", *_section(own, shared)]
    if len(ranking.targets) > 1:
        rows = [["", f"Ranked by {ranking.ranked_by or 'each basis'}", "Value", "95% interval", "Verdict"]]
        for place, own in enumerate(ranking.targets, start=1):
            estimate = own.to_dict()["estimates"].get(ranking.ranked_by or own.basis or "")
            rows.append([str(place), own.target, *cells(estimate), own.verdict])
        lines += ["", *table(rows)]
    return lines


def _section(result: Assessment, said: list[str]) -> list[str]:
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
        lines += ["", *table(estimates_table(result.to_dict()["estimates"])), ""]
    for reason in dict.fromkeys(result.unavailable.values()):
        names = ", ".join(name for name, own in result.unavailable.items() if own == reason)
        lines.append(_wrapped("Not run", f"{names}: {reason}"))
    lines += [_wrapped("Warning", warning) for warning in result.warnings]
    return [*lines, _wrapped("Verdict", f"{result.verdict}. {result.explanation}")]


def _wrapped(label: str, text: str) -> str:
    return textwrap.fill(f"{label:10}{text}", _WIDTH, subsequent_indent=" " * 10, break_on_hyphens=False)
