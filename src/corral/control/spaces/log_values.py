"""Observations and actions as logs hold them: the env's own numbers, flat, one part after another."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy import ndarray

from corral.control.spaces.images import channels_last
from corral.control.spaces.observations import ObservationCodec, leaf_of, leaves, options_of
from corral.core.errors import InputError

OF_NUMBERS = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary


def from_rows(codec: ObservationCodec, rows: ndarray) -> ndarray:
    """Undoes the codec's flattening."""
    floats, pixels = codec.floats(rows), rows[:, 4 * codec.float_count :]
    parts, start = {}, 0
    for path, space, image in codec.leaves:
        size, is_pixels = spaces.flatdim(space), start >= codec.float_count
        own = (pixels[:, start - codec.float_count :] if is_pixels else floats[:, start:])[:, :size]
        if image:
            own = own[:, channels_last(np.arange(size).reshape(1, *space.shape or ()))[0].argsort()]
        elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            sizes, firsts = options_of(space)
            own = np.stack([hot.argmax(1) for hot in np.split(own, np.cumsum(sizes)[:-1], 1)], 1) + firsts
        parts[path], start = own, start + size
    return np.concatenate([parts[path] for path, _, _ in _spans(codec.space)], axis=1)


def to_batch(space: Space, values: ndarray) -> Any:
    """As a vector env lays observations out, with a dict for a Tuple too."""
    batch: dict[Any, Any] = {}
    for path, part, span in _spans(space):
        *outer, last = None, *path
        inner = batch
        for key in outer:
            inner = inner.setdefault(key, {})
        inner[last] = values[:, span].reshape(len(values), *part.shape or ())
    return batch[None]


def action_values(space: Space, actions: Any, count: int) -> ndarray:
    """`count` actions, or one by itself, as [count, numbers]. It undoes `to_batch`."""
    columns = []
    for path, part, span in _spans(space):
        # Through a Box's own type, so that a bound written as a decimal is still on the bound.
        dtype = part.dtype if isinstance(part, spaces.Box) else np.float64
        try:
            columns.append(np.asarray(leaf_of(actions, path), dtype).reshape(count, span.stop - span.start))
        except (LookupError, TypeError, ValueError):
            raise InputError(f"Give one action of {space} for each observation.") from None
    return np.concatenate(columns, axis=1, dtype=np.float64)


def box_columns(space: Space) -> ndarray:
    """For each number, whether it belongs to a Box."""
    parts = [np.full(span.stop - span.start, isinstance(part, spaces.Box)) for _, part, span in _spans(space)]
    return np.concatenate(parts)


def in_space_order(space: Space, values: ndarray, names: Sequence[str]) -> ndarray:
    """Columns that are named after a Dict's keys in its order, and a one-hot Discrete as its number."""
    if isinstance(space, spaces.Dict) and set(names) == set(space.keys()):
        return values[:, np.argsort([list(space.keys()).index(name) for name in names], kind="stable")]
    is_hot = values.dtype != object and np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all()
    if isinstance(space, spaces.Discrete) and values.shape[1] == space.n > 1 and is_hot:
        return values.argmax(1)[:, None] + space.start
    return values


def misfit(space: Space, values: ndarray) -> tuple[int, str] | None:
    """The first row that cannot be an observation, and why."""
    spans = _spans(space)
    if values.dtype == object:
        return 0, f"it holds text, and {space} holds numbers."
    if values.shape[1] != spans[-1][2].stop:
        return 0, f"it has {values.shape[1]} numbers, and {space} has {spans[-1][2].stop}."
    for _, part, span in spans:
        if isinstance(part, spaces.Discrete | spaces.MultiDiscrete):
            sizes, firsts = options_of(part)
            own = values[:, span] - firsts
            if (is_outside := ((own < 0) | (own >= sizes) | (own % 1 != 0)).any(1)).any():
                row = int(is_outside.argmax())
                return row, f"{values[row, span].tolist()} is not in {part}."
    return None


def _spans(space: Space) -> list[tuple[tuple[Any, ...], Space, slice]]:
    spans: list[tuple[tuple[Any, ...], Space, slice]] = []
    start = 0
    for path, part in leaves(space):
        if not isinstance(part, OF_NUMBERS):
            raise InputError(f"Logs hold observations as numbers, and cannot hold {part}.")
        stop = start + math.prod(part.shape or ())
        spans.append((path, part, slice(start, stop)))
        start = stop
    return spans
