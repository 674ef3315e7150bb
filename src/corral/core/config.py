"""The keys that every run has, and what every config can do."""

import re
from collections.abc import Iterator, Mapping
from operator import attrgetter
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, field_validator, model_validator
from pydantic.fields import FieldInfo

from corral.core import identity, references, registry, yaml
from corral.core.errors import InputError
from corral.core.fields import (
    AbsolutePath,
    Arguments,
    Count,
    NameOrCode,
    NonNegative,
    Positive,
    at_least,
    between,
)
from corral.core.protocols import State
from corral.core.schedule import Schedule, Scheduled
from corral.core.section import Section, entries, flattened

CONFIG_FORMAT = 1


class CallConfig(Section):
    """A class or function to call."""

    name: NameOrCode
    """Its name, as in file.py:Class."""
    kwargs: Arguments = Field(default_factory=dict)
    """Its arguments."""


def _calls(value: Any) -> Any:
    return entries(value, "name", "[First, {name: Second, kwargs: {size: 3}}]")


Calls = Annotated[tuple[CallConfig, ...], BeforeValidator(_calls)]
"""Each entry may be a bare name."""


class StopConfig(Section):
    steps: Count | None = 200_000
    """Stop with the batch that reaches this many steps; null for no limit."""
    seconds: Positive | None = None
    """Stop after this much training time, counted across resumes."""
    reward: float | None = None
    """Stop once an evaluation's eval.metric reaches this."""

    def reached(self, steps: int, seconds: float, score: float | None) -> str | None:
        """The first rule that holds, as `stop.KEY=LIMIT`."""
        for key, value in (("reward", score), ("steps", steps), ("seconds", seconds)):
            limit = getattr(self, key)
            if limit is not None and value is not None and value >= limit:
                return f"stop.{key}={limit}"
        return None


class CheckpointConfig(Section):
    every_seconds: NonNegative = 60.0
    """Time between checkpoints. A new best and the end are always saved."""
    keep: Count = 3
    """How many of the latest checkpoints to keep, beside the best."""


class EvalConfig(Section):
    metric: str = "return"
    """What decides the best checkpoint and stop.reward."""
    every_steps: Count = 20_000
    """Steps between evaluations. The end is always evaluated."""
    at_start: bool = False
    """Also evaluate before the first step, as a baseline."""
    episodes: Annotated[int, at_least(0)] = 10
    """Episodes in each evaluation during training; 0 for no evaluation."""


class LogConfig(Section):
    progress: bool = True
    """Show a progress bar, or plain lines when there is no terminal."""
    tensorboard: bool = False
    """Also write metrics to RUN/tensorboard."""
    wandb: bool = False
    """Also send metrics to Weights & Biases."""
    wandb_project: str = "corral"
    """The Weights & Biases project."""
    callbacks: Calls = ()
    """Subclasses of corral.Callback, as in [file.py:Class, {name: file.py:Other, kwargs: {size: 3}}]."""

    @field_validator("callbacks")
    @classmethod
    def _check_callbacks(cls, callbacks: tuple[CallConfig, ...]) -> tuple[CallConfig, ...]:
        if not all(references.is_code(callback.name) for callback in callbacks):
            raise ValueError("must each be file.py:Class, package.module:Class or, from Python, a class")
        return callbacks


class WorkersConfig(Section):
    shorthand: ClassVar[str] = "count"

    count: Annotated[int, between(0, 1024)] = 0
    """Processes that step envs; 0 steps them in the run's own."""
    backend: Literal["process", "ray"] = "process"
    """process for this machine, or ray for a Ray cluster."""
    address: str | None = None
    """The Ray cluster to join, as host:port or auto; null starts Ray on this machine."""
    timeout_seconds: Annotated[float, between(0.1, 1e6)] = 300.0
    """A worker that takes longer than this over one rollout is taken to hang, and is replaced."""
    max_restarts: Annotated[int, at_least(0)] = 3
    """How many times each worker may be replaced before the run fails."""

    @model_validator(mode="after")
    def _check_backend(self) -> Self:
        if self.address is not None and self.backend != "ray":
            raise ValueError("has an address, which needs workers.backend=ray")
        if self.backend == "ray" and not self.count:
            raise ValueError("on Ray need a workers.count of at least 1")
        return self

    def how_to_go_without(self) -> str:
        return "workers.count=0" + " workers.backend=process workers.address=null" * (self.backend == "ray")


