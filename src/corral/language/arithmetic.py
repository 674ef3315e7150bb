"""A task that a small model learns in minutes: add two numbers, and then stop."""

import re
from collections.abc import Sequence
from typing import Any

from corral.language.data.prompts import Content
from corral.language.rewards import text_of


def problems() -> list[dict[str, Any]]:
    return [{"prompt": f"What is {a} + {b}?", "answer": a + b} for a in range(10, 100) for b in range(1, 10)]


def solved(
    completions: Sequence[Content], answer: Sequence[int], is_truncated: Sequence[bool]
) -> list[float]:
    """1 where the last number is right and the model ended its text."""
    last_numbers = (re.findall(r"\d+(?:\.\d+)?", text_of(completion))[-1:] for completion in completions)
    rows = zip(last_numbers, answer, is_truncated, strict=True)
    return [float(last == [str(right)] and not truncated) for last, right, truncated in rows]
