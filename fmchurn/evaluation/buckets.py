"""Named groups of a field's features, such as a number's ranges, and the units of their names."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from fmchurn.preprocessing.encoder import Field
from fmchurn.preprocessing.vocabulary import round_midpoint

MISSING_BUCKET_NAME = "(missing)"
UNITS_PER_DAY = {"days": 1, "hours": 24, "minutes": 1440, "seconds": 86400}


class Bucket(NamedTuple):
    """A named group of one field's features."""

    name: str
    feature_indices: Sequence[int]


def build_buckets(
    field: Field, feature_means: np.ndarray, is_common: np.ndarray, range_count: int
) -> list[Bucket]:
    """Return the field's buckets: ranges of about equal frequency, one per common category, and
    those of rare, missing and, last, OOV values. Both arrays have shape [feature_count]."""
    categories = field.get_categories()
    buckets = build_range_buckets(field, feature_means, range_count) if field.knots else []
    buckets += [Bucket(name, [index]) for name, index in categories.items() if is_common[index]]
    if rare_indices := [index for index in categories.values() if not is_common[index]]:
        buckets.append(Bucket("(less common values)", rare_indices))
    if has_missing := "" in field.vocabulary:
        buckets.append(Bucket(MISSING_BUCKET_NAME, [field.vocabulary[""]]))
    oov_name = "(rare or unseen)" if has_missing else "(blank, rare or unseen)"
    return [*buckets, Bucket(oov_name, [field.oov_index])]


def build_bucket_matrix(buckets: Sequence[Bucket], feature_count: int) -> sparse.csr_array:
    """Return the indicator matrix of bucket membership, shape [feature_count, len(buckets)]."""
    rows = np.concatenate([bucket.feature_indices for bucket in buckets])
    columns = np.repeat(np.arange(len(buckets)), [len(b.feature_indices) for b in buckets])
    return sparse.csr_array((np.ones(len(rows)), (rows, columns)), (feature_count, len(buckets)))


def get_bin_centers(field: Field) -> np.ndarray:
    """Return each bin's center, or each knot, in `get_unit(field)`; shape [len(field.knots)]."""
    centers = np.array(field.knots)
    if field.is_binned:
        is_count = field.is_integer and field.column_type == "number"
        centers[:-1] += (np.diff(centers) - is_count) / 2
    return centers * UNITS_PER_DAY.get(get_unit(field), 1)


def get_unit(field: Field) -> str:
    """Return the display unit of an age or a duration, and "" for any other field."""
    if field.is_age:
        return "days ago"
    if field.column_type != "duration":
        return ""
    days = np.median(np.abs(field.knots))
    return next((unit for unit, factor in UNITS_PER_DAY.items() if days * factor >= 2), "seconds")


def format_quantity(field: Field, quantity: float) -> str:
    """Return the text of a value in `get_unit(field)`. A year gets no thousands separator."""
    if field.column_type == "date" and not field.is_age:
        return str(np.datetime64(round(quantity * 1440), "m")).removesuffix("T00:00")
    if get_unit(field):
        quantity = round(quantity, 1)
    return f"{quantity:,.12g}" if abs(quantity) >= 10_000 else f"{quantity:.12g}"


def build_range_buckets(field: Field, feature_means: np.ndarray, count: int) -> list[Bucket]:
    """Return up to `count` ranges of the field's bins, of about equal frequency."""
    knots, frequencies = field.knots, feature_means[field.knot_indices]
    midpoints = (frequencies.cumsum() - frequencies / 2) / (frequencies.sum() or 1)
    starts = np.flatnonzero(np.diff(np.minimum(midpoints * count, count - 1).astype(int))) + 1
    edges = [
        knots[i] if field.is_binned else round_midpoint(knots[i - 1], knots[i], field.is_integer)
        for i in starts
    ]
    ranges = zip(np.split(field.knot_indices, starts), [None, *edges], [*edges, None], strict=True)
    return [Bucket(_format_range(field, *bounds), indices.tolist()) for indices, *bounds in ranges]


def _format_range(field: Field, low: float | None, high: float | None) -> str:
    """Return the name of the interval [low, high), where None is unbounded."""
    unit = get_unit(field)
    is_date, is_count = field.column_type == "date" and not unit, field.is_integer and not unit

    def format_bound(bound: float) -> str:
        return format_quantity(field, bound * UNITS_PER_DAY.get(unit, 1))

    if low is None and high is not None:
        name = f"{'before' if is_date else 'under'} {format_bound(high)}"
        name = f"{format_bound(high - 1)} or less" if is_count and not is_date else name
    elif low is None:
        return "any"
    elif high is None:
        name = f"{format_bound(low)} or {'later' if is_date else 'more'}"
    elif is_count and high - low == 1:
        name = format_bound(low)
    else:
        name = f"{format_bound(low)} to {format_bound(high - is_count)}"
    return f"{name} {unit}".strip()
