from collections.abc import Mapping
from typing import ClassVar, Self

from pydantic import Field, model_validator

from corral.core.fields import NameOrCode
from corral.language.config.base import LanguageConfig, LanguageEvalConfig
from corral.language.config.data import DemonstrationsConfig


class SFTEvalConfig(LanguageEvalConfig):
    metric: str = "log_likelihood"
    """What decides the best checkpoint: log_likelihood or, with rewards, reward, pass@K or reward_NAME."""


class SFTConfig(LanguageConfig):
    """Supervised fine-tuning of a language model."""

    headline: ClassVar[str] = "loss"
    search_space: ClassVar[Mapping[str, str]] = {"lr": "log:3e-6:1e-3"}
    refused_keys: ClassVar[Mapping[str, str]] = {
        "generation.max_importance_weight": "does not apply: sft trains on no samples."
    }

    algorithm: NameOrCode = "sft"
    """sft, or your own subclass of SFT as file.py:Class."""
    data: DemonstrationsConfig
    eval: SFTEvalConfig = Field(default_factory=SFTEvalConfig)

    @model_validator(mode="after")
    def _check_unused(self) -> Self:
        if self.environment.name:
            raise ValueError("sft learns from demonstrations alone, and plays no environment.")
        if not self.rewards:
            sampling = [
                f"eval.{key}" for key in self.eval.changed_keys("samples", "temperature", "pass_reward")
            ]
            if keys := sampling + self.changed_keys("generation"):
                raise ValueError(f"{keys[0]} applies only with rewards, since otherwise sft samples nothing.")
        return self

    def _eval_metrics(self) -> list[str]:
        return ["log_likelihood", *(super()._eval_metrics() if self.rewards else [])]
