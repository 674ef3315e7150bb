from collections.abc import Mapping
from typing import Annotated, ClassVar, Self

from pydantic import Field

from corral.control.config.model import ModelWithCritics, ReluModelConfig, Width, Widths
from corral.control.config.off_policy import OffPolicyConfig, ReplayConfig
from corral.core.fields import Count, Fraction, NameOrCode, NonNegative, Positive, at_least, between
from corral.core.schedule import Scheduled


class TD7ModelConfig(ReluModelConfig, ModelWithCritics):
    hidden: Widths = (256, 256)
    embedding: Width = 256
    """How many numbers stand for a state, and for a state with an action."""

    def for_encoders(self) -> Self:
        return self if self.network else self.model_copy(update={"activation": "elu"})


class TD7ReplayConfig(ReplayConfig):
    prioritized: bool = True
    alpha: Fraction = 0.4
    beta: Scheduled = 0.0


class TD7Config(OffPolicyConfig):
    """TD3 with learned embeddings of states and actions."""

    search_space: ClassVar[Mapping[str, str]] = {
        "lr": "log:1e-4:2e-3",
        "gamma": "0.95,0.98,0.99,0.995",
        "noise": "0.05:0.3",
        "target_every_updates": "log:20:500",
    }
    refused_keys: ClassVar[Mapping[str, str]] = dict.fromkeys(
        ("model.convolutions", "model.image_activation", "model.image_features", "replay.frame_stack"),
        "would do nothing, as td7 reads no images.",
    )

    algorithm: NameOrCode = "td7"
    """td7, or your own subclass of TD7 as file.py:Class."""
    model: TD7ModelConfig = Field(default_factory=TD7ModelConfig)
    replay: TD7ReplayConfig = Field(default_factory=TD7ReplayConfig)
    warmup_steps: Annotated[int, at_least(0)] = 10_000
    noise: Positive = 0.1
    """The std with which actions explore, where -1 to 1 spans their range."""
    target_noise: NonNegative = 0.2
    """The std of the noise that smooths the actions in targets. It is clipped at 2.5 stds."""
    actor_delay: Count = 2
    """Updates of the critics and the encoders for each one of the actor."""
    target_every_updates: Count = 250
    """Updates between moves of the target networks, and of the encoders that the others read."""
    tau: Annotated[Positive, between(0, 1)] = 1.0
