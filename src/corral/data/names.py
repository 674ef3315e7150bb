"""Matching the name that a user gives to a column, or to a field within one."""

import ast
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

MISSING = "(missing)"
"""The name that stands in an observation for text that is missing. For a number, NaN does."""
MISSING_TO_PANDAS = ["NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NULL", "null", "NaN", "nan", "None"]
"""The texts that `pandas.read_csv` takes for gaps."""
PARSE_ERRORS = (ValueError, SyntaxError, RecursionError, MemoryError, TypeError)
_PYTHON_ITEM_END = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\})(\s+(?=['"{]))?""")


def normalize(name: str) -> str:
    """The form in which names are compared: `Action Prob` is `action_prob`, but `-x` is not `_x`."""
    return re.sub(r"(?<=[^\s_-])[\s_-]+(?=[^\s_-])", "_", name.strip().lower())


def natural_key(name: str) -> list[str]:
    """Sorts part-2 before part-10."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def matching(name: str, present: Iterable[str]) -> list[str]:
    """The names that are closest to `name`: itself, or else in another case, or with other separators."""
    present = list(present)
    for form in (str, lambda text: text.strip().lower(), normalize):
        if found := [other for other in present if form(str(other)) == form(name)]:
            return found
    return []


def splits(name: str) -> list[tuple[str, str]]:
    """Each way to read a dotted name as a column and a field within it, the longest column first."""
    return [(name[:at], name[at + 1 :]) for at in reversed(range(len(name))) if name[at] == "."]


def find_column(name: str, present: Iterable[str]) -> str | None:
    """The only column that matches `name`. In a row, that may be a field, as in reward_model.ground_truth."""
    if isinstance(present, Mapping) and name in present:
        return name
    if found := matching(name, present):
        return found[0] if len(found) == 1 else None
    if isinstance(present, Mapping):
        for outer, inner in splits(name):
            for column in matching(outer, present):
                if field := find_column(inner, fields_of(present[column])):
                    return f"{column}.{field}"
    return None


def cell(row: Mapping[str, Any], column: str) -> Any:
    """The value under a name that `find_column` gave, or None if this row lacks it."""
    if column in row:
        return row[column]
    values = (cell(fields_of(row[outer]), inner) for outer, inner in splits(column) if outer in row)
    return next((value for value in values if value is not None), None)


def listed(present: Iterable[str]) -> str:
    """The columns for a message, with a row's structs as their fields' dotted names."""
    names = []
    for name in present:
        fields = fields_of(present[name]) if isinstance(present, Mapping) else {}
        names += [f"{name}.{field}" for field in fields] or [str(name)]
    return ", ".join(names)


def fields_of(value: Any) -> Mapping[str, Any]:
    """The fields of a struct, which a text file holds as text. Any other value has none."""
    if isinstance(value, str) and re.match(r"""\s*\{\s*["']""", value):
        with suppress(*PARSE_ERRORS):
            value = parse_nested(value)
    return value if isinstance(value, Mapping) else {}


def parse_nested(text: str) -> Any:
    """A list or struct, as JSON or as pandas prints it."""
    with suppress(ValueError):
        return json.loads(text)
    # NumPy prints no commas between items, and Python would join 'a' 'b' into one.
    with_commas = _PYTHON_ITEM_END.sub(lambda item: f"{item[1]}," if item[2] else item[1], text.strip())
    return ast.literal_eval(with_commas)
