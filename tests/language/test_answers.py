"""Answers as people write them."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral.language.rewards import exact_match, math_answer

RAISED = str.maketrans("0123456789-", "⁰¹²³⁴⁵⁶⁷⁸⁹⁻")
SEPARATORS = ["", ",", " ", "\xa0", "\u202f", "'", "_", "{,}", r"\,", r",\!", r"\ "]
POWERS = [
    "{m}e{e}",
    "{m}E{e:+03d}",
    r"{m} \times 10^{{{e}}}",
    r"{m}\cdot10^{{{e}}}",
    "{m} x 10^{e}",
    "{m}*10^({e})",
    "{m} * 10**{e}",
    "{m} \N{MULTIPLICATION SIGN} 10{raised}",
]
SETTINGS = [
    "{}",
    r"So \boxed{{{}}}.",
    "After 2 steps, the total is {}.",
    "We get ${}$ in the end",
    "It is **{}** units",
    "3 + 4\n#### {}",
    "#### {} (from 3 parts)\nI checked it 2 times.",
]


@st.composite
def spelled(draw, value):
    sign = draw(st.sampled_from(["-", "\N{MINUS SIGN}"])) if value < 0 else ""
    if draw(st.booleans()):
        return sign + f"{abs(value):,f}".replace(",", draw(st.sampled_from(SEPARATORS)))
    mantissa, exponent = f"{abs(value):e}".split("e")
    raised = str(int(exponent)).translate(RAISED)
    return sign + draw(st.sampled_from(POWERS)).format(m=mantissa, e=int(exponent), raised=raised)


@settings(max_examples=200)
@given(st.integers(-(10**12), 10**12), st.integers(-30, 30), st.sampled_from([-1, 1]), st.data())
def test_a_number_in_any_spelling_grades_as_itself_and_not_as_its_neighbour(digits, power, step, data):
    value, neighbour = (Decimal(number).scaleb(power) for number in (digits, digits + step))
    completion = data.draw(st.sampled_from(SETTINGS)).format(data.draw(spelled(value)))
    cells = [data.draw(spelled(value)), float(value), data.draw(spelled(neighbour)), float(neighbour)]
    assert math_answer([completion] * 4, cells) == [1, 1, 0, 0]


@pytest.mark.parametrize(
    ("completion", "right", "wrong"),
    [
        (r"\boxed{6.5e-9 \text{ m}}", "0.0000000065", "6.6e-9"),
        (r"\boxed{\frac{1}{4000000}}", "2.5e-7", "2.4e-7"),
        (r"\boxed{\sqrt{2} \times 10^{-20}}", "1.41421e-20", r"\sqrt{3} \times 10^{-20}"),
        (r"\boxed{\frac{10^{21}}{3}}", "3.33333e20", "3.33334e20"),
        (r"\boxed{(1e-8, 2)}", "(0.00000001, 2)", "(0.00000002, 2)"),
        (r"\boxed{x = 4 \times 10^{-9}}", 4e-9, 5e-9),
        (r"\boxed{0.142857}", "1/7", "1/6"),
        (r"\boxed{0.3}", 0.1 + 0.2, 0.3000001),
        (r"\boxed{10^{22}}", "1e22", str(10**22 + 1)),
        ("It is 10^-7.", 1e-7, 1e-8),
        (r"\boxed{2e-1}", "-1 + 2e", "2"),
        ("The angle is 5*pi/6.", r"\frac{5\pi}{6}", "6"),
        ("The angle is 2π", r"2\pi", "2"),
        ("It is 7, with no need of pi", 7, r"\pi"),
        (r"\boxed{pi/2}", r"\frac{\pi}{2}", r"\pi"),
        ("The side is 2*sqrt(3).", r"\sqrt{12}", 3),
        ("She needs 2 1/2 cups", 2.5, 0.5),
        ("She needs 2½ cups", 2.5, 2),
        ("It costs 12,34,567 rupees", 1234567, 567),
        (r"\boxed{3{,}75}", 3.75, 375),
        (r"He is at -\$40 now.", -40, 40),
        (r"\boxed{€1,200}", 1200, 200),
        ("That makes 12.5%.", 0.125, 1.25),
        (r"\boxed{12.5\%}", 12.5, "0.125%"),
        ("About 2.5 million people", 2_500_000, "2.5 billion"),
        ("#### 42.\nCheck: 42 / 6 = 7", 42, 7),
        ("#### 42. That is 6 boxes\nof 7", 42, 7),
        (r"\boxed{0.123\,45}", 0.12345, 45),
        ("#### 42 (6 * 7)", 42, 7),
        ("#### 42 pens in 6 boxes", 42, 6),
        ("#### 6 * 7 = 42", 42, 6),
        ("#### 2x + 1", "1 + 2x", 2),
        ("#### 1. Read\n#### 2. Multiply\n6 times 7 is 42", 42, 1),
        ("42", "#### 42 (seven boxes with 6)", "#### 6 (seven boxes make 42)"),
        ("42", np.array([41, 42]), np.array([41, 43])),
    ],
)
def test_formulas_units_and_markers(completion, right, wrong):
    assert math_answer([completion] * 2, [right, wrong]) == [1, 0]


def test_exact_match_takes_a_tables_numbers_and_gaps():
    cells = [18.0, np.float32(18), Decimal("18.00"), ["17", 18.0], np.array([18]), 18.5, 180.0, "18.0"]
    assert exact_match(["18"] * 8, cells) == [1, 1, 1, 1, 1, 0, 0, 0]
    assert exact_match(["18.0", "0.00001", "100", "['a']"], [18.0, 1e-5, 100.0, ["a"]]) == [1] * 4
    for reward in (exact_match, math_answer):
        assert reward(["nan"] * 4, [float("nan"), np.float32("nan"), pd.NA, [None]]) == [None] * 4
