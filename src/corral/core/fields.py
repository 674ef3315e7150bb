"""The types of config values. The error for a value out of range states the allowed range."""

from collections.abc import Callable, Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, PlainValidator

from corral.core import references
from corral.core.errors import expanded

MAX_ARGUMENT_DEPTH = 120


def between(low: float, high: float) -> AfterValidator:
    return _limited(lambda value: low <= value <= high, f"between {low:,} and {high:,}")


def at_least(low: float) -> AfterValidator:
    return _limited(lambda value: value >= low, f"at least {low:,}")


def above(low: float) -> AfterValidator:
    return _limited(lambda value: value > low, f"above {low:,}")


def _limited(holds: Callable[[float], bool], wording: str) -> AfterValidator:
    def check(value: float) -> float:
        if not holds(value):
            raise ValueError(f"must be {wording}")
        return value

    return AfterValidator(check)


def _absolute(path: Any) -> Any:
    is_path = isinstance(path, str) or hasattr(path, "__fspath__")
    return str(expanded(path).resolve()) if is_path else path


def _name_or_code(value: Any) -> Any:
    if isinstance(value, str) and value.strip():
        return references.anchor(value.strip(), Path.cwd())
    if callable(value):
        return references.to_reference(value) or value
    raise ValueError("must be a name, file.py:name, package.module:name or, from Python, a function or class")


def _code(value: Any) -> Any:
    if not references.is_code(value):
        raise ValueError("must be file.py:name, package.module:name or, from Python, a function or class")
    return _name_or_code(value)


def _plain_data(value: Any, depth: int = 0) -> Any:
    """A copy that holds only what YAML can store, so that a resumed run gets the same arguments."""
    if depth > MAX_ARGUMENT_DEPTH:
        raise ValueError(f"must nest at most {MAX_ARGUMENT_DEPTH} levels deep, for its run to be read again")
    if isinstance(value, Mapping):
        if all(isinstance(key, str | int | float | None) for key in value):
            return {_plain_data(key): _plain_data(item, depth + 1) for key, item in value.items()}
    elif isinstance(value, list | tuple):
        return [_plain_data(item, depth + 1) for item in value]
    elif value is None or type(value) in (bool, int, float, str):
        return value
    elif isinstance(value, Integral | Real):  # NumPy's numbers.
        return int(value) if isinstance(value, Integral) else float(value)
    raise ValueError(
        "must hold only text, numbers, lists and mappings; build other objects in a factory function"
    )


AbsolutePath = Annotated[str, BeforeValidator(_absolute)]
Count = Annotated[int, at_least(1)]
Fraction = Annotated[float, between(0, 1)]
Positive = Annotated[float, above(0)]
NonNegative = Annotated[float, at_least(0)]
PlainData = Annotated[Any, BeforeValidator(lambda value: _plain_data(value))]
Arguments = Annotated[
    dict[str, Any], BeforeValidator(lambda value: _plain_data({} if value is None else value))
]

# A callable that can be imported becomes its reference, so that a config equals its own round trip.
Code = Annotated[str | Callable[..., Any], PlainValidator(_code)]
NameOrCode = Annotated[str | Callable[..., Any], PlainValidator(_name_or_code)]
