"""Row keys, and the statistics that test whether a key identifies an entity such as a customer.

A key is an integer array from 0, shape [row_count]. `classes` is the key of the labels.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse, special
from scipy.sparse.csgraph import connected_components

from fmchurn.data.categories import assign_categories
from fmchurn.data.column import Column

MAX_P_VALUE = 1e-5  # of a significant count. It is small because every column is tested
MIN_Z_SCORE = 4  # of a significant covariance
HALF_WEIGHT_ROW_COUNT = 50  # at which a value has half the weight of a very frequent one
MIN_KEY_CARDINALITY = 20  # a key with fewer distinct values is a category
MAX_MIXED_LABEL_RATIO = 0.15  # within a key's values that keep one label, relative to chance


class ObservedExpected(NamedTuple):
    """An observed count, and its expectation if the rows were independent."""

    observed: float
    expected: float

    def is_below(self, ratio: float, is_hinted: bool = False) -> bool:
        """Return whether observed <= `ratio` * expected: significantly, unless `is_hinted`."""
        is_significant = special.pdtr(self.observed, self.expected) < MAX_P_VALUE
        return self.observed <= ratio * self.expected and (is_hinted or is_significant)


def factorize_values(values: np.ndarray) -> np.ndarray:
    """Return a key that is equal where `values` are, in their sorted order."""
    if values.dtype.kind == "i" and values.size and 0 <= values.min() <= values.max() < values.size:
        return (np.bincount(values) > 0).cumsum()[values] - 1  # much faster than sorting
    return np.unique(values, return_inverse=True)[1]


def factorize_column(column: Column, column_type: str) -> np.ndarray:
    """Return a key with -1 for missing values. Numbers and dates keep their order."""
    if column_type in ("number", "date"):
        values = column.parse_with_format(column_type, column.locale_format)
        if not (np.abs(values) > 2**53).any():  # longer IDs collide in float64
            return np.where(np.isnan(values), -1, factorize_values(values))[column.value_indices]
    ids, names = {"": -1}, assign_categories(column.unique_values)
    return np.array([ids.setdefault(name, len(ids) - 1) for name in names])[column.value_indices]


def mask_placeholders(key: np.ndarray) -> np.ndarray:
    """Return `key` with -1 for each value that is too frequent for an ID, such as `guest`."""
    return np.where(np.bincount(key + 1)[key + 1] > len(key) / MIN_KEY_CARDINALITY, -1, key)


def to_group_ids(key: np.ndarray) -> np.ndarray:
    """Return a key in which each row whose `key` is -1 (missing) has a value of its own."""
    return factorize_values(np.where(key < 0, -1 - np.arange(len(key)), key))


def combine_keys(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return a key that is equal where both keys are."""
    return factorize_values(first.astype(np.int64) * (int(second.max()) + 1) + second)


