"""From the trials so far: which values to try next, which trial to stop, and which to train again."""

import json
from collections.abc import Sequence
from statistics import median
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial

from corral.tune.record import Trial
from corral.tune.space import Choices, Range, Space

_TRIALS_BEFORE_PRUNING = 5
_SHARE_BEFORE_PRUNING = 1 / 3
_RIDGE = 1.0


def suggest(space: Space, trials: Sequence[Trial], seed: int) -> dict[str, Any]:
    """By TPE. The study is made anew each time, so that the trials on record are the only state."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    distributions = {key: _distribution(dimension) for key, dimension in space.items()}
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed))
    study.add_trials(_for_optuna(trial, space, distributions) for trial in trials)
    drawn = study.ask(distributions).params
    return {
        key: dimension.values[drawn[key]]
        if isinstance(dimension, Choices)
        else _shortened(drawn[key], dimension)
        for key, dimension in space.items()
    }


def should_prune(trial: Trial, complete: Sequence[Trial]) -> bool:
    """The median rule: whether its best score so far is below that of most complete trials at these steps.

    Batches of different sizes end at different steps, so the others' curves are interpolated.
    """
    steps = trial.curve[-1][0]
    curves = [own.curve for own in complete if own.curve and own.curve[0][0] <= steps]
    if len(curves) < _TRIALS_BEFORE_PRUNING:
        return False
    if steps < _SHARE_BEFORE_PRUNING * median(own.steps for own in complete):
        return False
    others = [float(np.interp(steps, *np.transpose(curve))) for curve in curves]
    return max(score for _, score in trial.curve) < median(others)


def finalists(space: Space, trials: Sequence[Trial], count: int) -> list[Trial]:
    """The best complete trial, and then those likeliest to do well again. No two have the same values.

    Where settings work on only some seeds, the top scores are often those of the least reliable. So the rest
    are ranked by the mean of their own score and what a regression over all trials expects of their values.
    """
    scored = [trial for trial in trials if trial.score is not None]
    complete = [trial for trial in scored if trial.state == "complete"]
    if not complete:
        return []
    scores = np.array([trial.score for trial in scored])
    estimates = (scores + _fitted(_features(space, scored), scores)) / 2
    estimate_of = {trial.number: estimate for trial, estimate in zip(scored, estimates, strict=True)}
    best = max(complete, key=lambda trial: trial.score or 0)
    distinct: dict[str, Trial] = {}
    for trial in (best, *sorted(complete, key=lambda trial: -estimate_of[trial.number])):
        distinct.setdefault(json.dumps(trial.values, sort_keys=True), trial)
    return list(distinct.values())[:count]


def _features(space: Space, trials: Sequence[Trial]) -> np.ndarray:
    """[trials, features]: a column for each choice, and for a range its place from -1 to 1 and the square."""
    columns = []
    for key, dimension in space.items():
        values = [trial.values[key] for trial in trials]
        if isinstance(dimension, Choices):
            places = np.array([dimension.place_of(value) for value in values])
            columns += [places == place for place in range(len(dimension.values))]
        else:
            scale = np.log if dimension.is_log else np.asarray
            places = np.interp(scale(values), scale(dimension.extremes), [-1, 1])
            columns += [places, places**2]
    return np.array(columns, float).T


def _fitted(features: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """By ridge regression."""
    centred = features - features.mean(axis=0)
    gram = centred.T @ centred + _RIDGE * np.eye(centred.shape[1])
    return scores.mean() + centred @ np.linalg.solve(gram, centred.T @ scores)


def _distribution(dimension: Range | Choices) -> BaseDistribution:
    if isinstance(dimension, Choices):  # By their places, since Optuna takes no lists as choices.
        return CategoricalDistribution(range(len(dimension.values)))
    if dimension.is_whole:
        return IntDistribution(int(dimension.low), int(dimension.high), log=dimension.is_log)
    return FloatDistribution(dimension.low, dimension.high, log=dimension.is_log)


def _shortened(value: float, dimension: Range) -> float:
    """To as few digits as tell 1,000 points of the range apart, so that a recipe is easy to read."""
    if dimension.is_whole:
        return value
    scale = min(value, dimension.high - dimension.low) if dimension.is_log else dimension.high - dimension.low
    rounded = round(value, 3 - int(np.floor(np.log10(scale))))
    return float(min(max(rounded, dimension.low), dimension.high)) or 0.0  # Never -0.0.


def _for_optuna(trial: Trial, space: Space, distributions: dict[str, BaseDistribution]) -> FrozenTrial:
    params = {}
    for key, dimension in space.items():
        params[key] = trial.values[key]
        if isinstance(dimension, Choices):
            params[key] = dimension.place_of(trial.values[key])
    # TPE ignores a failed trial, and would try its like again. One pruned with no score ranks last.
    states = {"complete": TrialState.COMPLETE, "running": TrialState.RUNNING}
    return create_trial(
        state=states.get(trial.state, TrialState.PRUNED),
        value=trial.score if trial.state == "complete" else None,
        intermediate_values=dict(trial.curve[-1:]) if trial.state == "pruned" else {},
        params=params,
        distributions=distributions,
    )
