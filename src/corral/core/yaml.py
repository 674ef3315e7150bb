"""YAML 1.2 in and out, with limits that keep a hostile file from taking time or memory."""

import io
import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent, NodeEvent, ScalarEvent

from corral.core.errors import InputError
from corral.core.log import warn_once

MAX_BYTES = 256_000
MAX_VALUES = 20_000
MAX_DEPTH = 32
_MAX_WRITTEN_DEPTH = 128


def read(path: Path, max_bytes: int | None = MAX_BYTES) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(-1 if max_bytes is None else max_bytes + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    return parse(content, str(path), max_bytes)


def parse(text: str | bytes, source: str, max_bytes: int | None = MAX_BYTES) -> Any:
    """`max_bytes=None` is for what Corral wrote. Only aliases are then limited, which it never writes."""
    if max_bytes is not None and len(text) > max_bytes:
        raise InputError(f"{source} is larger than the limit of {max_bytes:,} bytes.")
    limits = (
        (max(MAX_VALUES, len(text)), _MAX_WRITTEN_DEPTH) if max_bytes is None else (MAX_VALUES, MAX_DEPTH)
    )
    try:
        _review(text, source, *limits)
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


def _review(text: str | bytes, source: str, max_values: int, max_depth: int) -> None:
    """Count values as if every alias were written out, before anything is built from them."""
    previous = None
    count = 0
    anchor_sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in YAML(typ="safe", pure=True).parse(text):
        if isinstance(event, ScalarEvent) and event.style is None:
            _warn_of_separators(event, previous, source)
        previous = event
        if isinstance(event, AliasEvent):
            count += anchor_sizes.get(event.anchor, 1)
        elif isinstance(event, NodeEvent):
            count += 1
        if isinstance(event, CollectionStartEvent):
            opened.append((event.anchor, count - 1))
            anchor_sizes[event.anchor] = max_values  # An alias inside its own anchor never ends.
        elif isinstance(event, CollectionEndEvent):
            name, count_before = opened.pop()
            anchor_sizes[name] = count - count_before
        if len(opened) > max_depth:
            raise InputError(f"{source} nests deeper than the limit of {max_depth} levels.")
        if count > max_values:
            raise InputError(
                f"{source} holds more than the limit of {max_values:,} values, aliases included."
            )


def _warn_of_separators(scalar: Any, previous: Any, source: str) -> None:
    """A zero that adds nothing to a number, as in 100.000 or [1,024], may be part of a group of thousands."""
    if re.fullmatch(r"[-+]?[1-9]\d{0,2}\.\d\d0", scalar.value):
        whole = scalar.value.replace(".", "")
        warn_once(f"{source}: {scalar.value} is read as {float(scalar.value):g}. For {whole}, write that.")
    elif (
        re.fullmatch(r"0\d\d(\.\d+)?", scalar.value)
        and isinstance(previous, ScalarEvent)
        and previous.end_mark.index + 1 == scalar.start_mark.index
    ):
        warn_once(
            f"{source}: {previous.value},{scalar.value} is read as two values, since a comma parts them. "
            f"For {previous.value}{scalar.value}, write that."
        )
