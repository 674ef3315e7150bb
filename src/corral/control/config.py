"""The keys that every control algorithm has."""

import re
from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from corral.core import references, registry
from corral.core.config import EvalConfig, RunConfig, WorkersConfig
from corral.core.errors import require_extra
from corral.core.fields import (
    AbsolutePath,
    Arguments,
    Code,
    Count,
    Fraction,
    NameOrCode,
    NonNegative,
    Positive,
    at_least,
    between,
)
from corral.core.protocols import Outcomes
from corral.core.schedule import Scheduled, highest
from corral.core.section import Section

if TYPE_CHECKING:
    from corral.runtime.algorithm import Algorithm

MAX_BATCH = 2**24

EnvCount = Annotated[int, between(1, 65_536)]
Width = Annotated[int, between(1, 16_384)]
Widths = Annotated[tuple[Width, ...], Field(max_length=64)]


def _check_convolution(layer: Any) -> Any:
    def is_within(number: Any, low: int, high: int) -> bool:
        return type(number) is int and low <= number <= high

    match layer:
        case [channels, kernel, stride, *padding] if len(padding) < 2:
            sides = kernel if isinstance(kernel, list | tuple) and len(kernel) == 2 else [kernel]
            sizes = [is_within(size, 1, 64) for size in (*sides, stride)]
            if is_within(channels, 1, 4096) and all(sizes) and all(is_within(p, 0, 64) for p in padding):
                return channels, kernel if len(sides) == 1 else tuple(sides), stride, *padding
    raise ValueError(
        "must be [channels, kernel, stride] or [channels, kernel, stride, padding], as in [[32, 3, 2]], "
        "with 1 to 4,096 channels and sizes up to 64"
    )


Convolution = Annotated[tuple[Any, ...], BeforeValidator(_check_convolution)]


class EnvConfig(Section):
    shorthand: ClassVar[str] = "id"

    id: NameOrCode
    """A Gymnasium id, as in env=CartPole-v1, or a factory: package.module:function or file.py:function."""
    kwargs: Arguments = Field(default_factory=dict)
    """Arguments for the env or its factory."""
    num_envs: EnvCount = 8
    """Copies of the env that step together, in each worker if there are workers."""
    action_masks: bool = True
    """Obey the env's action masks, if it gives any."""
    bootstrap_on_success: bool = False
    """Count the value of the state in which an episode ended with success, as after a time limit."""
    partial_resets: bool = True
    """For ManiSkill: in training, start anew on success or failure. false plays on to the time limit."""

    def identity(self) -> str:
        """The same for the same env, wherever its file has moved."""
        return ascii((references.name_of(self.id), sorted(self.kwargs.items())))


class ModelConfig(Section):
    hidden: Widths = (64, 64)
    """The widths of the MLP's hidden layers."""
    activation: Literal["tanh", "relu"] = "tanh"
    """The MLP's activation: tanh or relu."""
    network: Code | None = None
    """Your own torch module in place of the MLP, built as network(inputs, outputs, **kwargs)."""
    kwargs: Arguments = Field(default_factory=dict)
    """Arguments for model.network."""
    convolutions: Annotated[tuple[Convolution, ...], Field(max_length=64)] | None = None
    """The layers that read images, each [channels, kernel, stride]; null to choose by the image's size."""
    image_activation: Literal["relu", "elu"] = "relu"
    """The activation of the layers that read images: relu or elu."""
    image_features: Width | None = 512
    """The width of a dense layer after the convolutions; null for none."""

    @model_validator(mode="after")
    def _check_one_network(self) -> Self:
        if self.network is None and self.kwargs:
            raise ValueError("has kwargs but no model.network to take them")
        if self.network is not None and self.changed_keys("hidden", "activation"):
            hidden, activation = (type(self).model_fields[key].default for key in ("hidden", "activation"))
            raise ValueError(
                "has its own network, which hidden and activation do not shape: leave them at "
                f"{list(hidden)} and {activation}, and give the network's arguments in model.kwargs"
            )
        return self

    def image_keys_set(self) -> list[str]:
        changed = self.changed_keys("image_activation", "image_features")
        return [f"model.{key}" for key in ["convolutions"] * bool(self.convolutions) + changed]


class ActorCriticConfig(ModelConfig):
    lstm: Annotated[int, between(1, 4096)] | None = None
    """The size of an LSTM that gives the policy a memory of its episode; null for none."""
    log_std: Annotated[float, between(-10, 2)] = -0.5
    """The first log standard deviation of Box actions, where -1 to 1 spans a bounded range."""


class ReluModelConfig(ModelConfig):
    activation: Literal["tanh", "relu"] = "relu"
    """The MLP's activation: tanh or relu."""


class WideModelConfig(ReluModelConfig):
    hidden: Widths = (256, 256)
    """The widths of the MLP's hidden layers."""


class QNetworkConfig(ReluModelConfig):
    hidden: Widths = (128, 128)
    """The widths of the MLP's hidden layers."""
    dueling: bool = True
    """Predict the state's value and each action's advantage, and add them."""


