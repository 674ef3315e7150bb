"""The keys that every language-model algorithm has."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, model_validator

from corral.core import identity, references
from corral.core.config import CheckpointConfig, EvalConfig, LogConfig, RunConfig, StopConfig
from corral.core.errors import suggest
from corral.core.fields import Arguments, Code, Count, NonNegative, Positive, at_least, between
from corral.core.schedule import Scheduled, Staged, stages
from corral.core.section import Section, entries
from corral.language.config.data import DataConfig, RewardConfig
from corral.language.config.model import GenerationConfig, LanguageModelConfig

MAX_SIZE = 2**22
"""Of a step's completions, and of one's tokens. A step is held in memory, so more is a slip of the hand."""
NUMBERED_GAMES = "corral.language.turns.environment:numbered_games"


def _rewards(value: Any) -> Any:
    return entries(value, "name", "[exact_match, {name: length, weight: 0.1}]")


def _tools(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value] if value else []


class EnvironmentConfig(Section):
    shorthand: ClassVar[str] = "name"
    is_optional: ClassVar[bool] = True

    name: Code | None = None
    """A class with reset and step, as file.py:Class. Each completion plays one of its own."""
    kwargs: Arguments = Field(default_factory=dict)
    """Its arguments."""

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if self.kwargs and self.name is None:
            raise ValueError("needs a name for its kwargs to apply")
        return self


class LanguageStopConfig(StopConfig):
    steps: Count | None = 200
    """Stop after this many batches; null for no limit."""


class LanguageCheckpointConfig(CheckpointConfig):
    every_seconds: NonNegative = 900.0
    keep: Count = 2


class LanguageEvalConfig(EvalConfig):
    metric: str = "reward"
    """What decides the best checkpoint and stop.reward: reward, pass@K or reward_NAME."""
    every_steps: Count = 20
    episodes: Annotated[int, at_least(0)] = 32
    """Held-out prompts in each evaluation during training; 0 for no evaluation."""
    samples: Annotated[int, between(1, 4096)] = 4
    """Completions of each held-out prompt, and the largest K of pass@K."""
    temperature: NonNegative | None = None
    """0 takes the likeliest tokens; null for the training temperature."""
    pass_reward: float = 1.0
    """The value of eval.pass_metric at which a completion passes."""
    pass_metric: str | None = None
    """What says that a completion is right, for pass@K: reward_NAME or reward; null for the total."""

    def pass_sizes(self) -> list[int]:
        return sorted({*(2**power for power in range(self.samples.bit_length())), self.samples})


_TRL_KEYS = {
    "assistant_only_loss": ("data.completion_column, and the loss is always on the assistant's tokens",),
    "beta": ("kl_coef",),
    "environment_factory": ("environment",),
    "epsilon": ("clip",),
    "epsilon_high": ("clip_high",),
    "eval_dataset": ("data.eval_path",),
    "fsdp": ("model.shard",),
    "importance_sampling_level": ("ratio",),
    "learning_rate": ("lr",),
    "loss_type": ("variant", "loss_average"),
    "max_completion_length": ("max_new_tokens",),
    "max_prompt_length": ("data.max_prompt_tokens",),
    "max_steps": ("stop.steps, which counts batches",),
    "max_tool_calling_iterations": ("max_turns, which also counts the last reply",),
    "num_generations": ("group_size",),
    "num_iterations": ("epochs",),
    "num_train_epochs": ("stop.steps, which counts batches of prompts_per_step",),
    "peft_config": ("model.lora",),
    "per_device_train_batch_size": ("prompts_per_step for the batch, and micro_batch_tokens for memory",),
    "processing_class": ("model.tokenizer",),
    "reward_funcs": ("rewards",),
    "scale_rewards": ("normalize_advantages",),
    "train_dataset": ("data.path",),
    "use_vllm": ("generation.backend",),
    "vllm_server_base_url": ("generation.url",),
}


class LanguageConfig(RunConfig):
    foreign_keys: ClassVar[Mapping[str, tuple[str, ...]]] = _TRL_KEYS
    fixed_keys: ClassVar[tuple[str, ...]] = (*RunConfig.fixed_keys, "data.holdout")

    lr: Scheduled = 1e-5
    """The learning rate: a number, or a schedule. LoRA wants about ten times more."""
    stop: LanguageStopConfig = Field(default_factory=LanguageStopConfig)
    checkpoint: LanguageCheckpointConfig = Field(default_factory=LanguageCheckpointConfig)
    eval: LanguageEvalConfig = Field(default_factory=LanguageEvalConfig)
    log: LogConfig = Field(default_factory=LogConfig)
    model: LanguageModelConfig
    data: DataConfig
    rewards: Annotated[tuple[RewardConfig, ...], BeforeValidator(_rewards)] = ()
    """Built-ins' names or file.py:function, as in [math_answer, {name: length, weight: 0.1}]."""
    tools: Annotated[tuple[Code, ...], BeforeValidator(_tools)] = ()
    """Functions that the model may call, as in [file.py:search]."""
    environment: EnvironmentConfig = Field(default_factory=EnvironmentConfig)
    max_turns: Annotated[int, between(1, 4096)] = 8
    """The most turns that the model gets in one completion, with tools or an environment."""
    call_timeout_seconds: Annotated[float, between(0.001, 1e6)] = 30.0
    """How long one call of a tool or an environment may take."""
    max_concurrent_calls: Annotated[int, between(1, 4096)] = 64
    """How many such calls run at once."""
    prompts_per_step: Annotated[int, between(1, 65_536)] = 8
    """Prompts in a batch, over all ranks together."""
    max_new_tokens: Staged = 256
    """The longest completion, with all its turns and their replies: a number, or [step, value] pairs."""
    temperature: Positive = 1.0
    """Of sampling, and so of the probabilities that are trained."""
    weight_decay: NonNegative = 0.0
    """AdamW's decay of the weights that train."""
    max_grad_norm: Positive | None = 1.0
    """Scale longer gradients down to this norm; null for no limit."""
    micro_batch_tokens: Count = 1024
    """Tokens in one forward and backward pass. It sets memory, and never the gradient."""
    generation_tokens: Count = 16_384
    """Rows times their longest possible length in one batch that is generated locally. It sets memory."""
    generation: GenerationConfig = Field(default_factory=GenerationConfig)

    @model_validator(mode="before")
    @classmethod
    def _number_the_games(cls, values: Any) -> Any:
        """An environment needs no data."""
        environment, data = values.get("environment"), values.get("data", {})
        if isinstance(environment, Mapping) and environment.get("name") and isinstance(data, Mapping):
            return {**values, "data": {"path": NUMBERED_GAMES, **data}}
        return values

    @model_validator(mode="after")
    def _check_metric(self) -> Self:
        rewards = self.reward_metrics()
        if (deciding := self.eval.pass_metric) is not None and deciding not in rewards:
            raise ValueError(f"Unknown eval.pass_metric '{deciding}'.{suggest(deciding, rewards)}")
        if self.eval.metric not in (known := self._eval_metrics()):
            raise ValueError(f"Unknown eval.metric '{self.eval.metric}'.{suggest(self.eval.metric, known)}")
        if self.longest_completion() > MAX_SIZE:
            raise ValueError(f"max_new_tokens must be at most {MAX_SIZE:,}.")
        return self

    @model_validator(mode="after")
    def _check_turns(self) -> Self:
        if not self.has_many_turns():
            if keys := self.changed_keys("max_turns", "call_timeout_seconds", "max_concurrent_calls"):
                raise ValueError(f"{keys[0]} applies only with tools or an environment.")
        elif self.data.chat is False:
            raise ValueError("tools and an environment need the chat template: leave data.chat at null.")
        if self.tools and "tools" in self.data.chat_template_kwargs:
            raise ValueError("Give either tools or data.chat_template_kwargs.tools, not both.")
        if self.environment.name and "environment" in self.reward_labels():
            raise ValueError("reward_environment is the environment's own reward. Rename your function.")
        return self

    def has_many_turns(self) -> bool:
        return bool(self.tools or self.environment.name)

    def is_rewarded(self) -> bool:
        return bool(self.rewards or self.environment.name)

    def reward_metrics(self) -> list[str]:
        labels = self.reward_labels() + (["environment"] if self.environment.name else [])
        return ["reward", *(f"reward_{label}" for label in labels)]

    def _eval_metrics(self) -> list[str]:
        return self.sampled_metrics()

    def sampled_metrics(self) -> list[str]:
        return [*self.reward_metrics(), *(f"pass@{k}" for k in self.eval.pass_sizes())]

    def reward_labels(self) -> list[str]:
        labels = [reward.label() for reward in self.rewards]
        repeats = [labels[:index].count(label) for index, label in enumerate(labels)]
        return [f"{label}_{n + 1}" if n else label for label, n in zip(labels, repeats, strict=True)]

    def longest_completion(self) -> int:
        return max(value for _, value in stages(self.max_new_tokens))

    def fixed_values(self) -> dict[str, Any]:
        # The model may move, but not change: it is also the reference and the tokenizer.
        names = {"model.name": self.model.name, "model.tokenizer": self.model.tokenizer or self.model.name}
        return super().fixed_values() | {key: Path(name).name for key, name in names.items()}

    def for_evaluation(self) -> Self:
        # Generating locally takes the whole model anyway.
        is_sharded = self.model.shard and self.generation.backend != "local"
        return super().for_evaluation().replace(model={"shard": is_sharded})

    def for_benchmark(self) -> Self:
        """To score the model as it is, with every row of the benchmark among the prompts."""
        data = self.data
        rows = {"path": data.eval_path or data.path, "eval_path": None, "eval_split": None, "holdout": 0}
        if data.eval_path or data.eval_split:
            rows["split"] = data.eval_split or "train"
        if references.is_code(data.eval_path) or Path(str(data.eval_path)).is_file():
            rows["subset"] = None  # It is that of data.path.
        return self.for_evaluation().replace(
            data=rows,
            init_from=self.init_from,
            stop={"reward": None},
            eval={"episodes": 0, "at_start": False},
        )

    def _task_settings(self) -> dict[str, Any]:
        data = self.data
        settings = super()._task_settings() | {
            "rewards": [(reward.weight, reward.kwargs, reward.columns) for reward in self.rewards],
            **{f"data.{key}": value for key, value in data},
            "data.path": None if data.eval_path else identity.of_data(data.path),
            "data.eval_path": data.eval_path and identity.of_data(data.eval_path),
            **{
                f"eval.{key}": value
                for key, value in self.eval
                if key not in ("every_steps", "at_start", "samples")
            },
            "model.name": identity.of_data(self.model.name),
            "temperature": self.temperature,
            "max_new_tokens": self.max_new_tokens,
            "tools": [identity.of_code(tool).digest for tool in self.tools],
            "environment.name": self.environment.name and identity.of_code(self.environment.name),
            "environment.kwargs": self.environment.kwargs,
            "max_turns": self.max_turns,
        }
        for index, reward in enumerate(self.rewards):
            code = identity.of_data(reward.model) if reward.model else identity.of_code(reward.name)
            settings[f"rewards.{index}"] = code
        return settings

    def label(self) -> str:
        return self.name or f"{super().label()}-{Path(self.model.name).name}"
