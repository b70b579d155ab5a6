"""Assignment and lookup of category names."""

import pytest

from fmchurn.data.categories import CategoryLookup, assign_categories


def find_all(names, values):
    return list(map(CategoryLookup(names).find, values))


@pytest.mark.parametrize("word", ["nat", "<na>", "#name?", "#null!"])
def test_category_of_format_1_is_not_missing(word):
    assert assign_categories([word.upper(), ""]) == [word, ""]
    assert find_all([word, "other"], [word.upper(), None, "NA"]) == [word, None, None]


def test_assign_categories_splits_codes_only_if_both_occur():
    values = ["1.1", "1.10", "007", "7", "7.0", 7, "2.50", "$3", "3", " Yes"]
    expected = ["1.1", "1.10", "007", "7", "7", "7", "2.5", "3", "3", "yes"]
    assert assign_categories(values) == expected


@pytest.mark.parametrize(
    ("values", "category_count"),
    [
        (["Gold", "gold", "GOLD", " gold"], 1),
        (["iPhone", "iphone", "IPHONE", "Iphone"], 1),
        (["$3", "3", "$3.00"], 1),
        (["$10", "€10", "10 €", "10"], 3),
        (["aB3x", "Ab3X", "ab3x"], 3),
        (["aB3x", "Ab3X", "qR7z", "qr7z", "kLm"], 5),
    ],
)
def test_assign_categories_splits_currencies_and_mixed_case_codes(values, category_count):
    assert len(set(assign_categories(values))) == category_count


def test_assign_categories_splits_na_from_blank_on_request():
    assert assign_categories(["NA", ""]) == ["", ""]
    assert assign_categories(["NA", ""], splits_missing=True) == ["na", ""]


def test_lookup_prefers_text_to_numeric_value():
    actual = find_all(["1.1", "1.10", "2.5"], ["1.10 ", 1.1, "1.1", "2,50", "3"])
    assert actual == ["1.10", "1.1", "1.1", "2.5", None]


def test_lookup_does_not_guess_among_split_categories():
    names = ["$10", "€10", "aB3x", "Ab3X", "", "na"]
    values = ["£10", 10, "AB3X", "10,00 €", "NULL", None, "NA"]
    assert find_all(names, values) == [None, None, None, "€10", "", "", "na"]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["no", "yes", "no internet"], ["yes", "no", "yes", "yes"]),
        (["0", "1", ""], ["1", "0", "1", "1"]),
        (["N", "Y"], ["Y", "N", "Y", "Y"]),
        (["f", "m"], [None] * 4),
        (["0", "1", "2"], [None, None, None, "1"]),
    ],
)
def test_lookup_matches_booleans_only_in_boolean_field(names, expected):
    assert find_all(names, [True, False, "TRUE", 1]) == expected
