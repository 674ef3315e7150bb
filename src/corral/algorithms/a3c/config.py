from collections.abc import Mapping
from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from corral.control.config.on_policy import OnPolicyConfig
from corral.core.config import WorkersConfig
from corral.core.fields import Count, NameOrCode, at_least, between
from corral.core.schedule import Scheduled


class A3CWorkersConfig(WorkersConfig):
    count: Annotated[int, between(0, 1024)] = 2
    """Processes that step envs and compute gradients; 0 does both in the run's own, which is A2C."""


class A3CConfig(OnPolicyConfig):
    """Asynchronous Advantage Actor-Critic."""

    search_space: ClassVar[Mapping[str, str]] = {
        "lr": "log:1e-4:5e-3",
        "gamma": "0.95,0.98,0.99,0.995,0.999",
        "gae_lambda": "0.8:1",
        "rollout_steps": "log:5:64",
        "entropy_coef": "log:1e-4:0.05",
        "normalize_advantages": "false,true",
        "model.log_std": "-1.5:1",
    }

    algorithm: NameOrCode = "a3c"
    """a3c, or your own subclass of A3C as file.py:Class."""
    workers: A3CWorkersConfig = Field(default_factory=A3CWorkersConfig)
    lr: Scheduled = 1e-3
    normalize_advantages: bool = False
    """Standardise the advantages of each gradient's rollout."""
    rollout_steps: Count = 20
    """Steps of each env in the fragment that one gradient is computed from."""
    max_staleness: Annotated[int, at_least(0)] | None = None
    """Drop a gradient if more updates than this were taken since its weights; null keeps all."""
    report_steps: Count = 2_000
    """Steps between rows of metrics, and so between chances to evaluate, save or stop."""

    @model_validator(mode="after")
    def _check_workers_device(self) -> Self:
        if self.workers.count and self.device not in ("auto", "cpu"):
            raise ValueError(f"A3C's workers compute on the CPU. To use {self.device}, set workers.count=0.")
        return self
