"""From estimates and the doubts about them to a verdict, what it assumes, and a ranking."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from itertools import combinations
from typing import NamedTuple

from corral.core.log import rounded
from corral.ope import diagnostics
from corral.ope.intervals import Interval, Statistic
from corral.ope.propensities.sensitivity import MAX_STRENGTH
from corral.ope.results import Assessment, Difference, Estimate, Ranking

PREFERRED = ("wdr", "wpdis", "dr", "wis", "pdis", "is", "dm", "rips", "iips")
UNSURE = "cannot tell"
_ROUNDING = 1e-6
_FRAGILE = 2
_NO_CONFOUNDER = "There is no hidden confounder: obs holds all that swayed both the action and its rewards."
_OF_SLATES = {
    "iips": "iips: a position's reward depends on its own item alone. The probabilities, logged and the "
    "target's, are those of that item standing there, whatever the others are.",
    "rips": "rips: a position's reward depends on its own item and those above, and on none below. The "
    "probabilities, logged and the target's, are those of the item given the ones above.",
}


@dataclass
class Doubts:
    """Warnings, by what they put in doubt."""

    logs: list[str] = field(default_factory=list)
    """Every estimator, since the logs may be misread."""
    sample: list[str] = field(default_factory=list)
    """Every estimator, since the logs show too little."""
    weights: list[str] = field(default_factory=list)
    """Every estimator but dm."""
    model: list[str] = field(default_factory=list)
    """Only dm, since weights correct dr and wdr for any model."""
    misfits: list[str] = field(default_factory=list)
    """Only dm, which they show to be wrong."""
    questions: list[str] = field(default_factory=list)
    """What only the user can settle. The verdict stands if the input is what they said it is."""

    def add_disagreements(self, estimates: Mapping[str, Estimate]) -> None:
        weighted = {name: estimate for name, estimate in estimates.items() if name != "dm"}
        if among_weighted := diagnostics.disagreement(weighted):
            self.weights.append(among_weighted)
        elif with_model := diagnostics.disagreement(estimates):
            if self.about("wdr"):
                self.model.append(with_model)
            else:
                cause = "FQE's model is too coarse, or the logged policy saw something that obs lacks."
                self.misfits.append(f"{with_model} {cause}")

    def about(self, estimator: str) -> list[str]:
        return self.logs + self.sample + (self.model + self.misfits if estimator == "dm" else self.weights)

    def warnings(self) -> list[str]:
        misfits = [f"dm is set aside as unreliable. {reason}" for reason in self.misfits[:1]]
        return [*self.logs, *self.weights, *self.sample, *self.model, *misfits, *self.questions]


def verdict(
    basis: str | None, differences: Mapping[str, Interval | None], doubts: Doubts, candidates: int
) -> tuple[str, str]:
    """The verdict and its explanation. The intervals of `differences` are widened for the `candidates`."""
    if basis is None:
        return UNSURE, "No estimator can run on these logs."
    difference = differences[basis]
    if not difference or difference.low is None or difference.high is None:
        return UNSURE, "An interval needs at least two usable episodes, of different clusters."
    level = "95%" if candidates == 1 else f"95% for all {candidates} candidates at once"
    span = f"{level}: {difference.low:+.4g} to {difference.high:+.4g}"
    summary = f"{basis} puts the difference from the logged policy at {difference.value:+.4g} ({span})"
    if doubts.about(basis):
        leaning = None if doubts.about("dm") else _direction(differences.get("dm"))
        hint = f" FQE alone, which nothing here confirms, says {leaning}." if leaning else ""
        return UNSURE, f"{summary}, but the warnings say not to trust that.{hint}"
    if not (direction := _direction(difference)):
        return UNSURE, f"{summary}, which could be either way."
    if basis == "dm":
        return direction, f"{summary}. That rests on FQE's model alone, and assumes no hidden confounder."
    return direction, f"{summary}."


def answer(result: Assessment, difference: Interval | None, doubts: Doubts) -> str:
    """The verdict, for a reader who stops there."""
    if not (result.basis and difference and difference.low is not None):
        reason = next(iter(result.unavailable.values())) if not result.basis else "they are too few."
        return f"The logs cannot judge {result.target}: {reason}"
    question = f"The logs cannot tell whether {result.target} is better than the logged policy"
    if reasons := doubts.about(result.basis):
        return f"{question}. {reasons[0]}"
    span = f"{difference.low:+.3g} to {difference.high:+.3g}"
    if result.verdict == UNSURE:
        return f"{question}: the difference could be anything from {span}."
    value, logged = rounded(result.estimates[result.basis].value), rounded(result.behavior_value)
    text = (
        f"{result.target} is {result.verdict} than the logged policy. It earns about {value} in place of "
        f"{logged}, and the difference lies within {span}."
    )
    if result.basis == "dm":
        text += " That rests on a model of the rewards alone."
    elif result.propensities and (factor := result.propensities.confounder):
        least = f"{'over' if factor == MAX_STRENGTH else 'at least'} {factor:.3g}"
        text += (
            " The propensities are estimated: to overturn this, a cause that obs lacks would have to "
            f"change the odds of an action by a factor of {least}."
        )
        if factor < _FRAGILE:
            text += " That is not much."
    return " ".join([text, *doubts.questions])


def assumptions(
    basis: str | None, ran: Iterable[str], column: str | None, has_clusters: bool, are_estimated: bool
) -> list[str]:
    """What a verdict rests on, and the logs cannot prove. `column` is the target's, if it is one."""
    if basis is None:
        return []
    if basis == "dm":
        own = [
            _NO_CONFOUNDER,
            "FQE's model is right about the target's actions, and obs holds all that matters for the future.",
        ]
    elif are_estimated:
        own = [_NO_CONFOUNDER, "The estimated propensities are close to the real ones."]
    else:
        own = ["The logged probabilities are those with which the actions were really drawn."]
    own += [_OF_SLATES[name] for name in ran if name in _OF_SLATES]
    if column:
        own.append(f"'{column}' is the target's probability of the logged action.")
    units = "Clusters" if has_clusters else "Episodes"
    return [
        *own,
        "The logged policy could take every action that the target takes. A rare gap can go unnoticed.",
        "All that obs holds, and all that the target reads, was known before the action.",
        f"{units} are independent, and the target will meet ones like them.",
        "The target was not trained or picked on these logs, except among the candidates of this call.",
    ]


