"""Config values that change as training goes on."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Tag

from corral.core.fields import Count, NonNegative, PlainData, at_least
from corral.core.section import Section


class Schedule(Section):
    start: NonNegative
    """The value at first, as in {start: 1e-3, end: 0}."""
    end: NonNegative = 0.0
    """The value at last, which then holds."""
    shape: Literal["linear", "cosine"] = "linear"
    """The way from start to end."""
    steps: Count | None = None
    """The step at which the end is reached; null for stop.steps."""
    warmup_steps: Annotated[int, at_least(0)] = 0
    """Steps of a linear rise from 0 to start, before the decay."""

    def at(self, step: int, run_steps: int | None) -> float:
        if step < self.warmup_steps:
            return self.start * (step + 1) / self.warmup_steps
        last_step = self.steps or run_steps
        assert last_step, "a config with an open-ended schedule does not validate"
        progress = min((step - self.warmup_steps) / max(last_step - self.warmup_steps, 1), 1.0)
        if self.shape == "cosine":
            progress = (1 - math.cos(math.pi * progress)) / 2
        return self.start * (1 - progress) + self.end * progress


def _schedule_tag(value: Any) -> str:
    return "<schedule>" if isinstance(value, Mapping | Schedule) else "<constant>"


Scheduled = Annotated[
    Annotated[NonNegative, Tag("<constant>")] | Annotated[Schedule, Tag("<schedule>")],
    Discriminator(_schedule_tag),
]
"""A number, or a schedule."""


class SignedSchedule(Schedule):
    start: float
    end: float = 0.0


def highest(setting: float | Schedule) -> float:
    return max(setting.start, setting.end) if isinstance(setting, Schedule) else setting


def _stages_tag(value: Any) -> str:
    return "<stages>" if isinstance(value, list | tuple | Mapping) else "<constant>"


def _in_order(otherwise: str, stages: Any) -> Any:
    try:
        steps = [int(step) for step, _ in stages]
    except (TypeError, ValueError):
        steps = []
    if isinstance(stages, Mapping) or steps[:1] != [0] or steps != sorted(set(steps)):
        raise ValueError(
            f"must be {otherwise}, or [step, value] pairs that rise from step 0: [[0, 64], [100, 128]]"
        )
    return stages


Staged = Annotated[
    Annotated[Count, Tag("<constant>")]
    | Annotated[
        tuple[tuple[int, Count], ...], BeforeValidator(partial(_in_order, "a number")), Tag("<stages>")
    ],
    Discriminator(_stages_tag),
]
"""A whole number, or [step, value] pairs in which each value holds from its step on."""


Curriculum = Annotated[
    Annotated[SignedSchedule, Tag("<schedule>")]
    | Annotated[
        tuple[tuple[int, PlainData], ...],
        BeforeValidator(partial(_in_order, "a schedule")),
        Tag("<constant>"),
    ],
    Discriminator(_schedule_tag),
]
"""A schedule of any sign, or [step, value] pairs with values of any kind."""


def stages(setting: int | tuple[tuple[int, Any], ...]) -> tuple[tuple[int, Any], ...]:
    return ((0, setting),) if isinstance(setting, int) else setting


def staged(setting: int | tuple[tuple[int, Any], ...], step: int) -> Any:
    return [value for start, value in stages(setting) if start <= step][-1]
