"""Continuous actions from a function or a column: the values themselves, or a distribution of them."""

from typing import Any

import numpy as np
from numpy import ndarray

from corral.core.errors import InputError, describe
from corral.data.logs import Logs
from corral.ope.targets.base import (
    GREEDY,
    NO_DENSITY,
    SAMPLED_ACTIONS,
    Choices,
    Mode,
    Target,
    Unavailable,
    chunks,
)
from corral.ope.targets.models import Caller


def is_distribution(given: Any) -> bool:
    """One of SciPy's, such as `scipy.stats.norm(means, 0.1)`."""
    return all(hasattr(given, method) for method in ("logpdf", "rvs", "median"))


def are_amounts(answers: ndarray, logs: Logs) -> bool:
    """Rounded amounts recur as prices do. A target that mostly lies between them shows which they are."""
    if logs.has_discrete_actions or not logs.has_recurring_actions():
        return not logs.has_discrete_actions
    assert logs.actions is not None
    is_numbers = answers.dtype.kind == "f" and answers.shape[1:] in ((), (1,))
    return is_numbers and np.isin(answers.astype(np.float32), logs.actions.astype(np.float32)).mean() < 0.5


class _ContinuousTarget(Target):
    has_densities = True

    def __init__(self, name: str, mode: Mode, logs: Logs) -> None:
        super().__init__(name, logs, mode)
        if mode.name.startswith("epsilon"):
            raise InputError(f"{mode.name} needs discrete actions, and those of {name} are continuous.")
        if logs.has_discrete_actions:
            raise InputError(f"{name} gives densities, and the logs have no column of continuous actions.")
        assert logs.actions is not None
        self.actions = logs.actions

    def _as_actions(self, given: Any, states: slice) -> ndarray:
        """[states, width] finite numbers."""
        values, shape = np.asarray(given), (states.stop - states.start, self.actions.shape[1])
        if values.dtype.kind not in "fiu" or values.shape not in (shape, shape[: 1 if shape[1] == 1 else 2]):
            raise InputError(
                f"The logs' actions look continuous, so {self.name} must give numbers of shape "
                f"{list(shape)} here. It gave {values.dtype} of shape {list(values.shape)}."
            )
        values = values.reshape(shape)
        if not (is_finite := np.isfinite(values).all(1)).all():
            at = int(is_finite.argmin())
            self._logs.refuse(states.start + at, "obs", f"{self.name} gives {values[at].tolist()}.")
        return values


class ValuesTarget(_ContinuousTarget):
    def __init__(self, name: str, values: ndarray, mode: Mode | None, logs: Logs) -> None:
        """`values` has an action for each state, or only for each row."""
        super().__init__(name, mode if mode and mode.epsilon else GREEDY, logs)
        self._values = self._as_actions(values, slice(0, len(values)))
        self.knows_only_rows = len(values) < len(logs.masks)

    def log_probs(self) -> ndarray:
        raise Unavailable(f"{NO_DENSITY} A function may give a distribution, such as scipy.stats.norm(x, 1).")

    def choices(self, states: slice, rng: np.random.Generator) -> Choices:
        values = self._values[states]
        return Choices(values[:, None], np.ones((len(values), 1), np.float32))


class DensityTarget(_ContinuousTarget):
    """Each number of an action is drawn by itself. The greedy action is the median."""

    def __init__(self, caller: Caller, mode: Mode, logs: Logs) -> None:
        super().__init__(caller.name, mode, logs)
        self._caller = caller

    def log_probs(self) -> ndarray:
        if self.mode.epsilon is not None:
            raise Unavailable(f"{NO_DENSITY} For the policy as it samples, give --target-mode stochastic.")
        parts = []
        for rows in chunks(len(self.actions)):
            distribution, medians = self._distribution(rows)
            densities = distribution.logpdf(self.actions[rows].reshape(medians.shape))
            parts.append(densities.reshape(len(medians), -1).sum(1))
        return np.concatenate(parts)

    def choices(self, states: slice, rng: np.random.Generator) -> Choices:
        distribution, medians = self._distribution(states)
        draws = [medians]
        if self.mode.epsilon is None:
            draws = [distribution.rvs(medians.shape, random_state=rng) for _ in range(SAMPLED_ACTIONS)]
        actions = np.stack([self._as_actions(draw, states) for draw in draws], 1)
        return Choices(actions, np.full(actions.shape[:2], 1 / len(draws), np.float32))

    def _distribution(self, states: slice) -> tuple[Any, ndarray]:
        distribution = self._caller(states)
        try:
            medians = np.asarray(distribution.median())
        except Exception as error:
            raise InputError(f"The distribution of {self.name} failed with {describe(error)}") from error
        if not medians.ndim and self.actions.shape[1] == 1:  # The same for every state.
            medians = np.full(states.stop - states.start, medians)
        self._as_actions(medians, states)
        return distribution, medians