class RunConfig(Section):
    """The base of every algorithm's config."""

    headline: ClassVar[str] = "episode_return"
    """The training metric that progress shows."""
    fixed_keys: ClassVar[tuple[str, ...]] = ("seed", "init_from")
    """Keys that only matter at the start, so that a change on resuming would be ignored."""
    refused_keys: ClassVar[Mapping[str, str]] = {}
    """Inherited keys, or groups of them, that do not apply here. Each maps to the rest of its refusal."""

    format: int = CONFIG_FORMAT
    """The version of the recipe format."""
    algorithm: NameOrCode
    """An algorithm's name, or your own subclass as file.py:Class."""
    name: str | None = None
    """Names the run and its default folder; null for the recipe's or algorithm's name."""
    seed: Annotated[int, between(0, 2**32 - 1)] = 0
    """Seeds everything that is random."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    threads: Annotated[int, between(1, 1024)] | None = None
    """CPU threads for the maths; null to choose by the size of the model."""
    lr: Scheduled = 3e-4
    """The learning rate: a number, or a schedule such as {start: 1e-3, end: 0}."""
    init_from: AbsolutePath | None = None
    """Start from the policy of this run's best checkpoint, or of this checkpoint."""
    stop: StopConfig = Field(default_factory=StopConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    eval: EvalConfig = Field(default_factory=EvalConfig)
    log: LogConfig = Field(default_factory=LogConfig)

    @classmethod
    def __pydantic_init_subclass__(cls, **settings: Any) -> None:
        super().__pydantic_init_subclass__(**settings)
        for key in cls.model_fields:
            if callable(getattr(super(cls, cls), key, None)):
                raise InputError(f"{cls.__name__} cannot have a key '{key}', which is a method of configs.")

    def __init__(self, /, **values: Any) -> None:
        # Naming every group makes a missing one report the key that it needs, such as `env.id`.
        groups: dict[str, Any] = {key.partition(".")[0]: {} for key, _ in self.dotted_fields() if "." in key}
        try:
            super().__init__(**self.layered(groups, values))
        except ValidationError as error:
            raise self.explain(error) from None

    @field_validator("format")
    @classmethod
    def _check_format(cls, version: int) -> int:
        if version != CONFIG_FORMAT:
            raise ValueError(f"must be {CONFIG_FORMAT}; a later format needs a later Corral")
        return version

    @field_validator("algorithm")
    @classmethod
    def _check_algorithm(cls, algorithm: Any) -> Any:
        if not references.is_code(algorithm) and not issubclass(cls, registry.config_class(algorithm)):
            raise ValueError(f"must be an algorithm that takes a {cls.__name__}")
        return algorithm

    @field_validator("device")
    @classmethod
    def _check_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", device):
            raise ValueError("must be auto, cpu, cuda, cuda:N or mps")
        return device

    @classmethod
    def offered_fields(cls) -> Iterator[tuple[str, FieldInfo]]:
        return ((key, field) for key, field in cls.dotted_fields() if not cls._why_refused(key))

    @classmethod
    def _why_refused(cls, key: str) -> str | None:
        """By the entry for the key, or for its group."""
        return cls.refused_keys.get(key) or cls.refused_keys.get(key.rpartition(".")[0])

    @model_validator(mode="after")
    def _check_refused_keys(self) -> Self:
        if not self.refused_keys:
            return self
        for key, field in self.dotted_fields():
            reason = self._why_refused(key)
            if reason and attrgetter(key)(self) != field.get_default(call_default_factory=True):
                raise ValueError(f"{key} {reason}")
        return self

    @model_validator(mode="after")
    def _check_stop_rules(self) -> Self:
        if self.stop.reward is not None and self.eval.episodes == 0:
            raise ValueError("stop.reward is judged by evaluation, so eval.episodes must be at least 1.")
        if self.eval.at_start and self.eval.episodes == 0:
            raise ValueError("eval.at_start needs an evaluation, so eval.episodes must be at least 1.")
        for key, value in self._schedules():
            if (length := value.steps or self.stop.steps) is None:
                raise ValueError(f"The schedule of {key} needs a length: set stop.steps or {key}.steps.")
            if value.steps and value.warmup_steps >= length:
                raise ValueError(f"{key}.warmup_steps must be below {key}.steps.")
        return self

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """The config of nested or dotted keys, such as `to_dict` gives."""
        return cls(**cls.layered(values))

    @classmethod
    def from_yaml(cls, text: str) -> Self:
        """The config of YAML text, such as `to_yaml` gives. For a file, use `load_config`."""
        values = yaml.parse(text, "The config", max_bytes=None)
        if not isinstance(values, Mapping):
            raise InputError("from_yaml takes YAML text of `key: value` lines. For a file, use load_config.")
        return cls.from_dict(values)

    def to_dict(self) -> dict[str, Any]:
        """Every key as plain data, with callables as references."""
        return plain(self)

    def to_yaml(self) -> str:
        """Every key, as the text of a recipe."""
        return yaml.dump(self.to_dict())

    def replace(self, /, **changes: Any) -> Self:
        """A validated copy. A group is merged: `replace(stop={"steps": 9})` keeps `stop.seconds`."""
        return self.from_dict(self.layered(dict(self), changes))

    def build(self) -> Any:
        """The `Algorithm`, ready for `step()`."""
        return registry.algorithm_for(self).build(self)

    def fixed_values(self) -> dict[str, Any]:
        """As they are stored, since a table or a lambda that is passed again is another object."""
        return {key: plain(value) for key, value in self.dotted_values() if key in self.fixed_keys}

    def for_evaluation(self) -> Self:
        """The same policy and task, without the cost of what only training needs."""
        return self.starting_from(None)

    def warm_start_config(self) -> "RunConfig | None":
        """Of a run that trains first, and whose policy this one starts from."""
        return None

    def starting_from(self, init_from: str | None) -> Self:
        """In place of the config's own `init_from` and warm start."""
        return self.replace(init_from=init_from)

    def resuming_from(self, checkpoint: str) -> Self:
        """The config to build, before the state of that checkpoint is loaded."""
        return self.starting_from(None)

    def keys_of_policy(self, state: State) -> dict[str, Any]:
        """By dotted key, what this config leaves at its default and a saved policy needs otherwise."""
        return {}

    def task_identities(self) -> dict[str, identity.Identity]:
        """By key, what an evaluation's score depends on. It reads the files that the config names."""
        return {
            key: value
            if isinstance(value, identity.Identity)
            else identity.Identity("", identity.digest(plain(value)))
            for key, value in self._task_settings().items()
        }

    def _task_settings(self) -> dict[str, Any]:
        return {"eval.metric": self.eval.metric}

    def label(self) -> str:
        return self.name or references.name_of(self.algorithm)

    def scheduled(self, setting: float | Schedule, step: int) -> float:
        """The value at that step of a key that holds a number or a schedule."""
        return setting.at(step, self.stop.steps) if isinstance(setting, Schedule) else setting

    def next_report(self, steps: int, every: int) -> int:
        """Where a stretch of `every` steps ends, so that it does not pass `stop.steps`."""
        left = (self.stop.steps or 0) - steps
        return steps + (left if 0 < left < every else every)

    def run_long_schedules(self) -> list[str]:
        """The keys whose schedule stretches over `stop.steps`."""
        return [key for key, schedule in self._schedules() if not schedule.steps]

    def _schedules(self) -> list[tuple[str, Schedule]]:
        return [
            (key, value)
            for key, value in flattened(dict(self.dotted_values()))
            if isinstance(value, Schedule)
        ]

    def dotted_values(self) -> Iterator[tuple[str, Any]]:
        for key, _ in self.dotted_fields():
            value: Any = self
            for name in key.split("."):
                value = getattr(value, name)
            yield key, value


def plain(value: Any) -> Any:
    """As YAML holds it: with dicts, lists, and references for code."""
    if isinstance(value, Section | Mapping):
        return {key: plain(item) for key, item in dict(value).items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return references.to_text(value) if callable(value) else value
