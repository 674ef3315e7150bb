"""What several verbs need."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from corral.core.errors import InputError
from corral.core.log import rounded


def config_changes(overrides: tuple[str, ...], reserved: list[str]) -> dict[str, Any]:
    """Parse overrides, and refuse those that the Python call would take as its own `reserved` arguments."""
    from corral.core.recipes import parse_overrides

    changes = parse_overrides(overrides)
    if "trust_code" in changes:
        raise InputError("trust_code is not a config key. To refuse code, write --no-trust-code.")
    for name in reserved:
        if name in changes:
            hint = "is for Python only" if name == "callbacks" else f"is written --{name} {changes[name]}"
            raise InputError(f"{name} is not a config key: it {hint}.")
    return changes


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keep stdout for the result alone, whatever an env prints from Python or from C."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def across_seeds(metric: str, mean: float, low: float | None, high: float | None, count: int) -> str:
    if low is None:
        return f"{metric} {rounded(mean)} on one seed, which gives no interval across seeds"
    return f"{metric} {rounded(mean)} (95% interval {rounded(low)} to {rounded(high)} across {count} seeds)"
