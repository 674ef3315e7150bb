"""What an off-policy evaluation gives back. docs/ope.md describes each field."""

from dataclasses import asdict, dataclass, field
from typing import Any

from corral.ope.intervals import Interval
from corral.ope.summary import summary

RESULT_FORMAT = 1


@dataclass(frozen=True)
class Estimate(Interval):
    difference: Interval | None
    """The target's value less the logged policy's."""


@dataclass(frozen=True)
class CalibrationBin:
    predicted: float
    observed: float
    count: int


@dataclass(frozen=True)
class Propensities:
    are_estimated: bool
    """False if the logs' own were used, and the estimates only checked them."""
    model: str
    calibration: list[CalibrationBin]
    calibration_error: float
    lowest: float
    rare: float
    overlap: float | None
    confounder: float | None
    logged_agree: bool | None


@dataclass(frozen=True)
class Assessment:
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
    answer: str = ""
    """The verdict in plain words."""
    propensities: Propensities | None = None

    def to_dict(self) -> dict[str, Any]:
        return {"kind": "ope", "format": RESULT_FORMAT, **asdict(self)}

    def __str__(self) -> str:
        return str(Ranking([self], self.basis))


@dataclass(frozen=True)
class Difference(Interval):
    """The value of the `first` target, less that of the `second`."""

    first: str
    second: str
    basis: str
    verdict: str


@dataclass(frozen=True)
class Ranking:
    targets: list[Assessment]
    """The best first."""
    ranked_by: str | None
    """None if no estimator ran for every target. Each is then ranked by its own `basis`."""
    differences: list[Difference] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return {"kind": "ope_ranking", "format": RESULT_FORMAT, **asdict(self)}

    def __str__(self) -> str:
        return "\n".join(summary(self.to_dict()))