class Judged(NamedTuple):
    result: Assessment
    doubts: Doubts
    statistics: Mapping[str, Statistic]


def ranked(judged: Sequence[Judged], clusters: int) -> Ranking:
    """Sort by the preferred estimator that all have, or by dm if only the weights are shown to be poor."""
    are_poor, is_misfit = (
        any(getattr(own.doubts, kind) for own in judged) for kind in ("weights", "misfits")
    )
    shared = _shared(judged, ("dm", *PREFERRED) if are_poor and not is_misfit else PREFERRED)

    def value(own: Judged) -> float:
        name = shared or own.result.basis
        return own.statistics[name].value if name else -float("inf")

    best_first, differences = sorted(judged, key=value, reverse=True), []
    pairs = list(combinations(best_first, 2))
    for first, second in pairs:
        if basis := _shared([first, second], PREFERRED):
            interval = difference(first.statistics[basis], second.statistics[basis], clusters, len(pairs))
            assert interval
            is_doubted = first.doubts.about(basis) or second.doubts.about(basis)
            which = (None if is_doubted else _direction(interval)) or UNSURE
            names = first.result.target, second.result.target
            differences.append(Difference(interval.value, interval.low, interval.high, *names, basis, which))
    return Ranking([own.result for own in best_first], shared, differences)


def _shared(judged: Sequence[Judged], order: Sequence[str]) -> str | None:
    """rips counts only where it is the basis, since the doubts are otherwise those about iips."""
    if any(own.result.basis == "iips" for own in judged):
        order = ["iips"]
    return next((name for name in order if all(name in own.statistics for own in judged)), None)


def difference(
    one: Statistic, other: Statistic | None, clusters: int, comparisons: int = 1
) -> Interval | None:
    if not other:
        return None
    exact = astuple(one.plus(other, -1).interval(clusters, comparisons))
    rounding = _ROUNDING * abs(one.value)  # A difference this small counts as 0.
    return Interval(*(0.0 if number and abs(number) <= rounding else number for number in exact))


def _direction(difference: Interval | None) -> str | None:
    if not difference or difference.low is None or difference.high is None:
        return None
    return "better" if difference.low > 0 else "worse" if difference.high < 0 else None
