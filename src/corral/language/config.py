"""The keys that every language-model algorithm has."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from corral.core import identity, references
from corral.core.config import CheckpointConfig, EvalConfig, LogConfig, RunConfig, StopConfig
from corral.core.errors import suggest
from corral.core.fields import Arguments, Count, NameOrCode, NonNegative, Positive, at_least, between
from corral.core.schedule import Scheduled, Staged, stages
from corral.core.section import Section, entries

BUILT_IN_REWARDS = ("exact_match", "length", "math_answer", "pattern")
MAX_SIZE = 2**22
"""Of a step's completions, and of one's tokens. A step is held in memory, so more is a slip of the hand."""


def _place(value: Any) -> Any:
    """A file or folder as an absolute path, so that a run resumes from anywhere. A hub name stays."""
    if not isinstance(value, str | os.PathLike):
        return value
    path = os.path.expanduser(value)  # noqa: PTH111
    return str(Path(path).resolve()) if path and os.path.exists(path) else os.fspath(value)  # noqa: PTH110


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("must not be empty")
    return text


ModelName = Annotated[str, BeforeValidator(_place), AfterValidator(_not_blank)]
Source = Annotated[NameOrCode, BeforeValidator(_place)]


class LoraConfig(Section):
    shorthand: ClassVar[str] = "rank"

    rank: Annotated[int, between(1, 4096)] | None = None
    """Train LoRA adapters of this rank; null trains every weight."""
    alpha: Positive | None = None
    """The adapters' output is scaled by alpha / rank; null for twice the rank."""
    modules: tuple[str, ...] | None = None
    """The layers to adapt, as in [q_proj, v_proj]; null for every linear layer but the last."""

    @model_validator(mode="after")
    def _check_rank(self) -> Self:
        if self.rank is None and (self.alpha or self.modules):
            raise ValueError("needs a rank for its other keys to apply")
        return self


class LanguageModelConfig(Section):
    shorthand: ClassVar[str] = "name"

    name: ModelName
    """A Hugging Face causal model: its hub name or its folder."""
    lora: LoraConfig = Field(default_factory=LoraConfig)
    bf16: bool = False
    """Compute in bfloat16. The weights that train stay in float32."""
    gradient_checkpointing: bool = False
    """Save memory by computing each layer again in the backward pass."""


class DataConfig(Section):
    shorthand: ClassVar[str] = "path"

    path: Source
    """A .jsonl, .json, .csv or .parquet file, a hub dataset, or file.py:function that returns rows."""
    subset: str | None = None
    """A hub dataset's configuration."""
    split: str = "train"
    """A hub dataset's split to train on."""
    prompt_column: str = "prompt"
    """The column that holds the prompt: text, or a list of chat messages."""
    template: str | None = None
    """Text in which {prompt}, or a column's name in braces, stands for its value."""
    system_prompt: str | None = None
    """A system message for each prompt that has none."""
    chat: bool | None = None
    """Put text prompts in the model's chat template; null for only with a system prompt or its options."""
    chat_template_kwargs: Arguments = Field(default_factory=dict)
    """Variables for the model's chat template, as in {enable_thinking: false}."""
    max_prompt_tokens: Count | None = None
    """Leave out, and count, longer prompts; null for what the model's context leaves room for."""
    holdout: NonNegative = 0.1
    """Prompts to hold out, unless data.eval_path or eval_split gives them: a fraction, or a count."""
    eval_path: Source | None = None
    """Held-out prompts from a source of their own."""
    eval_split: str | None = None
    """Held-out prompts from this split of a hub dataset."""

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.chat is False and self.system_prompt:
            raise ValueError("has a system_prompt, which needs the chat template: leave chat at null")
        if own := self.chat_template_kwargs.keys() & {"add_generation_prompt", "messages", "tokenize"}:
            raise ValueError(f"cannot set {min(own)} in chat_template_kwargs, since Corral sets it")
        if self.holdout > 1 and not self.holdout.is_integer():
            raise ValueError("needs a holdout that is a fraction below 1, or a whole number")
        return self


class RewardConfig(Section):
    name: NameOrCode | None = None
    """A built-in's name, or file.py:function."""
    model: ModelName | None = None
    """A reward model's hub name or folder, in place of a name."""
    weight: float = 1.0
    kwargs: Arguments = Field(default_factory=dict)
    """More arguments for the function."""
    columns: dict[str, str] = Field(default_factory=dict)
    """Which column each argument reads, as in {answer: solution}, where their names differ."""

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: Any) -> Any:
        if name is not None and not references.is_code(name) and name not in BUILT_IN_REWARDS:
            raise ValueError(
                f"must be a built-in reward or file.py:function.{suggest(name, BUILT_IN_REWARDS)}"
            )
        return name

    @model_validator(mode="after")
    def _check_one(self) -> Self:
        if (self.name is None) == (self.model is None):
            raise ValueError("must have either a name or a model")
        return self

    def label(self) -> str:
        return Path(self.model).name if self.model else references.name_of(self.name or "")


def _entries(rewards: Any) -> Any:
    if listed := entries(rewards, "name", "[exact_match, {name: length, weight: 0.1}]"):
        return listed
    raise ValueError("must name at least one reward")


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


class LanguageLogConfig(LogConfig):
    samples: Annotated[int, at_least(0)] = 2
    """Completions to keep in each metrics row."""


