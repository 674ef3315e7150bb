"""`log.info`: numbers from an env's `info`, totalled over each episode."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from corral.control.config.base import InfoConfig
from corral.core.errors import InputError, suggest
from corral.core.log import warn_once


class InfoTotals:
    """Only what `step` gives counts, and never what `reset` does."""

    def __init__(self, wanted: Sequence[InfoConfig], count: int) -> None:
        self._is_summed = {own.key: own.reduce == "sum" for own in wanted}
        self._totals: list[dict[str, float]] = [{} for _ in range(count)]
        self._seen: set[str] = set()

    def add(self, env: int, infos: Iterable[Mapping[str, Any]]) -> None:
        """One step of one env, with an info for each of its agents. Their numbers are added up."""
        found: dict[str, float] = {}
        for info in infos:
            self._seen.update(info)
            for key in self._is_summed.keys() & info.keys():
                found[key] = found.get(key, 0.0) + _number(key, info[key])
        totals = self._totals[env]
        for key, value in found.items():
            totals[key] = totals.get(key, 0.0) + value if self._is_summed[key] else value

    def add_batch(self, info: Mapping[str, Any], valid: ndarray, ended: ndarray) -> None:
        """One step of a vector env. Where it has already reset, the step's own info is `final_info`."""
        if "final_info" in info:
            self._add_rows(info["final_info"], valid & ended)
            valid = valid & ~ended
        self._add_rows(info, valid)

    def _add_rows(self, info: Mapping[str, Any], rows: ndarray) -> None:
        self._seen.update(key for key in info if f"{key}"[:1] != "_")
        for key in self._is_summed.keys() & info.keys():
            values, is_given = (
                _column(key, info[key], len(rows)),
                _column(key, info.get(f"_{key}", True), len(rows)),
            )
            for env in rows.nonzero()[0].tolist():
                if is_given[env]:
                    self.add(env, [{key: values[env]}])

    def so_far(self, env: int) -> dict[str, float]:
        totals = self._totals[env]
        for key in self._is_summed.keys() - totals.keys():
            if key not in self._seen:
                is_nested = key.partition(".")[0] in self._seen
                hint = " Only info's own keys are read." if is_nested else suggest(key, map(str, self._seen))
                warn_once(f"No step has given info['{key}'] so far, so it counts as 0.{hint}")
            elif not self._is_summed[key]:
                warn_once(f"An episode gave no info['{key}'], so its last value counts as 0.")
        return {key: totals.get(key, 0.0) for key in self._is_summed}

    def clear(self, envs: Iterable[int]) -> None:
        for env in envs:
            self._totals[env] = {}


def _column(key: str, values: Any, count: int) -> Sequence[Any]:
    """One value may stand for all the envs."""
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple):
        return [values] * count
    if len(values) != count:
        raise InputError(f"log.info: info['{key}'] must have an entry for each of the {count} envs.")
    return values


def _number(key: str, value: Any) -> float:
    array = np.asarray(value.tolist() if hasattr(value, "tolist") else value, object)
    if array.size != 1 or not isinstance(array.item(), int | float):
        raise InputError(f"log.info: info['{key}'] must be one number, and is {value!r:.60}.")
    return float(array.item())
