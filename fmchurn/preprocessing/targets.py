"""Inference of the label mapping, and reading of the target and weight columns."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np

from fmchurn.data import categories
from fmchurn.data.column import Column
from fmchurn.data.labels import (
    BOOLEAN_WORD_PAIRS,
    MAX_CLASS_COUNT,
    LabelConfig,
    LabelMapping,
    Labels,
    MulticlassLabels,
)
from fmchurn.data.values import get_canonical_key, normalize_text, normalize_value, parse_number
from fmchurn.exceptions import DataError, InputError, LabelError, ParameterError, format_names

MAX_TEXT_CLASSES, MAX_NUMERIC_CLASSES = 100, 20  # that are inferred without `num_classes`
MIN_CLASS_ROWS, MIN_CLASS_FRACTION = 10, 0.001  # for a third label to be a class, not a typo
MIN_CLASS_FRACTION_BESIDE_BOOLEANS = 0.01  # beside yes and no, a typo is more likely
PUNCTUATION = ".,;:!?*' "
FALSE_WORDS, TRUE_WORDS = map(set, zip(*BOOLEAN_WORD_PAIRS, strict=True))


def fit_label_mapping(counts: Mapping[str, int], config: LabelConfig) -> LabelMapping:
    """Return the mapping for training data that has `counts` rows of each label."""
    positive_label, num_classes = config
    if num_classes and num_classes > 2:
        return _validate_classes(counts, num_classes)
    if positive_label or not _is_multiclass(counts):
        return fit_binary_labels(counts, positive_label)
    if num_classes:
        message = f"the labels are {format_names(list(counts))}; pass `num_classes={len(counts)}`, "
        message += "name the positive ones with `positive_label`, or set `loss_fuc=Squared_error`"
        raise ParameterError("num_classes", num_classes, f"{message} for regression")
    for rare, common in product(counts, counts):
        if counts[rare] < counts[common] / 5 and _is_misspelling(rare, common):
            hint = f"pass `num_classes={len(counts)}` if it is a separate class"
            raise _make_misspelling_error(rare, common, hint)
    return MulticlassLabels(_sort_labels(counts))


def fit_binary_labels(counts: Mapping[str, int], positive_label: Sequence[str]) -> Labels:
    """Return two classes, or raise `LabelError` if a label looks like one of the other class."""
    _require_two_labels(counts)
    lookup = categories.CategoryLookup(counts)
    labels = Labels.from_counts(counts, [lookup.find(name) or name for name in positive_label])
    for pair in product(labels.positive, labels.negative or []) if len(counts) > 2 else []:
        rare, common = sorted(pair, key=counts.__getitem__)
        is_substitution = counts[rare] < MIN_CLASS_ROWS and _is_one_letter_apart(rare, common)
        is_typo = is_substitution or _is_misspelling(rare, common)
        is_same = rare.strip(PUNCTUATION) == common.strip(PUNCTUATION)
        is_rare = counts[rare] < counts[common] / 5
        if (is_rare and is_typo) or is_same or _are_synonyms(rare, common):
            raise _make_misspelling_error(rare, common, "name both in `positive_label`")
    return labels


def _is_multiclass(counts: Mapping[str, int]) -> bool:
    """Return whether at least three labels are too frequent to be typos."""
    numbers, boolean_words = [parse_number(name) for name in counts], FALSE_WORDS | TRUE_WORDS
    if not any(map(math.isnan, numbers)):
        if len(counts) > MAX_NUMERIC_CLASSES or any(number % 1 for number in numbers):
            return False
    elif len(counts) > MAX_TEXT_CLASSES or set(counts) <= boolean_words:
        return False
    row_count = sum(counts.values())
    is_boolean = set(sorted(counts, key=counts.__getitem__)[-2:]) <= boolean_words | {"-1"}
    min_fraction = MIN_CLASS_FRACTION_BESIDE_BOOLEANS if is_boolean else MIN_CLASS_FRACTION
    min_count = max(min_fraction * row_count, min(MIN_CLASS_ROWS, row_count / 20), 2)
    return sum(count >= min_count for count in counts.values()) > 2


def _validate_classes(counts: Mapping[str, int], num_classes: int) -> MulticlassLabels:
    """Return `num_classes` classes. If the labels are class indices, some may have no rows."""
    _require_two_labels(counts)
    if max(num_classes, len(counts)) >= MAX_CLASS_COUNT:
        message = f"a model can have at most {MAX_CLASS_COUNT - 1} classes"
        raise ParameterError("num_classes", num_classes, message)
    indices = [str(index) for index in range(num_classes)]
    names = indices if set(counts) <= set(indices) else _sort_labels(counts)
    if len(names) != num_classes:
        message = f"`num_classes` is {num_classes}, but there are {len(names)} labels"
        raise ParameterError("num_classes", num_classes, f"{message}: {format_names(names)}")
    return MulticlassLabels(names)


def _require_two_labels(counts: Mapping[str, int]) -> None:
    if len(counts) == 1:
        raise DataError(f"every label is {format_names([*counts])}; training needs two classes")


def _sort_labels(counts: Mapping[str, int]) -> list[str]:
    """Sort by value and not by count, so that a refit on new data keeps the class order."""
    has_text = any(math.isnan(parse_number(name)) for name in counts)
    return sorted(counts, key=None if has_text else parse_number)


def _are_synonyms(name: str, word: str) -> bool:
    is_word = word.isalpha() and len(word) > 1
    return is_word and ({name, word} <= FALSE_WORDS or {name, word} <= TRUE_WORDS)


def _is_one_letter_apart(name: str, word: str) -> bool:
    is_comparable = name.isalpha() and len(name) == len(word) > 3
    return is_comparable and sum(map(str.__ne__, name, word, strict=True)) == 1


def _is_misspelling(name: str, word: str) -> bool:
    """Return whether they are synonyms, or differ only in letter order or by one extra letter."""
    if _are_synonyms(name, word):
        return True
    actual, expected = (Counter(filter(str.isalpha, text)) for text in (name, word))
    has_same_digits = [*filter(str.isdigit, name)] == [*filter(str.isdigit, word)]
    distance = (actual - expected).total() + (expected - actual).total()
    return has_same_digits and distance <= 1 and (expected.total() > 2 or word == "no")


def _make_misspelling_error(name: str, word: str, hint: str) -> LabelError:
    message = f"the label {name!r} looks like another spelling of {word!r}; correct it, or {hint}"
    return LabelError(name, message)


def fit_column_labels(column: Column, config: LabelConfig, source: object) -> LabelMapping:
    """Return the mapping for a label column. `source` names its table in error messages."""
    require_labels(column)
    names = np.array(categories.assign_categories(column.unique_values))
    counts = categories.count_categories(column.unique_values, column.counts)
    try:
        labels = fit_label_mapping(counts, config)
    except LabelError as error:
        raise column.make_error(names == error.label, str(error)) from None
    except InputError as error:
        raise error.add_context(f"{source}, column {column.name!r}") from None
    # The label of a totals row or of a repeated header would become a negative or its own class.
    last = names[column.value_indices[-1]]
    positive = labels.positive if isinstance(labels, Labels) else []
    suspects = [last] if counts[last] == 1 and counts.total() > 10 * len(counts) else []
    if len(counts) > (config.num_classes or 2):
        for name in [*suspects, normalize_text(column.name)]:
            if 0 < counts[name] < counts.total() / 20 and name not in positive:
                message = "looks like a totals row or a repeated header; remove the row"
                raise column.make_error(names == name, "the label {} " + message)
    if isinstance(labels, Labels):
        return labels
    display_names = categories.get_display_names(column.unique_values, column.counts)
    return MulticlassLabels([display_names.get(name, name) for name in labels.classes])


def encode_label_values(column: Column, labels: LabelMapping, strict: bool = True) -> np.ndarray:
    """Return class indices, shape [unique_count]. Other labels raise if `strict`, else are NaN."""
    if strict:
        require_labels(column)
    lookup = categories.CategoryLookup(labels.classes)
    # An estimator's class may be named `NA`, which no other missing word may match.
    names = [
        lookup.find(v) or get_canonical_key(v) if normalize_value(v) or v in labels.classes else ""
        for v in column.unique_values
    ]
    try:
        return labels.encode_labels(names, strict)
    except LabelError as error:
        raise column.make_error([name == error.label for name in names], str(error)) from None


def require_labels(column: Column) -> None:
    """Raise `RowError` for the first missing label."""
    is_blank = np.isnan(column.parse_with_format("number", None))  # numbers need no other check
    indices = np.flatnonzero(is_blank)
    is_blank[indices] = [not normalize_value(column.unique_values[index]) for index in indices]
    if is_blank.any():
        raise column.make_error(is_blank, "the label is blank; fill it in or remove the row")


def read_targets(column: Column, labels: LabelMapping | None) -> np.ndarray:
    """Return class indices, or numbers without `labels`, shape [row_count], or raise `RowError`."""
    if labels:
        return encode_label_values(column, labels)[column.value_indices]
    return _read_numbers(column, -1e38, "a number")


def read_weights(column: Column, strict: bool = True) -> np.ndarray:
    """Return sample weights, shape [row_count]. An invalid one raises `RowError`, or is NaN."""
    return _read_numbers(column, 0, "a weight of 0 or more", strict)


def _read_numbers(column: Column, minimum: float, expected: str, strict: bool = True) -> np.ndarray:
    values = column.parse("number")
    is_invalid = ~((values >= minimum) & (values < 1e38))  # the range of float32
    if strict and is_invalid.any():
        raise column.make_error(is_invalid, f"{{}} is not {expected}; correct or remove the row")
    return np.where(is_invalid, np.nan, values)[column.value_indices]
