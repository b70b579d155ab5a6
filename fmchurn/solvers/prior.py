"""The MCMC solver's hierarchical prior. docs/maths.md has the derivation.

Shapes: n features, F fields, D depths of the hat basis, and K columns (w, then V, for each class).
Each feature has a coefficient in each column. Those of one field, depth and column share a scale,
which the chain learns in place of a search for penalties. A log-scale is linear in the depth, with
an intercept and a slope that are sums of the terms h, shape [2, F + 1, 2 + K]. Its axes are:
intercept or slope; each field, then all fields; all of w, all of V, then each column.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fm_graph import Tensor, tf
from fmchurn.data.categories import MULTI_VALUED_TYPES
from fmchurn.data.dataset import SparseBatch
from fmchurn.preprocessing.encoder import Encoder
from fmchurn.settings import Settings

FREQUENCY_FIELD_COUNT = 32  # the fields of a sparse matrix: one for each log2 of a column's count
# Each pair is for w and for V.
INITIAL_SLOPES = (-0.35, -0.5)  # narrower hats start with smaller scales, which smooths a curve
MAX_SCALES = (7.0, 2.0)
PENALTY_COEFFICIENTS = (0.5, 2.0)  # per unit of standard deviation that they add to the scores
FIELD_COUNT_THRESHOLD = 10  # above it, V's penalty grows with F, as more pairs can fit more noise
REGRESSION_UNIT = 0.5  # a label's standard deviation is comparable to 2 in log-odds


class HatBasis(NamedTuple):
    """The basis matrix minus the identity, in coordinate form: each array has shape [entries]."""

    bins: np.ndarray  # the feature whose weights receive part of a hat's coefficients
    peaks: np.ndarray  # the feature that holds those coefficients
    heights: np.ndarray


class Prior(NamedTuple):
    """The prior's structure, which is an input of the compiled steps. Arrays have shape [n]."""

    fields: np.ndarray
    groups: np.ndarray  # field × D + depth. A bin has its hat's depth, and other features have 0
    variance: np.ndarray  # over the rows, of the value that a coefficient multiplies
    group_variance: np.ndarray  # [F, D]: its sum over each group
    is_free: np.ndarray  # 0 for a feature without data, which stays at its field's mean
    hats: HatBasis | None
    # Features are centered, so that the pair terms do not compete with the linear terms.
    frequencies: np.ndarray | None  # of the features of single-valued fields, and 0 for others
    means: np.ndarray | None  # of the other features

    @property
    def field_count(self) -> int:
        return int(self.group_variance.shape[0])

    @property
    def depth_count(self) -> int:
        return int(self.group_variance.shape[1])

    @property
    def importance(self) -> np.ndarray:
        """The influence of each feature's factors on the scores, shape [n]."""
        if self.frequencies is None:
            return self.variance
        return np.where(self.frequencies, self.frequencies, self.variance)


def build_prior(rows: SparseBatch, encoder: Encoder | None) -> Prior:
    """Return the prior for the rows of a table, or of a matrix if `encoder` is None."""
    n, means = rows.feature_count, rows.compute_feature_means()
    squares = means if rows.values is None else rows.compute_feature_means(power=2)
    depths, is_free, is_single = np.zeros(n, np.int32), squares > 0, np.zeros(n, bool)
    entries: list[tuple[int, int, float]] = []
    for field in encoder.fields if encoder else []:
        is_single[field.feature_indices] = field.column_type not in MULTI_VALUED_TYPES
        is_free[bins := field.knot_indices] = True
        for peak, depth, support, heights in _iter_hats(len(bins), bool(field.cycle)):
            depths[bins[peak]] = depth
            entries += zip(bins[support], [bins[peak]] * len(support), heights, strict=True)

    hats, variance = None, squares - means**2
    if entries:
        bins, peaks, heights = map(np.array, zip(*entries, strict=True))
        hats = HatBasis(bins.astype(np.int32), peaks.astype(np.int32), heights.astype(np.float32))
        basis = sparse.eye_array(n) + sparse.csr_array((heights, (bins, peaks)), (n, n))
        variance = squares @ basis**2 - (means @ basis) ** 2
    fields, field_count = _assign_fields(rows, encoder)
    depth_count, variance = depths.max() + 1, np.maximum(variance, 0)
    groups = fields * depth_count + depths
    group_variance = np.bincount(groups, variance, field_count * depth_count)
    return Prior(
        fields.astype(np.int32),
        groups.astype(np.int32),
        variance.astype(np.float32),
        group_variance.reshape(field_count, depth_count).astype(np.float32),
        is_free.astype(np.float32),
        hats,
        frequencies=(means * is_single).astype(np.float32) if is_single.any() else None,
        means=None if is_single.all() else (means * ~is_single).astype(np.float32),
    )


