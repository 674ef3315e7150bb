"""The keys for envs with several agents."""

import glob
import re
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from corral.control.config.base import ControlEvalConfig
from corral.core import identity, references
from corral.core.errors import expanded
from corral.core.fields import Count, Fraction, NameOrCode, between
from corral.core.section import Section

RANDOM = "random"


def _agents(value: Any) -> Any:
    return [value] if isinstance(value, str | int) and not isinstance(value, bool) else value


Agents = Annotated[bool | tuple[str, ...], BeforeValidator(_agents)]


def _listed(value: Any) -> Any:
    if isinstance(value, str) and "," in value and not expanded(value.partition(":")[0]).exists():
        raise ValueError(f"takes several in brackets, as in [{value}]")
    listed = value if isinstance(value, list | tuple) else [] if value is None else [value]
    return [entry.__fspath__() if hasattr(entry, "__fspath__") else entry for entry in listed]


def _anchored(opponent: Any) -> Any:
    is_run = opponent != RANDOM and not references.is_code(opponent)
    return str(expanded(opponent).resolve()) if is_run else opponent


Opponent = Annotated[NameOrCode, AfterValidator(_anchored)]


def _identity(opponent: Any) -> identity.Identity:
    """A run is known by its checkpoints, since one that has trained on is another opponent."""
    if opponent == RANDOM or references.is_code(opponent):
        return identity.of_code(opponent)
    return identity.of_data(f"{glob.escape(opponent)}/**/manifest.json")._replace(name=opponent)


class TeamEvalConfig(ControlEvalConfig):
    metric: str = "return"
    """What picks the best checkpoint: return, success_at_end, a key of log.info, return_AGENT or win."""
    opponents: Annotated[tuple[Opponent, ...], BeforeValidator(_listed)] = ()
    """For a game: play each side against these. Each is random, a run's folder, or file.py:function."""

    def known_metrics(self) -> list[str]:
        """Only the env can tell which agents there are."""
        of_agents = [self.metric] if re.fullmatch("return_.+", self.metric) else []
        return [*super().known_metrics(), "win", *of_agents]

    def task_settings(self) -> dict[str, Any]:
        each = {f"eval.opponents.{index}": _identity(own) for index, own in enumerate(self.opponents)}
        return {"eval.opponents": len(each), **each}

    def for_workers(self) -> dict[str, Any]:
        return super().for_workers() | {"opponents": [RANDOM for _ in self.opponents]}


class SelfPlayConfig(Section):
    shorthand: ClassVar[str] = "enabled"
    is_optional: ClassVar[bool] = True

    enabled: bool = False
    """Also train against frozen past policies, as in self_play=true."""
    pool_size: Annotated[int, between(1, 1000)] = 20
    """The most past policies to keep. They are an even sample of the whole run."""
    every_steps: Count = 20_000
    """Steps between two policies that are offered to the pool."""
    past_share: Fraction = 0.5
    """The share of episodes against a past policy. In the others, the present one takes every side."""

    @model_validator(mode="after")
    def _check_enabled(self) -> Self:
        if not self.enabled and self.changed_keys():
            raise ValueError(
                "has settings, but is off. Add self_play=true. past_share=0 plays no past policy"
            )
        return self
