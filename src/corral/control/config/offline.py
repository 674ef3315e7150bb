"""The keys of the algorithms that learn from logs."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from corral.control.config.base import ControlConfig, ControlEvalConfig, LogFilesConfig, LogsConfig
from corral.control.config.env import EnvConfig
from corral.control.config.model import Widths
from corral.control.config.on_policy import ActorCriticConfig
from corral.core import identity, references
from corral.core.config import StopConfig
from corral.core.fields import AbsolutePath, Count, NameOrCode, Positive, between
from corral.core.schedule import Scheduled

_VALIDATION_SHARE, _TEST_SHARE = 0.15, 0.25
_PLAYING_KEYS = ("num_envs", "max_episode_steps")
_TRAINING_ENV_KEYS = (
    *("env.num_envs", "env.schedule", "env.compiled", "env.bootstrap_on_success", "env.partial_resets"),
    "workers",
)
_LR: Any = {"start": 1e-3, "end": 0, "shape": "cosine"}

Share = Annotated[float, between(0, 0.9)]


class TrainingLogsConfig(LogFilesConfig):
    path: AbsolutePath
    """The logs to learn from, as in logs=offers.csv: a file, a folder or a pattern."""
    actions: Literal["auto", "discrete", "continuous"] = "auto"
    """Without an env, what the actions are. auto takes names, whole numbers and prices as discrete."""
    validation_share: Share | None = None
    """The share of the clusters on which FQE picks the best checkpoint; null for 0.15, or 0 with an env."""
    test_share: Share | None = None
    """The share of the clusters that is kept unseen, for `corral ope`; null for 0.25, or 0 with an env."""


class OptionalEnvConfig(EnvConfig):
    id: NameOrCode | None = None  # type: ignore[assignment]
    """An env that gives the spaces and evaluates, and is never trained on; null for the logs alone."""


class HeldOutLogsConfig(LogsConfig):
    path: AbsolutePath | None = None
    """Choose the best checkpoint on these logs; null for the env, or for logs.validation_share."""

    @model_validator(mode="after")
    def _check_path(self) -> Self:
        if self.path is None and self.changed_keys("columns", "policy_batch"):
            raise ValueError("says how to read files, but has no eval.logs.path")
        return self


class OfflineEvalConfig(ControlEvalConfig):
    every_steps: Count = 10
    logs: HeldOutLogsConfig = Field(default_factory=HeldOutLogsConfig)


class OfflineStopConfig(StopConfig):
    steps: Count | None = 50
    """Stop after this many steps, each of updates_per_step updates; null for no limit."""


class OfflineModelConfig(ActorCriticConfig):
    hidden: Widths = (128, 128)
    activation: Literal["tanh", "relu", "elu"] = "relu"


class OfflineConfig(ControlConfig):
    """The keys of an algorithm that learns from logs."""

    headline: ClassVar[str] = "policy_loss"
    fixed_keys: ClassVar[tuple[str, ...]] = (
        *ControlConfig.fixed_keys,
        *("model.log_std", "logs.actions", "logs.validation_share", "logs.test_share"),
    )

    refused_keys: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(_TRAINING_ENV_KEYS, "is for training in an env, and this learns from logs."),
        "model.lstm": "needs sequences, and this learns from single steps of the logs.",
    }

    logs: TrainingLogsConfig
    env: OptionalEnvConfig = Field(default_factory=OptionalEnvConfig)
    model: OfflineModelConfig = Field(default_factory=OfflineModelConfig)
    eval: OfflineEvalConfig = Field(default_factory=OfflineEvalConfig)
    stop: OfflineStopConfig = Field(default_factory=OfflineStopConfig)
    lr: Scheduled = _LR
    updates_per_step: Count | None = None
    """Updates in a step; null for one pass over the logs, of 10 to 1,000 updates."""
    minibatch_size: Annotated[int, between(1, 2**20)] = 256
    """Transitions in an update."""
    max_grad_norm: Positive | None = None
    """Scale longer gradients down to this norm; null for no limit."""

    @model_validator(mode="after")
    def _check_unused_keys(self) -> Self:
        if self.env.id and self.logs.actions != "auto":
            raise ValueError("logs.actions is for logs without an env, whose action space says it.")
        if not self.env.id:
            needs_env = [f"env.{key}" for key in self.env.changed_keys()]
            needs_env += [f"eval.{key}" for key in self.eval.changed_keys("env", "metric", *_PLAYING_KEYS)]
            if needs_env := needs_env + [f"log.{key}" for key in self.log.changed_keys("info")]:
                raise ValueError(f"{needs_env[0]} needs an env, as in env=CartPole-v1.")
        return self

    @model_validator(mode="after")
    def _check_shares(self) -> Self:
        if sum(self.held_out_shares()) > 0.9:
            raise ValueError("logs.validation_share and logs.test_share must leave a tenth to train on.")
        if self.logs.validation_share and not self.eval.episodes:
            raise ValueError(
                "logs.validation_share holds rows out for evaluating, which eval.episodes=0 turns off."
            )
        if self.logs.validation_share and self.eval.logs.path:
            raise ValueError("logs.validation_share and eval.logs.path both say where to choose. Give one.")
        if self.eval.episodes and not (self.env.id or self.evaluates_on_logs()):
            raise ValueError("Nothing is left to evaluate on. Give an env, or set eval.episodes=0.")
        if self.evaluates_on_logs() and self.eval.metric != "return":
            raise ValueError("Logs estimate the return, so logs.validation_share needs eval.metric=return.")
        if (keys := self.eval.logs.changed_keys()) and not self.evaluates_on_logs():
            raise ValueError(f"eval.logs.{keys[0]} needs logs to evaluate on: set logs.validation_share.")
        return self

    def held_out_shares(self) -> tuple[float, float]:
        """To choose on, and to judge on."""
        choose, judge = self.logs.validation_share, self.logs.test_share
        if choose is None:
            choose = 0 if self.env.id or self.eval.logs.path or not self.eval.episodes else _VALIDATION_SHARE
        if judge is None:
            judge = 0 if self.env.id else _TEST_SHARE
        return choose, judge

    def resuming_from(self, checkpoint: str) -> Self:
        """After `init_from`, the spaces are not those of these logs, and the checkpoint holds them."""
        return self.starting_from(checkpoint if self.init_from else None)

    def evaluates_on_logs(self) -> bool:
        return bool(self.eval.episodes and (self.eval.logs.path or self.held_out_shares()[0]))

    def _task_settings(self) -> dict[str, Any]:
        files = {"logs.path": identity.of_data(self.logs.path), "logs.columns": self.logs.columns}
        return super()._task_settings() | files

    def label(self) -> str:
        logs = re.sub(r"[^\w.-]+", "", Path(self.logs.path).stem).strip("-.") or "logs"
        return self.name or f"{references.name_of(self.algorithm)}-{logs}"
