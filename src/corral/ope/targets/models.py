"""Calling the user's function or scikit-learn estimator on the logs, in the form that it asks for."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy import ndarray

from corral.core.errors import InputError, describe, require_extra
from corral.data.logs import Logs
from corral.data.logs.roles import OUTCOMES
from corral.ope.targets.base import STOCHASTIC, Mode, listed

_PROBED_ROWS = 3


def is_estimator(policy: Any) -> bool:
    return hasattr(policy, "predict") and hasattr(policy, "get_params") and not callable(policy)


class Model(NamedTuple):
    function: Callable[[Any], Any]
    frame: str | None
    """pandas or polars, if it takes a data frame of that library."""
    features: list[str]
    """The columns that an estimator was fitted on, if it knows them."""
    is_estimator: bool

    @classmethod
    def of(cls, policy: Any, mode: Mode | None) -> Self:
        if not is_estimator(policy):
            return cls(policy, _frame_asked_for(policy), [], is_estimator=False)
        if mode == STOCHASTIC and not hasattr(policy, "predict_proba"):
            raise InputError(f"A {type(policy).__name__} has no predict_proba, so it cannot be stochastic.")
        features = list(map(str, getattr(policy, "feature_names_in_", ())))
        function = partial(_probabilities, policy) if mode == STOCHASTIC else policy.predict
        return cls(function, "pandas" if features else None, features, is_estimator=True)


def _probabilities(estimator: Any, inputs: Any) -> dict[Any, ndarray]:
    return dict(zip(estimator.classes_.tolist(), estimator.predict_proba(inputs).T, strict=True))


def _frame_asked_for(function: Callable[..., Any]) -> str | None:
    """By the annotation of its first argument, which may be text."""
    try:
        annotation = next(iter(inspect.signature(function).parameters.values())).annotation
    except (ValueError, TypeError, StopIteration):
        return None
    if isinstance(annotation, str):
        annotation = annotation.strip("'\"")
        annotation = getattr(function, "__globals__", {}).get(annotation, annotation)
    name = (
        f"{annotation.__module__}.{annotation.__name__}" if isinstance(annotation, type) else str(annotation)
    )
    if name.rpartition(".")[2] != "DataFrame":
        return None
    return "polars" if name.startswith(("pl.", "polars.")) else "pandas"


def _take(given: Any, rows: ndarray, count: int) -> Any:
    """Those rows of what a function gave for `count` of them, in the same form."""
    if isinstance(given, Mapping):
        return {key: _take(own, rows, count) for key, own in given.items()}
    if hasattr(given, "dist"):  # One of SciPy's distributions.
        arguments = [_take(np.asarray(own), rows, count) for own in given.args]
        return given.dist(
            *arguments, **{key: _take(np.asarray(own), rows, count) for key, own in given.kwds.items()}
        )
    if isinstance(given, list | tuple):
        return [given[row] for row in rows]
    return getattr(given, "iloc", given)[rows] if np.shape(given)[:1] == (count,) else given


class Caller:
    """A model, bound to the logs."""

    def __init__(self, name: str, model: Model, logs: Logs) -> None:
        self.name, self._model, self._logs = name, model, logs
        self.count = len(logs.rewards) if model.frame else len(logs.masks)
        """Of the states that it can be asked about. A frame has only the rows' own."""
        self.notes: list[str] = []
        self.probed = slice(0, min(len(logs.rewards), _PROBED_ROWS))
        if model.frame:
            self._check_frame()
            self._answers = self._call_on_frame()
        self.first = self(self.probed) if model.frame else self._first_call()
        """What it gives for the `probed` states."""

    def __call__(self, states: slice) -> Any:
        if self._model.frame and self._logs.frame:
            return _take(self._answers, self._logs.frame.order[states], len(self._logs.frame.columns))
        return self._call(self._inputs(states))

    def _call_on_frame(self) -> Any:
        """Once, on every row as the files have them, since it may use a median, a rank or a group."""
        inputs = self._inputs(slice(None))
        given = self._call(inputs)
        if isinstance(given, Mapping):
            return {key: self._aligned(column, inputs) for key, column in given.items()}
        return self._aligned(given, inputs)

    def _aligned(self, given: Any, inputs: Any) -> Any:
        """pandas goes by labels, and a function may have sorted its rows."""
        if hasattr(given, "__len__") and getattr(given, "ndim", None) != 0 and len(given) != len(inputs):
            raise self.misshapen(slice(None))
        if not (hasattr(given, "iloc") and hasattr(inputs, "iloc")) or given.index.equals(inputs.index):
            return given
        if type(given.index).__name__ == "RangeIndex" and given.index[0] == 0:  # It was made from an array.
            return given
        if not (given.index.is_unique and given.index.isin(inputs.index).all()):
            raise InputError(f"{self.name} gives rows under another index than its frame's. Keep that one.")
        return given.reindex(inputs.index)

    def _call(self, inputs: Any) -> Any:
        try:
            return self._model.function(inputs)
        except Exception as error:
            raise InputError(f"{self._contract(inputs)} It failed with {describe(error)}") from error

    def misshapen(self, states: slice) -> InputError:
        return InputError(f"{self._contract(self._inputs(states))} It gave another shape.")

    def _contract(self, inputs: Any) -> str:
        if self._model.frame:
            given = f"a data frame of the logs' other columns, here {listed(list(inputs.columns))}"
        else:
            given = f"a batch of observations, here of shape {list(inputs.shape)}"
        if self._model.is_estimator:
            return f"{self.name} is called with {given}, and must predict the action to take."
        hint = "" if self._model.frame else " For named columns, annotate its argument as pd.DataFrame."
        return (
            f"{self.name} is called with {given}, and must give an action for each, [batch, actions] "
            f"probabilities, or a dict from each action to [batch].{hint}"
        )

    def _check_frame(self) -> None:
        frame, roles = self._logs.frame, self._logs.roles
        if frame is None:
            raise InputError(f"{self.name} takes a data frame, and the logs have no column but the outcomes.")
        if self._model.frame == "pandas" and frame.original is None:
            require_extra("sklearn", "A pandas frame")
        for name, hidden in frame.hidden_from_pandas().items() if self._model.frame == "pandas" else ():
            if name in self._model.features or not self._model.features:
                self.notes.append(
                    f"{self.name} gets a gap where '{name}' is {listed(hidden)}, as from pandas.read_csv. If "
                    "that is a value, give the logs as Parquet or as a frame, or rename it."
                )
        outcomes = {name: role for role in OUTCOMES for name in roles.get(role, ())}
        for feature in self._model.features:
            if feature in outcomes:
                raise InputError(
                    f"{self.name} reads '{feature}', the logs' {outcomes[feature]}, which a policy does not "
                    "know when it acts. If it predicts rewards, give a function that picks the best action."
                )
            if feature not in frame.columns.columns:
                raise InputError(f"{self.name} was fitted on a column '{feature}', which the logs lack.")

    def _inputs(self, states: slice) -> Any:
        model, frame = self._model, self._logs.frame
        if model.frame:
            assert frame
            inputs = frame.columns if model.frame == "polars" else frame.as_pandas()
            return inputs[model.features] if model.features else inputs
        observations = self._observations[states].copy()
        if observations.shape[1] == 1 and not model.is_estimator:
            observations = observations[:, 0]
            if observations.dtype != object and (observations % 1 == 0).all():
                observations = observations.astype(np.int64)  # So that a numbered state can index a table.
        return observations

    def _first_call(self) -> Any:
        """Text stays text, even "01", unless the function only works on the numbers that it spells."""
        logged = self._logs.states
        values = logged.values if logged else np.zeros((self.count, 0))
        self._observations = values if not logged or logged.as_typed is None else logged.as_typed
        try:
            given = self(self.probed)
        except InputError:
            for parsed in (values, logged.as_numbers() if logged else values):
                if parsed is not self._observations:
                    self._observations = parsed
                    with suppress(InputError):
                        given = self(self.probed)
                        self.notes.append(
                            f"{self.name} fails on the text in obs, so it gets that as numbers."
                        )
                        return given
            raise
        if self._observations is not values:
            self.notes.append(
                f"The table holds some numbers in obs as text, and {self.name} gets them as text."
            )
        return given
