"""An off-policy evaluation as `corral ope` prints it."""

import textwrap

from corral.cli.common import table
from corral.core.log import rounded
from corral.ope.results import Assessment, Ranking, cells, estimates_table, logged_interval, support_text

_WIDTH = 110


def summary(ranking: Ranking) -> list[str]:
    first = ranking.targets[0]
    truncated = f", {first.cut_off_episodes:,} cut off" if first.cut_off_episodes else ""
    shared = [note for note in first.notes if all(note in result.notes for result in ranking.targets)]
    lines = [
        f"Logs      {first.steps:,} steps: {first.episodes:,} usable episodes{truncated}",
        f"Question  the return up to step {first.horizon:,}, with gamma {first.gamma:g}",
    ]
    if logged := logged_interval(first.to_dict()):
        value, span = cells(logged)
        lines.append(f"Logged    {value}" if logged["low"] is None else f"Logged    {value} (95%: {span})")
    lines += [_wrapped("Note", note) for note in shared]
    assumed = [text for text in first.assumptions if all(text in own.assumptions for own in ranking.targets)]
    lines += [_wrapped("Assumes", text) for text in assumed]
    for result in ranking.targets:
        lines += ["", f"Target    {result.target}, {result.target_mode}", *_section(result, shared + assumed)]
    if len(ranking.targets) > 1:
        rows = [["", f"Ranked by {ranking.ranked_by or 'each basis'}", "Value", "95% interval", "Verdict"]]
        for place, result in enumerate(ranking.targets, start=1):
            estimate = result.to_dict()["estimates"].get(ranking.ranked_by or result.basis or "")
            rows.append([str(place), result.target, *cells(estimate), result.verdict])
        lines += ["", *table(rows)]
    return lines


def _section(result: Assessment, said: list[str]) -> list[str]:
    lines = [_wrapped("Note", note) for note in result.notes if note not in said]
    lines += [_wrapped("Assumes", text) for text in result.assumptions if text not in said]
    if result.support is not None:
        lines.append(f"Support   {support_text(result.support)}")
    if result.ess is not None:
        ess, mean = rounded(result.ess), rounded(result.mean_weight)
        lines.append(f"Weights   effective sample size {ess}, mean {mean}")
    for number, curve in enumerate(result.fqe, start=1):
        losses = curve["losses"]
        state = "converged" if curve["converged"] else "still moving"
        fall = f"held-out loss {rounded(losses[0])} to {rounded(losses[-1])}"
        lines.append(f"FQE {number}     {state} after {len(losses)} rounds, {fall}")
    if result.estimates:
        lines += ["", *table(estimates_table(result.to_dict()["estimates"])), ""]
    for reason in dict.fromkeys(result.unavailable.values()):
        names = ", ".join(name for name, given in result.unavailable.items() if given == reason)
        lines.append(_wrapped("Not run", f"{names}: {reason}"))
    lines += [_wrapped("Warning", warning) for warning in result.warnings]
    return [*lines, _wrapped("Verdict", f"{result.verdict}. {result.explanation}")]


def _wrapped(label: str, text: str) -> str:
    return textwrap.fill(f"{label:10}{text}", _WIDTH, subsequent_indent=" " * 10, break_on_hyphens=False)
