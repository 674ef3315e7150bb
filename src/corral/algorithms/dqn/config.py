from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, field_validator, model_validator

from corral.control.config.model import ReluModelConfig, Widths
from corral.control.config.off_policy import OffPolicyConfig, ReplayConfig
from corral.core.fields import Count, NameOrCode, Positive, between
from corral.core.schedule import Scheduled, highest

_EPSILON: Any = {"start": 1.0, "end": 0.05, "steps": 20_000}


class QNetworkConfig(ReluModelConfig):
    hidden: Widths = (128, 128)
    layer_norm: bool | None = None  # type: ignore[assignment]
    """Put a LayerNorm before each of the MLP's activations; null for wherever the network can have one."""
    dueling: bool = False
    """Predict the state's value and each action's advantage, and add them."""


class DQNReplayConfig(ReplayConfig):
    size: Count = 100_000
    n_step: Annotated[int, between(1, 100)] = 4


class DQNConfig(OffPolicyConfig):
    """Deep Q-Networks."""

    search_space: ClassVar[Mapping[str, str]] = {
        "lr": "log:5e-5:3e-3",
        "gamma": "0.95,0.98,0.99,0.995,0.999",
        "minibatch_size": "32,64,128,256",
        "updates_per_step": "log:0.05:0.5",
        "target_every_updates": "log:10:2000",
        "replay.n_step": "1:5",
    }

    algorithm: NameOrCode = "dqn"
    """dqn, or your own subclass of DQN as file.py:Class."""
    model: QNetworkConfig = Field(default_factory=QNetworkConfig)
    replay: DQNReplayConfig = Field(default_factory=DQNReplayConfig)
    normalize_observations: bool | None = None  # type: ignore[assignment]
    """Standardise observations; null for true, unless model.network is yours and may expect them raw."""
    lr: Scheduled = 5e-4
    updates_per_step: Annotated[Positive, between(0, 1_000)] = 0.25
    minibatch_size: Annotated[int, between(1, 2**20)] = 64
    double: bool = True
    """Let the learned network choose the next action, and the target network value it."""
    epsilon: Scheduled = _EPSILON
    """The chance of a random action: a number or a schedule."""
    target_every_updates: Count = 100
    """Updates between moves of the target network."""
    tau: Annotated[Positive, between(0, 1)] = 1.0
    """The share of the way that the target network moves towards the learned one each time."""
    max_grad_norm: Positive | None = 10.0

    @field_validator("epsilon", mode="before")
    @classmethod
    def _complete_epsilon(cls, value: Any) -> Any:
        """`epsilon.steps=N` alone changes the default schedule."""
        return {**_EPSILON, **value} if isinstance(value, dict) and "start" not in value else value

    @model_validator(mode="after")
    def _check_epsilon(self) -> Self:
        if highest(self.epsilon) > 1:
            raise ValueError("epsilon is a probability, so it must be at most 1.")
        return self
