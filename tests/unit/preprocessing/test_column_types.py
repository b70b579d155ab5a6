"""Inference of column types."""

import numpy as np
import pytest

from fmchurn.data.column import Column
from fmchurn.preprocessing import column_types


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("spend", [*np.arange(90) * 1.5, "pending", "-", ""] * 2, "number"),
        ("income", np.arange(100) ** 3, "number"),
        ("ratio", [*np.arange(90) / 7, *[np.inf] * 50], "number"),
        ("row", range(100), "id"),
        ("customerID", np.arange(100) ** 3, "id"),
        ("email", [f"{i}@example.com" for i in range(100)], "id"),
        ("name", [f"Given{i} Family" for i in range(100)], "id"),
        ("account", [f"{1000 + 7 * i}-ABCDE" for i in range(100)], "id"),
        ("mobile", [f"+44 20 7946 {i:04}" for i in range(100)], "id"),
        ("store_id", [1, 2, 3, 4] * 25, "category"),
        ("flag", [0, 1] * 50, "category"),
        ("version", ["1.1", "1.2", "1.3", "1.10"] * 25, "category"),
        ("joined", [f"2024-03-{day}" for day in range(1, 30)], "date"),
        ("zoned", [f"2024-03-{day} 08:00:00 CST +0800" for day in range(1, 30)], "date"),
        ("wave", ["31/01/2024", "30/06/2024"] * 50, "date"),
        ("tenure", [f"{days} days" for days in range(100)], "duration"),
        ("country", ["UK", " uk"] * 50, "constant"),
        ("fax", ["", "NA"] * 50, "empty"),
        ("comment", [f"rang {i} times about the bill" for i in range(100)], "text"),
        ("seen", [f"3 janvier 2024 {i // 60}:{i % 60:02}" for i in range(100)], "unread date"),
        ("weight", [f"{i / 7:.2f} kg" for i in range(100)], "unread number"),
        ("voucher", ["$5", "$10", "€10", "$20", "€50"] * 20, "category"),
    ],
)
def test_infer_column_type_uses_name_and_values(name, values, expected):
    assert column_types.infer_column_type(Column.from_values(name, values)) == expected


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["tv", "fiber", "tv|fiber"], "set"),
        (["3,17,25", "17,3", "25", "8,3,17", "8,25,3", "17,8,3", "3,8,25,17"] * 2, "set"),
        (["Austin, TX", "Dallas, TX", "Reno, NV"], "category"),
        (["Yes, always", "No, never", "Yes, often", "No"], "category"),
        (["1,000-2,000", "2,000-5,000", "5,000+"], "category"),
        (["red|large", "blue|large", "red|small"], "category"),
    ],
)
def test_infer_column_type_detects_only_unordered_lists(values, expected):
    assert column_types.infer_column_type(Column.from_values("x", values * 20)) == expected


def test_free_text_is_words_only_when_declared_multi_valued():
    rng = np.random.default_rng(0)
    words = ["the", "bill,", "was", "Fine.", "SLOW!", "router", "again", "thanks", "网速很慢", "ok"]
    column = Column.from_values("note", [" ".join(rng.choice(words, 7)) for _ in range(600)])
    assert column_types.infer_column_type(column) == "text"
    assert column_types.infer_multi_valued_type(column) == "words"
