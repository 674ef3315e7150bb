from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from corral.control.config.model import ModelWithCritics, ReluModelConfig, Widths
from corral.control.config.off_policy import OffPolicyConfig
from corral.core.fields import NameOrCode, Positive, at_least
from corral.core.protocols import State


class WideModelConfig(ReluModelConfig, ModelWithCritics):
    hidden: Widths = (256, 256)


class SACConfig(OffPolicyConfig):
    """Soft Actor-Critic."""

    fixed_keys: ClassVar[tuple[str, ...]] = (*OffPolicyConfig.fixed_keys, "entropy_coef", "tune_entropy_coef")

    search_space: ClassVar[Mapping[str, str]] = {
        "lr": "log:1e-4:3e-3",
        "gamma": "0.95,0.98,0.99,0.995,0.999",
        "minibatch_size": "64,128,256",
        "tau": "log:0.002:0.05",
        "replay.n_step": "1:5",
        "entropy_coef": "log:0.01:1",
    }

    algorithm: NameOrCode = "sac"
    """sac, or your own subclass of SAC as file.py:Class."""
    model: WideModelConfig = Field(default_factory=WideModelConfig)
    entropy_coef: Positive = 1.0
    """The weight of entropy beside rewards, at first. The paper calls it the temperature."""
    tune_entropy_coef: bool = True
    """Move entropy_coef so that the policy's entropy meets target_entropy."""
    target_entropy: float | None = None
    """For actions scaled to between -1 and 1; null for minus their number of dimensions."""
    anchor_steps: Annotated[int, at_least(0)] | None = None
    """For this many steps, limit how far the actor moves; null for 100,000 after bc or iql, and else 0."""

    @model_validator(mode="after")
    def _check_target(self) -> Self:
        if self.target_entropy is not None and not self.tune_entropy_coef:
            raise ValueError("target_entropy needs tune_entropy_coef=true.")
        return self

    def keys_of_policy(self, state: State) -> dict[str, Any]:
        """New critics and a high temperature would lead a policy of BC or IQL astray."""
        keys = {"entropy_coef": 0.01, "anchor_steps": 100_000} if "logs" in state else {}
        return super().keys_of_policy(state) | {key: keys[key] for key in keys if not self.changed_keys(key)}
