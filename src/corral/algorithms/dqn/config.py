from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from corral.control.config import OffPolicyConfig, QNetworkConfig, ReplayConfig
from corral.core.fields import Count, NameOrCode, Positive, between
from corral.core.schedule import Scheduled, highest

_EPSILON: Any = {"start": 1.0, "end": 0.05, "steps": 20_000}


class DQNReplayConfig(ReplayConfig):
    size: Count = 100_000
    """How many observations the buffer holds. The oldest make way."""
    n_step: Annotated[int, between(1, 100)] = 3
    """Steps of real rewards in each target, before a learned value takes over."""


class DQNConfig(OffPolicyConfig):
    """Deep Q-Networks."""

    algorithm: NameOrCode = "dqn"
    """dqn, or your own subclass of DQN as file.py:Class."""
    model: QNetworkConfig = Field(default_factory=QNetworkConfig)
    replay: DQNReplayConfig = Field(default_factory=DQNReplayConfig)
    lr: Scheduled = 5e-4
    """The learning rate: a number, or a schedule such as {start: 1e-3, end: 0}."""
    updates_per_step: Annotated[Positive, between(0, 1_000)] = 0.25
    """Updates for each step after the warm-up, on average."""
    minibatch_size: Annotated[int, between(1, 2**20)] = 64
    """Transitions in an update."""
    double: bool = True
    """Let the learned network choose the next action, and the target network value it."""
    epsilon: Scheduled = _EPSILON
    """The chance of a random action: a number or a schedule."""
    target_every_updates: Count = 100
    """Updates between moves of the target network."""
    tau: Annotated[Positive, between(0, 1)] = 1.0
    """The share of the way that the target network moves towards the learned one each time."""
    max_grad_norm: Positive | None = 10.0
    """Scale longer gradients down to this norm; null for no limit."""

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
