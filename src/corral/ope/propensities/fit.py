"""A calibrated classifier of the logged action, cross-fitted by cluster."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import SplineTransformer
from sklearn.tree import DecisionTreeClassifier
from threadpoolctl import threadpool_limits

from corral.core.errors import InputError
from corral.data.logs import Logs
from corral.ope.fqe.inputs import encode
from corral.ope.targets.base import Unavailable, chunks
from corral.ope.targets.tables import has_continuous_actions

MAX_ACTIONS = 256
FOLDS = 5
_FLAG = "--estimate-propensities"
_MAX_ROWS, _MAX_CELLS = 100_000, 2**28
_MAX_BOOSTED_ACTIONS, _MAX_SPLINES = 16, 32


class Estimated(NamedTuple):
    table: ndarray
    """[rows, actions] probabilities, each from a model that never saw the row's cluster."""
    actions: ndarray
    """Each row's logged action, as a column of `table`."""
    names: list[Any]
    model: str

    @property
    def of_logged(self) -> ndarray:
        return self.table[np.arange(len(self.actions)), self.actions].astype(np.float64)


def estimate(logs: Logs, seed: int) -> Estimated:
    names, actions = _actions(logs)
    rng, clusters = np.random.default_rng(seed), logs.episodes.by_row(logs.episodes.clusters)
    if clusters.max() < FOLDS - 1:
        raise InputError(f"{_FLAG} needs at least {FOLDS} episodes or clusters.")
    if len(names) == 1:
        return Estimated(np.ones((len(actions), 1), np.float32), actions, names, "a constant")
    folds = (rng.permutation(clusters.max() + 1) % FOLDS)[clusters]
    inputs, table = _inputs(logs), np.empty((len(actions), len(names)), np.float32)
    # One thread gives the same numbers on any machine. A fit that stops short is judged by its log-loss.
    with threadpool_limits(1), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        kinds = _kinds(inputs, len(names), seed)
        for fold in range(FOLDS):
            is_calibrating = folds == (fold + 1) % FOLDS
            training, calibrating = (
                rng.permutation(rows.nonzero()[0])[:_MAX_ROWS]
                for rows in ((folds != fold) & ~is_calibrating, is_calibrating)
            )
            fits = {name: _Fit(kind, inputs, actions, training, calibrating) for name, kind in kinds.items()}
            model = _best(fits)
            kinds = {model: kinds[model]}  # The first fold chooses for all.
            own = (folds == fold).nonzero()[0]
            for part in chunks(len(own)):
                table[own[part]] = fits[model].predict(own[part])
    table = np.maximum(table, 0.1 / len(actions))  # The logs cannot show that an action is rarer than that.
    if logs.masks.shape[1]:
        table *= _legal(logs, names, actions)
    return Estimated(table / table.sum(1, keepdims=True), actions, names, model)


def _actions(logs: Logs) -> tuple[list[Any], ndarray]:
    if logs.actions is None or not logs.states:
        role = "action" if logs.actions is None else "obs"
        raise InputError(f"{_FLAG} needs the logs' {role}. Name its columns with --column {role}=NAME.")
    if logs.actions.shape[1] > 1 or has_continuous_actions(logs):
        raise InputError(f"{_FLAG} needs one discrete action in each row. Without it, dm judges the others.")
    names, actions = logs.action_names()
    if len(names) > MAX_ACTIONS or len(names) * len(actions) > _MAX_CELLS:
        raise InputError(
            f"{_FLAG} takes up to {MAX_ACTIONS} actions, and {_MAX_CELLS:,} rows times actions. "
            f"These logs have {len(names):,} actions in {len(actions):,} rows."
        )
    return names, actions


def _inputs(logs: Logs) -> ndarray:
    """A logged policy may also go by the step, or the position, and by which actions are legal."""
    assert logs.states
    count, steps = len(logs.rewards), logs.episodes.t if logs.positions is None else logs.positions
    try:
        parts = encode(logs.states.values[:count]), encode(steps[:, None]), logs.masks[:count]
    except Unavailable as reason:
        raise InputError(f"{_FLAG} reads obs as FQE does. {reason}") from None
    return np.hstack(parts, dtype=np.float32)