class LogsConfig(Section):
    shorthand: ClassVar[str] = "path"

    path: AbsolutePath | None = None
    """Evaluate during training on these logs, in place of the env: a file, a folder or a pattern."""
    estimator: Literal["is", "pdis", "wis", "wpdis", "dm", "dr", "wdr"] = "dm"
    """The estimate that stands for the return. dm, dr and wdr fit a model at each evaluation."""
    gamma: Fraction = 0.99
    """The discount of each later step's reward in that estimate."""
    horizon: Count | None = None
    """How many steps of an episode count; null for the longest episode's."""
    columns: dict[str, str] = Field(default_factory=dict)
    """Which column plays a role, as in {reward: click}."""
    assume_ended: bool = False
    """Take episodes that were cut off as ended."""

    @model_validator(mode="after")
    def _check_path(self) -> Self:
        if self.path is None and self.changed_keys():
            raise ValueError("has settings, but no eval.logs.path")
        return self


class ControlEvalConfig(EvalConfig):
    metric: Literal["return", "success_once", "success_at_end", "length"] = "return"
    """What decides the best checkpoint and stop.reward: return, success_once, success_at_end or length."""
    deterministic: bool = True
    """Take the most likely action; false samples one."""
    num_envs: EnvCount = 10
    """The most copies of the env that an evaluation makes."""
    max_episode_steps: Count = 30_000
    """Cut an evaluation episode off here, for envs that have no time limit."""
    logs: LogsConfig = Field(default_factory=LogsConfig)

    @model_validator(mode="after")
    def _check_logs(self) -> Self:
        if self.logs.path and (self.metric != "return" or not self.episodes):
            raise ValueError(
                "on logs estimates the return, so it needs eval.metric=return and eval.episodes above 0"
            )
        return self


class ControlConfig(RunConfig):
    env: EnvConfig
    model: ModelConfig = Field(default_factory=ModelConfig)
    eval: ControlEvalConfig = Field(default_factory=ControlEvalConfig)
    workers: WorkersConfig = Field(default_factory=WorkersConfig)
    engine: Literal["auto", "fused", "torch"] = "auto"
    """fused runs MLPs on a CPU as compiled kernels, torch runs anything, and auto picks."""
    gamma: Fraction = 0.99
    """The discount of each later step's reward."""
    normalize_observations: bool = True
    """Standardise observations by their running mean and variance."""
    clip_rewards: bool = False
    """Learn from rewards clipped to between -1 and 1. Reported returns stay the env's own."""

    @model_validator(mode="after")
    def _check_engine(self) -> Self:
        if self.engine == "fused" and self.model.network is not None:
            raise ValueError("engine=fused runs only the built-in MLP, not model.network. Use engine=auto.")
        if self.engine == "fused" and self.device not in ("auto", "cpu"):
            raise ValueError(f"engine=fused runs only on the CPU, not on {self.device}. Use engine=auto.")
        return self

    def check(self) -> None:
        super().check()
        self.workers.check()
        if self._check_by_building():
            with closing(self.replace(workers=WorkersConfig()).build()) as algorithm:
                self.evaluator(algorithm)

    def _check_by_building(self) -> bool:
        """Where the envs alone can show all that may be wrong, this starts only them, which is quicker."""
        from corral.control.envs import maker_for  # Gymnasium is slow to import.

        is_elsewhere, has_files = self.device not in ("auto", "cpu"), self.init_from or self.eval.logs.path
        if is_elsewhere or has_files or self.model.network or self.model.image_keys_set():
            return True
        with closing(maker_for(self)(self.env, self.env.num_envs, self.seed)) as envs:
            return bool(envs.observation_codec.images)

    def evaluator(self, algorithm: "Algorithm") -> Callable[[int, int], Outcomes]:
        if not self.eval.logs.path:
            return super().evaluator(algorithm)
        require_extra("ope", "eval.logs")
        return references.resolve(registry.LOG_EVALUATOR, "eval.logs")(self, algorithm.policy)

    def for_evaluation(self) -> Self:
        return super().for_evaluation().replace(engine="torch", env={"num_envs": 1}, workers=WorkersConfig())

    def _task_settings(self) -> list[Any]:
        logs = [self.eval.logs] if self.eval.logs.path else []
        return [
            *super()._task_settings(),
            self.env.identity(),
            self.eval.deterministic,
            self.eval.max_episode_steps,
            *logs,
        ]

    def label(self) -> str:
        env = re.split(r"[:/]", references.name_of(self.env.id))[-1]
        return self.name or f"{super().label()}-{env}"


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
    def _check_rollouts(self) -> Self:
        if self.rollout_steps * self.env.num_envs * max(self.workers.count, 1) > MAX_BATCH:
            raise ValueError(f"rollout_steps times the number of envs must be at most {MAX_BATCH:,}.")
        if self.engine == "fused" and self.model.lstm:
            raise ValueError("engine=fused runs only the built-in MLP, not model.lstm. Use engine=auto.")
        if self.cuda_graphs and self.model.lstm:
            raise ValueError("cuda_graphs cannot hold model.lstm, whose sequences differ in length.")
        return self

    def _check_by_building(self) -> bool:
        return self.cuda_graphs or super()._check_by_building()

    def for_evaluation(self) -> Self:
        return super().for_evaluation().replace(cuda_graphs=False)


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
        *("env.num_envs", "workers.count", "clip_rewards", "warmup_steps"),
        *("replay.size", "replay.prioritized", "replay.alpha", "replay.frame_stack"),
    )

    replay: ReplayConfig = Field(default_factory=ReplayConfig)
    normalize_observations: bool = False
    """Standardise observations by their running mean and variance."""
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

    def _check_by_building(self) -> bool:
        return True  # Only then does it show whether the spaces suit it, and the buffer fits.

    def for_evaluation(self) -> Self:
        return super().for_evaluation().replace(replay={"size": 1}, warmup_steps=0)
