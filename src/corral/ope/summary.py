"""A result in words and tables, from its stored form. The command and the report share them."""

import textwrap
from collections.abc import Collection, Iterator
from typing import Any

from corral.core.log import rounded, table

Stored = dict[str, Any]

_WIDTH = 110
_FAMILIES = (
    (("is", "pdis", "wis", "wpdis", "iips", "rips"), "the logged rewards, weighted by importance sampling"),
    (("dm",), "a model of the rewards, fitted by FQE"),
    (("dr", "wdr"), "that model, corrected by those weights"),
)


def summary(ranking: Stored) -> list[str]:
    targets = ranking["targets"]
    first, lines = targets[0], [_wrapped("", text) for text in answers(ranking)]
    truncated = f", {first['cut_off_episodes']:,} cut off" if first["cut_off_episodes"] else ""
    lines += [
        "",
        f"Logs      {first['steps']:,} steps: {first['episodes']:,} usable episodes{truncated}",
        f"Question  {question_text(first)}",
    ]
    if logged := logged_interval(first):
        value, span = cells(logged)
        lines.append(f"Logged    {value}" if logged["low"] is None else f"Logged    {value} (95%: {span})")
    notes, assumed = (
        [text for text in first[key] if all(text in own[key] for own in targets)]
        for key in ("notes", "assumptions")
    )
    lines += [_wrapped("Note", note) for note in notes] + [_wrapped("Assumes", text) for text in assumed]
    if propensities := first["propensities"]:
        lines += [_wrapped("Model", model_text(propensities)), "", *table(calibration_table(propensities))]
    for result in targets:
        lines += ["", f"Target    {result['target']}, {result['target_mode']}"]
        lines += _section(result, notes + assumed)
    if len(targets) > 1:
        rows = [["", f"Ranked by {ranking['ranked_by'] or 'each basis'}", "Value", "95% interval", "Verdict"]]
        for place, result in enumerate(targets, start=1):
            estimate = result["estimates"].get(ranking["ranked_by"] or result["basis"])
            rows.append([str(place), result["target"], *cells(estimate), result["verdict"]])
        lines += ["", *table(rows)]
        if any(pair["basis"] != ranking["ranked_by"] for pair in ranking["differences"]):
            lines.append(
                _wrapped("Note", "The pairs below use another estimator, so they differ from these values.")
            )
    if ranking["differences"]:
        lines += ["", *table(differences_table(ranking["differences"]))]
    if legend := legend_text({name for result in targets for name in result["estimates"]}):
        lines += ["", _wrapped("Names", legend)]
    return lines


def question_text(result: Stored) -> str:
    if result["horizon"] == 1:
        return "the mean reward of one step"
    return f"the return up to step {result['horizon']:,}, with gamma {result['gamma']:g}"


def legend_text(estimators: Collection[str]) -> str:
    families = ((", ".join(name for name in names if name in estimators), text) for names, text in _FAMILIES)
    return " ".join(f"{names}: {text}." for names, text in families if names)


def answers(ranking: Stored) -> Iterator[str]:
    """Each target's verdict, and then how the first two compare."""
    yield from (result["answer"] for result in ranking["targets"])
    leaders = [result["target"] for result in ranking["targets"][:2]]
    for pair in ranking["differences"][:1]:
        if [pair["first"], pair["second"]] != leaders:
            return
        if pair["verdict"] == "cannot tell":
            yield f"The logs cannot tell which of {pair['first']} and {pair['second']} is better."
        else:
            span = f"{pair['low']:+.3g} to {pair['high']:+.3g}"
            claim = f"{pair['first']} is {pair['verdict']} than {pair['second']}."
            yield f"{claim} The difference lies within {span}."


