"""Which parts of an observation are images, and how their axes lie."""

import math
from typing import NamedTuple

import numpy as np
from gymnasium import Space, spaces
from numpy import ndarray

WHAT_IS_AN_IMAGE = (
    "An image is a bounded Box of 3 or 4 dimensions that is at least 3x3, or of 2 dimensions that is at "
    "least 8x8 in uint8, or 32x32 in floats."
)


class Image(NamedTuple):
    """Where an image lies in a network's inputs, row by row with its channels last."""

    start: int
    height: int
    width: int
    channels: int
    brightest: int | None
    """The upper bound of an image that is kept as bytes."""

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.height * self.width * self.channels)


def as_image(space: Space) -> Image | None:
    if not (isinstance(space, spaces.Box) and 2 <= len(space.shape) <= 4 and space.is_bounded()):
        return None
    is_bytes = space.dtype in (np.uint8, np.bool_)
    first = height_axis(space.shape)
    height, width = space.shape[first : first + 2]
    smallest = 3 if len(space.shape) > 2 else 8 if is_bytes else 32
    if min(height, width) < smallest:
        return None
    channels = math.prod(space.shape) // (height * width)
    return Image(0, height, width, channels, max(int(space.high.max()), 1) if is_bytes else None)


def channels_last(frames: ndarray) -> ndarray:
    """[batch, *shape] as new rows, with the frames of a stack side by side as channels."""
    first = 1 + height_axis(frames.shape[1:])
    pixels = math.prod(frames.shape[first : first + 2])
    planes = frames.reshape(len(frames), math.prod(frames.shape[1:first]), pixels, -1)
    # Copying a plane at a time is several times faster than copying a transposed view.
    return np.stack(list(planes.swapaxes(0, 1)), axis=2).reshape(len(frames), -1)


def height_axis(shape: tuple[int, ...]) -> int:
    """The width follows it. Axes before and after the two are channels."""
    if len(shape) == 2:
        return 0
    if len(shape) == 4:
        return 1 + height_axis(shape[1:])
    if shape[0] == shape[1] or shape[1] == shape[2]:  # A square is a picture, however many planes it has.
        return int(shape[0] != shape[1])
    return int(shape[0] < shape[2])