def _legal(logs: Logs, names: list[Any], actions: ndarray) -> ndarray:
    masks = logs.masks[: len(actions)]
    if isinstance(names[0], int) and names[0] >= 0 and names[-1] < masks.shape[1]:
        masks = masks[:, names]
    if masks.shape[1] != len(names):
        logs.refuse(0, "action_mask", f"it has {masks.shape[1]} entries for {len(names)} actions.")
    if not (is_legal := masks[np.arange(len(actions)), actions]).all():
        logs.refuse(int(is_legal.argmin()), "action_mask", "it forbids the action that was taken.")
    return masks


class _Kind(NamedTuple):
    classifier: Callable[[], Any]
    features: Callable[[ndarray], ndarray] = np.asarray


def _kinds(inputs: ndarray, action_count: int, seed: int) -> dict[str, _Kind]:
    def logistic() -> Any:
        return LogisticRegression(max_iter=200)

    def boosted() -> Any:
        settings = {"max_iter": 300, "max_leaf_nodes": 8, "min_samples_leaf": 40, "l2_regularization": 10}
        return HistGradientBoostingClassifier(early_stopping=True, random_state=seed % 2**32, **settings)

    def tree() -> Any:
        return DecisionTreeClassifier(max_leaf_nodes=8, min_samples_leaf=50, random_state=seed % 2**32)

    kinds = {"logistic regression": _Kind(logistic)}
    if len(amounts := (inputs[:_MAX_ROWS] % 1 != 0).any(0).nonzero()[0][:_MAX_SPLINES]):
        splines = SplineTransformer(n_knots=6).fit(inputs[:_MAX_ROWS, amounts])
        kinds["logistic regression on splines"] = _Kind(
            logistic, lambda rows: np.hstack([rows, splines.transform(rows[:, amounts])])
        )
    kinds["a decision tree"] = _Kind(tree)
    if action_count <= _MAX_BOOSTED_ACTIONS:  # It grows a tree for each action.
        kinds["gradient boosting"] = _Kind(boosted)
    return kinds


class _Fit:
    def __init__(
        self, kind: _Kind, inputs: ndarray, actions: ndarray, training: ndarray, calibrating: ndarray
    ) -> None:
        self._kind, self._inputs, every = kind, inputs, np.arange(actions.max() + 1)

        def with_every_action(rows: ndarray) -> tuple[ndarray, ndarray]:
            """A fold may lack a rare action, so each gets one made-up row."""
            return kind.features(inputs[np.append(rows, np.resize(rows, len(every)))]), np.append(
                actions[rows], every
            )

        features, labels = with_every_action(calibrating)
        weights = np.append(np.ones(len(calibrating)), np.full(len(every), 1e-6))
        classifier = kind.classifier()
        stopping = {"X_val": features, "y_val": labels, "sample_weight_val": weights}
        classifier.fit(*with_every_action(training), **(stopping if hasattr(classifier, "max_bins") else {}))
        whole = np.arange(len(labels))
        self._model = CalibratedClassifierCV(
            FrozenEstimator(classifier), method="temperature", cv=[(whole, whole)]
        )
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # The weights are for it alone.
            self._model.fit(features, labels, sample_weight=weights)
        taken = self.predict(calibrating)[np.arange(len(calibrating)), actions[calibrating]]
        self.losses = -np.log(np.maximum(taken, 1e-6))

    def predict(self, rows: ndarray) -> ndarray:
        return self._model.predict_proba(self._kind.features(self._inputs[rows]))


def _best(fits: dict[str, _Fit]) -> str:
    """The first whose log-loss is within a standard error of the lowest. Smoother ones leave less bias."""
    lowest = min((fit.losses for fit in fits.values()), key=np.mean)
    gaps = {name: fit.losses - lowest for name, fit in fits.items()}
    return next(name for name, own in gaps.items() if own.mean() <= own.std() / np.sqrt(len(own)))
