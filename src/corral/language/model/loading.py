"""Loading from the hub or a folder, never running code that comes with a model."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from corral.core.errors import InputError, suggest
from corral.language.config.model import LanguageModelConfig, LoraConfig


def load_tokenizer(name: str, key: str = "model.name") -> Any:
    if (base := adapter_base(name, key)) and not any(Path(name).glob("tokenizer*")):
        return load_tokenizer(base, _base_key(name, key))
    with _loading(name, key):
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def load_config(name: str, key: str = "model.name") -> Any:
    if base := adapter_base(name, key):
        return load_config(base, _base_key(name, key))
    with _loading(name, key):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    config._attn_implementation = None  # A config can name a kernel on the hub, which is code.
    return config


def tokenizer_for(config: LanguageModelConfig) -> Any:
    return (
        load_tokenizer(config.tokenizer, "model.tokenizer")
        if config.tokenizer
        else load_tokenizer(config.name)
    )


def load_end_tokens(name: str, tokenizer: Any) -> frozenset[int]:
    """Without the model, whose weights may take long to load."""
    sources = [load_config(name).get_text_config(), tokenizer]
    with suppress(OSError):  # A model need not have one.
        sources.append(transformers.GenerationConfig.from_pretrained(adapter_base(name) or name))
    return end_tokens_of(*sources)


def end_tokens_of(*sources: Any) -> frozenset[int]:
    ends = (getattr(source, "eos_token_id", None) for source in sources)
    return frozenset(int(token) for end in ends if end is not None for token in np.ravel(end))


def context_length(config: Any) -> int:
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # Past this, a long row changes the positions of its whole batch.
        return rope["original_max_position_embeddings"]
    return getattr(text, "max_position_embeddings", None) or 2**31


def load_model(
    name: str, dtype: torch.dtype | str = torch.float32, kind: str = "CausalLM", key: str = "model.name"
) -> Any:
    """The model stays in eval mode: with dropout, an update would not see the policy that sampled."""
    if base := adapter_base(name, key):
        return _merged(load_model(base, dtype, kind, _base_key(name, key)), name, key)
    config = load_config(name, key)
    with _loading(name, key):
        loader = getattr(transformers, f"AutoModelFor{kind}")
        model, report = loader.from_pretrained(
            name, config=config, dtype=dtype, trust_remote_code=False, output_loading_info=True
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{key}: {name} is no trained {kind} model: it lacks weights such as {missing[0]}.")
    return model.eval()


def adapter_base(name: str, key: str = "model.name") -> str | None:
    """If `name` is the folder of a peft adapter, the model that it adapts."""
    file = Path(name, "adapter_config.json")
    if not file.is_file():
        return None
    with _loading(name, key):
        settings = json.loads(file.read_bytes())
        base = settings.get("base_model_name_or_path")
    if settings.get("megatron_config"):  # peft would import the module that the adapter names.
        raise InputError(f"{key}: the adapter {name} has a megatron_config, which runs code. Remove that.")
    if not isinstance(base, str) or not base or Path(base, file.name).is_file():
        raise InputError(f"{key}: base_model_name_or_path in {file} must name a whole model (got {base!r}).")
    if any(Path(name).glob("model*.safetensors")):
        raise InputError(f"{key}: {name} holds both a model and an adapter. Give each a folder of its own.")
    return base


def check_weights(folder: str, key: str = "model.name") -> None:
    """For a dry run: the files are there, without the cost of reading them."""
    if not any(path.suffix in (".safetensors", ".bin") for path in Path(folder).iterdir()):
        raise InputError(f"{key}: {folder} holds no weights, such as model.safetensors.")


def _base_key(adapter: str, key: str) -> str:
    return f"{key}: the base model in {Path(adapter, 'adapter_config.json')}"


def _merged(base: Any, adapter: str, key: str) -> Any:
    """One plain model, so that it trains, saves and serves as the reference like any other."""
    import peft

    check_weights(adapter, key)
    with _loading(adapter, key), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        model = peft.PeftModel.from_pretrained(base, adapter).merge_and_unload()
    vars(model).pop("peft_config", None)
    if head := model.get_output_embeddings():  # An adapter may bring a head of its own.
        model.config.tie_word_embeddings = head.weight is model.get_input_embeddings().weight
    return model.requires_grad_().eval()


def add_lora(model: Any, lora: LoraConfig) -> Any:
    import peft

    assert lora.rank
    is_default = lora.modules == ("default",)
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        target_modules=None if is_default else list(lora.modules or ()) or "all-linear",
        fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in model.modules()),
    )
    modules = dict(model.named_modules())
    layers = {name.rpartition(".")[2] for name, module in modules.items() if not list(module.children())}
    for wanted in () if is_default else lora.modules or ():
        if wanted.rpartition(".")[2] not in layers:
            hint = suggest(wanted, sorted(layers))
            raise InputError(f"model.lora.modules: there is no layer '{wanted}'.{hint}")
        head = next(name for name, module in modules.items() if module is model.get_output_embeddings())
        if wanted == head:
            raise InputError(
                f"model.lora.modules: {wanted} often shares its weights, so it could not be merged."
            )
    try:
        return peft.get_peft_model(model, settings).eval()
    except ValueError as error:
        raise InputError(f"model.lora: {error} Name the layers to adapt in model.lora.modules.") from error


@contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' own progress bars, which would garble Corral's."""
    was_shown = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_shown:
            transformers.logging.enable_progress_bar()


@contextmanager
def _loading(name: str, key: str) -> Iterator[None]:
    try:
        with quietly():
            yield
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{key}: cannot load {name}, which must be a hub name or a model's folder. {cause}"
        ) from error
