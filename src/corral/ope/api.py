"""The public calls of off-policy evaluation."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, TypedDict, Unpack

import numpy as np

from corral.core.errors import InputError, require_extra, suggest
from corral.data.logs import Logs, Wanted, read_logs
from corral.data.logs.roles import Columns, by_role
from corral.ope.assessor import ESTIMATORS, Assessor
from corral.ope.propensities.checks import PropensityChecks
from corral.ope.results import Assessment, Ranking
from corral.ope.slates import SLATE_ESTIMATORS, SlateAssessor
from corral.ope.targets import candidates
from corral.ope.targets.base import STOCHASTIC, ColumnTarget, Mode, Target
from corral.ope.targets.unseen import leave_out_seen

_GAMMA = 0.99


class Options(TypedDict, total=False):
    gamma: float
    horizon: int | None
    columns: Columns
    target_mode: str | None
    estimators: Sequence[str]
    estimate_propensities: bool
    assume_ended: bool
    checkpoint: str | os.PathLike[str]
    policy_batch: str | None
    seed: int
    trust_code: bool


def assess(
    logs: Any,
    policy: Any = None,
    *,
    target_column: str | None = None,
    target_action_column: str | None = None,
    **options: Unpack[Options],
) -> Assessment:
    """Estimate one policy's value from logs. `options` are those of `rank`."""
    policies, targets, actions = (
        [] if own is None else [own] for own in (policy, target_column, target_action_column)
    )
    if len(policies) + len(targets) + len(actions) != 1:
        raise InputError(
            "assess takes one policy, target_column or target_action_column. For several, use rank."
        )
    return rank(logs, policies, target_columns=targets, target_action_columns=actions, **options).targets[0]


def rank(
    logs: Any,
    policies: Sequence[Any] | Mapping[str, Any] = (),
    *,
    target_columns: Sequence[str] = (),
    target_action_columns: Sequence[str] = (),
    gamma: float = _GAMMA,
    horizon: int | None = None,
    columns: Columns | None = None,
    target_mode: str | None = None,
    estimators: Sequence[str] = ESTIMATORS,
    estimate_propensities: bool = False,
    assume_ended: bool = False,
    checkpoint: str | os.PathLike[str] = "best",
    policy_batch: str | None = None,
    seed: int = 0,
    trust_code: bool = True,
) -> Ranking:
    """Estimate several policies' values from the same logs, and put the best first. A dict names them.

    A run's own network is imported, unless `trust_code=False`, which refuses such a run.
    """
    given = list(policies.values()) if isinstance(policies, Mapping) else policies
    if not all(
        isinstance(own, list | tuple) for own in (given, target_columns, target_action_columns, estimators)
    ):
        raise InputError("policies, target_columns, target_action_columns and estimators are lists.")
    if not (given or target_columns or target_action_columns):
        raise InputError(
            "Say what to evaluate: --policy RUN, uniform or file.py:function, --target-action-column NAME, "
            "or --target-column NAME."
        )
    _check_numbers(gamma, horizon, seed)
    columns, mode = columns or {}, None if target_mode is None else Mode.parse(target_mode)
    is_ranking = bool(by_role(columns).get("position"))
    estimators = _estimators_for(estimators, is_ranking)
    if is_ranking and (gamma not in (_GAMMA, 1) or assume_ended):
        raise InputError("A slate's rewards are summed as they are. Leave out --gamma and --assume-ended.")
    if (
        mode not in (None, STOCHASTIC)
        and not target_action_columns
        and all(map(candidates.is_uniform, given))
    ):
        raise InputError(
            f"--target-mode {target_mode} is for a run or a function. A column or uniform stands as it is."
        )
    _check_checkpoint(checkpoint, given)
    if estimate_propensities:
        require_extra("sklearn", "--estimate-propensities")

    loaded = [candidates.load(policy, mode, checkpoint, trust_code) for policy in given]
    if isinstance(policies, Mapping):
        loaded = [own._replace(name=str(name)) for name, own in zip(policies, loaded, strict=True)]
    wanted = candidates.wanted_by(loaded, columns)._replace(
        target_columns=target_columns,
        action_columns=target_action_columns,
        states=bool(given or target_action_columns or estimate_propensities),
    )
    steps, checks = leave_out_seen(_read(logs, columns, wanted, policy_batch), loaded), None
    if estimate_propensities:
        steps, checks = _with_estimates(steps, int(seed))
    horizon = horizon and int(horizon)
    if is_ranking:
        assessor: Assessor = SlateAssessor(steps, horizon, checks)
    else:
        assessor = Assessor(steps, float(gamma), horizon, assume_ended, checks)
    targets = [candidate.bind(mode, assessor.logs) for candidate in loaded]
    targets += [
        candidates.action_column_target(column, mode, assessor.logs) for column in target_action_columns
    ]
    targets += [ColumnTarget(column, assessor.logs) for column in target_columns]
    _number_namesakes(targets)
    return assessor.rank(targets, estimators, seed)


