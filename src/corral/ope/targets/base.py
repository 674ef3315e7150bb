"""The one interface of every target."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from corral.core.errors import InputError
from corral.data.logs import Logs

CHUNK_ROWS = 8192
MAX_EXACT_ACTIONS = 64
SAMPLED_ACTIONS = 16
NO_DENSITY = "a deterministic continuous action has no density, and no logged action equals it."


class Unavailable(Exception):
    """Why some estimators cannot run. The others still do."""


class Mode(NamedTuple):
    name: str
    epsilon: float | None
    """The probability of a uniform action instead of the greedy one. None samples as the policy does."""

    @classmethod
    def parse(cls, text: str) -> "Mode":
        name, _, number = (part.strip() for part in str(text).lower().partition(":"))
        if name in ("greedy", "stochastic") and not number:
            return GREEDY if name == "greedy" else STOCHASTIC
        with suppress(ValueError):
            if name == "epsilon" and 0 <= float(number) <= 1:
                return cls(f"epsilon:{float(number):g}", float(number))
        raise InputError(f"The mode is greedy, stochastic or epsilon:E with E from 0 to 1, not '{text}'.")

    def apply(self, table: ndarray, best: ndarray, legal: ndarray) -> ndarray:
        """[states, actions] probabilities, from the policy's own and its `best` actions."""
        if self.epsilon is None:
            return table
        mixed = self.epsilon * legal / legal.sum(1, keepdims=True)
        mixed[np.arange(len(table)), best] += 1 - self.epsilon
        return mixed


GREEDY = Mode("greedy", 0.0)
STOCHASTIC = Mode("stochastic", None)


class Choices(NamedTuple):
    """A target's action distribution in each state: a few candidate actions, with weights that sum to 1."""

    actions: ndarray
    """[states, candidates, width], coded as `Target.actions`."""
    weights: ndarray

    @classmethod
    def from_table(cls, table: ndarray, rng: np.random.Generator) -> "Choices":
        """Every possible action or, past `MAX_EXACT_ACTIONS`, a stratified sample with the same mean."""
        count = int(np.count_nonzero(table, axis=1).max())
        if count <= MAX_EXACT_ACTIONS:
            actions = np.argsort(-table, axis=1, kind="stable")[:, :count]
            weights = np.take_along_axis(table, actions, 1)
        else:
            points = (np.arange(SAMPLED_ACTIONS) + rng.random((len(table), 1))) / SAMPLED_ACTIONS
            sums = np.cumsum(table, 1)
            actions = np.stack([(sums < point[:, None] * sums[:, -1:]).sum(1) for point in points.T], 1)
            weights = np.full(actions.shape, 1 / SAMPLED_ACTIONS)
        return cls(actions[..., None].astype(np.int32), weights.astype(np.float32))

    @classmethod
    def join(cls, parts: list["Choices"]) -> "Choices":
        """Concatenate, padding parts that have fewer candidates with ones of weight 0."""
        most = max(part.weights.shape[1] for part in parts)
        actions, weights = [], []
        for part in parts:
            pad = (0, most - part.weights.shape[1])
            actions.append(np.pad(part.actions, ((0, 0), pad, (0, 0))))
            weights.append(np.pad(part.weights, ((0, 0), pad)))
        return cls(np.concatenate(actions), np.concatenate(weights))


class Target(ABC):
    """A policy, bound to one set of logs. A method raises `Unavailable` for what it cannot give."""

    has_densities = False
    knows_only_rows = False
    """Whether it has no action for a state that the logs show only as a next_obs."""
    actions: ndarray
    """The logged actions, [rows, width]: indices below `sizes`, or continuous values if that is empty."""
    sizes: tuple[int, ...] = ()

    def __init__(self, name: str, logs: Logs, mode: Mode = STOCHASTIC) -> None:
        self.name, self._logs, self.mode = name, logs, mode
        self.notes: list[str] = []

    @abstractmethod
    def log_probs(self) -> ndarray:
        """The target's log-probability of each logged action."""

    @abstractmethod
    def choices(self, states: slice, rng: np.random.Generator) -> Choices: ...


def chunks(count: int, size: int = CHUNK_ROWS) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def chunks_by_width(count: int, width: int, most: int = CHUNK_ROWS) -> Iterator[slice]:
    """Chunks of at most `most` rows, and fewer where rows are wide, to bound the memory used."""
    return chunks(count, max(min(2**22 // width, most), 1))


def logarithm(probabilities: ndarray) -> ndarray:
    with np.errstate(divide="ignore"):
        return np.log(probabilities)


class ColumnTarget(Target):
    def __init__(self, column: str, logs: Logs) -> None:
        super().__init__(column, logs)
        self.column = column

    def log_probs(self) -> ndarray:
        return logarithm(self._logs.target_columns[self.column])

    def choices(self, states: slice, rng: np.random.Generator) -> Choices:
        raise Unavailable("a column gives only the logged action's probability. Give --policy for FQE.")


def listed(values: list[Any]) -> str:
    return ", ".join(map(str, values[:8])) + (", ..." if len(values) > 8 else "")
