"""From estimates and the doubts about them to a verdict, what it assumes, and a ranking."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from corral.ope import diagnostics
from corral.ope.intervals import Interval
from corral.ope.results import Assessment, Estimate, Ranking

PREFERRED = ("wdr", "wpdis", "dr", "wis", "pdis", "is", "dm")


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
        return "cannot tell", "No estimator can run on these logs."
    difference = differences[basis]
    if not difference or difference.low is None or difference.high is None:
        return "cannot tell", "An interval needs at least two usable episodes, of different clusters."
    level = "95%" if candidates == 1 else f"95% for all {candidates} candidates at once"
    span = f"{level}: {difference.low:+.4g} to {difference.high:+.4g}"
    summary = f"{basis} puts the difference from the logged policy at {difference.value:+.4g} ({span})"
    if doubts.about(basis):
        leaning = None if doubts.about("dm") else _direction(differences.get("dm"))
        hint = f" FQE alone, which nothing here confirms, says {leaning}." if leaning else ""
        return "cannot tell", f"{summary}, but the warnings say not to trust that.{hint}"
    if not (direction := _direction(difference)):
        return "cannot tell", f"{summary}, which could be either way."
    if basis == "dm":
        return direction, f"{summary}. That rests on FQE's model alone, and assumes no hidden confounder."
    return direction, f"{summary}."


def assumptions(basis: str | None, column: str | None, has_clusters: bool) -> list[str]:
    """What a verdict rests on, and the logs cannot prove. `column` is the target's, if it is one."""
    if basis is None:
        return []
    if basis == "dm":
        own = [
            "There is no hidden confounder: obs holds all that swayed both the action and its rewards.",
            "FQE's model is right about the target's actions, and obs holds all that matters for the future.",
        ]
    else:
        own = ["The logged probabilities are those with which the actions were really drawn."]
    if column:
        own.append(f"'{column}' is the target's probability of the logged action.")
    units = "Clusters" if has_clusters else "Episodes"
    return [
        *own,
        "The logged policy could take every action that the target takes. A rare gap can go unnoticed.",
        f"{units} are independent, and the target will meet ones like them.",
        "The target was not trained or picked on these logs, except among the candidates of this call.",
    ]


def ranked(judged: Sequence[tuple[Assessment, Doubts]]) -> Ranking:
    """Sort by the preferred estimator that all have, or by dm if only the weights are shown to be poor."""
    assessments = [result for result, _ in judged]
    prefers_model = any(own.weights for _, own in judged) and not any(own.misfits for _, own in judged)
    order = ("dm", *PREFERRED) if prefers_model else PREFERRED
    shared = next((name for name in order if all(name in result.estimates for result in assessments)), None)

    def value(result: Assessment) -> float:
        name = shared or result.basis
        return result.estimates[name].value if name else -float("inf")

    return Ranking(sorted(assessments, key=value, reverse=True), shared)


def _direction(difference: Interval | None) -> str | None:
    if not difference or difference.low is None or difference.high is None:
        return None
    return "better" if difference.low > 0 else "worse" if difference.high < 0 else None
