"""From the model's keys to a model that is ready to train, or to be compared with."""

import torch

from corral.core.log import warn_once
from corral.language.config.model import LanguageModelConfig
from corral.language.model import loading
from corral.language.model.causal import LanguageModel
from corral.runtime import ranks


def build_model(config: LanguageModelConfig, device: torch.device) -> LanguageModel:
    # Weights that train stay in float32, where a small update does not round away. Frozen ones need not.
    dtype = torch.bfloat16 if config.bf16 and config.lora.rank else torch.float32
    is_sharded = config.shard and ranks.world_size() > 1
    if config.shard and not is_sharded:
        warn_once("model.shard does nothing in one process. Start several with torchrun.")
    # In the precision that they are stored in, weights stay mapped from their file, and take no memory.
    module = loading.load_model(config.name, "auto" if is_sharded else dtype)
    if config.lora.rank:
        module = loading.add_lora(module, config.lora)
    sharding = None
    if is_sharded:
        from corral.language.model.sharding import Sharding  # FSDP takes a second to import.

        module.config.dtype = dtype
        sharding = Sharding(module, device, frozen_dtype=dtype)
    else:
        module = module.to(device)
    return LanguageModel(
        module, bf16=config.bf16, gradient_checkpointing=config.gradient_checkpointing, sharding=sharding
    )
