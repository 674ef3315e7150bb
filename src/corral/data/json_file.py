"""The rows of a JSON file, one after another or in a list, without holding the file in memory."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TextIO

from corral.core.errors import InputError

_CHUNK_CHARACTERS = 2**18
_NOT_SPACE = re.compile(r"\S")
_DECODER = json.JSONDecoder()


class JsonRow(NamedTuple):
    unit: str
    """What `number` counts: "line", or "row" within a list."""
    number: int
    columns: dict[str, Any]


def read_rows(file: Path) -> Iterator[JsonRow]:
    with file.open(encoding="utf-8-sig") as stream:
        scanner = _Scanner(file, stream)
        while first := scanner.peek():
            if first == "[":
                for number, value in enumerate(scanner.items(), start=1):
                    yield _row(file, "row", number, value)
            else:
                yield _row(file, "line", scanner.line, scanner.value())


def _row(file: Path, unit: str, number: int, value: Any) -> JsonRow:
    if not isinstance(value, dict):
        raise InputError(f'{file}, {unit} {number}: a row must name its columns, as in {{"name": "value"}}.')
    return JsonRow(unit, number, value)


class _Scanner:
    def __init__(self, file: Path, stream: TextIO) -> None:
        self._file, self._stream = file, stream
        self._text, self._at, self.line = "", 0, 1

    def peek(self) -> str:
        """Move to the next character that is not a space, and give it. At the end there is none."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            if not self._read_more():
                return ""
        self._move(found.start())
        return found[0]

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                if not self._read_more():
                    self._move(max(min(error.pos, len(self._text.rstrip())), self._at))
                    self._refuse(f"not valid JSON: {error.msg}.")
            except (RecursionError, ValueError):
                self._refuse("a value is too deep or too long to read.")
            else:
                self._move(end)
                return value

    def items(self) -> Iterator[Any]:
        """The values of the list that starts here."""
        self._at += 1
        if self.peek() != "]":
            yield self.value()
        while self.peek() == ",":
            self._at += 1
            yield self.value()
        if self.peek() != "]":
            self._refuse("not valid JSON: Expecting ',' or ']'.")
        self._at += 1

    def _read_more(self) -> bool:
        if more := self._stream.read(max(_CHUNK_CHARACTERS, len(self._text) - self._at)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _refuse(self, problem: str) -> NoReturn:
        raise InputError(f"{self._file}, line {self.line}: {problem}")
