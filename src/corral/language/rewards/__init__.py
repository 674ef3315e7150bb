"""The built-in rewards. Each takes a batch, as a reward function for TRL does."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from corral.language.data.prompts import Content
from corral.language.rewards import answers

__all__ = ["exact_match", "length", "math_answer", "pattern"]


def exact_match(
    completions: Sequence[Content], answer: Sequence[Any], *, ignore_case: bool = False, **_: Any
) -> list[float | None]:
    """1 where the completion equals the `answer` column, ignoring outer spaces. None without an answer.

    The column may hold a list of answers, of which any is right.
    """

    def clean(text: str) -> str:
        return text.strip().casefold() if ignore_case else text.strip()

    rewards: list[float | None] = []
    for text, cell in zip(map(text_of, completions), answer, strict=True):
        accepted = {clean(form) for right in _answers_in(cell) for form in _written_forms(right)}
        if isinstance(cell, list | tuple):  # The list itself may be what was asked for.
            accepted.add(clean(str(cell)))
        is_scored = bool(_answers_in(cell)) or clean(text) in accepted
        rewards.append(float(clean(text) in accepted) if is_scored else None)
    return rewards


def pattern(completions: Sequence[Content], *, regex: str, **_: Any) -> list[float]:
    """1 where `regex` is found in the completion. A dot also matches a line break."""
    return [float(bool(re.search(regex, text_of(completion), re.DOTALL))) for completion in completions]


def length(
    completion_ids: Sequence[Sequence[int]], *, target: int = 0, scale: float = 100, **_: Any
) -> list[float]:
    """-1 for every `scale` tokens between the completion's length and `target`."""
    return [-abs(len(tokens) - target) / scale for tokens in completion_ids]


def math_answer(
    completions: Sequence[Content],
    answer: Sequence[Any],
    *,
    boxed: bool = False,
    after: str | None = None,
    **_: Any,
) -> list[float | None]:
    """1 where the completion's final answer equals the `answer` column mathematically.

    `boxed` accepts only a \\boxed{} answer, and `after` only what follows that text, such as "</think>".
    An answer column may hold a whole solution, or a list of answers of which any is right.
    """
    rewards: list[float | None] = []
    for text, right in zip(map(text_of, completions), answer, strict=True):
        truths = [answers.reference(item) for item in _answers_in(right)]
        if after is not None:
            text = text.rpartition(after)[2] if after in text else ""
        given = answers.last_box(text) if boxed else answers.final_answer(text)
        is_right = given is not None and any(answers.are_equal(given, truth) for truth in truths if truth)
        rewards.append(float(is_right) if any(truths) else None)
    return rewards


def _answers_in(cell: Any) -> list[Any]:
    """None, NaN and pandas' NA are how tables say that there is no answer."""
    items = cell if isinstance(cell, list | tuple) or np.ndim(cell) else [cell]
    return [item for item in items if item is not None and str(item) != "<NA>" and np.all(item == item)]


def _written_forms(answer: Any) -> list[str]:
    """One empty cell makes a table's whole numbers floats, so 18.0 is also written 18."""
    if not isinstance(answer, float | np.floating | Decimal):
        return [str(answer)]
    positional = format(Decimal(str(answer)), "f")
    return [str(answer), positional, re.sub(r"\.0*$|(\.\d*[1-9])0+$", r"\1", positional)]


def text_of(completion: Content) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]
