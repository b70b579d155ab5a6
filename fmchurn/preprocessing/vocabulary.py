"""Fitting of an encoder's fields, with their vocabularies and bins, without the labels."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fmchurn.data import categories
from fmchurn.data.calendar import CYCLES
from fmchurn.data.categories import MULTI_VALUED_TYPES
from fmchurn.data.column import CONTINUOUS_TYPES, Column
from fmchurn.preprocessing.column_types import RARE_COUNT_THRESHOLD
from fmchurn.preprocessing.encoder import Field

MAX_VOCABULARY_SIZE = 1_000_000  # categories of all fields together
EQUAL_WIDTH_FRACTION = 0.15  # the weight of equal-width against equal-frequency binning


class EncoderConfig(NamedTuple):
    """The resolution of the fields."""

    bin_count: int  # approximate, for each continuous field
    is_binned: bool  # otherwise values are interpolated between knots
    pools_rare: bool  # rare categories map to the out-of-vocabulary feature


# For validating the rows before training, which needs only to know the frequent categories.
PROVISIONAL_CONFIG = EncoderConfig(bin_count=1, is_binned=True, pools_rare=True)


class FittedFields(NamedTuple):
    fields: list[Field]
    rare_features: np.ndarray  # sorted indices of the rare categories that have their own feature


def fit_fields(
    columns: Sequence[Column],
    column_types: Sequence[str],
    rows: np.ndarray,
    weights: np.ndarray,
    config: EncoderConfig,
    group_ids: np.ndarray | None = None,  # a category is also rare if few groups have it
    reference_times: Mapping[str, np.ndarray] | None = None,  # of each date that becomes an age
) -> FittedFields:
    """Return a field for each column, fitted on `rows`. Every array has shape [len(rows)]."""
    # Weights above 1 count as duplicate rows. Smaller ones are only relative, so rescale them.
    weights = weights / min(weights.mean(), 1)
    typed_columns = list(zip(columns, column_types, strict=True))
    statistics = [
        _count_column_categories(*pair, rows, weights, group_ids) for pair in typed_columns
    ]
    all_counts = sorted((n for counts, _ in statistics for n in counts.values()), reverse=True)
    cutoff = all_counts[MAX_VOCABULARY_SIZE] if len(all_counts) > MAX_VOCABULARY_SIZE else 0

    fields, rare_features, oov_index = [], [], 0
    for (column, column_type), (counts, frequent) in zip(typed_columns, statistics, strict=True):
        times = (reference_times or {}).get(column.name)
        knots, is_integer, max_value = [], False, None
        if column_type in CONTINUOUS_TYPES:
            values = column.parse(column_type)
            knots = _fit_column_knots(values, column.value_indices[rows], weights, config, times)
            is_integer = bool((values == np.floor(values))[np.isfinite(values)].all())
            if column_type == "number":
                max_value = float(values[np.abs(values) < 1e300].max(initial=knots[0]))
        # In a continuous column, a rare word is a typo.
        candidates = frequent if config.pools_rare or knots else counts.keys()
        names = {name for name in candidates if counts[name] > cutoff or not name}
        start = oov_index + 1 + len(knots)
        vocabulary = {name: index for index, name in enumerate(sorted(names), start)}
        oov_count = sum(counts[name] for name in sorted(counts.keys() - names))
        total_count = counts.total() if column_type in MULTI_VALUED_TYPES else weights.sum()
        is_displayed = not knots and config is not PROVISIONAL_CONFIG
        field = Field(
            column.name,
            oov_index,
            vocabulary,
            column_type,
            knots,
            oov_fraction=oov_count / total_count,
            locale_format=column.locale_format,
            is_age=times is not None,
            is_binned=bool(knots) and config.is_binned,
            is_integer=is_integer,
            display_names=_get_display_names(column, column_type, names) if is_displayed else {},
            first_year=column.first_year,
            max_value=max_value,
        )
        fields.append(field)
        rare_features += [vocabulary[name] for name in names - frequent]
        oov_index = start + len(names)
    return FittedFields(fields, np.sort(np.array(rare_features, int)))


def append_cycle_field(fields: list[Field], column_name: str, cycle: str) -> list[Field]:
    """Return `fields`, followed by one with a bin for each position of a column's `cycle`."""
    oov_index = max(fields[-1].feature_indices) + 1 if fields else 0
    knots = list(map(float, CYCLES[cycle]))
    field = Field(column_name, oov_index, {}, "number", knots, is_binned=True, is_integer=True)
    return [*fields, replace(field, cycle=cycle)]


