"""Between the rows of floats that a policy samples and the actions that an env takes."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy import ndarray

from corral.control.spaces.observations import leaf_of, leaves
from corral.core.errors import Diverged, InputError

# Envs write "no bound" as infinity or as a huge number. Scaling to either would make exploration absurd.
_UNBOUNDED = 1e8


class DiscreteActions:
    """Discrete, MultiDiscrete and MultiBinary alike: a row holds the index taken in each choice."""

    box = None

    def __init__(self, space: spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary) -> None:
        self.space: Space = space
        self.shape = space.shape or ()
        if isinstance(space, spaces.MultiBinary):
            sizes, starts = np.full(self.shape, 2), np.zeros(self.shape)
        else:
            sizes = np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec)
            starts = np.asarray(space.start)
        self.sizes: tuple[int, ...] = tuple(sizes.ravel().tolist())
        self.width = len(self.sizes)
        self.outputs = sum(self.sizes)
        self.starts = starts.ravel().astype(np.int64)
        self._is_plain = isinstance(space, spaces.Discrete) and not space.start
        self._first_options = np.cumsum((0, *self.sizes[:-1]))

    @property
    def choices(self) -> "DiscreteActions":
        return self

    def noise(self, rng: np.random.Generator, rows: int) -> ndarray:
        return rng.gumbel(size=(rows, self.outputs)).astype(np.float32)

    def best(self, scores: ndarray) -> ndarray:
        """From a score for each option, the row that takes the highest in each choice."""
        if self.width == 1:
            return scores.argmax(axis=1, keepdims=True).astype(np.float32)
        choices = np.split(scores, self._first_options[1:], axis=1)
        return np.stack([choice.argmax(axis=1) for choice in choices], axis=1).astype(np.float32)

    def one_hot(self, rows: ndarray) -> ndarray:
        flags = np.zeros((len(rows), self.outputs), np.float32)
        flags[np.arange(len(rows))[:, None], rows.astype(np.int64) + self._first_options] = 1
        return flags

    def uniform(self, rng: np.random.Generator, masks: ndarray) -> ndarray:
        """A random legal action for each mask."""
        draws = 1 + rng.random((len(masks), self.outputs))
        return self.best(draws * masks if masks.size else draws)

    def to_env(self, rows: ndarray) -> ndarray:
        if self._is_plain:
            return rows.astype(self.space.dtype).ravel()
        choices = rows.astype(np.int64) + self.starts
        return choices.astype(self.space.dtype, copy=False).reshape(-1, *self.shape)

    def split(self, actions: ndarray) -> list[Any]:
        return list(actions)

    def from_env(self, actions: ndarray) -> ndarray:
        return np.reshape(actions, (-1, self.width)) - self.starts

    def holds(self, actions: ndarray) -> ndarray:
        """For each of a batch of actions, whether it is in the space."""
        rows = self.from_env(actions)
        return ((rows >= 0) & (rows < self.sizes) & (rows % 1 == 0)).all(axis=1)

    def flatten_mask(self, mask: Any) -> ndarray:
        """One mask, flat or with an array for each choice, as [outputs]."""
        if type(mask) is ndarray:
            flat = mask.ravel()
        elif isinstance(mask, tuple | list):
            flat = np.concatenate(list(map(np.ravel, mask)))
        else:
            flat = np.ravel(mask)
        if flat.size != self.outputs:
            raise InputError(
                f"An action mask for {self.space} needs {self.outputs} entries, one for each option of each "
                f"choice, but has {flat.size}. To train without masks, set env.action_masks=false."
            )
        return _as_flags(flat)

    def flatten_masks(self, masks: Any) -> ndarray:
        """A batch of masks as [batch, outputs]."""
        if isinstance(masks, ndarray) and masks.dtype != object and masks.shape[1:] == (self.outputs,):
            return _as_flags(masks)
        return np.stack([self.flatten_mask(mask) for mask in unbatched(masks)])

    def has_legal_action(self, masks: ndarray) -> ndarray:
        by_choice = np.logical_or.reduceat(masks, self._first_options, axis=1)
        return by_choice[:, 0] if self.width == 1 else np.all(by_choice, axis=1)


def unbatched(batch: Any) -> list[Any]:
    """A vector env batches each part of a dict or tuple by itself. Under `_key` it marks who gave one."""
    if isinstance(batch, Mapping):
        keys = [key for key in batch if not (str(key).startswith("_") and key[1:] in batch)]
        return [dict(zip(keys, row, strict=True)) for row in unbatched(tuple(batch[key] for key in keys))]
    return list(zip(*map(unbatched, batch), strict=True) if isinstance(batch, tuple) else batch)


def _as_flags(mask: ndarray) -> ndarray:
    flags = mask.astype(bool)
    if mask.dtype != bool and np.count_nonzero(flags != mask):
        raise InputError(f"An action mask holds 1 for legal and 0 for illegal, not {mask[flags != mask][0]}.")
    return flags


class BoxActions:
    """A row's -1 to 1 spans each bounded range, so that exploration suits any units. The rest is clipped."""

    sizes: tuple[int, ...] = ()
    choices = None

    def __init__(self, space: spaces.Box) -> None:
        self.space = space
        self.shape = space.shape
        self.width = self.outputs = math.prod(space.shape)
        self.low, self.high = space.low.ravel().astype(np.float64), space.high.ravel().astype(np.float64)
        spans = (self.low > -_UNBOUNDED) & (self.high < _UNBOUNDED) & (self.low < self.high)
        low, high = np.where(spans, self.low, -1), np.where(spans, self.high, 1)
        self.center = np.clip((low + high) / 2, self.low, self.high)
        self.scale = (high - low) / 2

    @property
    def box(self) -> "BoxActions":
        return self

    def require_bounds(self) -> None:
        if (self.low <= -_UNBOUNDED).any() or (self.high >= _UNBOUNDED).any():
            raise InputError(
                f"This algorithm squashes actions into their bounds, and {self.space} has an infinite one. "
                "Give the env's action space finite bounds, or use ppo."
            )

    def noise(self, rng: np.random.Generator, rows: int) -> ndarray:
        return rng.standard_normal((rows, self.outputs), np.float32)

    def uniform(self, rng: np.random.Generator, masks: ndarray) -> ndarray:
        return rng.uniform(-1, 1, (len(masks), self.width)).astype(np.float32)

    def to_env(self, rows: ndarray) -> ndarray:
        actions = np.minimum(np.maximum(self.center + self.scale * rows, self.low), self.high)
        return actions.astype(self.space.dtype).reshape(-1, *self.shape)

    def split(self, actions: ndarray) -> list[Any]:
        """A batch as single actions, which are arrays even when the Box has no dimensions."""
        return list(actions) if self.shape else [actions[index, ...] for index in range(len(actions))]


