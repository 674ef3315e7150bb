"""The built-in rewards. Each takes a batch, as a reward function for TRL does."""

import re
from collections.abc import Sequence
from typing import Any

from corral.language.data.prompts import Content
from corral.language.rewards import answers

__all__ = ["exact_match", "length", "math_answer", "pattern"]


def exact_match(
    completions: Sequence[Content], answer: Sequence[Any], *, ignore_case: bool = False, **_: Any
) -> list[float | None]:
    """1 where the completion equals the `answer` column, ignoring outer spaces. None without an answer."""

    def clean(value: Any) -> str:
        return str(value).strip().casefold() if ignore_case else str(value).strip()

    pairs = zip(map(text_of, completions), answer, strict=True)
    return [None if right is None else float(clean(text) == clean(right)) for text, right in pairs]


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
        accepted = right if isinstance(right, list | tuple) else [right]
        truths = [answers.reference(item) for item in accepted]
        if after is not None:
            text = text.rpartition(after)[2] if after in text else ""
        given = answers.last_box(text) if boxed else answers.final_answer(text)
        is_right = given is not None and any(answers.are_equal(given, truth) for truth in truths if truth)
        rewards.append(float(is_right) if any(truths) else None)
    return rewards


def text_of(completion: Content) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]
