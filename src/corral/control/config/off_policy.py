"""The keys of the replay buffer, and of the algorithms that learn from it."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from corral.control.config.base import ControlConfig, LogFilesConfig
from corral.core.fields import AbsolutePath, Count, Fraction, Positive, at_least, between
from corral.core.schedule import Scheduled, highest
from corral.core.section import Section


class ReplayLogsConfig(LogFilesConfig):
    path: AbsolutePath | None = None
    """Fill the buffer with these logs at the start: a file, a folder or a pattern."""

    @model_validator(mode="after")
    def _check_path(self) -> Self:
        if self.path is None and self.changed_keys():
            raise ValueError("has settings, but no replay.logs.path")
        return self


class ReplayConfig(Section):
    size: Count = 1_000_000
    """How many observations the buffer holds. The oldest make way."""
    n_step: Annotated[int, between(1, 100)] = 1
    """Steps of real rewards in each target, before a learned value takes over."""
    prioritized: bool = False
    """Replay transitions with large errors more often."""
    alpha: Fraction = 0.6
    """How much priorities count, from not at all (0) to in proportion (1)."""
    beta: Scheduled = 0.5
    """How much of their bias is corrected, from none (0) to all (1): a number or a schedule."""
    frame_stack: Annotated[int, between(1, 64)] | None = None
    """The frames in an image that your env stacks by itself; null for what Gymnasium or ale-py states."""
    hindsight: bool | Fraction = False
    """On a goal env, the share of transitions replayed with a goal that was reached later; true for 0.8."""
    logs: ReplayLogsConfig = Field(default_factory=ReplayLogsConfig)

    @model_validator(mode="after")
    def _check_priorities(self) -> Self:
        if not self.prioritized and self.changed_keys("alpha", "beta"):
            raise ValueError("has an alpha or a beta, which need replay.prioritized=true")
        if highest(self.beta) > 1:
            raise ValueError("needs a beta of at most 1")
        return self


class OffPolicyConfig(ControlConfig):
    """The keys of an algorithm that learns from a replay buffer."""

    fixed_keys: ClassVar[tuple[str, ...]] = (
        *ControlConfig.fixed_keys,
        *("env.num_envs", "workers.count", "clip_rewards", "warmup_steps", "model.critic_hidden"),
        *("replay.size", "replay.prioritized", "replay.alpha", "replay.frame_stack", "replay.hindsight"),
        *("replay.logs.path", "replay.logs.columns", "replay.logs.policy_batch"),
    )

    replay: ReplayConfig = Field(default_factory=ReplayConfig)
    normalize_observations: bool = False
    warmup_steps: Annotated[int, at_least(0)] = 1_000
    """Steps of random actions before the first update."""
    rollout_steps: Count = 1
    """Steps of each env between bursts of updates."""
    updates_per_step: Annotated[Positive, between(0, 1_000)] = 1.0
    """Updates for each step after the warm-up, on average."""
    minibatch_size: Annotated[int, between(1, 2**20)] = 256
    """Transitions in an update."""
    tau: Annotated[Positive, between(0, 1)] = 0.005
    """The share of the way that target networks move towards the learned ones each time."""
    max_grad_norm: Positive | None = None
    """Scale longer gradients down to this norm; null for no limit."""
    report_steps: Count = 500
    """Steps between rows of metrics, and so between chances to evaluate, save or stop."""

    @model_validator(mode="after")
    def _check_hindsight(self) -> Self:
        if self.replay.hindsight and self.env.schedule:
            raise ValueError("replay.hindsight would not follow an env that env.schedule changes. Give one.")
        return self

    def starting_from(self, init_from: str | None) -> Self:
        """A checkpoint's buffer already holds the logs."""
        return self.replace(init_from=init_from, replay={"logs": ReplayLogsConfig()})

    def for_evaluation(self) -> Self:
        return super().for_evaluation().replace(replay={"size": 1, "hindsight": False}, warmup_steps=0)
