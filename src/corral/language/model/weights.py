"""The weights that training changes, by name."""

from collections.abc import Mapping

from torch import Tensor, nn

from corral.core.errors import InputError
from corral.runtime import shards


def trainable(module: nn.Module) -> list[Tensor]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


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
        shards.fill(weight, saved[name])
