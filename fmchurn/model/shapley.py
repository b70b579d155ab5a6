"""Exact Shapley values of a raw score, with fields as the players.

Shapes: n features, F fields, k factors, and S outputs (one for each class if multiclass, else 1).
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from fm_graph import Weights
from fmchurn.data.dataset import SparseBatch, subtract_offset
from fmchurn.model.scoring import MAX_BLOCK_ELEMENTS, Features, apply_weights, to_score_matrix
from fmchurn.model.tasks import Task

MAX_EXPLAINED_FEATURES = 5000  # bounds F without an encoder, as every row takes time for each field
CACHE_BLOCK_ELEMENTS = 1 << 13  # bounds the (row, field, output) elements of a block, to fit cache


class TrainingMeans(NamedTuple):
    """The statistics of the training rows that attributions and drift are measured against."""

    feature_means: np.ndarray  # [n]
    field_means: np.ndarray | None = None  # [F, S]: c_f; None treats the fields as independent


class Explainer:
    """With u_f = Σ xᵢvᵢ over field f, bars for training means, and T = Σ_g (u_g + ū_g):

    φ_f = Σ xᵢ(wᵢ + ½⟨vᵢ, T − xᵢvᵢ⟩) − ½⟨ū_f, T − ū_f⟩ − c_f

    The sum is over the field's features, and c_f makes the training rows' mean of φ_f zero.
    """

    def __init__(
        self,
        weights: Weights,
        task: Task,
        feature_fields: np.ndarray,  # [n]: each feature's field index
        means: TrainingMeans,
        offset: np.ndarray | None = None,  # [n]: the weights are for x − offset
        shared_fields: Sequence[int] = (),  # whose effect all scored rows share, as the season's
    ) -> None:
        n, self._task, self._offset = len(feature_fields), task, offset
        self._feature_fields, (self._w, self._v) = feature_fields, reshape_by_output(weights, n)
        self._squared_norms = _sum_products(self._v, self._v)  # [n, S]
        by_field = _build_field_matrix(feature_fields, means.feature_means[:n])
        self._mean_u = apply_weights(by_field, self._v)  # [F, S, k]
        c = apply_weights(by_field, self._w) if means.field_means is None else means.field_means
        self._constant = 0.5 * _sum_products(self._mean_u, self._mean_u) - c.reshape(len(c), -1)
        self._shared_fields = list(shared_fields)

    def compute_attributions(self, x: Features) -> np.ndarray:
        """Return φ, shape [rows, F, S]. Multiclass values are relative to the mean over classes."""
        return np.concatenate([values for _, values in self._iter_blocks(x)])

    def compute_importances(self, batch: SparseBatch) -> np.ndarray:
        """Return each field's weighted mean of |φ|, normalized to a sum of 1, shape [F]."""
        weights, blocks = batch.weights_or_ones, self._iter_blocks(batch)
        totals = np.sum([weights[rows] @ np.abs(values).sum(2) for rows, values in blocks], axis=0)
        return totals / (totals.sum() or 1)

    def select_top_attributions(
        self, batch: SparseBatch, output_indices: np.ndarray, count: int, is_signed: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the fields with the highest |φ|, or φ if `is_signed`, and their φ: [rows, count].

        `output_indices` [rows] selects the output to explain in each row. It skips shared fields.
        """
        fields, amounts = [], []
        count = min(count, len(self._constant) - len(self._shared_fields))
        for rows, block in self._iter_blocks(batch):
            values = block[np.arange(len(block)), :, output_indices[rows]]
            sort_keys = -values if is_signed else -np.abs(values)
            sort_keys[:, self._shared_fields] = np.inf
            fields.append(np.argsort(sort_keys, axis=1)[:, :count].copy())
            amounts.append(np.take_along_axis(values, fields[-1], axis=1))
        return np.concatenate(fields), np.concatenate(amounts)

    def _iter_blocks(self, features: Features) -> Iterator[tuple[slice, np.ndarray]]:
        x, entry_size = to_score_matrix(features, len(self._w)), self._v[0].size
        size = max(CACHE_BLOCK_ELEMENTS // self._constant.size, 16)
        if sparse.issparse(x) and x.nnz * entry_size > MAX_BLOCK_ELEMENTS:
            max_row_size = np.diff(x.indptr).max() * entry_size  # large for multi-valued columns
            size = min(size, max(MAX_BLOCK_ELEMENTS // max_row_size, 1))
        for start in range(0, max(x.shape[0], 1), size):
            rows = slice(start, start + size)
            block = x[rows] if x.shape[0] > size else x
            yield rows, self._explain_block(sparse.csr_array(subtract_offset(block, self._offset)))

    def _explain_block(self, x: sparse.csr_array) -> np.ndarray:
        row_count, (field_count, output_count) = x.shape[0], self._constant.shape
        total = apply_weights(x, self._v) + self._mean_u.sum(axis=0)  # T: [rows, S, k]
        rows = np.repeat(np.arange(row_count), np.diff(x.indptr))  # of each entry
        features, values = x.indices, x.data[:, None]
        products = _sum_products(self._v.take(features, 0), total.take(rows, 0))
        pair_terms = products - values * self._squared_norms[features]
        terms = values * (self._w[features] + 0.5 * pair_terms)  # [entries, S]

        bins = rows * field_count + self._feature_fields[features]
        sums = [np.bincount(bins, column, row_count * field_count) for column in terms.T]
        field_sums = np.column_stack(sums).reshape(row_count, field_count, output_count)
        mean_terms = (total.transpose(1, 0, 2) @ self._mean_u.transpose(1, 2, 0)).transpose(1, 2, 0)
        return self._task.center_scores(field_sums - 0.5 * mean_terms + self._constant)


def compute_training_means(
    batches: Iterable[SparseBatch], weights: Weights, feature_fields: np.ndarray
) -> TrainingMeans:
    """Return each feature's weighted mean over `batches`, and each field's c_f."""
    n, total_weight = len(feature_fields), 0.0
    w, v = reshape_by_output(weights, n)
    means, squares, products = np.zeros(n), np.zeros(n), np.zeros(v.shape)  # of x, x² and x·Σu
    size = max(MAX_BLOCK_ELEMENTS // v[0].size, n)
    for batch in batches:
        x, row_weights = batch.to_matrix(n, np.float64), batch.weights_or_ones
        for start in range(0, len(batch), size):
            block, scale = x[start : start + size], row_weights[start : start + size, None, None]
            products += apply_weights(block.T, apply_weights(block, v) * scale)
        means += row_weights @ x
        x.data **= 2
        squares += row_weights @ x
        total_weight += batch.total_weight
    means, squares, products = (sums / total_weight for sums in (means, squares, products))

    terms = means[:, None] * w + 0.5 * _sum_products(v, products - squares[:, None, None] * v)
    mean_u = apply_weights(_build_field_matrix(feature_fields, means), v)
    field_sums = _build_field_matrix(feature_fields, np.ones(n)) @ terms
    c = field_sums - 0.5 * _sum_products(mean_u, mean_u.sum(axis=0) - mean_u)
    return TrainingMeans(means, c)


def reshape_by_output(weights: Weights, n: int) -> tuple[np.ndarray, np.ndarray]:
    """Return w [n, S] and V [n, S, k] of the first n features, in float64."""
    w, v = (np.asarray(table[:n], np.float64) for table in (weights.w, weights.v))
    return w.reshape(n, -1), v.reshape(n, -1, v.shape[-1])


def _build_field_matrix(feature_fields: np.ndarray, values: np.ndarray) -> sparse.csr_array:
    """Return a matrix [F, n] that has each feature's value in the row of its field."""
    return sparse.csr_array((values, (feature_fields, np.arange(len(values)))))


def _sum_products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("...k,...k->...", first, second)
