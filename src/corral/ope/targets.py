"""Target policies, whose value is estimated, behind one interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from corral.core import references
from corral.core.errors import InputError, describe
from corral.data.logs import Logs
from corral.data.logs.blocks import as_numbers

CHUNK_ROWS = 8192
MAX_EXACT_ACTIONS = 64
SAMPLED_ACTIONS = 16
MAX_ACTIONS = 100_000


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

    note: str | None = None
    has_densities = False
    actions: ndarray
    """The logged actions, [rows, width]: indices below `sizes`, or continuous values if that is empty."""
    sizes: tuple[int, ...] = ()

    def __init__(self, name: str, logs: Logs, mode: Mode = STOCHASTIC) -> None:
        self.name, self._logs, self.mode = name, logs, mode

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


class TableTarget(Target):
    """A policy over discrete actions, which the logs name or number, as a table of probabilities."""

    def __init__(self, name: str, logs: Logs) -> None:
        super().__init__(name, logs)
        if logs.actions is None:
            raise InputError(f"{name} needs the logged actions. Name their column with --column action=NAME.")
        if logs.actions.shape[1] > 1:
            logs.refuse(
                0, "action", f"{name} needs one name or number as the action. Or give a run or a column."
            )
        if logs.has_discrete_actions:
            seen, codes = np.unique(logs.actions[:, 0], return_inverse=True)
            self._names: list[Any] = seen.tolist() if seen.dtype == object else list(map(int, seen))
        else:
            self._names, codes = self._price_list(logs.actions[:, 0])
        self.actions, self.sizes = codes[:, None], (len(self._names),)
        self._by_text = {str(name): name for name in self._names}

    def _price_list(self, actions: ndarray) -> tuple[list[float], ndarray]:
        """Fractional actions are choices if they recur, as prices do and continuous actions do not."""
        seen, codes, counts = np.unique(actions.astype(np.float32), return_inverse=True, return_counts=True)
        has_densities = self._logs.log_probs is not None and self._logs.log_probs.max() > 1e-6
        if has_densities or counts.max() == 1 or np.count_nonzero(counts == 1) > max(len(actions) / 20, 3):
            problem = (
                f"{self.name} needs discrete actions, and these look continuous. Give a run or a column."
            )
            self._logs.refuse(int(np.argmax(actions % 1 != 0)), "action", problem)
        return [float(str(price)) for price in seen], codes

    def _logged_name(self, key: Any) -> Any:
        """The logs' name for a function's action, since a CSV file cannot tell 7 from "7" or "07"."""
        if str(key) not in self._by_text and not isinstance(self._names[0], str):
            with suppress(ValueError, TypeError):
                number = float(key)
                if isinstance(self._names[0], float):
                    return float(str(np.float32(number)))
                return int(number) if number.is_integer() else number
        return self._by_text.get(str(key), key)

    @abstractmethod
    def _table(self, states: slice) -> ndarray: ...

    def log_probs(self) -> ndarray:
        parts = chunks_by_width(len(self.actions), self.sizes[0], 8 * CHUNK_ROWS)
        taken = [np.take_along_axis(self._table(part), self.actions[part], 1)[:, 0] for part in parts]
        return logarithm(np.concatenate(taken))

    def choices(self, states: slice, rng: np.random.Generator) -> Choices:
        return Choices.from_table(self._table(states), rng)

    def _number_actions(self, count: int) -> None:
        """Line the logged actions up with `count` columns: by their numbers, or else in sorted order."""
        names = self._names
        if isinstance(names[0], int) and names[0] >= 0 and names[-1] < count:
            self.actions = np.array(names)[self.actions]
            self._names = list(range(count))
        elif len(names) == count:
            self.note = f"{self.name}'s columns are taken as the actions in order: {_listed(names)}."
        else:
            problem = (
                f"{self.name} has {count} actions, which do not line up with the logs' {_listed(names)}."
            )
            self._logs.refuse(int(self.actions.argmax()), "action", problem)
        self.sizes = (count,)

    def _legal(self, states: slice) -> ndarray:
        masks = self._logs.masks[states]
        width, count = masks.shape[1], self.sizes[0]
        if not width:
            return np.ones((len(masks), count), bool)
        if width != count:
            self._logs.refuse(0, "action_mask", f"it has {width} entries for {count} actions.")
        if not masks.any(1).all():
            at = states.start + int(masks.any(1).argmin())
            self._logs.refuse(at, "action_mask", "it allows no action.")
        return masks


class UniformTarget(TableTarget):
    def __init__(self, name: str, logs: Logs) -> None:
        super().__init__(name, logs)
        stated, seen = name.partition(":")[2], len(self._names)
        if stated and not (stated.isdecimal() and seen <= int(stated[:12]) <= MAX_ACTIONS):
            raise InputError(
                f"uniform:N needs a whole number of actions, from the logs' {seen} to {MAX_ACTIONS:,}."
            )
        if logs.masks.shape[1]:
            self._number_actions(int(stated or logs.masks.shape[1]))
        elif stated:
            self.sizes = (int(stated),)
        else:
            self.note = f"uniform is over the {seen} actions that the logs show. For more, write uniform:N."

    def _table(self, states: slice) -> ndarray:
        legal = self._legal(states)
        return legal / legal.sum(1, keepdims=True)


class FunctionTarget(TableTarget):
    def __init__(self, function: str | Callable[..., Any], mode: Mode, logs: Logs) -> None:
        super().__init__(function if isinstance(function, str) else references.name_of(function), logs)
        self._function = references.resolve(function, "--policy")
        self.mode = mode
        given = self._first_call(slice(0, min(len(self.actions), 3)))
        if isinstance(given, dict):
            if not given.keys() & set(self._names):
                names = f"{_listed(list(given))}, and the logs have only {_listed(self._names)}"
                raise InputError(f"{self.name} names the actions {names}. Name them as the logs do.")
            self._names += [name for name in given if name not in self._names]
            self.sizes = (len(self._names),)
        else:
            self._number_actions(given.shape[1])

    def _table(self, states: slice) -> ndarray:
        table = self._call(states)
        if isinstance(table, dict):
            if added := table.keys() - set(self._names):
                raise InputError(
                    f"{self.name} must name the same actions in every call, and not add {added.pop()!r}."
                )
            zeros = np.zeros(states.stop - states.start)
            table = np.stack([table.get(name, zeros) for name in self._names], 1)
        if table.shape[1] != self.sizes[0]:
            raise InputError(
                f"{self.name} gave {self.sizes[0]} actions' probabilities, and then {table.shape[1]}."
            )
        legal = self._legal(states)
        is_valid = (table >= 0).all(1) & (np.abs(table.sum(1) - 1) < 1e-3)
        if not is_valid.all():
            at = int(is_valid.argmin())
            problem = f"{self.name} gives {_listed(table[at].round(4).tolist())}. Probabilities sum to 1."
            self._logs.refuse(states.start + at, "obs", problem)
        return self.mode.apply(table, np.where(legal, table, -1).argmax(1), legal)

    def _first_call(self, states: slice) -> ndarray | dict[Any, ndarray]:
        """Text stays text, even "01", unless the function only works on the numbers that it spells."""
        logged = self._logs.states
        values = logged.values if logged else np.zeros((len(self._logs.masks), 0))
        self._observations = values if not logged or logged.as_typed is None else logged.as_typed
        try:
            given = self._call(states)
        except InputError:
            for parsed in (values, as_numbers(values)):
                if parsed is not self._observations:
                    self._observations = parsed
                    with suppress(InputError):
                        given = self._call(states)
                        self.note = f"{self.name} fails on the text in obs, so it gets that as numbers."
                        return given
            raise
        if self._observations is not values:
            self.note = f"The table holds some numbers in obs as text, and {self.name} gets them as text."
        return given

    def _call(self, states: slice) -> ndarray | dict[Any, ndarray]:
        count, observations = states.stop - states.start, self._observations[states].copy()
        if observations.shape[1] == 1:
            observations = observations[:, 0]
            if observations.dtype != object and (observations % 1 == 0).all():
                observations = observations.astype(np.int64)  # So that a numbered state can index a table.
        contract = (
            f"{self.name} is called with a batch of observations, here of shape {list(observations.shape)}, "
            "and must give [batch, actions] probabilities, or a dict from each action to [batch]."
        )
        try:
            given = self._function(observations)
            if isinstance(given, list | tuple) and given and isinstance(given[0], Mapping):
                names = dict.fromkeys(name for row in given for name in row)
                given = {name: [row.get(name, 0) for row in given] for name in names}
            if isinstance(given, Mapping):
                given = {self._logged_name(k): np.asarray(v, float) for k, v in given.items()}
                if all(column.shape == (count,) for column in given.values()):
                    return given
            elif (given := np.asarray(given, float)).ndim == 2 and len(given) == count:
                return given
        except Exception as error:
            raise InputError(f"{contract} It failed with {describe(error)}") from error
        raise InputError(f"{contract} It gave another shape.")


def _listed(values: list[Any]) -> str:
    return ", ".join(map(str, values[:8])) + (", ..." if len(values) > 8 else "")
