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


def best_distinct(complete: Sequence[Trial], count: int) -> list[Trial]:
    """The best trials, no two with the same values."""
    best: dict[str, Trial] = {}
    for trial in sorted(complete, key=lambda trial: -(trial.score or 0)):
        best.setdefault(json.dumps(trial.values, sort_keys=True), trial)
    return list(best.values())[:count]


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
        if isinstance(dimension, Choices):  # As text, where true is not 1.
            params[key] = list(map(json.dumps, dimension.values)).index(json.dumps(trial.values[key]))
    # TPE ignores a failed trial, and would try its like again. One pruned with no score ranks last.
    states = {"complete": TrialState.COMPLETE, "running": TrialState.RUNNING}
    return create_trial(
        state=states.get(trial.state, TrialState.PRUNED),
        value=trial.score if trial.state == "complete" else None,
        intermediate_values=dict(trial.curve[-1:]) if trial.state == "pruned" else {},
        params=params,
        distributions=distributions,
    )
