"""From stored rows of observations to what a network reads."""

from collections.abc import Callable

import torch
from numpy import ndarray
from torch import Tensor

from corral.control.spaces.normalizers import Moments, ObservationNormalizer
from corral.control.spaces.observations import ObservationCodec
from corral.functional.arrays import Array, like

_FRAMES_AT_ONCE = 64


class Preprocessor:
    def __init__(self, codec: ObservationCodec, normalize: bool, device: Callable[[], torch.device]) -> None:
        self.codec = codec
        self.normalizer = (
            ObservationNormalizer(codec.size, codec.images, codec.categories) if normalize else None
        )
        self.device, self.normalizes = device, normalize

    def read(self, rows: ndarray) -> Tensor:
        return self.to_tensor(self.normalize(rows))

    def normalize(self, rows: Array) -> Array:
        """Rows with pixels stay bytes, and `to_tensor` normalises them as they are used."""
        return self.normalizer(rows) if self.normalizer and not self.codec.has_pixels else rows

    def normalize_rollout(self, rows: Array) -> Array:
        """The same as `normalize`, and faster for many rows. It needs Numba, so it is only for training."""
        if self.normalizer and not self.codec.has_pixels and isinstance(rows, ndarray):
            return self.normalizer.of_rollout(rows)
        return self.normalize(rows)

    def to_tensor(self, rows: ndarray | Tensor) -> Tensor:
        """A network's inputs, from the rows that `normalize` gave."""
        numbers = torch.as_tensor(rows, device=self.device())
        if not self.codec.has_pixels:
            return numbers
        numbers = unpack_pixels(numbers, self.codec)
        return self.normalizer.in_place(numbers) if self.normalizer else numbers

    def moments_of(self, rows: Array, valid: Array) -> Moments:
        """What the `valid` rows would add to the normaliser."""
        moments = Moments((self.codec.size if self.normalizer else 0,))
        if self.normalizer and self.codec.has_pixels:
            for frames in torch.as_tensor(rows[valid]).split(_FRAMES_AT_ONCE):
                moments.update(like(rows, unpack_pixels(frames, self.codec)))
        elif self.normalizer:
            moments.update(rows, valid)
        return moments

    def update(self, rows: ndarray, masks: ndarray, valid: ndarray) -> None:
        """Add the `valid` rows to the normaliser's statistics. Only a team needs the masks."""
        if self.normalizer:
            self.normalizer.merge(self.moments_of(rows, valid))


def unpack_pixels(rows: Tensor, codec: ObservationCodec) -> Tensor:
    """Rows of bytes as new rows of floats, with pixels from 0 to 1."""
    count = codec.float_count
    numbers = rows[:, 3 * count :].float()  # Leaves just the room for the floats.
    if count:
        numbers[:, :count] = rows[:, : 4 * count].flatten().clone().view(torch.float32).view(-1, count)
    for image in codec.images:
        if image.brightest:
            numbers[:, image.span].mul_(1 / image.brightest)
    return numbers
