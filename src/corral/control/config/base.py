"""The keys that every control algorithm has."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from corral.control.config.model import ModelConfig
from corral.core import identity, references
from corral.core.config import EvalConfig, RunConfig, WorkersConfig
from corral.core.fields import AbsolutePath, Arguments, Count, Fraction, NameOrCode, between
from corral.core.section import Section

MAX_ROLLOUT = 2**24

EnvCount = Annotated[int, between(1, 65_536)]


class EnvConfig(Section):
    shorthand: ClassVar[str] = "id"

    id: NameOrCode
    """A Gymnasium id, as in env=CartPole-v1, or a factory: package.module:function or file.py:function."""
    kwargs: Arguments = Field(default_factory=dict)
    """Arguments for the env or its factory."""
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

    def identity(self) -> str:
        """The same for the same env, wherever its file has moved."""
        return identity.digest([identity.of_code(self.id).digest, self.kwargs])

    def identity_by_name(self) -> str:
        """What the first checkpoints hold in place of `identity`."""
        return ascii((references.name_of(self.id), sorted(self.kwargs.items())))


class LogsConfig(Section):
    shorthand: ClassVar[str] = "path"

    path: AbsolutePath | None = None
    """Evaluate during training on these logs, in place of the env: a file, a folder or a pattern."""
    estimator: Literal["is", "pdis", "wis", "wpdis", "dm", "dr", "wdr"] = "dm"
    """The estimate that stands for the return. dm, dr and wdr fit a model at each evaluation."""
    gamma: Fraction = 0.99
    """The discount of each later step's reward in that estimate."""
    horizon: Count | None = None
    """How many steps of an episode count; null for the longest episode's."""
    columns: dict[str, str] = Field(default_factory=dict)
    """Which column plays a role, as in {reward: click}."""
    assume_ended: bool = False
    """Take episodes that were cut off as ended."""

    @model_validator(mode="after")
    def _check_path(self) -> Self:
        if self.path is None and self.changed_keys():
            raise ValueError("has settings, but no eval.logs.path")
        return self


class ControlEvalConfig(EvalConfig):
    metric: Literal["return", "success_once", "success_at_end", "length"] = "return"
    """What decides the best checkpoint and stop.reward: return, success_once, success_at_end or length."""
    deterministic: bool = True
    """Take the most likely action; false samples one."""
    num_envs: EnvCount = 10
    """The most copies of the env that an evaluation makes."""
    max_episode_steps: Count = 30_000
    """Cut an evaluation episode off here, for envs that have no time limit."""
    logs: LogsConfig = Field(default_factory=LogsConfig)

    @model_validator(mode="after")
    def _check_logs(self) -> Self:
        if self.logs.path and (self.metric != "return" or not self.episodes):
            raise ValueError(
                "on logs estimates the return, so it needs eval.metric=return and eval.episodes above 0"
            )
        return self


class ControlConfig(RunConfig):
    env: EnvConfig
    model: ModelConfig = Field(default_factory=ModelConfig)
    eval: ControlEvalConfig = Field(default_factory=ControlEvalConfig)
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
    def _check_rollouts(self) -> Self:
        steps = getattr(self, "rollout_steps", 1) * self.env.num_envs * max(self.workers.count, 1)
        if steps > MAX_ROLLOUT:
            raise ValueError(f"rollout_steps times the number of envs must be at most {MAX_ROLLOUT:,}.")
        return self

    def for_evaluation(self) -> Self:
        # Workers simulate on the CPU. A GPU's simulator is another task, and cannot follow it in one process.
        device = "cpu" if self.workers.count and self.device == "auto" else self.device
        config = super().for_evaluation().replace(device=device, workers=WorkersConfig())
        return config.replace(engine="torch", env={"num_envs": 1, "compiled": False})

    def _task_settings(self) -> dict[str, Any]:
        network, logs = self.model.network, self.eval.logs
        return super()._task_settings() | {
            "env.id": identity.of_code(self.env.id),
            "env.kwargs": self.env.kwargs,
            "env.action_masks": self.env.action_masks,
            "model.network": network and identity.of_code(network),
            "eval.deterministic": self.eval.deterministic,
            "eval.max_episode_steps": self.eval.max_episode_steps,
            **{f"eval.logs.{key}": value for key, value in logs},
            "eval.logs.path": logs.path and identity.of_data(logs.path),
        }

    def label(self) -> str:
        env = re.split(r"[:/]", references.name_of(self.env.id))[-1]
        return self.name or f"{super().label()}-{env}"
