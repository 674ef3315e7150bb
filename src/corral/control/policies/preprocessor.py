"""From stored rows of observations to what a network reads."""

from collections.abc import Callable

import torch
from gymnasium import Space
from numpy import ndarray
from torch import Tensor

from corral.control.networks.vision import unpack_pixels
from corral.control.policies.normalizers import Moments, ObservationNormalizer
from corral.control.spaces.observations import ObservationCodec
from corral.functional.arrays import Array, like

_FRAMES_AT_ONCE = 64


class Reader:
    def __init__(self, space: Space, normalize: bool, device: Callable[[], torch.device]) -> None:
        self.codec = ObservationCodec(space)
        self.normalizer = ObservationNormalizer(self.codec.size, self.codec.images) if normalize else None
        self._device = device

    def read(self, rows: ndarray) -> Tensor:
        return self.inputs(self.normalize(rows))

    def normalize(self, rows: Array) -> Array:
        """Rows with pixels stay bytes, and `inputs` normalises them as they are used."""
        return self.normalizer(rows) if self.normalizer and not self.codec.has_pixels else rows

    def inputs(self, rows: ndarray | Tensor) -> Tensor:
        """From the rows that `normalize` gave."""
        numbers = torch.as_tensor(rows, device=self._device())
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
            moments.update(rows[valid])
        return moments

    def learn_from(self, rows: ndarray, valid: ndarray) -> None:
        if self.normalizer:
            self.normalizer.merge(self.moments_of(rows, valid))
