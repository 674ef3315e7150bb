"""Reading the images among a network's inputs."""

import math

import torch
from torch import Tensor, nn

from corral.control.config.model import Convolution, ModelConfig
from corral.control.spaces.images import WHAT_IS_AN_IMAGE, Image
from corral.control.spaces.observations import ObservationCodec
from corral.core.errors import InputError

_LARGE_SIDE = 64
_FOR_LARGE_IMAGES: list[Convolution] = [(32, 8, 4), (64, 4, 2), (64, 3, 1)]  # Mnih et al. 2015.
_LARGEST_MAP_SIDE = 12
_FOLDING_PAYS = torch.backends.cpu.get_cpu_capability() == "AVX512"


class Vision(nn.Module):
    """Replaces each image in a row by its features, from a stack of convolutions of its own."""

    def __init__(self, observations: ObservationCodec, model: ModelConfig) -> None:
        super().__init__()
        self._images = [] if model.convolutions == () else observations.images
        if not self._images and (keys := model.image_keys_set()):
            cause = "model.convolutions is empty" if observations.images else "the env gives no image"
            raise InputError(
                f"{keys[0]} has nothing to shape, because {cause}: it observes {observations.space}. "
                + WHAT_IS_AN_IMAGE
            )
        self.has_images = observations.has_pixels or bool(self._images)
        self.stacks = nn.ModuleList()
        self.multiplications = 0
        """Of the convolutions, for one row."""
        edges = [0, *(edge for image in self._images for edge in (image.span.start, image.span.stop))]
        gaps = zip(edges[::2], [*edges[1::2], observations.size], strict=True)
        self._others = [slice(start, stop) for start, stop in gaps if start < stop]
        self.outputs = sum(span.stop - span.start for span in self._others)
        for image in self._images:
            self._add_stack(image, model)

    def forward(self, inputs: Tensor) -> Tensor:
        if not self._images:
            return inputs
        parts = [inputs[:, span] for span in self._others]
        for image, stack in zip(self._images, self.stacks, strict=True):
            frames = inputs[:, image.span].reshape(-1, image.height, image.width, image.channels)
            parts.append(stack(frames.permute(0, 3, 1, 2)))
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def _add_stack(self, image: Image, model: ModelConfig) -> None:
        activation = (nn.ReLU if model.image_activation == "relu" else nn.ELU)(inplace=True)
        layers: list[nn.Module] = []
        inputs, sides = image.channels, [image.height, image.width]
        for convolution in model.convolutions or _default_convolutions(image):
            channels, kernel, stride, least = (*convolution, 0)[:4]
            sizes = kernel if isinstance(kernel, tuple) else (kernel, kernel)
            pads = [max(_padding(sides[axis], sizes[axis], stride), least) for axis in (0, 1)]
            fits_strides = not (pads[1] or sizes[1] % stride or sides[1] % stride)
            kind = _FoldedConv2d if stride > 1 and fits_strides and _FOLDING_PAYS else nn.Conv2d
            layers += [kind(inputs, channels, sizes, stride, (pads[0], pads[1])), activation]
            sides = [(sides[axis] + 2 * pads[axis] - sizes[axis]) // stride + 1 for axis in (0, 1)]
            self.multiplications += math.prod((inputs, channels, *sizes, *sides))
            inputs = channels
        layers.append(_FlattenChannelsLast())
        features = inputs * math.prod(sides)
        if model.image_features:
            layers += [nn.Linear(features, model.image_features), activation]
        for layer in layers:
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.orthogonal_(layer.weight, math.sqrt(2))
                nn.init.zeros_(layer.bias)
        self.stacks.append(nn.Sequential(*layers).to(memory_format=torch.channels_last))  # type: ignore[call-overload]
        self.outputs += model.image_features or features


class _FoldedConv2d(nn.Conv2d):
    """Reads each stride of columns as one column with more channels, which copies nothing.

    The sums are the same, and AVX-512 computes their gradient in about a quarter less time.
    """

    def forward(self, maps: Tensor) -> Tensor:
        if not (maps.is_cpu and torch.is_grad_enabled()):
            return super().forward(maps)
        stride, padding = (self.stride[0], 1), (int(self.padding[0]), 0)
        return torch.conv2d(self._fold(maps), self._fold(self.weight), self.bias, stride, padding)

    def _fold(self, maps: Tensor) -> Tensor:
        return maps.permute(0, 2, 3, 1).unflatten(2, (-1, self.stride[1])).flatten(3).permute(0, 3, 1, 2)


class _FlattenChannelsLast(nn.Module):
    """In the order of memory, so that nothing is copied."""

    def forward(self, maps: Tensor) -> Tensor:
        return maps.permute(0, 2, 3, 1).flatten(1)


def _padding(side: int, kernel: int, stride: int) -> int:
    """The least with which the kernel fits, and leaves no pixel at the edge unseen."""
    return math.ceil(max(kernel - side, (kernel - side) % stride) / 2)


def _default_convolutions(image: Image) -> list[Convolution]:
    """Go on halving until the map is small enough for a dense layer."""
    side = math.sqrt(image.height * image.width)
    if min(image.height, image.width) >= _LARGE_SIDE:
        first, side = _FOR_LARGE_IMAGES, side / 8
    else:
        first = [(16, 3, 1)] if side <= _LARGEST_MAP_SIDE else []
    halvings = max(math.ceil(math.log2(side / _LARGEST_MAP_SIDE)), 0)
    return [*first, *[(64 if first else 32, 3, 2)] * halvings]
