"""The keys of the model, and of where it generates."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from corral.core.fields import AbsolutePath, Positive, between
from corral.core.section import Section
from corral.language.config import objects


def absolute_place(value: Any) -> Any:
    """A file or folder as an absolute path, so that a run resumes from anywhere. A hub name stays."""
    if not isinstance(value, str | os.PathLike):
        return value
    path = os.path.expanduser(value)  # noqa: PTH111
    return str(Path(path).resolve()) if path and os.path.exists(path) else os.fspath(value)  # noqa: PTH110


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("must not be empty")
    return text


ModelName = Annotated[
    str, BeforeValidator(absolute_place), BeforeValidator(objects.as_folder), AfterValidator(_not_blank)
]


class LoraConfig(Section):
    shorthand: ClassVar[str] = "rank"

    rank: Annotated[int, between(1, 4096)] | None = None
    """Train LoRA adapters of this rank; null trains every weight."""
    alpha: Positive | None = None
    """The adapters' output is scaled by alpha / rank; null for twice the rank."""
    modules: tuple[str, ...] | None = None
    """The layers to adapt, as in [q_proj, v_proj], or [default] for peft's choice; null for all linear."""

    @model_validator(mode="before")
    @classmethod
    def _from_peft(cls, values: Any) -> Any:
        if isinstance(values, Mapping) and hasattr(values.get("rank"), "peft_type"):
            return {**values, **objects.lora_keys(values["rank"])}
        return values

    @model_validator(mode="after")
    def _check_rank(self) -> Self:
        if self.rank is None and (self.alpha or self.modules):
            raise ValueError("needs a rank for its other keys to apply")
        return self


class LanguageModelConfig(Section):
    shorthand: ClassVar[str] = "name"

    name: ModelName
    """A Hugging Face causal model: its hub name, its folder or, from Python, the loaded model."""
    tokenizer: ModelName | None = None
    """Its tokenizer, in the same ways; null for the one that comes with the model."""
    lora: LoraConfig = Field(default_factory=LoraConfig)
    bf16: bool = False
    """Compute in bfloat16. The weights that train stay in float32."""
    gradient_checkpointing: bool = False
    """Save memory by computing each layer again in the backward pass."""
    shard: bool = False
    """Under torchrun, split the weights, gradients and optimiser among the ranks, with FSDP2."""

    @model_validator(mode="before")
    @classmethod
    def _find_tokenizer(cls, values: Any) -> Any:
        """A loaded model holds no tokenizer, but knows where it came from."""
        if not isinstance(values, Mapping) or values.get("tokenizer") is not None:
            return values
        if not objects.is_loaded(model := values.get("name")):
            return values
        if not (origin := getattr(model, "name_or_path", None)):
            raise ValueError("was not loaded by name, so it needs model.tokenizer")
        return {**values, "tokenizer": origin}


class GenerationConfig(Section):
    shorthand: ClassVar[str] = "backend"

    backend: Literal["local", "vllm"] = "local"
    """local generates with the model that trains, and vllm on a vLLM server."""
    url: str | None = None
    """The server's address, as in http://127.0.0.1:8000."""
    folder: AbsolutePath | None = None
    """Where new weights are left for the server, which must see the same path; null for a temporary one."""
    timeout_seconds: Annotated[float, between(0.1, 1e6)] = 600.0
    """A server that takes longer over one request is taken to hang."""
    max_log_prob_gap: Positive = 0.15
    """Stop if the server's log-probabilities differ from the trainer's by more than this on average."""
    max_importance_weight: Positive = 2.0
    """The cap on the importance weights that correct a smaller gap."""

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str | None) -> str | None:
        if url is not None and not re.fullmatch(r"https?://[^\s/]+\S*", url):
            raise ValueError("must start with http:// or https://")
        return url and url.rstrip("/").removesuffix("/v1")

    @model_validator(mode="after")
    def _check_server(self) -> Self:
        if self.backend == "vllm" and self.url is None:
            raise ValueError("on vLLM needs generation.url, the server's address")
        return self
