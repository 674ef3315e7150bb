"""Tensors whose rows are split among the ranks, as FSDP2 holds them. Each function takes a plain one too."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from corral.core.protocols import State
from corral.runtime import ranks


@dataclass(frozen=True)
class Deferred:
    """Stands for a sharded tensor in a state, until the moment that it is written."""

    shape: torch.Size
    dtype: torch.dtype
    fetch: Callable[[], Tensor]


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "full_tensor")  # Importing DTensor would slow down every start.


def local(tensor: Any) -> Tensor:
    """This rank's rows, in place."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """All ranks must ask together."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


@torch.no_grad()
def fill(target: Tensor, source: Tensor) -> Tensor:
    """Copy a whole tensor into `target`. Only this rank's rows are read."""
    if not is_sharded(target):
        return target.copy_(source)
    for rows in source.chunk(ranks.world_size())[ranks.rank() : ranks.rank() + 1]:
        local(target).copy_(rows)
    return target


def save_together(state: State, save: Callable[[State], None]) -> None:
    """The leader saves its state, while the other ranks send it one tensor at a time from theirs."""
    sharded: list[Tensor] = []

    def fetch(index: int) -> Tensor:
        return whole(sharded[_from_leader(index)])

    def deferring(value: Any) -> Any:
        if is_sharded(value):
            sharded.append(value)
            return Deferred(value.shape, value.dtype, partial(fetch, len(sharded) - 1))
        return {key: deferring(item) for key, item in value.items()} if isinstance(value, Mapping) else value

    def lead() -> None:
        try:
            save(deferred)
        finally:
            _from_leader(None)

    def follow() -> None:
        while (index := _from_leader(None)) is not None:
            whole(sharded[index])

    deferred = deferring(state)
    ranks.gather(lead if ranks.is_leader() else follow)


def _from_leader(value: Any) -> Any:
    values = [value]
    torch.distributed.broadcast_object_list(values, src=0)
    return values[0]
