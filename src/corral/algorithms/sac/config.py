from collections.abc import Mapping
from typing import ClassVar, Self

from pydantic import Field, model_validator

from corral.control.config.model import ModelWithCritics, ReluModelConfig, Widths
from corral.control.config.off_policy import OffPolicyConfig
from corral.core.fields import NameOrCode, Positive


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

    @model_validator(mode="after")
    def _check_target(self) -> Self:
        if self.target_entropy is not None and not self.tune_entropy_coef:
            raise ValueError("target_entropy needs tune_entropy_coef=true.")
        return self
