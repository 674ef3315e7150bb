"""The keys that every control algorithm has."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from corral.control.config.env import EnvConfig, EnvCount, EvalEnvConfig
from corral.control.config.foreign import FOREIGN_KEYS
from corral.control.config.model import ModelConfig, saved_keys
from corral.core import identity, references
from corral.core.config import EvalConfig, LogConfig, RunConfig, WorkersConfig, plain
from corral.core.errors import suggest
from corral.core.fields import AbsolutePath, Count, Fraction
from corral.core.protocols import State
from corral.core.section import Section, entries

MAX_ROLLOUT = 2**24
_EPISODE_METRICS = ("return", "success_once", "success_at_end", "length")


def _comma_separated(columns: Any) -> Any:
    """A role's columns may also be given as a list."""
    if not isinstance(columns, Mapping):
        return columns
    lists = {role: own for role, own in columns.items() if isinstance(own, list | tuple | None)}
    return {**columns, **{role: ",".join(map(str, own or ())) for role, own in lists.items()}}


class LogFilesConfig(Section):
    shorthand: ClassVar[str] = "path"

    path: AbsolutePath | None = None
    """Logs: a file, a folder or a pattern."""
    columns: Annotated[dict[str, str], BeforeValidator(_comma_separated)] = Field(default_factory=dict)
    """Which column plays a role, as in {reward: click, obs: [age, country]}."""
    policy_batch: str | None = None
    """Whose steps to read from RLlib's multi-agent batches."""


class LogsConfig(LogFilesConfig):
    path: AbsolutePath | None = None
    """Evaluate during training on these logs, in place of the env: a file, a folder or a pattern."""
    estimator: Literal["is", "pdis", "wis", "wpdis", "dm", "dr", "wdr"] = "dm"
    """The estimate that stands for the return. dm, dr and wdr fit a model at each evaluation."""
    gamma: Fraction = 0.99
    """The discount of each later step's reward in that estimate."""
    horizon: Count | None = None
    """How many steps of an episode count; null for the longest episode's."""
    assume_ended: bool = False
    """Take episodes that were cut off as ended."""

    @model_validator(mode="after")
    def _check_path(self) -> Self:
        if self.path is None and self.changed_keys():
            raise ValueError("has settings, but no eval.logs.path")
        return self


class InfoConfig(Section):
    key: str
    """A key of the env's info."""
    reduce: Literal["sum", "last"] = "sum"
    """An episode's figure: the sum over its steps, or the last value that it gave."""


def _infos(value: Any) -> Any:
    return entries(value, "key", "[cost, {key: distance, reduce: last}]")


class ControlLogConfig(LogConfig):
    info: Annotated[tuple[InfoConfig, ...], BeforeValidator(_infos)] = ()
    """Keys of info to log for each episode, as in [cost, {key: distance, reduce: last}]."""

    @model_validator(mode="after")
    def _check_info(self) -> Self:
        keys = [own.key for own in self.info]
        for key in keys:
            if key in _EPISODE_METRICS or keys.count(key) > 1:
                raise ValueError(f"would have two metrics named '{key}'. Take it out of log.info")
        return self


class ControlEvalConfig(EvalConfig):
    metric: str = "return"
    """What picks the best checkpoint: return, success_once, success_at_end, length or a key of log.info."""
    deterministic: bool = True
    """Take the most likely action; false samples one."""
    num_envs: EnvCount = 10
    """The most copies of the env that an evaluation makes."""
    max_episode_steps: Count = 30_000
    """Cut an evaluation episode off here, for envs that have no time limit."""
    env: EvalEnvConfig = Field(default_factory=EvalEnvConfig)
    logs: LogsConfig = Field(default_factory=LogsConfig)

    def known_metrics(self) -> list[str]:
        return list(_EPISODE_METRICS)

    def task_settings(self) -> dict[str, Any]:
        """By key, what else a score depends on."""
        return {}

    def for_workers(self) -> dict[str, Any]:
        """Overrides that spare a worker the user's files. Only the run evaluates, and it has checked them."""
        return {"env": EvalEnvConfig()}

    @model_validator(mode="after")
    def _check_logs(self) -> Self:
        if self.logs.path and (self.metric != "return" or not self.episodes):
            raise ValueError(
                "on logs estimates the return, so it needs eval.metric=return and eval.episodes above 0"
            )
        return self


