"""The process behind `answers.are_equal`: for each line with a JSON pair, it prints true or false."""

import json
import logging
import re
import resource
import signal
import sys
from contextlib import suppress
from typing import Any

SECONDS_PER_ANSWER = 5
MAX_BYTES = 4 * 2**30

# How SymPy spells plain numbers and names, which is all that math-verify needs it to evaluate.
_LITERALS = re.compile(r"(Integer|Float|Rational|Symbol \('\w+' \)|[\d\s().,'+*/eE-])*")


def _allow_only_literals() -> None:
    """Guard the one place where SymPy hands text to eval()."""
    from sympy.parsing import sympy_parser

    evaluate = sympy_parser.eval_expr

    def guarded(code: Any, *scopes: Any) -> Any:
        if not (isinstance(code, str) and _LITERALS.fullmatch(code)):
            raise ValueError("an answer is never run as code")
        return evaluate(code, *scopes)

    sympy_parser.eval_expr = guarded


def main() -> None:
    from math_verify import LatexExtractionConfig, parse, verify

    def read(answer: str) -> Any:
        return parse(f"\\boxed{{{answer}}}", [LatexExtractionConfig()], parsing_timeout=None)

    _allow_only_literals()
    logging.disable()
    # The first comparison imports much of SymPy, and must not be on the clock.
    verify(read("(x+1)^2"), read("x+1"), timeout_seconds=None)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    print("ready", flush=True)
    for line in sys.stdin:
        given, truth = json.loads(line)
        signal.alarm(SECONDS_PER_ANSWER)  # With no handler, the system ends the process.
        verdict = bool(verify(read(truth), read(given), timeout_seconds=None))
        signal.alarm(0)
        print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    main()