class CompositeActions:
    """A Dict or Tuple. Its Boxes act as one `box`, and its other parts as one set of `choices`.

    In a row, as in a network's outputs, the box comes first. Either may be None.
    """

    def __init__(self, space: spaces.Dict | spaces.Tuple) -> None:
        self.space = space
        self.parts = {path: _plain_codec(part) for path, part in leaves(space)}
        boxes = [codec for codec in self.parts.values() if isinstance(codec, BoxActions)]
        choices = [codec for codec in self.parts.values() if isinstance(codec, DiscreteActions)]
        self.box = _joined_box(boxes) if boxes else None
        self.choices = _JoinedChoices(space, choices) if choices else None
        self.sizes = self.choices.sizes if self.choices else ()
        self.width = sum(codec.width for codec in self.parts.values())
        self.outputs = sum(codec.outputs for codec in self.parts.values())
        self.spans, start = {}, 0
        """Where a row holds each part."""
        for path in sorted(self.parts, key=lambda path: not self.parts[path].box):
            self.spans[path] = slice(start, start + self.parts[path].width)
            start += self.parts[path].width

    def noise(self, rng: np.random.Generator, rows: int) -> ndarray:
        """From one stream of uniform numbers, so that it is the same however many rows are drawn at once."""
        from scipy.special import ndtri  # Slow to import.

        uniform = rng.random((rows, self.outputs)).clip(np.finfo(float).tiny)
        width = self.box.width if self.box else 0
        normal, gumbel = ndtri(uniform[:, :width]), -np.log(-np.log(uniform[:, width:]))
        return np.concatenate([normal, gumbel], axis=1, dtype=np.float32)

    def uniform(self, rng: np.random.Generator, masks: ndarray) -> ndarray:
        return np.hstack([codec.uniform(rng, masks) for codec in (self.box, self.choices) if codec])

    def to_env(self, rows: ndarray) -> Any:
        """As a vector env lays out a batch: a dict or tuple, with an array for each part."""
        return nested(
            self.space, (part.to_env(rows[:, self.spans[path]]) for path, part in self.parts.items())
        )

    def split(self, actions: Any) -> list[Any]:
        columns = [part.split(leaf_of(actions, path)) for path, part in self.parts.items()]
        return [nested(self.space, iter(row)) for row in zip(*columns, strict=True)]


