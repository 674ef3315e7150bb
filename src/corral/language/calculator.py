"""A task that a small model can do only with a tool: multiply two numbers."""

from typing import Any

import numpy as np

_QUESTIONS = (
    "What is {} * {}?",
    "Multiply {} by {}.",
    "What is the product of {} and {}?",
    "A crate holds {} bolts. How many bolts are in {} crates?",
    "A train covers {} km a day. How far does it go in {} days?",
    "{} people pay {} dollars each. How much is that in all?",
)


def multiply(a: int, b: int) -> int:
    """The product of two numbers."""
    return a * b


def problems() -> list[dict[str, Any]]:
    """Each pair of numbers comes once, so none that is held out is trained on in other words."""
    pairs = [divmod(int(pair), 900) for pair in np.random.default_rng(0).choice(900**2, 2000, replace=False)]
    return [
        {
            "prompt": _QUESTIONS[index % len(_QUESTIONS)].format(a + 100, b + 100),
            "answer": (a + 100) * (b + 100),
        }
        for index, (a, b) in enumerate(pairs)
    ]


def demonstrations() -> list[dict[str, Any]]:
    """They show how to call the tool, in one wording and on smaller numbers than any problem's."""
    rows = []
    for a, b in np.random.default_rng(1).integers(11, 100, (16, 2)).tolist():
        call = {"name": "multiply", "arguments": {"a": a, "b": b}}
        completion = [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "name": "multiply", "content": str(a * b)},
            {"role": "assistant", "content": str(a * b)},
        ]
        rows.append({"prompt": _QUESTIONS[0].format(a, b), "completion": completion})
    return rows
