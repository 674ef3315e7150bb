"""What an off-policy evaluation gives back."""

from dataclasses import asdict, dataclass, field
from typing import Any

from corral.core.log import rounded
from corral.ope.intervals import Interval

RESULT_FORMAT = 1


@dataclass(frozen=True)
class Estimate(Interval):
    difference: Interval | None
    """The target's value less the logged policy's."""


@dataclass(frozen=True)
class Assessment:
    """docs/ope.md describes each field."""

    target: str
    target_mode: str
    gamma: float
    horizon: int
    steps: int
    episodes: int
    cut_off_episodes: int
    behavior_value: float | None
    behavior_low: float | None
    behavior_high: float | None
    estimates: dict[str, Estimate]
    unavailable: dict[str, str]
    ess: float | None
    mean_weight: float | None
    fqe: list[dict[str, Any]]
    warnings: list[str]
    notes: list[str]
    verdict: str
    basis: str | None
    explanation: str
    support: float | None = None
    candidates: int = 1
    assumptions: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return {"kind": "ope", "format": RESULT_FORMAT, **asdict(self)}


@dataclass(frozen=True)
class Ranking:
    targets: list[Assessment]
    """The best first."""
    ranked_by: str | None
    """None if no estimator ran for every target. Each is then ranked by its own `basis`."""

    def to_dict(self) -> dict[str, Any]:
        return {"kind": "ope_ranking", "format": RESULT_FORMAT, **asdict(self)}


def estimates_table(estimates: dict[str, Any]) -> list[list[str]]:
    """For the command and the report, from the stored form of `Assessment.estimates`."""
    rows = [[name, *cells(entry), *cells(entry["difference"])] for name, entry in estimates.items()]
    return [["Estimator", "Value", "95% interval", "Difference", "95% interval"], *rows]


def support_text(support: float) -> str:
    """For the command and the report. A share short of all is never rounded up to it."""
    if support == 1:
        return "100% of the target's actions: no gap was found"
    return f"{min(support, 0.999):.1%} of the target's actions"


def cells(interval: dict[str, Any] | None) -> list[str]:
    if interval is None:
        return ["-", "-"]
    low, high = interval["low"], interval["high"]
    return [rounded(interval["value"]), "-" if low is None else f"{rounded(low)} to {rounded(high)}"]


def logged_interval(result: dict[str, Any]) -> dict[str, Any] | None:
    interval = {key: result[f"behavior_{key}"] for key in ("value", "low", "high")}
    return None if interval["value"] is None else interval
