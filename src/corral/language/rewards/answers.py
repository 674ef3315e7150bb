"""Finding the final answer in a piece of maths, and comparing two answers in bounded time."""

import atexit
import json
import re
import subprocess
import sys
import threading
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import Any

from corral.core.errors import CorralError, require_extra

MAX_ANSWER_CHARACTERS = 1000

_TOLERANCE = Decimal("1e-9")
_DIGITS = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)(?:[eE][+-]?\d{1,2}(?!\d))?"
_NUMBER = re.compile(rf"(-?)\\?\$?({_DIGITS})")
_BRACES = r"\{(?:[^{}]|\{[^{}]*\})*\}"
_FACTOR = rf"(?:{_DIGITS}|\\(?:[dt]?frac|sqrt|pi)(?![a-z])(?:{_BRACES})*)"
# A formula between delimiters, or a number with the fractions, roots and powers that cling to it.
_FORMULA = re.compile(
    r"\$\$(?P<display>[^$]+)\$\$|\$(?P<inline>[^$\n]*[^$\s])\$(?!\d)|\\[(\[](?P<bracketed>[^$]{1,999}?)\\[)\]]"
    rf"|(?P<bare>(?:(?<![\w)])-)?\$?{_FACTOR}(?:(?:[/^]-?|(?=\\)){_FACTOR}|\^{_BRACES})*)"
)
_MARKED = re.compile(rf"#### *(-?\$?{_DIGITS}) *$", re.MULTILINE)
_WORD = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{3,}")
_PROSE = re.compile(rf"{_WORD.pattern}|(?<![\\A-Za-z])[A-Za-z]+[ ':]+[A-Za-z\d]|[=$\n]|\\[(\[]")


def last_box(text: str) -> str | None:
    """What the last \\boxed{} holds. None if there is none, or if it never closes."""
    boxes = list(re.finditer(r"\\(?:boxed|fbox)\s*\{", text))
    if not boxes:
        return None
    start, depth = boxes[-1].end(), 1
    for brace in re.finditer(r"\\.|[{}]", text[start:]):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start : start + brace.start()].strip()
    return None


def final_answer(text: str) -> str | None:
    """The last box; else what follows ####; else a bare formula; else the last formula or number."""
    if (box := last_box(text)) is not None:
        return box
    text = re.sub(r"\*\*(.+?)\*\*", r"\1", text.replace("\N{MINUS SIGN}", "-"))  # Without Markdown's bold.
    # A Markdown heading starts with #### too, so above the last line only a number counts.
    last_line = text.strip().rpartition("\n")[2]
    if "####" in last_line:
        text = last_line.rpartition("####")[2]
    elif marked := _MARKED.findall(text):
        return marked[-1]
    text = text.strip().removesuffix(".")[-10 * MAX_ANSWER_CHARACTERS :]
    if text and not _PROSE.search(text):
        return text
    found = list(_FORMULA.finditer(text))
    return found[-1][str(found[-1].lastgroup)].strip() if found else None


def reference(answer: Any) -> str | None:
    """The answer in a cell, which may be a number, a formula or a whole solution."""
    if answer is None or answer != answer:
        return None
    text = format(Decimal(repr(answer)), "f") if type(answer) is float else str(answer)
    text = text.rpartition("####")[2].strip()
    if re.fullmatch(r"-?\d{1,3}(\s\d{3})+(\.\d+)?", text):  # Thousands, as a spreadsheet may space them.
        return "".join(text.split())
    is_solution = len(_WORD.findall(text)) > 2 and not text.startswith("\\")
    return (final_answer(text) if is_solution else last_box(text)) or text.strip("$ ") or None


def are_equal(given: str, truth: str) -> bool:
    if max(len(given), len(truth)) > MAX_ANSWER_CHARACTERS:
        return given == truth
    matches = [_NUMBER.fullmatch(text) for text in (given, truth)]
    values = [Decimal(match[1] + match[2].replace(",", "")) for match in matches if match]
    if len(values) == 2:
        # math-verify rounds to six places, which would make all tiny numbers equal.
        are_whole = all(value == value.to_integral_value() for value in values)
        return abs(values[0] - values[1]) <= (0 if are_whole else abs(values[1]) * _TOLERANCE)
    return given == truth or _grader.are_equal(given, truth)


class _Grader:
    """math-verify in a process of its own: nothing inside a process can interrupt a power tower."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()
        self.are_equal = lru_cache(maxsize=4096)(self._ask)
        atexit.register(self._stop)

    def _ask(self, given: str, truth: str) -> bool:
        with self._lock:
            process = self._process if self._process and self._process.poll() is None else self._start()
            assert process.stdin and process.stdout
            print(json.dumps([given, truth]), file=process.stdin, flush=True)
            verdict = process.stdout.readline()
            if not verdict:  # It ran out of time, and has ended itself.
                self._stop()
            return verdict == "true\n"

    def _start(self) -> "subprocess.Popen[str]":
        require_extra("llm", "math_answer")
        # -P keeps this folder off its path. A process group of its own keeps Ctrl-C from failing an answer.
        command = [sys.executable, "-P", str(Path(__file__).with_name("grader.py"))]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, process_group=0)
        assert self._process.stdout
        if self._process.stdout.readline() != "ready\n":
            raise CorralError("math-verify did not start. Its error is above.")
        return self._process

    def _stop(self) -> None:
        if self._process:
            self._process.kill()
            with suppress(OSError):
                self._process.communicate()
            self._process = None


_grader = _Grader()
