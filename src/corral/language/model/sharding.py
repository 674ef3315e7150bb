"""A model whose weights are split among the ranks by FSDP2, and gathered a layer at a time."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers.modeling_layers import GradientCheckpointingLayer

from corral.core.errors import InputError
from corral.runtime import ranks, shards

Result = TypeVar("Result")


class _Root(nn.Module):
    """FSDP gathers weights around a module's `forward`, while Corral calls the parts of a model."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


class Sharding:
    def __init__(self, module: Any, device: torch.device, frozen_dtype: torch.dtype) -> None:
        """Shard `module` in place. Its weights are mapped from their file, and read a layer at a time."""
        self._module = module
        layers = [layer for layer in module.modules() if isinstance(layer, GradientCheckpointingLayer)]
        if not layers:
            raise InputError(f"{type(module).__name__} does not support model.shard: it shows no layers.")
        for owner in module.modules():
            for name, buffer in list(owner.named_buffers(recurse=False)):
                setattr(owner, name, buffer.to(device, copy=True))
        empty = {
            id(weight): nn.Parameter(torch.empty(0, device=device), False) for weight in module.parameters()
        }
        self._twin = copy.deepcopy(module, empty)
        self._root: Any = _Root(module)
        mesh = init_device_mesh(device.type, (ranks.world_size(),))
        for part in (*reversed(layers), self._root):  # An inner layer before any that holds it.
            for weight in part.parameters():
                if not shards.is_sharded(weight):
                    dtype = torch.float32 if weight.requires_grad else frozen_dtype
                    weight.data = weight.data.to(device, dtype)
            sharded = fully_shard(part, mesh=mesh, reshard_after_forward=True)
            # Each token's weight is already its share of the whole minibatch.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)

    def within(self, work: Callable[[], Result]) -> Result:
        """One pass through the model. All ranks must make the same number."""
        try:
            return self._root(work)
        except Exception:
            self._root.reset_iter_state()
            raise

    @contextmanager
    def gathered(self) -> Iterator[Any]:
        """A whole, plain copy of the model, which holds memory only within this."""
        copies = dict(self._twin.named_parameters())
        for name, weight in self._module.named_parameters():
            copies[name].data = shards.whole(weight.detach())
        try:
            yield self._twin
        finally:
            for weight in copies.values():
                weight.data = weight.new_empty(0)