class ControlConfig(RunConfig):
    foreign_keys: ClassVar[Mapping[str, tuple[str, ...]]] = FOREIGN_KEYS

    env: EnvConfig
    model: ModelConfig = Field(default_factory=ModelConfig)
    eval: ControlEvalConfig = Field(default_factory=ControlEvalConfig)
    log: ControlLogConfig = Field(default_factory=ControlLogConfig)
    workers: WorkersConfig = Field(default_factory=WorkersConfig)
    engine: Literal["auto", "fused", "torch"] = "auto"
    """fused runs MLPs on a CPU as compiled kernels, torch runs anything, and auto picks."""
    gamma: Fraction = 0.99
    """The discount of each later step's reward."""
    normalize_observations: bool = True
    """Standardise observations by their running mean and variance."""
    clip_rewards: bool = False
    """Learn from rewards clipped to between -1 and 1. Reported returns stay the env's own."""

    @model_validator(mode="after")
    def _check_engine(self) -> Self:
        if self.engine == "fused" and self.model.network is not None:
            raise ValueError("engine=fused runs only the built-in MLP, not model.network. Use engine=auto.")
        if self.engine == "fused" and self.device not in ("auto", "cpu"):
            raise ValueError(f"engine=fused runs only on the CPU, not on {self.device}. Use engine=auto.")
        return self

    @model_validator(mode="after")
    def _check_metric(self) -> Self:
        known = [*self.eval.known_metrics(), *(own.key for own in self.log.info)]
        if self.eval.metric not in known:
            hint = suggest(self.eval.metric, known)
            raise ValueError(
                f"Unknown eval.metric '{self.eval.metric}'.{hint} For a key of info, add it to log.info."
            )
        return self

    @model_validator(mode="after")
    def _check_rollouts(self) -> Self:
        steps = getattr(self, "rollout_steps", 1) * self.env.num_envs * max(self.workers.count, 1)
        if steps > MAX_ROLLOUT:
            raise ValueError(f"rollout_steps times the number of envs must be at most {MAX_ROLLOUT:,}.")
        return self

    def evaluates_on_logs(self) -> bool:
        return bool(self.eval.logs.path)

    def for_evaluation(self) -> Self:
        # Workers simulate on the CPU. A GPU's simulator is another task, and cannot follow it in one process.
        device = "cpu" if self.workers.count and self.device == "auto" else self.device
        config = super().for_evaluation().replace(device=device, workers=WorkersConfig())
        return config.replace(engine="torch", env={"num_envs": 1, "compiled": False})

    def keys_of_policy(self, state: State) -> dict[str, Any]:
        state = state.get("policies", [state])[0]  # A team's all have one shape.
        if not state.keys() >= {"model", "normalizer"}:  # It is of another kind, as loading it will say.
            return {}
        # A network is code, which only the user may name. The first std is no part of the shape.
        kept = {"network", "log_std", *self.model.changed_keys()} | (
            set() if self.model.network else {"kwargs"}
        )
        own = self.to_dict()["model"]
        saved = {key: plain(value) for key, value in saved_keys(state).items() if key in own.keys() - kept}
        keys = {f"model.{key}": value for key, value in saved.items() if value != own[key]}
        normalizes = state["normalizer"] is not None
        if normalizes != self.normalize_observations and not self.changed_keys("normalize_observations"):
            keys["normalize_observations"] = normalizes
        return keys

    def _task_settings(self) -> dict[str, Any]:
        network, logs, other = self.model.network, self.eval.logs, self.eval.env
        return super()._task_settings() | {
            "env.id": self.env.id and identity.of_code(self.env.id),
            "env.kwargs": self.env.kwargs,
            "env.wrappers": self.env.wrapper_identities(),
            "eval.env": other.over(self.env).identity() if other.changed_keys() else None,
            "log.info": [own for own in self.log.info if own.key == self.eval.metric],
            "env.action_masks": self.env.action_masks,
            "model.network": network and identity.of_code(network),
            "eval.deterministic": self.eval.deterministic,
            "eval.max_episode_steps": self.eval.max_episode_steps,
            **{f"eval.logs.{key}": value for key, value in logs},
            "eval.logs.path": logs.path and identity.of_data(logs.path),
            **self.eval.task_settings(),
        }

    def label(self) -> str:
        env = re.split(r"[:/]", references.name_of(self.env.id))[-1]
        return self.name or f"{super().label()}-{env}"
