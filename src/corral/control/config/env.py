"""The keys that say which env to train in, and which to evaluate in."""

from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from corral.core import identity, references
from corral.core.config import Calls
from corral.core.fields import MAX_ARGUMENT_DEPTH, Arguments, NameOrCode, between
from corral.core.schedule import Curriculum
from corral.core.section import Section

_MOST_ARRAY_ENTRIES = 10_000


def _tagged(value: Any, depth: int = 0) -> Any:
    """Arrays and paths as data that YAML can store. A bare list or text would reach the env as one."""
    if depth > MAX_ARGUMENT_DEPTH:
        return value
    if isinstance(value, PurePath):
        return {"$path": str(Path(value).absolute())}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        if value.size > _MOST_ARRAY_ENTRIES:
            raise ValueError(
                f"may hold arrays of at most {_MOST_ARRAY_ENTRIES:,} entries; pass a file's path"
            )
        return {"$array": [value.dtype.name, list(value.shape), value.ravel().tolist()]}
    if isinstance(value, Mapping):
        return {key: _tagged(item, depth + 1) for key, item in value.items()}
    return [_tagged(item, depth + 1) for item in value] if isinstance(value, list | tuple) else value


def _revived(value: Any) -> Any:
    match value:
        case {"$path": str(path)}:
            return Path(path)
        case {"$array": [str(dtype), list(shape), list(entries)]}:
            return np.array(entries, dtype).reshape(shape)
        case dict():
            return {key: _revived(item) for key, item in value.items()}
        case list():
            return list(map(_revived, value))
    return value


def _revivable(arguments: dict[str, Any]) -> dict[str, Any]:
    try:
        _revived(arguments)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"holds an $array that is not [dtype, shape, entries]: {error}") from None
    return arguments


EnvArguments = Annotated[Arguments, BeforeValidator(_tagged), AfterValidator(_revivable)]
EnvCount = Annotated[int, between(1, 65_536)]


class EnvConfig(Section):
    shorthand: ClassVar[str] = "id"

    id: NameOrCode
    """A Gymnasium id, as in env=CartPole-v1, or a factory: package.module:function or file.py:function."""
    kwargs: EnvArguments = Field(default_factory=dict)
    """Arguments for the env or its factory."""
    wrappers: Calls = ()
    """Innermost first, as in [FlattenObservation, {name: file.py:Class, kwargs: {size: 3}}]."""
    schedule: dict[str, Curriculum] = Field(default_factory=dict)
    """Attributes to set in training, as in {wind: {start: 0, end: 5}, level: [[0, 1], [50000, 2]]}."""
    num_envs: EnvCount = 8
    """Copies of the env that step together, in each worker if there are workers."""
    action_masks: bool = True
    """Obey the env's action masks, if it gives any."""
    bootstrap_on_success: bool = False
    """Count the value of the state in which an episode ended with success, as after a time limit."""
    partial_resets: bool = True
    """For ManiSkill: in training, start anew on success or failure. false plays on to the time limit."""
    compiled: Literal["auto"] | bool = "auto"
    """Train on compiled code: a CompiledEnv's own, or a Gymnasium env's twin. auto does where it can."""

    @field_validator("compiled", mode="before")
    @classmethod
    def _check_compiled(cls, value: Any) -> Any:
        if value != "auto" and not isinstance(value, bool):
            raise ValueError("must be auto, true or false")
        return value

    def arguments(self) -> dict[str, Any]:
        """`kwargs` as the env gets them, with their arrays and paths."""
        return _revived(self.kwargs)

    def identity(self) -> str:
        """The same for the same env, wherever its file has moved."""
        return identity.digest([identity.of_code(self.id).digest, self.kwargs, *self.wrapper_identities()])

    def wrapper_identities(self) -> list[Any]:
        return [[identity.of_code(wrapper.name).digest, wrapper.kwargs] for wrapper in self.wrappers]

    def identity_by_name(self) -> str:
        """What the first checkpoints hold in place of `identity`."""
        return ascii((references.name_of(self.id), sorted(self.kwargs.items())))


class EvalEnvConfig(Section):
    shorthand: ClassVar[str] = "id"
    is_optional: ClassVar[bool] = True

    id: NameOrCode | None = None
    """Evaluate on this env, which needs the same spaces; null for env.id."""
    kwargs: EnvArguments = Field(default_factory=dict)
    """Arguments for evaluation, on top of env.kwargs."""
    wrappers: Calls | None = None
    """In place of env.wrappers; [] for none, and null for the same."""

    def over(self, env: EnvConfig) -> EnvConfig:
        wrappers = env.wrappers if self.wrappers is None else self.wrappers
        changes = {"id": self.id or env.id, "kwargs": env.kwargs | self.kwargs, "wrappers": wrappers}
        return env.model_copy(update=changes)

    def hidden_keys(self, env: Mapping[str, Any]) -> list[str]:
        """Those of some values for `env` that these replace."""
        keys = [key for key in self.changed_keys("id", "wrappers") if key in env]
        return keys + [f"kwargs.{key}" for key in env.get("kwargs") or () if key in self.kwargs]
