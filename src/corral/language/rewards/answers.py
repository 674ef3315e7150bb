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
from corral.language.rewards import spelling
from corral.language.rewards.spelling import CURRENCY, DIGITS, SCALE

MAX_ANSWER_CHARACTERS = 1000

_BRACES = r"\{(?:[^{}]|\{[^{}]*\})*\}"
_FACTOR = rf"(?:{DIGITS}|\\(?:[dt]?frac|sqrt|pi)(?![a-z])(?:{_BRACES})*)"
# A number with the fractions, roots and powers that cling to it.
_BARE = (
    rf"(?:(?<![\w)])-)?(?:{CURRENCY}-?)?{_FACTOR}"
    rf"(?:(?:[/^]-?|\*?(?=\\)|(?<=\\pi)\*){_FACTOR}|\^{_BRACES})*(?:{SCALE})?"
)
_FORMULA = re.compile(
    r"\$\$(?P<display>[^$]+)\$\$|(?<!\\)\$(?P<inline>[^$\n]*[^$\s\\])\$(?!-?\d)"
    rf"|\\[(\[](?P<bracketed>[^$]{{1,999}}?)\\[)\]]|(?P<bare>{_BARE})"
)
# A number after ####, if what follows is not more of a formula.
_MARKED = re.compile(
    rf"#### *((?>{_BARE}))(?=[ .,;:\r]*$|[.;] | +\(|[ ,:\u2013\u2014-]+[^\W\d]{{2}})",
    re.MULTILINE,
)
_NUMBERED_HEADING = re.compile(r"#### *(\d{1,3})(?=[.):] +\S.*\n)")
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
    text = re.sub(r"\*\*(.+?)\*\*", r"\1", spelling.respelled(text)).strip()  # Without Markdown's bold.
    last_line = text.rpartition("\n")[2]
    if "####" in last_line:
        text = "####" + last_line.rpartition("####")[2]
    if marked := _MARKED.findall(_without_headings(text)):
        return marked[-1]
    # A Markdown heading starts with #### too, so above the last line only a number counts.
    if "####" in last_line:
        text = text.removeprefix("####")
    text = text.strip().removesuffix(".")[-10 * MAX_ANSWER_CHARACTERS :]
    if text and not _PROSE.search(text):
        return text
    found = list(_FORMULA.finditer(text))
    return found[-1][str(found[-1].lastgroup)].strip() if found else None


def _without_headings(text: str) -> str:
    """Markdown's "#### 2. Add" looks like an answer, but headings count up from 1."""
    numbers = {0, *map(int, _NUMBERED_HEADING.findall(text))}
    return _NUMBERED_HEADING.sub(lambda found: "" if int(found[1]) - 1 in numbers else found[0], text)


def reference(answer: Any) -> str | None:
    """The answer in a cell, which may be a number, a formula or a whole solution."""
    _, marker, text = str(answer).rpartition("####")
    text = text.strip()
    is_solution = len(_WORD.findall(text)) > 2 and not text.startswith("\\")
    return (final_answer(f"{marker} {text}") if is_solution else last_box(text)) or text.strip("$ ") or None


def are_equal(given: str, truth: str) -> bool:
    if max(len(given), len(truth)) > MAX_ANSWER_CHARACTERS:
        return given == truth
    (given, given_scale), (truth, true_scale) = _number_and_scale(given), _number_and_scale(truth)
    # A question may ask for a percentage, or for millions, so 12.5% is both 12.5 and 0.125.
    if not (given_scale and true_scale) and _are_equal(given, truth):
        return True
    if given_scale == true_scale:
        return bool(given_scale) and _are_equal(given, truth)
    return _are_equal(_scaled(given, given_scale), _scaled(truth, true_scale))


def _number_and_scale(answer: str) -> tuple[str, int]:
    """The answer respelled, and the power of ten of a % or a word such as million after a number."""
    text = spelling.respelled(answer)
    words = re.sub(r" ?\\text\{ ?([a-z]+|\\?%)\}$", r" \1", text)
    if found := re.fullmatch(rf"({_BARE})(?<![%a-z])({SCALE})", words):
        return found[1], spelling.SCALES[found[2].strip("\\ ")]
    return text, 0


def _scaled(number: str, power: int) -> str:
    if (value := spelling.value_of(number)) is None:
        return rf"({number}) \times 10^{{{power}}}" if power else number
    sign, digits, exponent = value.as_tuple()
    return str(Decimal((sign, digits, int(exponent) + power)))


def _are_equal(given: str, truth: str) -> bool:
    first, second = spelling.value_of(given), spelling.value_of(truth)
    if first is not None and second is not None:
        return spelling.are_same_number(first, second)
    if given == truth or _grader.are_equal(*map(spelling.without_e_notation, (given, truth))):
        return True
    return "e" in given + truth and _grader.are_equal(given, truth)  # 2e-1 may mean twice e, less 1.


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
