"""The policy of a language-model algorithm."""

import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar, Self

import numpy as np
import torch
import transformers

from corral.core import references, registry
from corral.core.errors import InputError
from corral.core.log import log
from corral.core.protocols import State
from corral.language.config.base import LanguageConfig
from corral.language.config.model import LanguageModelConfig, LoraConfig
from corral.language.data.calls import template_for_plain_text
from corral.language.data.chat import Chat
from corral.language.data.prompt_set import Prompt, task_format
from corral.language.data.prompts import PromptFormat, Tokens
from corral.language.generate.base import Generator
from corral.language.generate.local import GatheredGenerator, LocalGenerator
from corral.language.history import PromptHistory
from corral.language.model import loading
from corral.language.model.build import build_model
from corral.language.model.causal import LanguageModel
from corral.language.model.weights import load_trained_weights, trained_weights
from corral.language.turns.rollouts import Player, Start
from corral.language.turns.tools import Tools
from corral.runtime.concurrency import Caller
from corral.runtime.hardware import choose_device
from corral.runtime.storage.checkpoints import save_policy
from corral.runtime.storage.run import PathLike

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_MOVED_BASE = "The adapters need their base model (in Python, pass model= if it has moved)"
_ONE_TURN = {"tools": (), "max_turns": 1, "call_timeout_seconds": 30.0, "max_concurrent_calls": 1}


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
        self._turns: dict[str, Any] = _ONE_TURN
        self._trusts_tools = True
        self._tool_schemas = "[]"
        """As JSON, for an export, which imports no tool."""
        self._has_plain_tools = False
        """Whether it learned tools in Corral's wording, which an export's chat template must then have."""
        inner = language_model.inner
        self.end_tokens = loading.end_tokens_of(
            inner.generation_config, inner.config.get_text_config(), tokenizer
        )
        self._chat = Chat(tokenizer, prompt_format.chat_template_kwargs, self.end_tokens)
        kind = GatheredGenerator if language_model.is_sharded else LocalGenerator
        self.generator: Generator = kind(language_model, self.end_tokens, generation_tokens)

    @classmethod
    def for_training(cls, config: LanguageConfig, chat: Chat) -> Self:
        model = build_model(config.model, choose_device(config.device))
        if not model.shares_prompts:
            log.info(f"{type(model.inner).__name__} cannot share a prompt between rows, so it runs slower")
        sampling = {"max_new_tokens": config.longest_completion(), "temperature": config.temperature}
        policy = cls(
            model, chat.tokenizer, config.model, task_format(config), sampling, config.generation_tokens
        )
        policy._has_plain_tools = chat.has_described_tools
        policy._turns = {key: getattr(config, key) for key in _ONE_TURN}
        policy._tool_schemas = json.dumps(policy._tools.schemas, ensure_ascii=False, indent=2, default=str)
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
        """Complete text, a chat or a row of columns, with the run's template and system prompt.

        With tools, the model calls them as it likes, and this is the text of its last turn.
        """
        columns = observation if isinstance(observation, Mapping) else {self._format.column: observation}
        content = self._format.content(columns)
        tokens = self._chat.prompt(content, self._tools.schemas)
        room = loading.context_length(self.language_model.inner.config) - len(tokens)
        if room < 1:
            raise InputError(f"The prompt has {len(tokens):,} tokens, which fill the model's context.")
        if max_new_tokens is not None and max_new_tokens < 1:
            raise InputError(f"max_new_tokens must be at least 1 (got {max_new_tokens}).")
        start = Start(Prompt("", {}, content, b"", tokens), int(np.random.default_rng(rng).integers(2**63)))
        limit = min(max_new_tokens or self.max_new_tokens, room)
        caller = Caller(self._turns["max_concurrent_calls"], self._turns["call_timeout_seconds"])
        player = Player(self._chat, self._tools, caller, self._turns["max_turns"])
        return player.play(self.generator, [start], limit, 0 if deterministic else self.temperature)[0].text

    @cached_property
    def _tools(self) -> Tools:
        codes = self._turns["tools"]
        if not self._trusts_tools and (
            named := [code for code in codes if code not in registry.BUILT_IN_CODE]
        ):
            raise InputError(
                f"This policy calls tools, which are code: {', '.join(named)}. "
                "Give load_policy the functions as tools=[...], or trust_code=True."
            )
        return Tools(codes)

    def decode(self, tokens: Tokens) -> str:
        return self._chat.decode(tokens)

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
            log.info(
                f"Rounding the weights to {self._export_dtype}, as the model was stored or computed. That "
                "can lose small updates: load_policy(run).model.save_pretrained(folder) keeps float32."
            )
            model = model.to(_DTYPES[self._export_dtype])
        with loading.quietly():
            model.save_pretrained(folder)
            # The tokenizer's end token may be none of the model's, and `generate` would then run past it.
            generation = deepcopy(self.language_model.inner.generation_config)
            generation.eos_token_id = sorted(self.end_tokens)
            generation.to_json_file(folder / "generation_config.json")
        for weights in folder.glob("*.safetensors"):  # They are written for their owner alone.
            shutil.copymode(folder / "generation_config.json", weights)
        tokenizer = copy(self.tokenizer)
        if self._has_plain_tools:
            tokenizer.chat_template = template_for_plain_text(tokenizer.get_chat_template())
        tokenizer.save_pretrained(folder)
        if json.loads(self._tool_schemas):
            (folder / "tools.json").write_text(self._tool_schemas, encoding="utf-8")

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
            "turns": {**self._turns, "tools": list(map(references.to_text, self._turns["tools"]))},
            "tool_schemas": self._tool_schemas,
            "has_plain_tools": self._has_plain_tools,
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
        self._has_plain_tools |= state.get("has_plain_tools", False)

    @classmethod
    def from_state(
        cls,
        state: State,
        *,
        trust_code: bool,
        model: str | None = None,
        tools: Sequence[Callable[..., Any]] | None = None,
    ) -> Self:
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
        tools = [tools] if callable(tools) else tools
        policy._turns = state.get("turns", _ONE_TURN) | ({} if tools is None else {"tools": tools})
        policy._trusts_tools = trust_code or tools is not None
        policy._tool_schemas = state.get("tool_schemas", "[]")
        policy._has_plain_tools = state.get("has_plain_tools", False)
        policy._export_dtype = state.get("export_dtype", "float32")
        policy._history = PromptHistory.from_state(state.get("history"))
        return policy