def _count_column_categories(
    column: Column,
    column_type: str,
    rows: np.ndarray,
    weights: np.ndarray,
    group_ids: np.ndarray | None,
) -> tuple[Counter[str], set[str]]:
    """Return the weighted row count of each category, and the categories that are not rare."""
    value_indices, unique_count = column.value_indices[rows], len(column.unique_values)
    value_counts = np.bincount(value_indices, weights, unique_count)
    if column_type in CONTINUOUS_TYPES:  # only its unparsed values are categories
        value_counts[~np.isnan(column.parse(column_type))] = 0
    counts = _sum_by_category(column, column_type, value_counts)
    frequent = _select_frequent(counts, weights.sum())
    if group_ids is not None and counts:
        once_per_group = np.unique(group_ids * unique_count + value_indices) % unique_count
        groups_per_value = np.bincount(once_per_group, minlength=unique_count) * (value_counts > 0)
        group_counts = _sum_by_category(column, column_type, groups_per_value)
        frequent &= _select_frequent(group_counts, group_ids.max() + 1)
    return counts, frequent


def _sum_by_category(column: Column, column_type: str, counts: np.ndarray) -> Counter[str]:
    """Return the nonzero sums of `counts`, shape [unique_count], by category."""
    if column_type not in MULTI_VALUED_TYPES:
        decimal = column.locale_format if column_type in ("category", "number") else None
        values, is_category = column.unique_values, column_type == "category"
        return categories.count_categories(values, counts.tolist(), decimal, is_category)
    tokenized = column.tokenize(column_type)
    token_names = categories.assign_categories(tokenized.tokens, splits_missing=True)
    names, name_indices = np.unique(np.array(token_names, object), return_inverse=True)
    totals = counts @ tokenized.to_matrix(name_indices, len(names))
    return +Counter(dict(zip(names.tolist(), totals.tolist(), strict=True)))


def _select_frequent(counts: Counter[str], total_count: float) -> set[str]:
    """Return the categories that are not rare. The missing value never is."""
    min_count = min(RARE_COUNT_THRESHOLD, total_count / 20)
    return {name for name, count in counts.items() if count >= min_count or not name}


def _get_display_names(column: Column, column_type: str, names: set[str]) -> dict[str, str]:
    """Return the most frequent original text of each of `names`, where the two differ."""
    values: Sequence = column.unique_values
    counts, decimal = column.counts, column.locale_format
    if column_type in MULTI_VALUED_TYPES:
        values, token_indices, value_indices = column.tokenize(column_type)
        counts, decimal = np.bincount(token_indices, counts[value_indices], len(values)), None
    texts = categories.get_display_names(values, counts, decimal, splits_missing=True)
    return {name: texts[name] for name in sorted(names) if name and texts.get(name, name) != name}


def _fit_column_knots(
    values: np.ndarray,
    value_indices: np.ndarray,
    weights: np.ndarray,
    config: EncoderConfig,
    reference_times: np.ndarray | None,
) -> list[float]:
    if config.bin_count == 1:
        return [0.0]
    if reference_times is None:
        weights = np.bincount(value_indices, weights, len(values))
    else:
        values = reference_times - values[value_indices]
    return fit_knots(values, weights, config.bin_count, config.is_binned)


def fit_knots(
    values: np.ndarray, counts: np.ndarray, bin_count: int, is_binned: bool
) -> list[float]:
    """Return the minimum, about `bin_count` split points and, unless `is_binned`, the maximum."""
    is_valid = (counts > 0) & (np.abs(values) < 1e300)  # larger values are sentinels for infinity
    if not is_valid.any():
        return [0.0]
    values, inverse = np.unique(values[is_valid], return_inverse=True)
    starts = _find_bin_starts(values, np.bincount(inverse, counts[is_valid]), bin_count)
    if not is_binned:
        return values[np.unique([0, *starts, len(values) - 1])].tolist()
    is_integer = not (values % 1).any()
    edges = (round_midpoint(values[i - 1].item(), values[i].item(), is_integer) for i in starts)
    return [values[0].item(), *edges]


def _find_bin_starts(values: np.ndarray, counts: np.ndarray, bin_count: int) -> np.ndarray:
    """Return the indices of the sorted unique `values` that start a bin, except index 0."""
    if len(values) <= bin_count:
        return np.arange(1, len(values))
    # Both terms are clipped, so that a frequent value such as 0, or a wide gap, takes only one bin.
    frequencies = counts / counts.sum()
    masses = np.minimum(frequencies[:-1], 1 / bin_count)
    gaps = np.minimum(np.diff(values) / np.ptp(values), 1 / bin_count)
    steps = (1 - EQUAL_WIDTH_FRACTION) * masses / masses.sum()
    steps += EQUAL_WIDTH_FRACTION * gaps / gaps.sum()
    quantiles = steps.cumsum().searchsorted(np.arange(1, bin_count) / bin_count - 1e-9) + 1
    frequent = np.flatnonzero(frequencies > 2 / bin_count)
    starts = np.unique([*quantiles, *frequent, *frequent + 1])
    return starts[(starts > 0) & (starts < len(values))]


def round_midpoint(low: float, high: float, is_integer: bool) -> float:
    """Return a number with few digits near the middle of (`low`, `high`], optionally an integer."""
    midpoint = low + (high - low) / 2
    rounded = round(midpoint, -math.floor(math.log10((high - low) / 2 or high - low)))
    rounded = float(math.ceil(rounded)) if is_integer else rounded
    return rounded if low < rounded <= high else high
