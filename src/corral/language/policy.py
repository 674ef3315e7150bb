"""The policy of a language-model algorithm."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar, Self

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from corral.core.errors import InputError
from corral.core.log import log
from corral.core.protocols import State
from corral.language.config import LanguageConfig, LanguageModelConfig, LoraConfig
from corral.language.data.prompt_set import prompt_format
from corral.language.data.prompts import PromptFormat, Tokens, encode
from corral.language.history import PromptHistory
from corral.language.model import loading
from corral.language.model.causal import LanguageModel
from corral.language.model.generation import Generator, LocalGenerator, Request
from corral.runtime.hardware import choose_device
from corral.runtime.storage.checkpoints import save_policy
from corral.runtime.storage.run import PathLike

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_MOVED_BASE = "The adapters need their base model (in Python, pass model= if it has moved)"


class LanguagePolicy:
    """A prompt in, the text of a completion out."""

    kind: ClassVar[str] = "language"

    def __init__(
        self,
        language_model: LanguageModel,
        tokenizer: Any,
        config: LanguageModelConfig,
        prompt_format: PromptFormat,
        sampling: Mapping[str, Any],
        generation_tokens: int = 16_384,
    ) -> None:
        self.language_model = language_model
        self.model, self.tokenizer = language_model.module, tokenizer
        self.max_new_tokens, self.temperature = sampling["max_new_tokens"], sampling["temperature"]
        self._config, self._format = config, prompt_format
        self._export_dtype = "float32"
        self._history = PromptHistory()
        inner = language_model.inner
        sources = inner.generation_config, inner.config.get_text_config(), tokenizer
        ends = (getattr(source, "eos_token_id", None) for source in sources)
        self.end_tokens = frozenset(int(token) for end in ends if end is not None for token in np.ravel(end))
        self.generator: Generator = LocalGenerator(language_model, self.end_tokens, generation_tokens)

    @classmethod
    def for_training(cls, config: LanguageConfig, tokenizer: Any) -> Self:
        model = build_model(config.model, choose_device(config.device))
        if not model.shares_prompts:
            log.info(f"{type(model.inner).__name__} cannot share a prompt between rows, so it runs slower")
        sampling = {"max_new_tokens": config.longest_completion(), "temperature": config.temperature}
        template = prompt_format(config.data)
        policy = cls(model, tokenizer, config.model, template, sampling, config.generation_tokens)
        stored = torch.bfloat16 if config.model.bf16 else loading.load_config(config.model.name).dtype
        policy._export_dtype = next((name for name, dtype in _DTYPES.items() if dtype == stored), "float32")
        return policy

    def act(
        self,
        observation: Any,
        *,
        deterministic: bool = True,
        max_new_tokens: int | None = None,
        rng: np.random.Generator | None = None,
    ) -> str:
        """Complete text, a chat or a row of columns, with the run's template and system prompt."""
        columns = observation if isinstance(observation, Mapping) else {self._format.column: observation}
        prompt = encode(self.tokenizer, self._format.content(columns), self._format.chat_template_kwargs)
        room = context_length(self.language_model.inner.config) - len(prompt)
        if room < 1:
            raise InputError(f"The prompt has {len(prompt):,} tokens, which fill the model's context.")
        if max_new_tokens is not None and max_new_tokens < 1:
            raise InputError(f"max_new_tokens must be at least 1 (got {max_new_tokens}).")
        request = Request(prompt, int(np.random.default_rng(rng).integers(2**63)))
        limit = min(max_new_tokens or self.max_new_tokens, room)
        temperature = 0 if deterministic else self.temperature
        return self.decode(self.generator.generate([request], limit, temperature)[0])

    def decode(self, tokens: Tokens) -> str:
        """Other special tokens stay, since a reward may look for a tag such as </think>."""
        hidden = {*self.end_tokens, self.tokenizer.pad_token_id}
        text = [token for token in tokens if token not in hidden]
        return self.tokenizer.decode(text, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def save(self, path: PathLike) -> None:
        """Write a new folder, for `load_policy`, `export` or `init_from`."""
        save_policy(self, path)

    def export(self, folder: Path, *, merge_lora: bool) -> None:
        if merge_lora and not self._config.lora.rank:
            raise InputError(
                "This run trained every weight, so it has no LoRA to merge. Leave out --merge-lora."
            )
        is_adapter = self._config.lora.rank and not merge_lora
        if is_adapter and loading.adapter_base(self._config.name):
            raise InputError(
                f"These adapters lie on top of those in {self._config.name}, and are of no use alone. "
                "Add --merge-lora."
            )
        model = self.model.merge_and_unload() if merge_lora else self.model
        if not is_adapter and self._export_dtype != "float32":
            log.info(f"Rounding the weights to {self._export_dtype}, as the model was stored or computed")
            model = model.to(_DTYPES[self._export_dtype])
        with loading.quietly():
            model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def state_dict(self) -> State:
        """The weights are the live ones, not copies. With LoRA they are the adapters alone."""
        with TemporaryDirectory() as folder:
            for part in (self.tokenizer, self.language_model.inner.config):
                part.save_pretrained(folder)
            self.language_model.inner.generation_config.to_json_file(Path(folder, "generation_config.json"))
            paths = sorted(filter(Path.is_file, Path(folder).iterdir()))
            files = {path.name: np.fromfile(path, np.uint8) for path in paths}
        return {
            "name": self._config.name,
            "lora": dict(self._config.lora),
            "format": asdict(self._format),
            "sampling": {"max_new_tokens": self.max_new_tokens, "temperature": self.temperature},
            "export_dtype": self._export_dtype,
            "history": self._history.state_dict(),
            "files": files,
            "weights": trained_weights(self.model),
        }

    def load_state_dict(self, state: State) -> None:
        lora = LoraConfig(**state["lora"])
        if lora != self._config.lora:
            raise InputError(
                f"The saved policy does not fit: model.lora was {dict(lora)}. To train it another way, "
                "`corral export` it, and give that folder as model.name."
            )
        if lora.rank and Path(state["name"]).name != Path(self._config.name).name:
            raise InputError(f"The saved adapters belong to {state['name']}, not to {self._config.name}.")
        load_trained_weights(self.model, state["weights"])
        self._history = PromptHistory.from_state(state.get("history"))

    @classmethod
    def from_state(cls, state: State, *, trust_code: bool, model: str | None = None) -> Self:
        """`model` says where a LoRA run's base model is now, if it has moved."""
        config = LanguageModelConfig(name=model or state["name"], lora=state["lora"])
        with TemporaryDirectory() as folder, torch.random.fork_rng(devices=[]), loading.quietly():
            for name, content in state["files"].items():
                content.tofile(Path(folder, Path(name).name))
            tokenizer = loading.load_tokenizer(folder)
            if config.lora.rank:
                module = loading.add_lora(loading.load_model(config.name, key=_MOVED_BASE), config.lora)
            else:
                architecture = loading.load_config(folder)
                build = transformers.AutoModelForCausalLM.from_config
                module = build(architecture, dtype=torch.float32, trust_remote_code=False).eval()
                module.generation_config = transformers.GenerationConfig.from_pretrained(folder)
        load_trained_weights(module, state["weights"])
        template = PromptFormat(**state["format"])
        policy = cls(LanguageModel(module), tokenizer, config, template, state["sampling"])
        policy._export_dtype = state.get("export_dtype", "float32")
        policy._history = PromptHistory.from_state(state.get("history"))
        return policy


def build_model(config: LanguageModelConfig, device: torch.device) -> LanguageModel:
    # Weights that train stay in float32, where a small update does not round away. Frozen ones need not.
    dtype = torch.bfloat16 if config.bf16 and config.lora.rank else torch.float32
    module = loading.load_model(config.name, dtype)
    if config.lora.rank:
        module = loading.add_lora(module, config.lora)
    module = module.to(device)
    return LanguageModel(module, bf16=config.bf16, gradient_checkpointing=config.gradient_checkpointing)


def context_length(config: Any) -> int:
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # Past this, a long row changes the positions of its whole batch.
        return rope["original_max_position_embeddings"]
    return getattr(text, "max_position_embeddings", None) or 2**31


def trained_weights(module: nn.Module) -> dict[str, Tensor]:
    """Tied weights once, and no frozen base under LoRA."""
    if hasattr(module, "peft_config"):
        return {name: weight.detach() for name, weight in module.named_parameters() if "lora_" in name}
    stored = module.state_dict().keys()
    tensors = *module.named_parameters(), *module.named_buffers()
    return {name: tensor.detach() for name, tensor in tensors if name in stored}


def load_trained_weights(module: nn.Module, saved: Mapping[str, Tensor]) -> None:
    own = trained_weights(module)
    for name in sorted(own.keys() | saved.keys()):
        if name not in own or name not in saved or own[name].shape != saved[name].shape:
            raise InputError(f"The saved weights are of another model than model.name: {name} differs.")
    for name, weight in own.items():
        weight.copy_(saved[name])
