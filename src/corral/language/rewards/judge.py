"""Calling a run's rewards as TRL does, and adding them up."""

import asyncio
import copy
import inspect
import math
import re
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from corral.core import references
from corral.core.errors import CorralError, InputError, describe, suggest
from corral.core.log import log
from corral.data.names import cell, fields_of, find_column, listed
from corral.language import rewards as built_in
from corral.language.config.data import RewardConfig
from corral.language.data.prompt_set import ENVIRONMENT, Completion, Group
from corral.runtime.concurrency import event_loop

# The arguments that Corral passes to a reward, beside the data's columns.
_PER_COMPLETION = ("prompts", "completions", "completion_ids", "is_truncated")
_GIVEN = (*_PER_COMPLETION, "trainer_state", "log_extra", "log_metric")

_RETRY_SECONDS = (0.25, 1.0)
"""The pause before each further try of a reward that raised."""


class Reward:
    def __init__(
        self,
        label: str,
        entry: RewardConfig,
        columns: Collection[str] | None,
        model: Callable[..., Any] | None = None,
    ) -> None:
        """`model` is the loaded reward model, if the entry names one. Without `columns`, any may exist."""
        self._is_async = False
        self.label, self.weight = label, entry.weight
        self._kwargs = {} if model else entry.kwargs
        is_built_in = model is None and not references.is_code(entry.name)
        code: Any = entry.name
        function = model or (getattr(built_in, code) if is_built_in else references.resolve(code, "rewards"))
        self._function, self._is_built_in = function, is_built_in
        parameters = inspect.signature(function).parameters
        named = {name: p for name, p in parameters.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        takes_any = not is_built_in and any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        self._wanted = None if takes_any else set(named)
        for name in (*self._kwargs, *entry.columns):
            if not takes_any and name not in named:
                raise InputError(f"The reward {label} has no argument '{name}'.{suggest(name, named)}")

        if columns is None:
            columns = (
                [*named, *entry.columns.values()] if not is_built_in else ["answer", *entry.columns.values()]
            )
        self._columns = {name: name for name in columns if name not in _GIVEN}
        """For each argument that comes from the data, the column that it is read from."""
        for name in {**named, **entry.columns}.keys() - {*_GIVEN, *self._kwargs}:
            wanted = entry.columns.get(name, name)
            if found := find_column(wanted, columns):
                self._columns[name] = found
            elif name in entry.columns or named[name].default is inspect.Parameter.empty:
                raise InputError(
                    f"The reward {label} needs '{wanted}', but the columns are: {listed(columns)}. "
                    f"Give its entry `columns: {{{name}: COLUMN}}`, or `kwargs: {{{name}: VALUE}}`."
                )
        if is_built_in:
            self._check_built_in(entry)
            if "answer" in self._columns and isinstance(columns, Mapping):
                self._refuse_struct(entry, self._columns["answer"], cell(columns, self._columns["answer"]))

    def _check_built_in(self, entry: RewardConfig) -> None:
        """A built-in reward reads only `answer` from the data, even if a column is named like an option."""
        self._columns = {name: column for name, column in self._columns.items() if name == "answer"}
        if others := entry.columns.keys() - {"answer"}:
            raise InputError(
                f"The reward {self.label} cannot read '{others.pop()}' from a column. Give it in kwargs."
            )
        try:
            re.compile(str(self._kwargs.get("regex", "")))
        except re.error as error:
            raise InputError(f"The regex of the reward {self.label} is not valid: {error}.") from error

    def _refuse_struct(self, entry: RewardConfig, column: str, example: Any) -> None:
        item = example[0] if isinstance(example, list) and example else example
        is_text = isinstance(item, str) and entry.name == "exact_match"  # JSON may be the very answer.
        if not is_text and (fields := fields_of(item)):
            names = ", ".join(f"{column}.{field}" for field in fields)
            raise InputError(
                f"The reward {self.label} needs an answer, and '{column}' holds structs. Name the field that "
                f"is the answer, as in `columns: {{answer: COLUMN.FIELD}}`. There are: {names}."
            )

    def start(self, batch: Sequence[Completion], state: SimpleNamespace) -> Future[Any]:
        """Call the function. An async one goes on in the background."""
        outcome: Future[Any] = Future()
        try:
            result = self._call(batch, state)
        except Exception as error:
            outcome.set_exception(error)
            return outcome
        self._is_async = inspect.iscoroutine(result)
        if self._is_async:
            return asyncio.run_coroutine_threadsafe(result, event_loop())
        outcome.set_result(result)
        return outcome

    def failure(self, error: Exception, batch: Sequence[Completion], state: SimpleNamespace) -> CorralError:
        # A judge over a network seldom fails because of one row, and each call to it may be paid for.
        is_remote = self._is_async or isinstance(error, OSError)
        culprit = None if is_remote else self._culprit(batch, state)
        where = _describe(culprit) if culprit else f"the batch that starts at {batch[0].prompt.place}"
        hint = ""
        if isinstance(batch[0].content(), list) and "'list'" in str(error):
            hint = ' In a chat, a completion is a list of messages. Its text is completion[-1]["content"].'
        return CorralError(f"The reward {self.label} failed on {where}. {describe(error)}{hint}")

    def scores(self, values: Any, batch: Sequence[Completion]) -> list[float | None]:
        """What the function returned, checked."""
        values = values.tolist() if hasattr(values, "tolist") else values
        is_list = isinstance(values, list | tuple)
        if not is_list or len(values) != len(batch):
            got = f"{len(values)} values" if is_list else f"a {type(values).__name__}"
            raise CorralError(
                f"The reward {self.label} returned {got} for the {len(batch)} completions that start at "
                f"{batch[0].prompt.place}. It must return a list with a number or None for each."
            )
        return [self._number(value, item) for value, item in zip(values, batch, strict=True)]

    def _call(self, batch: Sequence[Completion], state: SimpleNamespace) -> Any:
        def log_extra(name: str, values: Sequence[Any]) -> None:
            for item, value in zip(batch, values, strict=False):
                item.extras[name] = value if isinstance(value, int | float | None) else str(value)

        def log_metric(name: str, value: float) -> None:
            for item in batch:
                item.metrics[name] = float(value)

        given: dict[str, Any] = {}
        for name, column in self._columns.items():
            given[name] = [cell(item.prompt.columns, column) for item in batch]
            if self._is_built_in:  # pandas holds a list of answers as an array.
                given[name] = [value.tolist() if hasattr(value, "tolist") else value for value in given[name]]
        given["prompts"] = [item.prompt.content for item in batch]
        given["completions"] = [item.content() for item in batch]
        given["completion_ids"] = [item.tokens for item in batch]
        given["is_truncated"] = [item.is_truncated for item in batch]
        given.update(trainer_state=state, log_extra=log_extra, log_metric=log_metric)
        given.update(self._kwargs)
        arguments = {name: given[name] for name in given if self._wanted is None or name in self._wanted}
        # Copies, so that a function that edits its arguments cannot change the data or the tokens trained on.
        for name in arguments.keys() & {*self._columns, *_PER_COMPLETION}:
            arguments[name] = copy.deepcopy(arguments[name])
        return self._function(**arguments)

    def _culprit(self, batch: Sequence[Completion], state: SimpleNamespace) -> Completion | None:
        """A completion that fails alone, found by halving the batch."""
        while len(batch) > 1:
            first, second = batch[: len(batch) // 2], batch[len(batch) // 2 :]
            batch = first if self.start(first, state).exception() else second
        return batch[0] if self.start(batch, state).exception() else None

    def _number(self, value: Any, item: Completion) -> float | None:
        if value is None:
            return None
        if not hasattr(value, "__float__") or getattr(value, "ndim", 0) > 0 or math.isinf(value):
            raise CorralError(
                f"The reward {self.label} gave {value!r} for {_describe(item)}. "
                "It must be a finite number or None."
            )
        return None if math.isnan(value) else float(value)  # TRL takes NaN for None too.


def score_groups(rewards: Sequence[Reward], groups: Sequence[Group], state: SimpleNamespace) -> None:
    """Fill in each completion's scores and reward."""
    batch = [item for group in groups for item in group]
    if not batch:
        return
    returned = _call_together(rewards, batch, state)
    for reward in rewards:
        for item, score in zip(batch, reward.scores(returned[reward], batch), strict=True):
            item.scores[reward.label] = score
    weights = {ENVIRONMENT: 1.0} | {reward.label: reward.weight for reward in rewards}
    for group in groups:
        # A missing score takes its group's mean, so that it is neither a gain nor a loss.
        means = {label: mean_of([item.scores[label] for item in group]) for label in group[0].scores}
        for item in group:
            if any(score is not None for score in item.scores.values()):
                filled = means | {label: score for label, score in item.scores.items() if score is not None}
                item.reward = math.fsum(weights[label] * (score or 0.0) for label, score in filled.items())


def _call_together(
    rewards: Sequence[Reward], batch: Sequence[Completion], state: SimpleNamespace
) -> dict[Reward, Any]:
    """What each reward returns. Only those that raise are called again."""
    returned: dict[Reward, Any] = {}
    for pause in (*_RETRY_SECONDS, None):
        calls = {reward: reward.start(batch, state) for reward in rewards if reward not in returned}
        try:
            for reward, call in calls.items():
                try:
                    returned[reward] = call.result()
                except Exception as error:
                    if pause is None:
                        raise reward.failure(error, batch, state) from error
                    log.warning(f"Trying the reward {reward.label} again, after {describe(error)}")
                    time.sleep(pause)
        finally:
            for call in calls.values():
                call.cancel()
    return returned


def mean_of(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _describe(item: Completion) -> str:
    return f"{item.prompt.place} (completion: {item.text[:80]!r})"
