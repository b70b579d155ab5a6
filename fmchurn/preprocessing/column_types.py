"""Inference of a column's type from its name and its values, without the labels."""

import re

import numpy as np

from fmchurn.data.categories import MULTI_VALUED_TYPES, count_categories, is_multi_valued
from fmchurn.data.column import CONTINUOUS_TYPES, Column
from fmchurn.data.values import format_value, get_canonical_key

FEATURE_TYPES = ("category", *CONTINUOUS_TYPES, *MULTI_VALUED_TYPES)
RARE_COUNT_THRESHOLD = 10  # a category is rare if fewer rows have it
MAX_WORD_COUNT = 10  # distinct words in a continuous column, unless they are as rare as typos
SAMPLE_SIZE = 500  # unique values that are inspected before, or in place of, the whole column
CODE_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid|no\.?|nbr|code)$|^id[\W_]|编号$|^(user|item|customer|account)$)"
    r"|[^A-Z]I[Dd]$"
)
# The types of columns whose values are nearly all unique, but are not IDs.
UNPARSED_PATTERNS = {
    "unread date": r"\d\d?:\d\d.*\d{4}|\d{4}.*\D\d\d?[:.]\d\d[:.]|\d{4}.* \d\d?:\d\d"
    r"|^(\d{4}|\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d?)$|^\d\d?\W+[^\W\d]{3,}\W+(\d\d){1,2}\b",
    "unread number": r"^\D{0,8}\d+([.,]\d+){1,2}\D{0,12}$|^-?\d+ \D{1,12}$",
    "text": r"^(?=.*\s[^\W\d]{2})\s*\S+(\s+\S+){3}|[，。]|[\u4e00-\u9fff]{10}",
}


def infer_column_type(column: Column, is_categorical: bool = False) -> str:
    """Return one of FEATURE_TYPES or UNPARSED_PATTERNS, or "id", "constant" or "empty".

    A column that `is_categorical`, by its declared dtype, is never a number.
    """
    sample = Column.from_converted_values(column.name, column.unique_values[:SAMPLE_SIZE])
    for column_type in CONTINUOUS_TYPES[is_categorical:]:
        if np.isnan(sample.parse_with_format(column_type, None)).sum() > SAMPLE_SIZE / 2:
            continue  # without parsing the whole column
        values = column.parse_with_format(column_type, None)
        if np.isnan(values).all():
            continue
        words = count_categories(column.unique_values, column.counts * np.isnan(values))
        words.pop("", None)
        is_finite, is_number = np.isfinite(values), column_type == "number"
        unique, row_count = np.unique(values[is_finite]), int(column.counts[is_finite].sum())
        has_few_words = len(words) <= MAX_WORD_COUNT or words.total() <= 0.005 * row_count
        may_be_flag = is_number and not are_years(unique)
        if not has_few_words or len(unique) <= max(1 + may_be_flag, len(words)):
            continue
        if not is_number:
            return column_type
        if len(unique) <= 50 and _has_colliding_codes(column, is_finite):
            break
        if (unique % 1).any():
            return column_type
        if _are_serial_numbers(sample, unique, row_count):
            return "id"
        if not CODE_NAME.search(column.name):
            return column_type
        break
    counts = count_categories(column.unique_values, column.counts)
    if len(counts) < 2:
        return "empty" if "" in counts else "constant"
    if is_multi_valued(column.unique_values):
        return "set"
    is_mostly_present = counts.pop("", 0) < len(column.value_indices) / 2
    is_unique = is_mostly_present and is_identifier(column.name, len(counts), counts.total())
    return _classify_unique_column(sample) if is_unique else "category"


def infer_multi_valued_type(column: Column) -> str:
    """Return "set" or "words" for a column that the user declared multi-valued."""
    return "set" if "|" in column.text or is_multi_valued(column.unique_values) else "words"


def is_id_name(name: str) -> bool:
    """Return whether `name` is that of an ID, such as `customer_id`, but not `zip code`."""
    return CODE_NAME.search(name) is not None and not name.lower().endswith("code")


def is_identifier(name: str, unique_count: int, row_count: int) -> bool:
    """Return whether a categorical column has so many unique values that it is an ID."""
    return unique_count > row_count * (0.5 if CODE_NAME.search(name) else 0.9)


def _classify_unique_column(sample: Column) -> str:
    texts = [format_value(value)[:200] for value in sample.unique_values]
    for column_type, pattern in UNPARSED_PATTERNS.items():
        match_count = sum(re.search(pattern, text) is not None for text in texts)
        if match_count > len(texts) / 2 and not CODE_NAME.search(sample.name):
            return column_type
    return "id"


def _has_colliding_codes(column: Column, is_number: np.ndarray) -> bool:
    """Return whether two frequent categories are equal numbers, as 1.1 and 1.10, or $5 and €5."""
    counts = count_categories(column.unique_values, column.counts * is_number)
    frequent = [name for name, count in counts.items() if count >= RARE_COUNT_THRESHOLD]
    return len(set(map(get_canonical_key, frequent))) < len(frequent)


def are_years(numbers: np.ndarray) -> bool:
    """Return whether unique `numbers` are several calendar years, and at most one other value."""
    return bool(np.isin(numbers, range(1900, 2101)).sum() >= max(len(numbers) - 1, 2))


def is_written_as_id(column: Column) -> bool:
    """Return whether a column of integers is zero-padded or named like a key."""
    has_key_name = re.search(r"(?i)(number|phone|key|^row|^serial)$", column.name)
    return bool(has_key_name or is_id_name(column.name) or re.search(r"(?m)^0\d", column.text))


def _are_serial_numbers(sample: Column, unique: np.ndarray, row_count: int) -> bool:
    """Return whether integers are unique, and look assigned as opposed to measured."""
    if len(unique) < max(0.99 * row_count, 20):
        return False
    # Measured values would collide in so narrow a range, and would not all be this long.
    is_unlikely = (span := np.ptp(unique)) < row_count**2 / 20 or unique[0] > min(5 * span, 1e8)
    is_assigned = span < 2 * row_count or (is_unlikely and len(unique) == row_count)
    return is_assigned or is_written_as_id(sample)
