"""The verbs that write logs, and judge policies from them."""

import json as json_format
import os
from pathlib import Path

from corral.cli.common import config_changes, stdout_to_stderr
from corral.core.errors import InputError, expanded, require_extra
from corral.core.references import file_of


def record(
    run: Path,
    /,
    *overrides: str,
    episodes: int,
    out: Path,
    mode: str = "stochastic",
    checkpoint: str = "best",
    no_trust_code: bool = False,
) -> None:
    """Play a run's policy, and log each step with its action's probability.

    Args:
        run: The run's folder.
        overrides: Config keys to change for these episodes, as in seed=1.
        episodes: How many to play.
        out: The new Parquet file.
        mode: stochastic, or epsilon:E for the likeliest action with a chance E of a uniform one.
        checkpoint: best, latest, or a checkpoint's folder.
        no_trust_code: Refuse a run that names code, instead of importing it.
    """
    require_extra("ope", "record")
    from corral.ope import recording

    changes = config_changes(overrides, reserved=["episodes", "mode", "checkpoint"])
    with stdout_to_stderr():
        path = recording.record(
            run,
            out,
            episodes=episodes,
            mode=mode,
            checkpoint=checkpoint,
            trust_code=not no_trust_code,
            **changes,
        )
    print(path)


def ope(
    *logs: str,
    policy: tuple[str, ...] = (),
    target_action_column: tuple[str, ...] = (),
    target_column: tuple[str, ...] = (),
    target_mode: str | None = None,
    gamma: float = 0.99,
    horizon: int | None = None,
    column: tuple[str, ...] = (),
    estimators: str | None = None,
    estimate_propensities: bool = False,
    assume_ended: bool = False,
    checkpoint: str = "best",
    policy_batch: str | None = None,
    seed: int = 0,
    json: bool = False,
    no_trust_code: bool = False,
) -> None:
    """Estimate from logs whether a policy is better than the one that wrote them.

    Args:
        logs: Files, folders or patterns of Parquet, CSV or JSON Lines, or a Minari data set.
        policy: A run, uniform, uniform:N, or file.py:name of a function or a scikit-learn estimator.
            Repeat it to rank several. NAME=POLICY names one.
        target_action_column: A column with the action that a target would have chosen.
        target_column: A column with the target's probability of each logged action.
        target_mode: greedy, stochastic or epsilon:E. By default a run or an estimator is greedy.
        gamma: The discount of each later step's reward.
        horizon: How many steps of an episode count. By default the longest episode's.
        column: Which column plays a role, as in reward=click or obs=age,country. Repeat it for each.
        estimators: Only these, as in is,wis. By default is, pdis, wis, wpdis, dm, dr and wdr, or for a
            ranking iips and rips.
        estimate_propensities: Estimate the logged policy's probabilities, or check those that the logs have.
        assume_ended: Take episodes that were cut off as ended.
        checkpoint: best, latest, or a checkpoint's folder.
        policy_batch: Whose steps to read from RLlib's multi-agent batches.
        seed: Seeds FQE, and the estimates of propensities.
        json: Print one JSON object.
        no_trust_code: Refuse a run that names its own network, instead of importing that code.
    """
    require_extra("ope", "ope")
    from corral.ope.api import rank
    from corral.ope.assessor import ESTIMATORS

    if not logs:
        raise InputError("Give the logs: corral ope LOGS --policy RUN.")
    columns: dict[str, list[str]] = {}
    for role, equals, name in (word.partition("=") for word in column):
        if not equals:
            raise InputError(f"--column takes ROLE=NAME, as in reward=click, not '{role}'.")
        columns.setdefault(role, []).append(name)
    with stdout_to_stderr():
        ranking = rank(
            logs,
            _named(policy),
            target_columns=target_column,
            target_action_columns=target_action_column,
            gamma=gamma,
            horizon=horizon,
            columns=columns,
            target_mode=target_mode,
            estimators=ESTIMATORS if estimators is None else estimators.lower().replace(",", " ").split(),
            estimate_propensities=estimate_propensities,
            assume_ended=assume_ended,
            checkpoint=checkpoint,
            policy_batch=policy_batch,
            seed=seed,
            trust_code=not no_trust_code,
        )
    if json:
        print(json_format.dumps((ranking if len(ranking.targets) > 1 else ranking.targets[0]).to_dict()))
    else:
        print(ranking)


def _named(policies: tuple[str, ...]) -> tuple[str, ...] | dict[str, str]:
    """A run's folder may have = in its name, as those of a search do."""
    pairs = []
    for text in policies:
        name, _, policy = text.partition("=")
        is_named = name and policy and os.sep not in name and not (file_of(text) or expanded(text)).exists()
        pairs.append((name, policy) if is_named else (text, text))
    if all(name == policy for name, policy in pairs):
        return tuple(policy for _, policy in pairs)
    if len(named := dict(pairs)) < len(pairs):
        raise InputError("Two policies have the same name. Give each its own, as in --policy new=runs/b.")
    return named
