"""A learner for each role in a team."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from statistics import fmean

from corral.control.learn.learner import Learner
from corral.core.protocols import Metrics, State
from corral.runtime.parts import Part

_COMBINED = {
    "updates": max,
    "early_stop": any,
    "batch_updates": sum,
    "update_seconds": sum,
    "engine": max,  # It is torch if any role runs there.
}


class TeamLearner(Part):
    """Each role has an optimiser, a gradient clip and a KL stop of its own, so none holds back another."""

    def __init__(self, roles: Sequence[Learner]) -> None:
        self.roles = list(roles)
        self.weights = [tensor for learner in roles for tensor in learner.weights]

    def training(self, batch_size: int) -> AbstractContextManager[None]:
        for learner in self.roles[1:]:
            learner.notice_edits()
        return self.roles[0].training(batch_size)

    def state_dict(self) -> State:
        return {"role_learners": [learner.state_dict() for learner in self.roles]}

    def load_state_dict(self, state: State) -> None:
        for learner, saved in zip(self.roles, state["role_learners"], strict=True):
            learner.load_state_dict(saved)


def combined(by_role: Sequence[Metrics]) -> Metrics:
    """One row from each role's metrics: their means, but for counts and flags."""
    if len(by_role) == 1:
        return by_role[0]
    row: Metrics = {}
    for name in {name: None for metrics in by_role for name in metrics}:
        values = [metrics[name] for metrics in by_role if metrics.get(name) is not None]
        row[name] = _COMBINED.get(name, fmean)(values) if values else None  # type: ignore[operator]
    return row
