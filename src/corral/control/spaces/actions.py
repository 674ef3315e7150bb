"""Between the rows of floats that a policy samples and the actions that an env takes."""

import math
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy import ndarray

from corral.core.errors import Diverged, InputError

# Envs write "no bound" as infinity or as a huge number. Scaling to either would make exploration absurd.
_UNBOUNDED = 1e8


class DiscreteActions:
    """Discrete, MultiDiscrete and MultiBinary alike: a row holds the index taken in each choice."""

    def __init__(self, space: spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary) -> None:
        self.space = space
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

    def noise(self, rng: np.random.Generator, rows: int) -> ndarray:
        return rng.gumbel(size=(rows, self.outputs)).astype(np.float32)

    def best(self, scores: ndarray) -> ndarray:
        """From a score for each option, the row that takes the highest in each choice."""
        if self.width == 1:
            return scores.argmax(axis=1, keepdims=True).astype(np.float32)
        choices = np.split(scores, self._first_options[1:], axis=1)
        return np.stack([choice.argmax(axis=1) for choice in choices], axis=1).astype(np.float32)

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
        if isinstance(masks, tuple):  # A vector env batches each part of a Tuple by itself.
            masks = zip(*masks, strict=True)
        elif isinstance(masks, ndarray) and masks.dtype != object and masks.shape[1:] == (self.outputs,):
            return _as_flags(masks)
        return np.stack([self.flatten_mask(mask) for mask in masks])

    def has_legal_action(self, masks: ndarray) -> ndarray:
        by_choice = np.logical_or.reduceat(masks, self._first_options, axis=1)
        return by_choice[:, 0] if self.width == 1 else np.all(by_choice, axis=1)


def _as_flags(mask: ndarray) -> ndarray:
    flags = mask.astype(bool)
    if mask.dtype != bool and np.count_nonzero(flags != mask):
        raise InputError(f"An action mask holds 1 for legal and 0 for illegal, not {mask[flags != mask][0]}.")
    return flags


class BoxActions:
    """A row's -1 to 1 spans each bounded range, so that exploration suits any units. The rest is clipped."""

    sizes: tuple[int, ...] = ()

    def __init__(self, space: spaces.Box) -> None:
        self.space = space
        self.shape = space.shape
        self.width = self.outputs = math.prod(space.shape)
        self.low, self.high = space.low.ravel().astype(np.float64), space.high.ravel().astype(np.float64)
        spans = (self.low > -_UNBOUNDED) & (self.high < _UNBOUNDED) & (self.low < self.high)
        low, high = np.where(spans, self.low, -1), np.where(spans, self.high, 1)
        self.center = np.clip((low + high) / 2, self.low, self.high)
        self.scale = (high - low) / 2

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


ActionCodec = DiscreteActions | BoxActions


def action_codec(space: Space) -> ActionCodec:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return DiscreteActions(space)
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype or float, np.floating):
        return BoxActions(space)
    raise InputError(
        f"The action space {space} is not supported. Use Discrete, MultiDiscrete, MultiBinary or a Box of "
        "floats; gymnasium.wrappers.TransformAction can convert from one of them."
    )


def checked_actions(rows: ndarray) -> ndarray:
    """Stops a NaN before the env would take the blame for it."""
    if np.count_nonzero(np.isfinite(rows)) < rows.size:
        raise Diverged("The policy's network produced NaN or infinity: training diverged. Try a lower lr.")
    return rows
