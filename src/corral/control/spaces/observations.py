"""From an env's observations to the rows that are stored, and that a network reads."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces
from numpy import ndarray

from corral.control.spaces.images import Image, as_image, channels_last, height_axis
from corral.control.spaces.storage import space_to_state
from corral.core.errors import InputError

_INTEGERS = (int, np.integer)


class _Slot(NamedTuple):
    """Where a row holds one Box, MultiBinary or Discrete."""

    path: tuple[Any, ...]
    span: slice
    shape: tuple[int, ...] | None
    """None for a Discrete."""
    first_option: int


class ObservationCodec:
    """Flattens as `gymnasium.spaces.flatten` does, a batch at a time, always into new memory.

    A row is float32, with the channels of an image last. If the space has uint8 images, a row is uint8
    instead: the bytes of the floats, and then the pixels.
    """

    def __init__(self, space: Space) -> None:
        space_to_state(space)  # Refuses a space that could not be flattened or saved.
        self.space = space
        self.size = spaces.flatdim(space)
        """How many numbers a network reads."""
        self.float_count = 0
        self.images: list[Image] = []
        self.categories: list[slice] = []
        """Where a row holds one-hot entries or flags."""
        parts = [(path, part, as_image(part)) for path, part in leaves(space)]
        self.leaves = sorted(parts, key=lambda leaf: bool(leaf[2] and leaf[2].brightest))
        start = 0
        slots = []
        for path, part, image in self.leaves:
            span = slice(start, start + spaces.flatdim(part))
            if isinstance(part, spaces.Discrete):
                slots.append(_Slot(path, span, None, int(part.start)))
            elif isinstance(part, spaces.Box | spaces.MultiBinary) and (
                not image or _is_as_stored(part, image)
            ):
                slots.append(_Slot(path, span, part.shape, 0))
            self.images += [image._replace(start=start)] if image else []
            if not isinstance(part, spaces.Box):
                self.categories.append(span)
            start = span.stop
            self.float_count = self.float_count if image and image.brightest else start
        self.has_pixels = self.float_count < self.size
        self._slots = slots if len(slots) == len(self.leaves) else None
        self.is_vector = isinstance(space, spaces.Box) and len(space.shape) == 1
        self._vector_shape = space.shape if self.is_vector else None

    def zeros(self, count: int) -> ndarray:
        if self.has_pixels:
            return np.zeros((count, self.size + 3 * self.float_count), np.uint8)
        return np.zeros((count, self.size), np.float32)

    def floats(self, rows: ndarray) -> ndarray:
        """All but the pixels, as a view."""
        return rows[..., : 4 * self.float_count].view(np.float32) if self.has_pixels else rows

    def flatten(self, observation: Any) -> ndarray:
        """One observation as a row."""
        return self.flatten_batch(_as_batch(self.space, observation))[0]

    def flatten_into(self, row: ndarray, observation: Any) -> None:
        """As `row[:] = flatten(observation)`, and several times faster for the usual parts and types."""
        if not (self._slots and _fill(row, self._slots, observation)):
            row[:] = self.flatten(observation)

    def flatten_batch(self, batch: Any) -> ndarray:
        """Observations laid out as a vector env gives them, as a row each."""
        if type(batch) is ndarray and batch.shape[1:] == self._vector_shape and batch.dtype.kind == "f":
            return batch.astype(np.float32, order="C")  # The usual case, in a fraction of the time.
        try:
            parts = []
            for path, space, image in self.leaves:
                values = leaf_of(batch, path)
                rows = _flatten_image(space, image, values) if image else _flatten(space, values)
                parts.append(rows.view(np.uint8) if self.has_pixels else rows)
            return np.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]
        except (ValueError, TypeError, LookupError) as error:
            raise InputError(f"An observation does not fit the space {self.space}: {error}") from error

    def batched(self, observations: Any) -> tuple[Any, bool]:
        """One observation or many as a batch, and whether they were many."""
        try:
            many = _is_batch(self.space, observations)
            return (observations if many else _as_batch(self.space, observations)), many
        except (ValueError, TypeError, LookupError) as error:
            raise InputError(f"An observation does not fit the space {self.space}: {error!r}") from error


def leaves(space: Space, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Space]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in _parts(space):
            yield from leaves(part, (*path, key))
    else:
        yield path, space


def options_of(space: spaces.Discrete | spaces.MultiDiscrete) -> tuple[ndarray, ndarray]:
    """How many options each choice has, and the number of its first."""
    return np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec), np.ravel(space.start)


def paths_of(space: Space) -> list[tuple[Any, ...]]:
    return [path for path, _ in leaves(space)]


def leaf_of(observations: Any, path: tuple[Any, ...]) -> Any:
    for key in path:
        observations = observations[key]
    return observations


def _is_as_stored(space: Space, image: Image) -> bool:
    """Whether its numbers need no reordering, and are kept as floats."""
    return not image.brightest and height_axis(space.shape or ()) == 0


def _fill(row: ndarray, slots: Sequence[_Slot], observation: Any) -> bool:
    """False if a part is not exactly as its space says. It then needs converting, or an error."""
    for path, span, shape, first_option in slots:
        value = leaf_of(observation, path)
        if shape is None:
            if not isinstance(value, _INTEGERS):
                return False
            entry = span.start + int(value) - first_option
            if not span.start <= entry < span.stop:
                return False
            row[span] = 0
            row[entry] = 1
        elif type(value) is ndarray and value.shape == shape and value.dtype.kind in "fiub":
            row[span] = value.ravel()
        else:
            return False
    return True


def _flatten_image(space: Space, image: Image, batch: Any) -> ndarray:
    frames = np.asarray(batch)
    if frames.shape[1:] != space.shape:
        raise ValueError(f"its shape is {frames.shape[1:]}, not {space.shape}")
    if not image.brightest:
        return channels_last(frames.astype(np.float32))
    if frames.dtype != np.uint8 and not np.isin(frames, np.arange(256)).all():
        raise ValueError("its pixels are not whole numbers from 0 to 255")
    return channels_last(frames.astype(np.uint8, copy=False))


def _flatten(space: Space, batch: Any) -> ndarray:
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        rows = np.array(batch, np.float32, order="C")
        if rows.shape[1:] != space.shape and rows.size != len(rows) * spaces.flatdim(space):
            raise ValueError(f"its shape is {rows.shape[1:]}, not {space.shape}")
        return rows.reshape(len(rows), -1)
    if isinstance(space, spaces.Discrete):
        return _one_hot(batch, space.start, space.n)
    if isinstance(space, spaces.MultiDiscrete):
        columns = np.reshape(batch, (len(batch), -1)).T
        choices = zip(columns, space.start.flat, space.nvec.flat, strict=True)
        return np.concatenate([_one_hot(*choice) for choice in choices], axis=1)
    return np.array([spaces.flatten(space, item) for item in batch], np.float32)


def _one_hot(values: Any, start: Any, size: Any) -> ndarray:
    rows = np.reshape(values, (len(values), 1)) == np.arange(int(start), int(start) + int(size))
    if not rows.any(axis=1).all():
        raise ValueError(f"{values} is not within {start} to {int(start) + int(size) - 1}")
    return rows.astype(np.float32)


def _parts(space: spaces.Dict | spaces.Tuple) -> Sequence[tuple[Any, Space]]:
    return list(space.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces))


def _as_batch(space: Space, observation: Any) -> Any:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return {key: _as_batch(part, observation[key]) for key, part in _parts(space)}
    return [observation]


def _is_batch(space: Space, observations: Any) -> bool:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        key, part = _parts(space)[0]
        return _is_batch(part, observations[key])
    if isinstance(space, spaces.Text):
        return not isinstance(observations, str)
    if isinstance(space, spaces.OneOf):
        return isinstance(observations[0], Sequence)
    return np.ndim(observations) > len(space.shape or ())
