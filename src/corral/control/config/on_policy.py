"""The keys of an actor-critic, and of the algorithms that learn from rollouts."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from corral.control.config.base import ControlConfig
from corral.control.config.model import ModelWithCritics
from corral.core.fields import Count, Fraction, NonNegative, Positive, between
from corral.core.schedule import Scheduled

LogStd = Annotated[float, between(-10, 2)]


class ActorCriticConfig(ModelWithCritics):
    lstm: Annotated[int, between(1, 4096)] | None = None
    """The size of an LSTM that gives the policy a memory of its episode; null for none."""
    log_std: LogStd = -0.5
    """The first log standard deviation of Box actions, where -1 to 1 spans a bounded range."""


class OnPolicyConfig(ControlConfig):
    """The keys of an actor-critic that learns from its own latest rollouts."""

    fixed_keys: ClassVar[tuple[str, ...]] = (*ControlConfig.fixed_keys, "model.log_std", "normalize_rewards")

    model: ActorCriticConfig = Field(default_factory=ActorCriticConfig)
    normalize_rewards: bool = True
    """Scale rewards so that values are near 1. Reported returns stay the env's own."""
    normalize_advantages: bool = True
    """Standardise each batch's advantages."""
    rollout_steps: Count = 256
    """Steps of each env in a batch."""
    gae_lambda: Fraction = 0.95
    """Advantages from one step (0) to whole returns (1)."""
    finite_horizon_gae: bool = False
    """Take the weighted mean of the 1- to K-step advantages, instead of giving the last what is left."""
    value_coef: NonNegative = 0.5
    """The weight of the squared error of values."""
    entropy_coef: Scheduled = 0.0
    """The weight of the entropy bonus: a number or a schedule."""
    max_grad_norm: Positive | None = 0.5
    """Scale longer gradients down to this norm; null for no limit."""
    cuda_graphs: bool = False
    """On CUDA, replay acting and the gradient as graphs. It has never run on a GPU."""

    @model_validator(mode="after")
    def _check_lstm(self) -> Self:
        if self.engine == "fused" and self.model.lstm:
            raise ValueError("engine=fused runs only the built-in MLP, not model.lstm. Use engine=auto.")
        if self.cuda_graphs and self.model.lstm:
            raise ValueError("cuda_graphs cannot hold model.lstm, whose sequences differ in length.")
        return self

    def for_evaluation(self) -> Self:
        return super().for_evaluation().replace(cuda_graphs=False)
