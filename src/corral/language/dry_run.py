"""Trying all that a run needs and that is on this machine. Nothing is downloaded, and no weights are read."""

import re
from pathlib import Path

from corral.core.errors import InputError, suggest
from corral.core.log import log
from corral.data.records import is_remote
from corral.language.config.base import LanguageConfig
from corral.language.data.prompt_set import PromptSet, require_one_form, task_format
from corral.language.rewards.judge import Reward
from corral.language.turns.environment import Environment
from corral.language.turns.tools import Tools
from corral.runtime.concurrency import Caller
from corral.runtime.storage.policies import find_init_from

_HUB_MODEL = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def check(config: LanguageConfig, *, is_warm_start: bool = False) -> PromptSet | None:
    """Gives the prompts, unless some are on the hub."""
    if config.device not in ("auto", "cpu"):
        from corral.runtime.hardware import choose_device  # It imports torch.

        choose_device(config.device)
    find_init_from(config)
    first = config.warm_start_config()
    demonstrations = check(first, is_warm_start=True) if isinstance(first, LanguageConfig) else None
    if config.generation.backend == "vllm":
        log.info(f"Not checked: the vLLM server at {config.generation.url}.")
    tools = Tools(config.tools)
    if config.environment.name:
        Environment(config.environment, Caller(1, config.call_timeout_seconds))
    prompts = _prompts(config)
    if demonstrations and prompts:
        require_one_form(demonstrations, prompts)
    if prompts and config.eval.episodes and not prompts.held_out:
        raise InputError("No prompt is held out. Set data.holdout or data.eval_path, or eval.episodes=0.")
    for entry, label in zip(config.rewards, config.reward_labels(), strict=True):
        if entry.model is None:
            Reward(label, entry, prompts.column_names() if prompts else None)
        elif _is_local_model(entry.model, "rewards"):
            from corral.language.model.loading import load_config
            from corral.language.rewards.reward_model import output_index

            output_index(entry.model, load_config(entry.model, "rewards"), entry.kwargs)
    if is_warm_start and not Path(config.model.name).is_dir():
        return prompts  # The run's own check will say that the model was left out.
    if _is_local_model(config.model.name, "model.name"):
        _check_model(config, prompts, tools)
    return prompts


def _prompts(config: LanguageConfig) -> PromptSet | None:
    """None if some are on the hub. The others are read all the same."""
    data, seed, own_format = config.data, config.seed, task_format(config)
    sources = [(data.path, data.split), (data.eval_path, data.eval_split or "train")]
    if not any(source and is_remote(source) for source, _ in sources):
        return PromptSet(data, seed, own_format)
    for source, split in sources:
        if source and is_remote(source):
            log.info(
                f"Not checked: the dataset {source} and its columns. It is no file, so it must be on the hub."
            )
        elif source:
            alone = {"path": source, "eval_path": None, "eval_split": None, "holdout": 0, "split": split}
            is_folder = isinstance(source, str) and Path(source).is_dir()
            PromptSet(
                data.model_copy(update=alone if is_folder else alone | {"subset": None, "split": "train"}),
                seed,
                own_format,
            )
    return None


def _is_local_model(name: str, key: str) -> bool:
    """Whether the model is all here, once its files are checked."""
    if not Path(name).is_dir():
        if Path(name).exists() or not _HUB_MODEL.fullmatch(name):
            nearby = [str(path.parent) for path in Path(name).parent.glob("*/config.json")]
            raise InputError(f"{key}: {name} is neither a folder nor a hub name.{suggest(name, nearby)}")
        log.info(f"Not checked: the model {name}. It is no folder, so it must be on the hub.")
        return False
    from corral.language.model import loading

    loading.check_weights(name, key)
    if (base := loading.adapter_base(name, key)) and not _is_local_model(base, f"{key}'s base model"):
        return False
    loading.load_config(name, key)
    return True


def _check_model(config: LanguageConfig, prompts: PromptSet | None, tools: Tools) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    from corral.language.model import loading
    from corral.language.task import describe_prompts, load_chat, prompt_limit, tokenize_prompts

    name = config.model.name
    chat, architecture = load_chat(config), loading.load_config(name)
    prompt_limit(config)
    if prompts:
        tokenize_prompts(config, prompts, chat, tools)
        describe_prompts(config, prompts)
    with torch.device("meta"):  # Layers without weights.
        try:
            model = AutoModelForCausalLM.from_config(architecture, trust_remote_code=False)
        except ValueError as error:
            raise InputError(f"model.name: {name} is no causal language model.") from error
        if config.model.lora.rank:
            loading.add_lora(model, config.model.lora)
