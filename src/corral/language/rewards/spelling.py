"""Numbers as people write them: bringing the usual spellings to one, and reading its value."""

import re
import unicodedata
from decimal import Decimal

_GROUPED = r"[1-9]\d{0,2}(?:,\d{3})+(?!\d)|[1-9]\d?(?:,\d\d)+,\d{3}(?!\d)"  # The second is India's.
_MANTISSA = rf"(?:(?:{_GROUPED}|\d+)(?:\.\d+)?|\.\d+)"
_EXPONENT = r"[+-]?\d{1,4}(?!\d)"
DIGITS = rf"{_MANTISSA}(?:[eE]{_EXPONENT}| \\times 10\^\{{{_EXPONENT}\}})?"
"""An unsigned number, once `respelled`."""
CURRENCY = r"(?:\\?\$|[€£¥₹])"
SCALES = {"%": -2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
SCALE = rf" ?\\?%| (?:{'|'.join(filter(str.isalpha, SCALES))})\b"

_NUMBER = re.compile(rf"(?:\+|(-))?{CURRENCY}?(-)?({DIGITS})\.?")
_FLOAT_DIGITS = 15
_FLOAT_TOLERANCE = Decimal("1e-9")

_SPACE = r"(?:[ ~\xa0\u2009\u202f]|\\[,;:! ])"
_SEPARATOR = rf"(?:\{{,\}}|,\\!|['\u2019_]|{_SPACE})"
_TIMES = r"(?:\\times|\\cdot|[xX*\xd7\xb7\u22c5])"
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻", "0123456789+-")
_PI = r"(?:pi|π)(?![A-Za-z])"


def respelled(text: str) -> str:
    """Text with its signs, thousands, powers of ten, fractions, roots and pi as plain LaTeX."""
    text = re.sub(r"\u2212|(?<![\w)])\u2013(?=\.?\d)", "-", text)
    text = re.sub(
        rf"(?<![\d.^_/])(?<!frac )[1-9]\d{{0,2}}(?:{_SEPARATOR}\d{{3}})+(?!\d)",
        _ungrouped,
        text,
    )
    text = re.sub(r"\.\d{3}(?:(?:\\,|[\u2009\u202f])\d{1,3})+", _ungrouped, text)
    text = re.sub(r"(?<=\d)\{,\}(?=\d)", ".", text)  # What is not thousands is a decimal comma.
    text = re.sub(r"(?<=\d)[⁺⁻]?[⁰¹²³⁴-⁹]+", lambda found: f"^{{{found[0].translate(_SUPERSCRIPTS)}}}", text)
    text = re.sub(
        r"(?<![\d.])(?<!\*\*)10 ?(?:\^ ?|\*\*)(?:\( *([+-]?\d+) *\)|\{ *([+-]?\d+) *\}|([+-]?\d+)(?!\.?\d))",
        lambda found: f"10^{{{found[1] or found[2] or found[3]}}}",
        text,
    )
    text = re.sub(rf"(?<=\d){_SPACE}*{_TIMES}{_SPACE}*(?=10\^)", r" \\times ", text)
    text = re.sub(r"(?:(?<=\d) )?([¼-¾⅐-⅞])", _vulgar_fraction, text)
    text = re.sub(r"(?<=\d) (\d{1,3})/(\d{1,3})(?![\d/]|\.\d)", _mixed_number, text)
    text = re.sub(
        r"(?:(?<![\\A-Za-z])sqrt|√)(?:\(([^()]*)\)|(\d+(?:\.\d+)?))",
        lambda found: rf"\sqrt{{{found[1] or found[2]}}}",
        text,
    )
    # Only as part of a formula: the word in a sentence is not its answer.
    return re.sub(rf"(?<=\d) ?{_PI}|(?<=[*/]){_PI}|(?<![\\A-Za-z]){_PI}(?=[*/^])|^-?\b{_PI}$", _pi, text)


def _ungrouped(found: re.Match[str]) -> str:
    return re.sub(r"[^\d.]", "", found[0])


def _vulgar_fraction(found: re.Match[str]) -> str:
    above, below = unicodedata.normalize("NFKD", found[1]).split("\N{FRACTION SLASH}")
    return rf"\frac{{{above}}}{{{below}}}"


def _mixed_number(found: re.Match[str]) -> str:
    return rf"\frac{{{found[1]}}}{{{found[2]}}}" if int(found[1]) < int(found[2]) else found[0]


def _pi(found: re.Match[str]) -> str:
    return r"-\pi" if found[0].startswith("-") else r"\pi"


def without_e_notation(text: str) -> str:
    """For a reader of LaTeX, which would take the e for Euler's number."""
    return re.sub(rf"(?<![\w.])({_MANTISSA})[eE]\+?({_EXPONENT})", r"(\1 \\times 10^{\2})", text)


def value_of(text: str) -> Decimal | None:
    """The exact value of respelled text that is only a number."""
    if not (found := _NUMBER.fullmatch(text)) or (found[1] and found[2]):
        return None
    digits = found[3].replace(r" \times 10^{", "e").removesuffix("}").replace(",", "")
    return Decimal((found[1] or found[2] or "") + digits)


def are_same_number(first: Decimal, second: Decimal) -> bool:
    """Equal, or one has all of a float's digits, as 0.30000000000000004 does, and rounds to the other."""
    short, long = sorted((first, second), key=lambda value: len(value.as_tuple().digits))
    if len(long.as_tuple().digits) < _FLOAT_DIGITS or long.as_tuple().exponent == 0:
        return first == second
    half_a_place = Decimal(f"0.5e{short.as_tuple().exponent}")
    return abs(first - second) <= min(half_a_place, abs(long) * _FLOAT_TOLERANCE)
