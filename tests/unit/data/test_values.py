"""Parsing and normalization of single values."""

from math import inf, nan

import numpy as np
import pytest

from fmchurn.data.column import Column
from fmchurn.data.values import CURRENCY_SYMBOLS, get_canonical_key, parse_number

NUMBERS = pytest.mark.parametrize(
    ("text", "expected"),  # with a decimal point, and with a decimal comma
    [
        ("1,234", [1234, 1.234]),
        ("0,123", [nan, 0.123]),
        ("12,34,567.5", [1234567.5, nan]),
        ("(1'000)", [-1000, -1000]),
        ("1.234,5-", [nan, -1234.5]),
        ("−5 %", [-0.05, -0.05]),
        ("1E3", [1000, 1000]),
        ("１２", [12, 12]),
        *((f"{symbol} 5", [5, 5]) for symbol in CURRENCY_SYMBOLS),
        *((text, [inf, inf]) for text in ["inf", "Infinity", "∞", "1e999"]),
        *((text, [nan, nan]) for text in ["E932", "1_0", "-", ".", "1,2,3", "nan"]),
    ],
)


@NUMBERS
def test_parse_number_uses_decimal_separator(text, expected):
    np.testing.assert_equal([parse_number(text, decimal) for decimal in ".,"], expected)


@NUMBERS
def test_column_parse_matches_parse_number(text, expected):
    for other_value in ("7", "word", 2.5):  # the vectorized path, the fallback, and mixed types
        column = Column.from_values("x", [text, other_value])
        np.testing.assert_equal([column.parse("number", decimal)[0] for decimal in ".,"], expected)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (" Yes", "yes"),
        ("1,50", "1.5"),
        (7.0, "7"),
        ("#N/A", ""),
        ("2024-01-31T00:00:00", "2024-01-31"),
        ("12345678901234567", "12345678901234567"),
    ],
)
def test_get_canonical_key_unifies_representations(value, expected):
    assert get_canonical_key(value) == expected
