"""From what the user names to targets. Policies load first, since they say what to read of the logs."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from corral.core import references
from corral.core.errors import InputError
from corral.data.logs import Logs, Wanted
from corral.data.logs.roles import Columns, by_role
from corral.ope.targets.base import GREEDY, Mode, Target
from corral.ope.targets.continuous import ValuesTarget, are_amounts
from corral.ope.targets.functions import function_target
from corral.ope.targets.models import Caller, Model, is_estimator
from corral.ope.targets.tables import ChosenTarget, UniformTarget

_PICKLES = (".pkl", ".pickle", ".joblib")


class Candidate(NamedTuple):
    name: str
    policy: Any
    """The text uniform or uniform:N, a `Model`, or a trained policy."""

    def suggested_columns(self) -> Mapping[str, list[str]]:
        if isinstance(self.policy, Model):
            return {"obs": self.policy.features} if self.policy.features else {}
        return getattr(self.policy, "roles", {})

    def reads_by_name(self) -> bool:
        if isinstance(self.policy, Model):
            return bool(self.policy.frame)
        return bool(getattr(self.policy, "columns", None))

    def bind(self, mode: Mode | None, logs: Logs) -> Target:
        """Without a `mode`, a run is greedy, as when it is deployed, and probabilities stand as they are."""
        if isinstance(self.policy, str):
            return UniformTarget(self.name, self.policy, logs)
        if isinstance(self.policy, Model):
            return function_target(Caller(self.name, self.policy, logs), mode, logs)
        from corral.ope.targets.runs import run_target  # Only this kind needs torch.

        return run_target(self.name, self.policy, mode or GREEDY, logs)


def is_uniform(policy: Any) -> bool:
    return isinstance(policy, str) and policy.partition(":")[0] == "uniform"


def is_run(policy: Any) -> bool:
    return isinstance(policy, str | os.PathLike) and not (is_uniform(policy) or references.is_code(policy))


def load(policy: Any, mode: Mode | None, checkpoint: str | os.PathLike[str], trust_code: bool) -> Candidate:
    if is_uniform(policy):
        return Candidate(policy, policy)
    if is_estimator(policy):
        return Candidate(type(policy).__name__, Model.of(policy, mode))
    if references.is_code(policy):
        found = references.find(policy, "--policy")
        if not (callable(found) or is_estimator(found)):
            kind = type(found).__name__
            raise InputError(f"--policy: {policy} must be a function or a fitted estimator, not {kind}.")
        return Candidate(
            policy if isinstance(policy, str) else references.name_of(policy), Model.of(found, mode)
        )
    if is_run(policy) and os.fspath(policy).endswith(_PICKLES):
        raise InputError(
            f"Loading {policy} would run any code in it. If you trust it, load it in a file of your own, "
            "as in `model = joblib.load(...)`, and give --policy file.py:model."
        )
    from corral.ope.targets import runs

    if is_run(policy):
        return Candidate(os.fspath(policy), runs.load_built_in(policy, checkpoint, trust_code))
    return Candidate("policy", runs.require_single_agent(policy))


def wanted_by(candidates: Sequence[Candidate], columns: Columns) -> Wanted:
    """`columns` is the user's own mapping."""
    given, suggested = by_role(columns), dict[str, list[str]]()
    for candidate in candidates:
        for role, names in candidate.suggested_columns().items():
            if role == "obs":
                suggested[role] = list(dict.fromkeys([*suggested.get(role, ()), *names]))
            elif suggested.setdefault(role, names) != names and role not in given:
                raise InputError(
                    f"The runs were trained on different columns as the {role}: {','.join(suggested[role])} "
                    f"and {','.join(names)}. Say which to judge by, with --column {role}=NAME."
                )
    readers = [candidate for candidate in candidates if not isinstance(candidate.policy, str)]
    models = [candidate.policy for candidate in readers if isinstance(candidate.policy, Model)]
    in_order = [candidate for candidate in readers if not candidate.reads_by_name()]
    if any(own.suggested_columns().get("obs") != suggested.get("obs") for own in in_order):
        del suggested["obs"]  # It would get columns that are meant for another.
    return Wanted(
        columns=suggested,
        in_order=bool(in_order),
        frame=any(model.frame for model in models),
        gaps=all(isinstance(own.policy, Model) and own.policy.is_estimator for own in in_order),
    )


def action_column_target(column: str, mode: Mode | None, logs: Logs) -> Target:
    chosen = logs.action_columns[column]
    if are_amounts(chosen, logs):
        return ValuesTarget(column, chosen, mode, logs)
    if chosen.shape[1] > 1:
        raise InputError(f"'{column}' must hold one action in each row, and has {chosen.shape[1]}.")
    return ChosenTarget(column, chosen[:, 0], mode or GREEDY, logs)
