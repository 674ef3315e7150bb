"""From an env's observations to the rows of floats that a network reads."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy import ndarray

from corral.control.spaces import space_to_state
from corral.core.errors import InputError


class ObservationCodec:
    """Flattens as `gymnasium.spaces.flatten` does, a batch at a time, always into new float32 memory."""

    def __init__(self, space: Space) -> None:
        space_to_state(space)  # Refuses a space that could not be flattened or saved.
        self.space = space
        self.size = spaces.flatdim(space)

    def flatten(self, observation: Any) -> ndarray:
        """One observation as [size]."""
        return self.flatten_batch(_as_batch(self.space, observation))[0]

    def flatten_batch(self, batch: Any) -> ndarray:
        """Observations laid out as a vector env gives them, as [batch, size]."""
        try:
            return _flatten(self.space, batch)
        except (ValueError, TypeError, LookupError) as error:
            raise InputError(f"An observation does not fit the space {self.space}: {error}") from error

    def batched(self, observations: Any) -> tuple[Any, bool]:
        """One observation or many as a batch, and whether they were many."""
        try:
            many = _is_batch(self.space, observations)
            return (observations if many else _as_batch(self.space, observations)), many
        except (ValueError, TypeError, LookupError) as error:
            raise InputError(f"An observation does not fit the space {self.space}: {error!r}") from error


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
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return np.concatenate([_flatten(part, batch[key]) for key, part in _parts(space)], axis=1)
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
