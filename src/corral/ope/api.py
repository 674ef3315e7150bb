"""The public calls of off-policy evaluation."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, TypedDict, Unpack

from corral.core import references
from corral.core.errors import InputError, suggest
from corral.data.logs import Logs, read_logs
from corral.data.logs.roles import Columns
from corral.ope.assessor import ESTIMATORS, Assessor
from corral.ope.results import Assessment, Ranking
from corral.ope.targets import GREEDY, STOCHASTIC, ColumnTarget, FunctionTarget, Mode, Target, UniformTarget


class Options(TypedDict, total=False):
    gamma: float
    horizon: int | None
    columns: Columns
    target_mode: str | None
    estimators: Sequence[str]
    assume_ended: bool
    checkpoint: str | os.PathLike[str]
    policy_batch: str | None
    seed: int
    trust_code: bool


def assess(
    logs: Any, policy: Any = None, *, target_column: str | None = None, **options: Unpack[Options]
) -> Assessment:
    """Estimate one policy's value from logs. `options` are those of `rank`."""
    if (policy is None) == (target_column is None):
        raise InputError("assess takes one policy or one target_column. For several, use rank.")
    policies, columns = ([policy], []) if target_column is None else ([], [target_column])
    return rank(logs, policies, target_columns=columns, **options).targets[0]


def rank(
    logs: Any,
    policies: Sequence[Any] = (),
    *,
    target_columns: Sequence[str] = (),
    gamma: float = 0.99,
    horizon: int | None = None,
    columns: Columns | None = None,
    target_mode: str | None = None,
    estimators: Sequence[str] = ESTIMATORS,
    assume_ended: bool = False,
    checkpoint: str | os.PathLike[str] = "best",
    policy_batch: str | None = None,
    seed: int = 0,
    trust_code: bool = True,
) -> Ranking:
    """Estimate several policies' values from the same logs, and put the best first.

    A run's own network is imported, unless `trust_code=False`, which refuses such a run.
    """
    if not all(isinstance(given, list | tuple) for given in (policies, target_columns, estimators)):
        raise InputError("policies, target_columns and estimators are lists.")
    if not (policies or target_columns):
        raise InputError(
            "Say what to evaluate: --policy RUN, uniform or file.py:function, or --target-column NAME."
        )
    _check_numbers(gamma, horizon, seed)
    if unknown := [str(name) for name in estimators or [""] if name not in ESTIMATORS]:
        raise InputError(f"Unknown estimator '{unknown[0]}'.{suggest(unknown[0], ESTIMATORS)}")
    mode = None if target_mode is None else Mode.parse(target_mode)
    if mode not in (None, STOCHASTIC) and all(map(is_uniform, policies)):
        raise InputError(
            f"--target-mode {target_mode} is for a run or a function. A column or uniform stands as it is."
        )
    paths = [policy for policy in policies if isinstance(policy, str | os.PathLike)]
    runs = [path for path in paths if not (is_uniform(path) or references.is_code(path))]
    if checkpoint != "best" and not runs:
        raise InputError("--checkpoint is for a run, and no policy here is one.")
    if len(runs) > 1 and os.sep in os.fspath(checkpoint):
        raise InputError(
            "--checkpoint names one run's checkpoint. Give each checkpoint's folder as a --policy."
        )

    with_states = bool(policies)
    steps = read_logs(
        logs,
        columns or {},
        target_columns,
        with_states=with_states,
        is_order_read=not all(map(is_uniform, policies)),
        policy_batch=policy_batch,
    )
    if not with_states and "obs" in steps.roles:
        with suppress(InputError):  # A column needs no observations. They only sharpen the check of support.
            states = read_logs(
                logs, columns or {}, target_columns, is_order_read=False, policy_batch=policy_batch
            ).states
            steps = replace(steps, states=states)
    assessor = Assessor(steps, float(gamma), horizon and int(horizon), assume_ended)
    targets = [make_target(policy, mode, checkpoint, assessor.logs, trust_code) for policy in policies]
    targets += [ColumnTarget(column, assessor.logs) for column in target_columns]
    names = [target.name for target in targets]
    for number, target in enumerate(targets, start=1):
        if names.count(target.name) > 1:
            target.name += f" ({number})"
    return assessor.rank(targets, estimators, seed)


def is_uniform(policy: Any) -> bool:
    return isinstance(policy, str) and policy.partition(":")[0] == "uniform"


def make_target(
    policy: Any, mode: Mode | None, checkpoint: str | os.PathLike[str], logs: Logs, trust_code: bool = True
) -> Target:
    """Without a `mode`, a run is greedy, as when it is deployed, and a function is stochastic."""
    if is_uniform(policy):
        return UniformTarget(policy, logs)
    if references.is_code(policy):
        return FunctionTarget(policy, mode or STOCHASTIC, logs)
    from corral.ope.run_target import RunTarget  # Only this kind needs torch.

    return RunTarget.of(policy, mode or GREEDY, checkpoint, logs, trust_code)


def _check_numbers(gamma: Any, horizon: Any, seed: Any) -> None:
    if not (isinstance(gamma, Real) and 0 <= float(gamma) <= 1):
        raise InputError(f"gamma must be between 0 and 1 (got {gamma}).")
    if horizon is not None and not (isinstance(horizon, Integral) and 1 <= int(horizon) <= 10**12):
        raise InputError(f"horizon must be a whole number of steps, from 1 to 10^12 (got {horizon}).")
    if not (isinstance(seed, Integral) and int(seed) >= 0):
        raise InputError(f"seed must be a whole number, at least 0 (got {seed}).")