def _read(source: Any, columns: Columns, wanted: Wanted, policy_batch: str | None) -> Logs:
    logs = read_logs(source, columns, wanted, policy_batch)
    if not wanted.states and "obs" in logs.roles:
        with suppress(InputError):  # A column needs no observations. They only sharpen the check of support.
            states = read_logs(source, columns, wanted._replace(states=True), policy_batch).states
            return replace(logs, states=states)
    return logs


def _with_estimates(logs: Logs, seed: int) -> tuple[Logs, PropensityChecks]:
    """Logs that have their own probabilities keep them."""
    from corral.ope.propensities.fit import estimate

    estimated = estimate(logs, seed)
    checks = PropensityChecks(estimated, logs)
    return replace(logs, log_probs=np.log(estimated.of_logged)) if checks.are_used else logs, checks


def _number_namesakes(targets: Sequence[Target]) -> None:
    names = [target.name for target in targets]
    for number, target in enumerate(targets, start=1):
        if names.count(target.name) > 1:
            target.name += f" ({number})"


def _estimators_for(asked: Sequence[str], is_ranking: bool) -> Sequence[str]:
    known = (*ESTIMATORS, *SLATE_ESTIMATORS)
    if unknown := [str(name) for name in asked or [""] if name not in known]:
        raise InputError(f"Unknown estimator '{unknown[0]}'.{suggest(unknown[0], known)}")
    if is_ranking and tuple(asked) == ESTIMATORS:
        return SLATE_ESTIMATORS
    for name in asked:
        if is_ranking and name not in SLATE_ESTIMATORS:
            raise InputError(f"With a position, the estimators are iips and rips, and not {name}.")
        if not is_ranking and name in SLATE_ESTIMATORS:
            raise InputError(f"{name} judges rankings. Name each item's place with --column position=NAME.")
    return asked


def _check_checkpoint(checkpoint: str | os.PathLike[str], policies: Sequence[Any]) -> None:
    runs = list(filter(candidates.is_run, policies))
    if checkpoint != "best" and not runs:
        raise InputError("--checkpoint is for a run, and no policy here is one.")
    if len(runs) > 1 and os.sep in os.fspath(checkpoint):
        raise InputError(
            "--checkpoint names one run's checkpoint. Give each checkpoint's folder as a --policy."
        )


def _check_numbers(gamma: Any, horizon: Any, seed: Any) -> None:
    if not (isinstance(gamma, Real) and 0 <= float(gamma) <= 1):
        raise InputError(f"gamma must be between 0 and 1 (got {gamma}).")
    if horizon is not None and not (isinstance(horizon, Integral) and 1 <= int(horizon) <= 10**12):
        raise InputError(f"horizon must be a whole number of steps, from 1 to 10^12 (got {horizon}).")
    if not (isinstance(seed, Integral) and int(seed) >= 0):
        raise InputError(f"seed must be a whole number, at least 0 (got {seed}).")