def merge_connected_keys(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return a key that is equal where either key is, transitively."""
    size = first.max() + second.max() + 2
    edges = (np.ones(len(first), bool), (first, second + first.max() + 1))
    return factorize_values(connected_components(sparse.csr_array(edges, (size, size)))[1][first])


def find_first_rows(key: np.ndarray) -> np.ndarray:
    """Return the index of the first row of each value."""
    return np.unique(key, return_index=True)[1]


def is_sorted(values: np.ndarray) -> bool:
    """Return whether `values` rise or fall throughout, except within each hundredth of them."""
    lag = len(values) // 100 + 1
    steps = np.sign(values[lag:] - values[:-lag])
    return bool(abs(steps.sum()) > 0.9 * np.abs(steps).sum())


def count_pairs(key: np.ndarray) -> float:
    """Return the number of row pairs that have equal values."""
    sizes = np.bincount(key).astype(float)
    return sizes @ (sizes - 1) / 2


def average_by_key(key: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the mean of `y` [row_count, n] for each value, shape [value_count, n]."""
    return np.column_stack([np.bincount(key, values) / np.bincount(key) for values in y.T])


def estimate_covariance(key: np.ndarray, y: np.ndarray, lag: int) -> tuple[float, float]:
    """Return the covariance of `y` [row_count, n] between two rows whose keys differ by `lag` (0
    or 1), summed over its columns, and its standard error."""
    counts, means = np.bincount(key), average_by_key(key, y)
    weights = counts / (counts + HALF_WEIGHT_ROW_COUNT)
    center = np.average(means, axis=0, weights=weights)
    means, squares = means - center, average_by_key(key, (y - center) ** 2)
    first, second = slice(lag, None), slice(len(counts) - lag)
    pair_counts = np.maximum(counts[first] * counts[second] if lag else counts * (counts - 1), 1)
    terms = (means[first] * means[second]).sum(axis=1) * counts[first] * counts[second]
    terms -= 0 if lag else squares.sum(axis=1) * counts  # a row is not paired with itself
    weights = weights[first] * weights[second] * (lag or counts > 1)
    weights, variance = weights / (weights.sum() or 1), (2 - lag) * squares.mean(axis=0) ** 2
    return weights @ (terms / pair_counts), (variance.sum() * weights**2 @ (1 / pair_counts)) ** 0.5


def has_trend(ranks: np.ndarray, y: np.ndarray) -> bool:
    """Return whether `y` [row_count, n] differs between the octiles of an ordered key."""
    covariance, error = estimate_covariance(factorize_values(ranks * 8 // (ranks.max() + 1)), y, 0)
    return covariance > MIN_Z_SCORE * error


def count_mixed_labels(
    key: np.ndarray, classes: np.ndarray, is_ordered: bool = False
) -> ObservedExpected:
    """Count the rows whose label differs from those of the other rows with the same value.

    If the key `is_ordered`, the expectation comes from adjacent values. If their labels agree
    too, the key is a quantity that determines the label, and the expectation is 0.
    """
    counts = sparse.csr_array((np.ones(len(key)), (key, classes)))  # [value_count, class_count]
    sizes = counts.sum(axis=1)
    fractions = counts.multiply(1 / sizes[:, None]).tocsr()
    impurity = 1 - float(((np.bincount(classes) / len(key)) ** 2).sum())  # Gini's
    if is_ordered:
        adjacent_impurity = 1 - fractions[1:].multiply(fractions[:-1]).sum(axis=1).mean()
        impurity = min(adjacent_impurity, impurity) if adjacent_impurity > impurity / 2 else 0
    total = sizes @ (1 - fractions.power(2).sum(axis=1))  # one differing row adds about 2
    return ObservedExpected(total / 2, (len(key) - len(sizes)) * impurity / 2)


def count_repeated_events(key: np.ndarray, is_event: np.ndarray) -> ObservedExpected:
    """Count the pairs of event rows that have equal values."""
    rate = np.average(is_event, weights=np.bincount(key)[key] - 1 + 1e-9)  # among those pairs
    return ObservedExpected(count_pairs(key[is_event]), count_pairs(key) * rate**2)


def count_label_reversals(
    key: np.ndarray, times: np.ndarray, is_event: np.ndarray
) -> ObservedExpected:
    """Count the label changes, between a value's consecutive times, in the rarer direction."""
    order = np.lexsort([times, key])
    changes = np.diff(is_event[order].astype(int))[np.diff(key[order]) == 0]
    counts = (changes > 0).sum(), (changes < 0).sum()
    return ObservedExpected(min(counts), sum(counts) / 2)


def are_unique(key: np.ndarray, periods: np.ndarray) -> bool:
    """Return whether a value has one row in a period, significantly more often than by chance."""
    if (key.max() + 1) * (periods.max() + 1) < 0.98 * len(key):
        return False
    expected = count_pairs(key) * 2 * count_pairs(periods) / len(key) ** 2
    return ObservedExpected(count_pairs(combine_keys(key, periods)), expected).is_below(0.1)
