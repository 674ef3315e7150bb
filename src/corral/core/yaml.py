"""YAML 1.2 in and out, with limits that keep a hostile file from taking time or memory."""

import io
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent, NodeEvent

from corral.core.errors import InputError

MAX_BYTES = 256_000
MAX_VALUES = 20_000
MAX_DEPTH = 32


def read(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return parse(file.read(MAX_BYTES + 1), str(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def parse(text: str | bytes, source: str) -> Any:
    if len(text) > MAX_BYTES:
        raise InputError(f"{source} is larger than the limit of {MAX_BYTES:,} bytes.")
    try:
        _check_limits(text, source)
        return YAML(typ="safe", pure=True).load(text)
    except InputError:
        raise
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        no_break_space: Any = "\xa0".encode() if isinstance(text, bytes) else "\xa0"
        if no_break_space in text:
            hint += " It holds a no-break space, which YAML does not take for a space."
        raise InputError(f"{source}, line {mark.line + 1}: not valid YAML: {error.problem}.{hint}") from error
    except YAMLError as error:
        raise InputError(f"{source} is not UTF-8 text ({str(error).splitlines()[0]}).") from error
    except (ValueError, TypeError, LookupError, AssertionError) as error:  # Such as the date 2025-13-01.
        raise InputError(f"{source} is not valid YAML: {error}. Put text in quotes.") from error


def dump(values: Any, *, inline: bool = False) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = inline
    yaml.width = 1000
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.representer.add_representer(list, _represent_list)
    text = io.StringIO()
    yaml.dump(values, text)
    return text.getvalue().removesuffix("...\n")


def _represent_list(representer: Any, items: list[Any]) -> Any:
    is_flat = not any(isinstance(item, dict) for item in items)
    return representer.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=is_flat or None)


def _check_limits(text: str | bytes, source: str) -> None:
    """Count values as if every alias were written out, before anything is built from them."""
    count = 0
    anchor_sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in YAML(typ="safe", pure=True).parse(text):
        if isinstance(event, AliasEvent):
            count += anchor_sizes.get(event.anchor, 1)
        elif isinstance(event, NodeEvent):
            count += 1
        if isinstance(event, CollectionStartEvent):
            opened.append((event.anchor, count - 1))
            anchor_sizes[event.anchor] = MAX_VALUES  # An alias inside its own anchor never ends.
        elif isinstance(event, CollectionEndEvent):
            name, count_before = opened.pop()
            anchor_sizes[name] = count - count_before
        if len(opened) > MAX_DEPTH:
            raise InputError(f"{source} nests deeper than the limit of {MAX_DEPTH} levels.")
        if count > MAX_VALUES:
            raise InputError(
                f"{source} holds more than the limit of {MAX_VALUES:,} values, aliases included."
            )
