"""What a function or an estimator gives back, as a target."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy import ndarray

from corral.core.errors import InputError
from corral.data.logs import Logs
from corral.data.names import natural_key
from corral.ope.targets.base import GREEDY, STOCHASTIC, Mode, Target, chunks, listed
from corral.ope.targets.continuous import DensityTarget, ValuesTarget, are_amounts, is_distribution
from corral.ope.targets.models import Caller
from corral.ope.targets.tables import ChosenTarget, TableTarget, has_continuous_actions


def function_target(caller: Caller, mode: Mode | None, logs: Logs) -> Target:
    """Its first answer shows which kind it is."""
    target: Target
    if is_distribution(caller.first):
        target = DensityTarget(caller, mode or STOCHASTIC, logs)
    elif has_continuous_actions(logs):
        target = ValuesTarget(caller.name, _all_answers(caller), mode, logs)
    elif _are_choices(caller.first, logs):
        chosen = _chosen(caller, logs)
        is_continuous = are_amounts(chosen, logs)
        target = (ValuesTarget if is_continuous else ChosenTarget)(caller.name, chosen, mode or GREEDY, logs)
    else:
        target = ProbabilityTarget(caller, mode or STOCHASTIC, logs)
    target.notes += caller.notes
    target.knows_only_rows |= caller.count < len(logs.masks)
    return target


def _is_keyed(given: Any) -> bool:
    is_listed = isinstance(given, list | tuple) and len(given) > 0
    return isinstance(given[0] if is_listed else given, Mapping)


def _as_array(given: Any) -> ndarray:
    """One without dimensions, if it is no array."""
    try:
        return np.asarray(given.to_list() if hasattr(given, "to_list") else given)
    except (ValueError, TypeError, RuntimeError):
        return np.zeros(())


def _are_choices(given: Any, logs: Logs) -> bool:
    """An action for each row or, for a ranking, a list of names or whole numbers."""
    if _is_keyed(given) or hasattr(given, "columns"):
        return False
    array = _as_array(given)
    return array.ndim == 1 or (logs.positions is not None and array.ndim == 2 and array.dtype.kind in "iuUO")


def _all_answers(caller: Caller) -> ndarray:
    parts: list[ndarray] = []
    for states in chunks(caller.count):
        array = _as_array(caller(states))
        if array.shape[:1] != (states.stop - states.start,) or (
            parts and array.shape[1:] != parts[0].shape[1:]
        ):
            raise caller.misshapen(states)
        parts.append(array)
    return np.concatenate(parts)


def _chosen(caller: Caller, logs: Logs) -> ndarray:
    answers = _all_answers(caller)
    if answers.ndim == 1:
        return answers
    ordered = np.sort(answers.astype(str) if answers.dtype == object else answers, 1)
    if (repeats := (ordered[:, 1:] == ordered[:, :-1]).any(1)).any():
        raise InputError(
            f"{caller.name} gives {listed(answers[repeats.argmax()].tolist())}, a ranking that repeats an "
            "item. If those are probabilities, give them as floats."
        )
    return _at_positions(answers[: len(logs.rewards)], slice(None), caller.name, logs)


def _at_positions(by_position: ndarray, rows: slice, name: str, logs: Logs) -> ndarray:
    assert logs.positions is not None
    if (needed := logs.positions.max() + 1) > by_position.shape[1]:
        raise InputError(f"{name} fills {by_position.shape[1]} positions, and the logs have {needed}.")
    return by_position[np.arange(len(by_position)), logs.positions[rows]]


class ProbabilityTarget(TableTarget):
    def __init__(self, caller: Caller, mode: Mode, logs: Logs) -> None:
        super().__init__(caller.name, logs)
        self._caller, self.mode = caller, mode
        given = self._parsed(caller.first, caller.probed)
        if isinstance(given, dict):
            if logs.masks.shape[1] > len(self._names) and isinstance(self._names[0], int):
                self._number_actions(logs.masks.shape[1])
            self._places(given)
        else:
            self._number_actions(given.shape[1])

    def _table(self, states: slice) -> ndarray:
        table = self._parsed(self._caller(states), states)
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
            problem = f"{self.name} gives {listed(table[at].round(4).tolist())}. Probabilities sum to 1."
            self._logs.refuse(states.start + at, "obs", problem)
        return self.mode.apply(table, np.where(legal, table, -1).argmax(1), legal)

    def _parsed(self, given: Any, states: slice) -> ndarray | dict[Any, ndarray]:
        count, columns = states.stop - states.start, list(getattr(given, "columns", ()))
        is_numbered = columns == list(range(len(columns)))  # As a pandas frame without names is.
        is_sorted = columns == sorted(columns, key=lambda column: natural_key(str(column).lower()))
        if not is_numbered and (not is_sorted or set(map(self._logged_name, columns)) & set(self._names)):
            given = {column: given[column] for column in columns}
        try:
            if _is_keyed(given):
                if not isinstance(given, Mapping):
                    names = dict.fromkeys(name for row in given for name in row)
                    given = {name: [row.get(name, 0) for row in given] for name in names}
                given = {self._logged_name(key): np.asarray(own, float) for key, own in given.items()}
                if all(column.shape == (count,) for column in given.values()):
                    return given
            elif (given := np.asarray(given, float)).shape[:1] == (count,):
                if given.ndim == 3 and self._logs.positions is not None:
                    return _at_positions(given, states, self.name, self._logs)
                if given.ndim == 2:
                    return given
        except InputError:
            raise
        except (TypeError, ValueError, AttributeError, RuntimeError) as error:
            raise self._caller.misshapen(states) from error
        raise self._caller.misshapen(states)
