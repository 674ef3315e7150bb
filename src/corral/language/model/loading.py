"""Loading from the hub or a folder, never running code that comes with a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from corral.core.errors import InputError, suggest
from corral.language.config import LoraConfig


def load_tokenizer(name: str, key: str = "model.name") -> Any:
    with _loading(name, key):
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def load_config(name: str, key: str = "model.name") -> Any:
    with _loading(name, key):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    config._attn_implementation = None  # A config can name a kernel on the hub, which is code.
    return config


def load_model(
    name: str, dtype: torch.dtype = torch.float32, kind: str = "CausalLM", key: str = "model.name"
) -> Any:
    """The model stays in eval mode: with dropout, an update would not see the policy that sampled."""
    config = load_config(name, key)
    with _loading(name, key):
        loader = getattr(transformers, f"AutoModelFor{kind}")
        model, report = loader.from_pretrained(
            name, config=config, dtype=dtype, trust_remote_code=False, output_loading_info=True
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{key}: {name} is no trained {kind} model: it lacks weights such as {missing[0]}.")
    return model.eval()


def add_lora(model: Any, lora: LoraConfig) -> Any:
    import peft

    assert lora.rank
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        target_modules=list(lora.modules) if lora.modules else "all-linear",
        fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in model.modules()),
    )
    modules = dict(model.named_modules())
    layers = {name.rpartition(".")[2] for name, module in modules.items() if not list(module.children())}
    for wanted in lora.modules or ():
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
