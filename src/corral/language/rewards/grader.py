"""The process behind `answers.are_equal`: for each line with a JSON pair, it prints true or false."""

import json
import logging
import re
import resource
import signal
import sys
from contextlib import suppress
from decimal import Context, Decimal
from typing import Any

SECONDS_PER_ANSWER = 5
MAX_BYTES = 4 * 2**30
MIN_DIGITS = 6
"""The significant digits with which a decimal stands for a number such as 1/3."""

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


def _compare_relatively() -> None:
    """math-verify rounds to six places, which makes all tiny numbers equal, and no large ones."""
    from math_verify import grader
    from sympy import Expr, Float, Rational

    to_six_places = grader.sympy_numeric_eq

    def are_equal(first: Any, second: Any, *settings: Any, **named: Any) -> bool:
        is_close = to_six_places(first, second, *settings, **named)
        pair = first, second
        if not all(isinstance(side, Expr) and not side.free_symbols for side in pair):
            return is_close
        if any(grader.get_pct_val(side) is not None for side in pair):
            return is_close
        exact = [side.xreplace({x: Rational(str(x)) for x in side.atoms(Float)}).doit() for side in pair]
        values = [side.evalf(60) for side in exact]
        if not all(value.is_Float or value == 0 for value in values):
            return is_close
        a, b = (Decimal(str(value)) for value in values)
        if not any(side.has(Float) for side in pair):
            return is_close and abs(a - b) <= abs(a) * Decimal("1e-12")
        return _is_rounding(a, b, is_close)

    grader.sympy_numeric_eq = are_equal


def _is_rounding(a: Decimal, b: Decimal, agree_to_six_places: bool) -> bool:
    """Whether one is the other, as far as a decimal can say it."""
    short, long = sorted(len(value.normalize(Context(50)).as_tuple().digits) for value in (a, b))
    if long < 15:  # Both are written out in full.
        return a == b
    rounding = Context(min(max(short, MIN_DIGITS), 15))
    is_near = agree_to_six_places and abs(a - b) <= abs(a) * Decimal("1e-4")
    return is_near or rounding.plus(a) == rounding.plus(b)


def main() -> None:
    from math_verify import LatexExtractionConfig, parse, verify

    def read(answer: str) -> Any:
        return parse(f"\\boxed{{{answer}}}", [LatexExtractionConfig()], parsing_timeout=None)

    _allow_only_literals()
    _compare_relatively()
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
