"""The keys that every control algorithm has."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from corral.core import references
from corral.core.config import EvalConfig, RunConfig
from corral.core.fields import Arguments, Code, Count, Fraction, NameOrCode, between
from corral.core.section import Section

_DEFAULT_HIDDEN = (64, 64)

EnvCount = Annotated[int, between(1, 65_536)]


class EnvConfig(Section):
    shorthand: ClassVar[str] = "id"

    id: NameOrCode
    """A Gymnasium id, as in env=CartPole-v1, or a factory: package.module:function or file.py:function."""
    kwargs: Arguments = Field(default_factory=dict)
    """Arguments for the env or its factory."""
    num_envs: EnvCount = 8
    """Copies of the env that step together."""
    action_masks: bool = True
    """Obey the env's action masks, if it gives any."""


class ModelConfig(Section):
    hidden: Annotated[tuple[Annotated[int, between(1, 16_384)], ...], Field(max_length=64)] = _DEFAULT_HIDDEN
    """The widths of the MLP's hidden layers."""
    activation: Literal["tanh", "relu"] = "tanh"
    """The MLP's activation: tanh or relu."""
    network: Code | None = None
    """Your own torch module in place of the MLP, built as network(inputs, outputs, **kwargs)."""
    kwargs: Arguments = Field(default_factory=dict)
    """Arguments for model.network."""

    @model_validator(mode="after")
    def _check_one_network(self) -> Self:
        if self.network is None and self.kwargs:
            raise ValueError("has kwargs but no model.network to take them")
        if self.network is not None and (self.hidden, self.activation) != (_DEFAULT_HIDDEN, "tanh"):
            raise ValueError(
                "has its own network, which hidden and activation do not shape: leave them at "
                "[64, 64] and tanh, and give the network's arguments in model.kwargs"
            )
        return self


class ControlEvalConfig(EvalConfig):
    metric: Literal["return", "success", "length"] = "return"
    """What decides the best checkpoint and stop.reward: return, success or length."""
    deterministic: bool = True
    """Take the most likely action; false samples one."""
    num_envs: EnvCount = 10
    """The most copies of the env that an evaluation makes."""
    max_episode_steps: Count = 30_000
    """Cut an evaluation episode off here, for envs that have no time limit."""


class ControlConfig(RunConfig):
    headline: ClassVar[str] = "episode_return"

    env: EnvConfig
    model: ModelConfig = Field(default_factory=ModelConfig)
    eval: ControlEvalConfig = Field(default_factory=ControlEvalConfig)
    engine: Literal["auto", "fused", "torch"] = "auto"
    """fused runs MLPs on a CPU as compiled kernels, torch runs anything, and auto picks."""
    gamma: Fraction = 0.99
    """The discount of each later step's reward."""
    normalize_observations: bool = True
    """Standardise observations by their running mean and variance."""

    @model_validator(mode="after")
    def _check_engine(self) -> Self:
        if self.engine == "fused" and self.model.network is not None:
            raise ValueError("engine=fused runs only the built-in MLP, not model.network. Use engine=auto.")
        if self.engine == "fused" and self.device not in ("auto", "cpu"):
            raise ValueError(f"engine=fused runs only on the CPU, not on {self.device}. Use engine=auto.")
        return self

    def check(self) -> None:
        from corral.control.envs import make_envs  # Gymnasium is slow to import.

        super().check()
        if self.init_from or self.model.network or self.device not in ("auto", "cpu"):  # These need torch.
            self.replace(engine="torch").build().close()
        else:
            make_envs(self.env, self.env.num_envs, self.seed).close()

    def for_evaluation(self) -> Self:
        return super().for_evaluation().replace(engine="torch", env={"num_envs": 1})

    def _task_settings(self) -> list[Any]:
        env = references.name_of(self.env.id), sorted(self.env.kwargs.items())
        return [*super()._task_settings(), *env, self.eval.deterministic, self.eval.max_episode_steps]

    def label(self) -> str:
        env = re.split(r"[:/]", references.name_of(self.env.id))[-1]
        return self.name or f"{super().label()}-{env}"