def _iter_hats(bin_count: int, is_cyclic: bool) -> Iterator[tuple[int, int, np.ndarray, Any]]:
    """Yield two ramps over all bins, and then narrower hats by recursive bisection.

    Each is (peak bin, depth, the other bins in its support, its heights at those bins). In a cycle,
    the bin after the last is the first, and the ramps peak on opposite sides.
    """
    if bin_count < 3:
        return
    edges = [0, bin_count // 2, bin_count] if is_cyclic else [0, bin_count - 1]
    interior = np.setdiff1d(np.arange(bin_count), edges)
    heights = np.interp(interior, edges, np.arange(len(edges)) % 2)
    yield 0, 0, interior, 1 - heights
    yield edges[1], 0, interior, heights
    intervals = [(low, high, 1) for low, high in pairwise(edges)]
    for low, high, depth in intervals:
        if high - low > 1:
            peak = (low + high) // 2
            support = np.r_[low + 1 : peak, peak + 1 : high]
            yield peak, depth, support, np.interp(support, [low, peak, high], [0, 1, 0])
            intervals += [(low, peak, depth + 1), (peak, high, depth + 1)]


def _assign_fields(rows: SparseBatch, encoder: Encoder | None) -> tuple[np.ndarray, int]:
    """Return each feature's field index, shape [n], and F."""
    if encoder:
        return encoder.feature_fields, len(encoder.fields)
    if len(rows.feature_indices) > len(rows) * rows.feature_count / 2:
        return np.arange(rows.feature_count), rows.feature_count
    # A sparse column has too little data for its own scale, so similar frequencies share a field.
    counts = np.maximum(np.bincount(rows.feature_indices, minlength=rows.feature_count), 1)
    return np.minimum(np.log2(counts).astype(int), FREQUENCY_FIELD_COUNT - 1), FREQUENCY_FIELD_COUNT


def get_factor_mask(settings: Settings) -> np.ndarray:
    """Return 1 for the columns of V and 0 for those of w, shape [K]."""
    is_factor = np.arange(settings.fm_v_size) > 0
    return np.tile(is_factor, math.prod(settings.class_axis)).astype(np.float32)


def initialize_log_scales(prior: Prior, settings: Settings) -> np.ndarray:
    """Return log-scales, shape [D, K], at which the linear terms total about 1, and pairs 0.5."""
    active_count = max(prior.group_variance[:, 0].sum(dtype=float), 1)  # varying features in a row
    if prior.frequencies is not None:
        active_count = max(active_count, prior.field_count)
    unit = REGRESSION_UNIT if settings.loss_fuc == "Squared_error" else 1
    pair_count = (settings.fm_v_size - 1) * max(active_count * (active_count - 1) / 2, 1)
    scales = [unit * min(0.3, 1.5 / active_count**0.5), (0.25 * unit**2 / pair_count) ** 0.25]
    log_scales = np.log(scales) + np.outer(np.arange(prior.depth_count), INITIAL_SLOPES)
    return log_scales[:, get_factor_mask(settings).astype(int)].astype(np.float32)


def compute_scales(h: Tensor, initial: Tensor, depths: Tensor, is_v: np.ndarray) -> Tensor:
    """Return the scales, shape [F × D, K]. `h`, in prior standard deviations, adds to `initial`.

    `depths` is 0 to D − 1, and must be an input. If it is a constant in a large sum, XLA on the
    CPU reads it from a cache that an earlier fit may have filled with a shorter range.
    """
    deviations = np.zeros(h.shape.as_list(), np.float32)
    (depth_count, column_count), field_count = initial.shape.as_list(), deviations.shape[1] - 1
    deviations[0] = [1, 1, *(1.3 * is_v)]  # so that a factor can specialize in two fields
    deviations[0, -1] = [1, 1, *is_v]
    deviations[1, :, :2] = 0.3
    to_columns = np.vstack([1 - is_v, is_v, np.eye(column_count, dtype=np.float32)])
    terms = tf.reshape(h * deviations, [-1, 2 + column_count]) @ to_columns
    terms = tf.reshape(terms, [2, field_count + 1, 1, column_count])
    intercept, slope = tf.unstack(terms[:, :-1] + terms[:, -1:])
    log_scales = initial + intercept + slope * depths[:, None]
    max_scales = np.array(MAX_SCALES, np.float32)[is_v.astype(int)]
    scales = max_scales * tf.sigmoid(log_scales - np.log(max_scales))  # a saturating exp
    return tf.reshape(scales, [field_count * depth_count, column_count])


def compute_scale_penalty(scales: Tensor, prior: Prior, is_v: np.ndarray) -> Tensor:
    """Return a scalar penalty on the standard deviations of the linear and the pair terms.

    Without it, huge weights that interpolate a small dataset are as probable as moderate ones.
    """
    variances = tf.reshape(prior.group_variance, [1, -1]) @ scales**2  # [1, K]
    score_count, (w_coefficient, v_coefficient) = (1 - is_v).sum(), PENALTY_COEFFICIENTS
    linear = tf.reduce_sum(variances * (1 - is_v)) / score_count
    pairwise = tf.reduce_sum(variances**2 * is_v) / 2 / score_count
    v_coefficient *= max(prior.field_count / FIELD_COUNT_THRESHOLD, 1)
    return w_coefficient * tf.sqrt(linear + 1e-12) + v_coefficient * tf.sqrt(pairwise + 1e-12)