class _JoinedChoices(DiscreteActions):
    def __init__(self, space: Space, parts: list[DiscreteActions]) -> None:
        sizes = [size for part in parts for size in part.sizes]
        super().__init__(spaces.MultiDiscrete(sizes, start=np.concatenate([part.starts for part in parts])))
        self.space = space

    def flatten_mask(self, mask: Any) -> ndarray:
        """Flat, or nested as the space is."""
        return super().flatten_mask(list(_masks_within(self.space, mask)) or [[]])


def _masks_within(space: Space, mask: Any) -> Iterator[Any]:
    if mask is None or isinstance(space, spaces.Box):
        return
    is_nested = isinstance(mask, tuple | list) and not all(map(np.isscalar, mask))
    if isinstance(mask, Mapping) and isinstance(space, spaces.Dict):
        for key, part in space.items():
            yield from _masks_within(part, mask.get(key))
    elif is_nested and isinstance(space, spaces.Tuple) and len(mask) == len(space):
        for part, own in zip(space, mask, strict=True):
            yield from _masks_within(part, own)
    else:
        yield from mask if is_nested else [mask]


def _joined_box(parts: list[BoxActions]) -> BoxActions:
    low, high = np.concatenate([[part.low, part.high] for part in parts], axis=1)
    return BoxActions(spaces.Box(low, high, dtype=np.float64))


def nested(space: Space, values: Iterator[Any]) -> Any:
    """A value for each of `leaves(space)`, in the dicts and tuples of the space."""
    if isinstance(space, spaces.Dict):
        return {key: nested(part, values) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(nested(part, values) for part in space)
    return next(values)


ActionCodec = DiscreteActions | BoxActions | CompositeActions


def action_codec(space: Space) -> ActionCodec:
    if isinstance(space, spaces.Dict | spaces.Tuple) and list(leaves(space)):
        return CompositeActions(space)
    return _plain_codec(space)


def _plain_codec(space: Space) -> DiscreteActions | BoxActions:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return DiscreteActions(space)
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype or float, np.floating):
        return BoxActions(space)
    raise InputError(
        f"The action space {space} is not supported. Use Discrete, MultiDiscrete, MultiBinary, a Box of "
        "floats, or a Dict or Tuple of them; gymnasium.wrappers.TransformAction can convert from those."
    )


def checked_actions(rows: ndarray) -> ndarray:
    """Stops a NaN before the env would take the blame for it."""
    if np.count_nonzero(np.isfinite(rows)) < rows.size:
        raise Diverged("The policy's network produced NaN or infinity: training diverged. Try a lower lr.")
    return rows
