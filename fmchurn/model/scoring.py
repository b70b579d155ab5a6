"""The scorer: `FM.forward` on NumPy and SciPy, in float64, without TensorFlow."""

from typing import Any

import numpy as np
from scipy import sparse

from fm_graph import FM, Batch, Weights
from fmchurn.data.dataset import SparseBatch, subtract_offset
from fmchurn.model.tasks import get_task

type Features = SparseBatch | Any  # or a dense or sparse matrix, shape [rows, n]

MAX_BLOCK_ELEMENTS = 1 << 22  # bounds the (row, output, factor) elements in memory at a time
COMPACTION_THRESHOLD = 2000  # with more unused features, gathering the used weights is faster


class Scorer:
    """The equation of `fm` with fixed weights, which are for x − `offset` [n]."""

    def __init__(self, weights: Weights, fm: FM, offset: np.ndarray | None = None) -> None:
        self.weights, self.offset, self.feature_count = weights, offset, len(weights.w)
        self._forward, self._task = fm.forward, get_task(fm)

    def compute_raw_scores(self, x: Features) -> np.ndarray:
        """Return the scores before the inverse link, shape [rows] or [rows, classes]."""
        batch, (b, w, v) = ArrayBatch(x, self.feature_count, self.offset), self.weights
        weights = Weights(np.asarray(b, np.float64), batch.gather_rows(w), batch.gather_rows(v))
        return np.asarray(self._forward(batch, weights))

    def predict(self, x: Features) -> np.ndarray:
        """Return probabilities or numbers, shape [rows] or [rows, classes]."""
        return self._task.apply_inverse_link(self.compute_raw_scores(x))

    def compute_outputs(self, x: Features) -> tuple[np.ndarray, np.ndarray]:
        """Return the raw scores and the predictions."""
        raw_scores = self.compute_raw_scores(x)
        return raw_scores, self._task.apply_inverse_link(raw_scores)


class ArrayBatch(Batch):
    """The NumPy implementation of `Batch`, for x − `offset`."""

    def __init__(self, x: Features, feature_count: int, offset: np.ndarray | None = None) -> None:
        self._is_binary = isinstance(x, SparseBatch) and x.values is None and offset is None
        x = subtract_offset(to_score_matrix(x, feature_count), offset)
        if sparse.issparse(x) and x.nnz + COMPACTION_THRESHOLD < feature_count:
            self.feature_indices = x.indices
            x = sparse.csr_array((x.data, np.arange(x.nnz), x.indptr), shape=(x.shape[0], x.nnz))
        self._x = x

    def dot(self, table: np.ndarray, power: int = 1) -> np.ndarray:
        x = self._x if power == 1 or self._is_binary else _compute_powers(self._x, power)
        return apply_weights(x, table)

    def sum_factors(self, array: np.ndarray) -> np.ndarray:
        return np.einsum("...k->...", array)  # faster than `sum` over a short axis

    def gather_rows(self, table: np.ndarray) -> np.ndarray:
        rows = table if self.feature_indices is None else table.take(self.feature_indices, axis=0)
        return np.asarray(rows, np.float64)


def uncenter_weights(fm: FM, weights: Weights, means: Any, origin: Batch | None = None) -> Weights:
    """Return the weights that give x the score that `weights` give x − `means` [n].

    For tensors, pass the batch of the one row −means as `origin`.
    """
    origin = origin or ArrayBatch(-means[None], len(means))
    _, w, v = weights
    others = origin.dot(v) + v * means[(...,) + (None,) * (len(v.shape) - 1)]  # −Σⱼ≠ᵢ meansⱼ·vⱼ
    return Weights(fm.forward(origin, weights)[0], w + origin.sum_factors(v * others), v)


def to_score_matrix(x: Features, feature_count: int) -> Any:
    """Return `x` as a matrix. A sparse one is CSR in float64, with no duplicate entries."""
    if isinstance(x, SparseBatch):
        matrix = x.to_matrix(max(feature_count, x.feature_count), np.float64)
        # An explainer has no weights for trailing features that belong to no field.
        return matrix[:, :feature_count] if x.feature_count > feature_count else matrix
    if sparse.issparse(x):
        x = sparse.csr_array(x, dtype=np.float64, copy=True)
        x.sum_duplicates()  # which would otherwise be squared separately
    return x


def apply_weights(x: Any, table: np.ndarray) -> np.ndarray:
    """Return the product of `x` [rows, n] and `table` [n, ...], shape [rows, ...]."""
    if table.ndim < 3:
        return x @ np.asarray(table)
    n, class_count, k = table.shape
    return (x @ np.reshape(table, (n, class_count * k))).reshape(-1, class_count, k)


def _compute_powers(x: Any, power: int) -> Any:
    if sparse.issparse(x):  # SciPy's `power` would first sort the indices of `x`, in place
        return sparse.csr_array((x.data**power, x.indices, x.indptr), x.shape)
    return x**power
