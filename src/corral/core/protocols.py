"""What the pipeline and the checkpoints know of policies, metrics and state."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Protocol, Self

from corral.core.errors import InputError, suggest

State = dict[str, Any]
"""Nested dicts and lists of tensors, arrays and JSON values: what can be stored without pickling."""


class Shard(dict[str, Any]):
    """Bulky arrays within a state. Checkpoints share their file for as long as `name` stays the same."""

    def __init__(self, name: str, arrays: Mapping[str, Any]) -> None:
        super().__init__(arrays)
        self.name = name


Metrics = dict[str, Any]
"""A row of `metrics.jsonl`. A value that does not exist yet is None."""

Outcomes = Mapping[str, Sequence[float]]
"""An evaluation: for each metric, a value an episode."""


def outcomes_of(metric: str, outcomes: Outcomes) -> Sequence[float]:
    if metric not in outcomes:
        raise InputError(f"Unknown eval.metric '{metric}'.{suggest(metric, outcomes)}")
    return outcomes[metric]


class Policy(Protocol):
    """Only acts, and loads without its algorithm or its environment."""

    kind: ClassVar[str]
    """Its name in `registry.POLICIES`, or a reference to its class."""

    def act(self, observation: Any, *, deterministic: bool = True) -> Any: ...

    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State) -> None:
        """Take another policy's weights, or raise `InputError` saying why they do not fit."""

    @classmethod
    def from_state(cls, state: State, *, trust_code: bool) -> Self: ...