def _section(result: Stored, said: list[str]) -> list[str]:
    lines = [_wrapped("Note", note) for note in result["notes"] if note not in said]
    lines += [_wrapped("Assumes", text) for text in result["assumptions"] if text not in said]
    if result["support"] is not None:
        lines.append(f"Support   {support_text(result['support'])}")
    if overlap := overlap_text(result["propensities"]):
        lines.append(_wrapped("Overlap", overlap))
    if result["ess"] is not None:
        ess, mean = rounded(result["ess"]), rounded(result["mean_weight"])
        lines.append(f"Weights   effective sample size {ess}, mean {mean}")
    for number, curve in enumerate(result["fqe"], start=1):
        losses = curve["losses"]
        state = "converged" if curve["converged"] else "still moving"
        fall = f"held-out loss {rounded(losses[0])} to {rounded(losses[-1])}"
        lines.append(f"FQE {number}     {state} after {len(losses)} rounds, {fall}")
    if result["estimates"]:
        lines += ["", *table(estimates_table(result["estimates"])), ""]
    for reason in dict.fromkeys(result["unavailable"].values()):
        names = ", ".join(name for name, given in result["unavailable"].items() if given == reason)
        lines.append(_wrapped("Not run", f"{names}: {reason}"))
    lines += [_wrapped("Warning", warning) for warning in result["warnings"]]
    return [*lines, _wrapped("Verdict", f"{result['verdict']}. {result['explanation']}")]


def _wrapped(label: str, text: str) -> str:
    indent = 10 if label else 0
    return textwrap.fill(
        label.ljust(indent) + text,
        _WIDTH,
        subsequent_indent=" " * (indent or 2),
        break_on_hyphens=False,
        break_long_words=False,
    )


def estimates_table(estimates: Stored) -> list[list[str]]:
    rows = [[name, *cells(entry), *cells(entry["difference"])] for name, entry in estimates.items()]
    return [["Estimator", "Value", "95% interval", "Difference", "95% interval"], *rows]


def differences_table(differences: list[Stored]) -> list[list[str]]:
    level = "95% interval" if len(differences) == 1 else "95% for all pairs"
    rows = [[own["first"], own["second"], own["basis"], *cells(own), own["verdict"]] for own in differences]
    return [["Target", "Against", "By", "Difference", level, "Verdict"], *rows]


def calibration_table(propensities: Stored) -> list[list[str]]:
    bins = propensities["calibration"]
    rows = [[f"{own['predicted']:.3g}", f"{own['observed']:.3g}", f"{own['count']:,}"] for own in bins]
    return [["Estimated propensity", "How often taken", "Pairs of row and action"], *rows]


def model_text(propensities: Stored) -> str:
    model = f"{propensities['model']}, whose calibration error is {propensities['calibration_error']:.2g}"
    if propensities["are_estimated"]:
        return f"The propensities are estimated, by {model}. The lowest is {propensities['lowest']:.2g}."
    fit = "agree with" if propensities["logged_agree"] else "differ from"
    return f"The logged propensities are used. They {fit} estimates by {model}."


def overlap_text(propensities: Stored | None) -> str | None:
    if not propensities or (overlap := propensities["overlap"]) is None:
        return None
    share = "100%" if overlap == 1 else f"{min(overlap, 0.999):.1%}"
    return (
        f"{share} of the target's actions have an estimated propensity of {propensities['rare']:.2g} or more"
    )


def support_text(support: float) -> str:
    """A share short of all is never rounded up to it."""
    if support == 1:
        return "100% of the target's actions: no gap was found"
    return f"{min(support, 0.999):.1%} of the target's actions"


def cells(interval: Stored | None) -> list[str]:
    if interval is None:
        return ["-", "-"]
    low, high = interval["low"], interval["high"]
    return [rounded(interval["value"]), "-" if low is None else f"{rounded(low)} to {rounded(high)}"]


def logged_interval(result: Stored) -> Stored | None:
    interval = {key: result[f"behavior_{key}"] for key in ("value", "low", "high")}
    return None if interval["value"] is None else interval
