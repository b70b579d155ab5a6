"""Rows that are copies of others, in all columns or in some."""

from collections.abc import Sequence
from itertools import combinations, compress

import numpy as np
from scipy import sparse

from fmchurn.data.column import Column
from fmchurn.model_selection import keys
from fmchurn.preprocessing.schema import Groups

SAMPLE_SIZE = 100_000  # rows that are searched for copies of some of their columns
MAX_SUSPECTED_RATIO = 0.45  # of the mixed labels among equal rows, relative to chance


def group_copies(key: np.ndarray, classes: np.ndarray, cardinalities: Sequence) -> Groups | None:
    """Return the groups of equal rows, unless chance explains them: their labels vary, or the
    columns, with their `cardinalities`, allow few other rows."""
    if np.prod(cardinalities, dtype=float) < 2 * (key.max() + 1):
        return None
    key = keys.to_group_ids(keys.mask_placeholders(key))
    mixed_labels, count = keys.count_mixed_labels(key, classes), len(key) - key.max() - 1
    is_certain = mixed_labels.is_below(keys.MAX_MIXED_LABEL_RATIO)
    reason = f"{count:,} rows {'are' if is_certain else 'may be'} copies of others"
    groups = Groups(key, "each row's copies", reason, is_certain=is_certain)
    return groups if mixed_labels.is_below(MAX_SUSPECTED_RATIO) else None


def find_copied_columns(columns: Sequence[Column], rows: np.ndarray) -> list[Column]:
    """Return three or more columns whose values recur together in `rows`, as one entity's do.

    Rows that share a rare combination of values agree in further columns only if they are copies.
    """
    rates = np.array([((c.counts / c.counts.sum()) ** 2).sum() for c in columns])  # of a match
    ranked = sorted((c for c in columns if c.counts.max() > 1), key=lambda c: -len(c.counts))[:4]
    best, best_count = [], keys.MIN_KEY_CARDINALITY
    for seeds in [*combinations(ranked, 2), *combinations(ranked, 3)]:
        # Sampling by value keeps a row's copies together.
        is_sampled = np.arange(len(seeds[0].counts)) % (len(rows) // SAMPLE_SIZE + 1) == 0
        sample = rows[is_sampled[seeds[0].value_indices[rows]]]
        frequencies = [c.counts[c.value_indices[sample]] / len(rows) for c in seeds]
        rare = sample[np.prod(frequencies, axis=0) < 1 / len(rows)]
        firsts = rare[keys.find_first_rows(key := hash_columns(seeds, rare))][key]
        if len(pairs := np.stack([firsts, rare])[:, firsts != rare].T) > best_count:
            matches = np.array([np.equal(*c.value_indices[pairs.T]) for c in columns])
            is_copied = matches.mean(axis=1) > (1 + rates) / 2
            if is_copied.sum() > len(seeds) and matches[is_copied].all(0).sum() > best_count:
                best, best_count = [*compress(columns, is_copied)], matches[is_copied].all(0).sum()
    return best


def hash_columns(columns: Sequence[Column], rows: np.ndarray) -> np.ndarray:
    """Return a key for `rows` that is equal where all `columns` are."""
    rng, hashes = np.random.default_rng(0), np.zeros(len(rows), np.int64)
    for column in columns:
        hashes += rng.integers(2**62, size=len(column.counts))[column.value_indices[rows]]
    return keys.factorize_values(hashes)


def hash_rows(x: sparse.csr_array) -> np.ndarray:
    """Return a hash, shape [row_count]. It uses integers, so no column's scale masks another."""
    bits = x.data.astype(np.float64).view(np.int64)
    multipliers = 2 * np.random.default_rng(0).integers(2**62, size=x.shape[1]) + 1
    totals = np.append(0, ((bits ^ bits >> 32) * multipliers[x.indices]).cumsum())
    return np.diff(totals[x.indptr])
