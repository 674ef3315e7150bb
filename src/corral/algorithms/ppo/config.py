from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from corral.control.config import ControlConfig, ModelConfig
from corral.core.fields import Count, Fraction, NameOrCode, NonNegative, Positive, between
from corral.core.schedule import Scheduled

MAX_BATCH = 2**24


class PPOModelConfig(ModelConfig):
    log_std: Annotated[float, between(-10, 2)] = -0.5
    """The first log standard deviation of Box actions, where -1 to 1 spans a bounded range."""


class PPOConfig(ControlConfig):
    """Proximal Policy Optimization."""

    fixed_keys: ClassVar[tuple[str, ...]] = (*ControlConfig.fixed_keys, "model.log_std", "normalize_rewards")

    algorithm: NameOrCode = "ppo"
    """ppo, or your own subclass of PPO as file.py:Class."""
    model: PPOModelConfig = Field(default_factory=PPOModelConfig)
    normalize_rewards: bool = True
    """Scale rewards so that values are near 1. Reported returns stay the env's own."""
    normalize_advantages: bool = True
    """Standardise each batch's advantages."""
    rollout_steps: Count = 256
    """Steps of each env in a batch."""
    minibatch_size: Count = 64
    """Rows in an update. A batch that does not divide evenly makes slightly smaller ones."""
    epochs: Count = 10
    """Passes over each batch."""
    gae_lambda: Fraction = 0.95
    """Advantages from one step (0) to whole returns (1)."""
    clip: Scheduled = 0.2
    """How far a probability ratio may move from 1 and still gain: a number or a schedule."""
    target_kl: Positive | None = None
    """End a batch's updates, before the step, at the first minibatch whose KL is above this."""
    value_coef: NonNegative = 0.5
    """The weight of the squared error of values."""
    value_clip: Positive | None = None
    """How far a value may move in a batch and still gain; null for no limit."""
    entropy_coef: Scheduled = 0.0
    """The weight of the entropy bonus: a number or a schedule."""
    max_grad_norm: Positive | None = 0.5
    """Scale longer gradients down to this norm; null for no limit."""

    @model_validator(mode="after")
    def _check_batch(self) -> Self:
        if self.rollout_steps * self.env.num_envs > MAX_BATCH:
            raise ValueError(f"rollout_steps times env.num_envs must be at most {MAX_BATCH:,}.")
        return self
