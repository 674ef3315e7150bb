"""What `ObservationCodec` and the action codecs do with NumPy, in torch: for tensor envs, and for export."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from corral.control.spaces.actions import ActionCodec, BoxActions, CompositeActions, DiscreteActions, nested
from corral.control.spaces.images import height_axis
from corral.control.spaces.observations import ObservationCodec, leaf_of, options_of
from corral.core.errors import InputError


def torch_type(space: Space) -> torch.dtype:
    return torch.from_numpy(np.empty(0, space.dtype)).dtype


class Flattener(nn.Module):
    """A module, so that its constants move to a device with it."""

    def __init__(self, codec: ObservationCodec) -> None:
        super().__init__()
        self.codec = codec
        for index, (_, space, _) in enumerate(codec.leaves):
            if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
                sizes, starts = options_of(space)
                options = [start + np.arange(n) for start, n in zip(starts, sizes, strict=True)]
                table = np.repeat(np.arange(len(sizes)), sizes), np.concatenate(options)
                self.register_buffer(f"options{index}", torch.from_numpy(np.array(table, np.int64)))
            elif not isinstance(space, spaces.Box | spaces.MultiBinary):
                raise InputError(f"An observation of {space} cannot be a tensor. Wrap the env to give a Box.")

    def parts(self, batch: Any) -> list[Tensor]:
        """Each leaf as [batch, size], in a row's order: float32, and then uint8 for pixels."""
        parts = []
        for index, (path, space, image) in enumerate(self.codec.leaves):
            values, shape = leaf_of(batch, path), space.shape or ()
            if math.prod(values.shape[1:]) != math.prod(shape):
                raise InputError(
                    f"An observation of the shape {list(values.shape[1:])} does not fit {space}."
                )
            if image:
                planes = math.prod(shape[: height_axis(shape)])
                pixels = image.height * image.width
                values = values.reshape(-1, planes, pixels, image.channels // planes).transpose(1, 2)
            values = values.reshape(-1, math.prod(shape))
            if (table := getattr(self, f"options{index}", None)) is not None:
                values = values.long().index_select(1, table[0]) == table[1]
            parts.append(values.to(torch.uint8 if image and image.brightest else torch.float32))
        return parts

    def forward(self, batch: Any) -> Tensor:
        """As `ObservationCodec.flatten_batch`, in new memory."""
        parts = self.parts(batch)
        if self.codec.has_pixels:
            parts = [part.contiguous().view(torch.uint8) for part in parts]
        return torch.cat(parts, 1)


class ActionWriter(nn.Module):
    """As an action codec's `to_env`."""

    def __init__(self, codec: ActionCodec) -> None:
        super().__init__()
        parts = codec.parts if isinstance(codec, CompositeActions) else {(): codec}
        spans = codec.spans if isinstance(codec, CompositeActions) else {(): slice(None)}
        self._space, self._spans = codec.space, [spans[path] for path in parts]
        self._writers = nn.ModuleList(map(_PartWriter, parts.values()))

    def parts(self, rows: Tensor) -> list[Tensor]:
        """A batch for each leaf of the space."""
        return [write(rows[:, span]) for write, span in zip(self._writers, self._spans, strict=True)]

    def forward(self, rows: Tensor) -> Any:
        return nested(self._space, iter(self.parts(rows)))


class _PartWriter(nn.Module):
    constants: Tensor

    def __init__(self, codec: BoxActions | DiscreteActions) -> None:
        super().__init__()
        self._is_box = isinstance(codec, BoxActions)
        self._shape, self._type = codec.shape, torch_type(codec.space)
        if isinstance(codec, BoxActions):
            constants = np.array([codec.center, codec.scale, codec.low, codec.high])
        else:
            constants = codec.starts.copy()
        self.register_buffer("constants", torch.from_numpy(constants))

    def forward(self, rows: Tensor) -> Tensor:
        if self._is_box:
            center, scale, low, high = self.constants
            actions = torch.minimum(torch.maximum(center + scale * rows, low), high)
        else:
            actions = rows.long() + self.constants
        return actions.to(self._type).reshape(-1, *self._shape)
