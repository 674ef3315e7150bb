"""The keys of the data and the rewards."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from corral.core import references
from corral.core.errors import suggest
from corral.core.fields import Arguments, Count, NameOrCode, NonNegative
from corral.core.section import Section
from corral.language.config import objects
from corral.language.config.model import ModelName, absolute_place

BUILT_IN_REWARDS = ("exact_match", "length", "math_answer", "pattern")

Source = Annotated[NameOrCode, BeforeValidator(absolute_place), BeforeValidator(objects.as_table)]


class DataConfig(Section):
    shorthand: ClassVar[str] = "path"

    path: Source
    """A .jsonl, .json, .csv or .parquet file, a hub dataset, file.py:function or a table in memory."""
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


class DemonstrationsConfig(DataConfig):
    completion_column: str = "completion"
    """The column of what to answer: text or messages. Without it, a row holds a whole chat."""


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
