"""Targets over discrete actions, which the logs name or number."""

from abc import abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy import ndarray

from corral.core.errors import InputError
from corral.data.logs import Logs
from corral.ope.targets.base import CHUNK_ROWS, Choices, Mode, Target, chunks_by_width, listed, logarithm

MAX_ACTIONS = 100_000


def has_continuous_actions(logs: Logs) -> bool:
    return not (logs.has_discrete_actions or logs.has_recurring_actions())


class TableTarget(Target):
    """A policy as a table of probabilities."""

    def __init__(self, name: str, logs: Logs, are_known_as_discrete: bool = False) -> None:
        super().__init__(name, logs)
        if logs.actions is None:
            raise InputError(f"{name} needs the logged actions. Name their column with --column action=NAME.")
        if logs.actions.shape[1] > 1:
            logs.refuse(
                0, "action", f"{name} needs one name or number as the action. Or give a run or a column."
            )
        if not are_known_as_discrete and has_continuous_actions(logs):
            problem = f"{name} needs discrete actions, and these look continuous. Give a run or a function."
            logs.refuse(int(np.argmax(logs.actions[:, 0] % 1 != 0)), "action", problem)
        self._names, codes = logs.action_names()
        self.actions, self.sizes = codes[:, None], (len(self._names),)
        self._by_text = {str(name): name for name in self._names}

    @abstractmethod
    def _table(self, states: slice) -> ndarray: ...

    def log_probs(self) -> ndarray:
        parts = chunks_by_width(len(self.actions), self.sizes[0], 8 * CHUNK_ROWS)
        taken = [np.take_along_axis(self._table(part), self.actions[part], 1)[:, 0] for part in parts]
        return logarithm(np.concatenate(taken))

    def choices(self, states: slice, rng: np.random.Generator) -> Choices:
        return Choices.from_table(self._table(states), rng)

    def _logged_name(self, key: Any) -> Any:
        """The logs' name for a target's action, since a CSV file cannot tell 7 from "7" or "07"."""
        if str(key) not in self._by_text and not isinstance(self._names[0], str):
            with suppress(ValueError, TypeError):
                number = float(key)
                if isinstance(self._names[0], float):
                    return float(str(np.float32(number)))
                return int(number) if number.is_integer() else number
        return self._by_text.get(str(key).removesuffix(".0" if isinstance(key, float) else ""), key)

    def _places(self, keys: Iterable[Any]) -> ndarray:
        """The table's column for each of a target's own actions. One that the logs lack gets a new one."""
        own = list(map(self._logged_name, keys))
        if not set(own) & set(self._names):
            names = f"{listed(own)}, and the logs have only {listed(self._names)}"
            raise InputError(f"{self.name} names the actions {names}. Name them as the logs do.")
        self._names = list(dict.fromkeys([*self._names, *own]))
        self.sizes = (len(self._names),)
        places = {name: place for place, name in enumerate(self._names)}
        return np.array([places[name] for name in own])

    def _number_actions(self, count: int) -> None:
        """Line the logged actions up with `count` columns: by their numbers, or else in sorted order."""
        names = self._names
        if isinstance(names[0], int) and names[0] >= 0 and names[-1] < count:
            self.actions = np.array(names)[self.actions]
            self._names = list(range(count))
        elif len(names) == count:
            self.notes.append(f"{self.name}'s columns are taken as the actions in order: {listed(names)}.")
        else:
            problem = f"{self.name} has {count} actions, which do not line up with the logs' {listed(names)}."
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
    def __init__(self, name: str, text: str, logs: Logs) -> None:
        """`text` is uniform, or uniform:N."""
        super().__init__(name, logs)
        stated, seen = text.partition(":")[2], len(self._names)
        if stated and not (stated.isdecimal() and seen <= int(stated[:12]) <= MAX_ACTIONS):
            raise InputError(
                f"uniform:N needs a whole number of actions, from the logs' {seen} to {MAX_ACTIONS:,}."
            )
        if logs.masks.shape[1]:
            self._number_actions(int(stated or logs.masks.shape[1]))
        elif stated:
            self.sizes = (int(stated),)
        else:
            self.notes.append(
                f"uniform is over the {seen} actions that the logs show. For more, write uniform:N."
            )

    def _table(self, states: slice) -> ndarray:
        legal = self._legal(states)
        return legal / legal.sum(1, keepdims=True)


class ChosenTarget(TableTarget):
    """A deterministic policy, as the action that it takes in each state, or only in each row."""

    def __init__(self, name: str, chosen: ndarray, mode: Mode, logs: Logs) -> None:
        super().__init__(name, logs)
        self.mode, self.knows_only_rows = mode, len(chosen) < len(logs.masks)
        if logs.masks.shape[1]:
            self._number_actions(logs.masks.shape[1])
        distinct, codes = np.unique(
            chosen.astype(str) if chosen.dtype == object else chosen, return_inverse=True
        )
        known, own = set(self._names), list(map(self._logged_name, distinct.tolist()))
        unknown = [action for action in own if action not in known]
        if fractions := [
            action for action in unknown if isinstance(action, float) and logs.has_discrete_actions
        ]:
            raise InputError(
                f"{name} gives {fractions[0]:g}, and the logs' actions are {listed(self._names)}. It must "
                "choose one of those. Probabilities are [batch, actions], with a column for each."
            )
        if unknown and logs.masks.shape[1]:
            raise InputError(f"{name} chooses {listed(unknown)}, for which action_mask has no entry.")
        self._chosen = self._places(own)[codes]
        if unknown:
            self.notes.append(f"{name} chooses actions that the logs never show: {listed(unknown)}.")
        if logs.masks.shape[1]:
            is_legal = logs.masks[np.arange(len(chosen)), self._chosen]
            if not is_legal.all():
                at = int(is_legal.argmin())
                logs.refuse(at, "action_mask", f"it forbids {chosen[at]}, which {name} chooses.")

    def _table(self, states: slice) -> ndarray:
        chosen = self._chosen[states]
        table = np.zeros((len(chosen), self.sizes[0]))
        table[np.arange(len(chosen)), chosen] = 1
        return self.mode.apply(table, chosen, self._legal(states))