_TRL_KEYS = {
    "beta": ("kl_coef",),
    "epsilon": ("clip",),
    "epsilon_high": ("clip_high",),
    "importance_sampling_level": ("ratio",),
    "learning_rate": ("lr",),
    "loss_type": ("variant", "loss_average"),
    "max_completion_length": ("max_new_tokens",),
    "max_prompt_length": ("data.max_prompt_tokens",),
    "max_steps": ("stop.steps, which counts batches",),
    "num_generations": ("group_size",),
    "num_iterations": ("epochs",),
    "peft_config": ("model.lora",),
    "per_device_train_batch_size": ("prompts_per_step for the batch, and micro_batch_tokens for memory",),
    "reward_funcs": ("rewards",),
    "scale_rewards": ("normalize_advantages",),
    "train_dataset": ("data.path",),
}


class LanguageConfig(RunConfig):
    foreign_keys: ClassVar[Mapping[str, tuple[str, ...]]] = _TRL_KEYS
    headline: ClassVar[str] = "reward"
    fixed_keys: ClassVar[tuple[str, ...]] = (*RunConfig.fixed_keys, "data.holdout")

    lr: Scheduled = 1e-5
    """The learning rate: a number, or a schedule. LoRA wants about ten times more."""
    stop: LanguageStopConfig = Field(default_factory=LanguageStopConfig)
    checkpoint: LanguageCheckpointConfig = Field(default_factory=LanguageCheckpointConfig)
    eval: LanguageEvalConfig = Field(default_factory=LanguageEvalConfig)
    log: LanguageLogConfig = Field(default_factory=LanguageLogConfig)
    model: LanguageModelConfig
    data: DataConfig
    rewards: Annotated[tuple[RewardConfig, ...], BeforeValidator(_entries)]
    """Built-ins' names or file.py:function, as in [math_answer, {name: length, weight: 0.1}]."""
    prompts_per_step: Annotated[int, between(1, 65_536)] = 8
    """Prompts in a batch, over all ranks together."""
    group_size: Staged = 8
    """Completions of each prompt: a number, or [step, value] pairs."""
    max_new_tokens: Staged = 256
    """The longest completion: a number, or [step, value] pairs."""
    temperature: Positive = 1.0
    """Of sampling, and so of the probabilities that are trained."""
    epochs: Annotated[int, between(1, 65_536)] = 1
    """Passes over each batch."""
    minibatch_prompts: Count | None = None
    """Prompts in an update, with all their completions; null for the whole batch."""
    kl_coef: Scheduled = 0.0
    """The weight of the KL to the model as it was at first: a number or a schedule."""
    weight_decay: NonNegative = 0.0
    """AdamW's decay of the weights that train."""
    max_grad_norm: Positive | None = 1.0
    """Scale longer gradients down to this norm; null for no limit."""
    micro_batch_tokens: Count = 1024
    """Tokens in one forward and backward pass. It sets memory, and never the gradient."""
    generation_tokens: Count = 16_384
    """Rows times their longest possible length in one generated batch. It sets memory."""

    @model_validator(mode="after")
    def _check_metric(self) -> Self:
        passes = [f"pass@{k}" for k in self.eval.pass_sizes()]
        rewards = ["reward", *(f"reward_{label}" for label in self.reward_labels())]
        if (deciding := self.eval.pass_metric) is not None and deciding not in rewards:
            raise ValueError(f"Unknown eval.pass_metric '{deciding}'.{suggest(deciding, rewards)}")
        known = [*rewards, *passes]
        if self.eval.metric not in known:
            raise ValueError(f"Unknown eval.metric '{self.eval.metric}'.{suggest(self.eval.metric, known)}")
        return self

    @model_validator(mode="after")
    def _check_batch(self) -> Self:
        group_size = max(size for _, size in stages(self.group_size))
        if group_size > 65_536 or group_size * self.prompts_per_step > MAX_SIZE:
            raise ValueError(
                f"group_size must be at most 65,536, and times prompts_per_step at most {MAX_SIZE:,} "
                f"(got {group_size:,} and {self.prompts_per_step:,}): a step is held in memory."
            )
        if self.longest_completion() > MAX_SIZE:
            raise ValueError(f"max_new_tokens must be at most {MAX_SIZE:,}.")
        return self

    def reward_labels(self) -> list[str]:
        labels = [reward.label() for reward in self.rewards]
        repeats = [labels[:index].count(label) for index, label in enumerate(labels)]
        return [f"{label}_{n + 1}" if n else label for label, n in zip(labels, repeats, strict=True)]

    def keys_for_later_updates(self) -> list[str]:
        """Those that are set, and matter only once the policy is no longer the one that sampled."""
        keys = ("ratio", "clip", "clip_high", "value_clip", "target_kl")
        return self.changed_keys(*(key for key in keys if key in type(self).model_fields))

    def longest_completion(self) -> int:
        return max(value for _, value in stages(self.max_new_tokens))

    def fixed_values(self) -> dict[str, Any]:
        # The model may move, but not change: it is also the reference and the tokenizer.
        return {**super().fixed_values(), "model.name": Path(self.model.name).name}

    def for_evaluation(self) -> Self:
        return super().for_evaluation().replace(kl_coef=0)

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
        }
        for index, reward in enumerate(self.rewards):
            code = identity.of_data(reward.model) if reward.model else identity.of_code(reward.name)
            settings[f"rewards.{index}"] = code
        return settings

    def label(self) -> str:
        return self.name or f"{super().label()}-{Path(self.model.name).name}"
