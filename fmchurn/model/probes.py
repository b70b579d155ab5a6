"""Probes: rows with known scores, which show whether a scorer computes the trained equation.

Stored probes are synthetic, so that a model holds no row of its training data.
"""

from typing import NamedTuple

import numpy as np

from fm_graph import Weights
from fmchurn.data.dataset import SparseBatch
from fmchurn.model.scoring import Scorer, apply_weights

ROW_COUNT, ENTRY_COUNT = 32, 8
VALUE_RANGE = (1e-2, 1e6)  # of the rows' scales, which expose a clipped or saturating term
TOLERANCE = 1e-5  # of a score, relative to the sum of the absolute values of its terms
MAX_MAGNITUDE = 1e30  # above this sum, float32 may overflow, so the row is not compared


class Probes(NamedTuple):
    ids: np.ndarray  # [rows, entries]
    values: np.ndarray  # [rows, entries]
    raw_scores: np.ndarray  # [rows] or [rows, classes]

    @property
    def rows(self) -> SparseBatch:
        offsets = np.arange(len(self.ids) + 1) * self.ids.shape[1]
        return SparseBatch(offsets, self.ids.ravel(), self.values.ravel(), int(self.ids.max()) + 1)


def make_probes(weights: Weights) -> Probes:
    """Return rows of the features that have weights, and their scores under the article's FM."""
    rng, n = np.random.default_rng(0), len(weights.w)
    features = np.flatnonzero(weights.w.reshape(n, -1).any(axis=1))
    features = features if len(features) > 1 else np.arange(n)
    size = min(ENTRY_COUNT, len(features))
    ids = np.array([rng.choice(features, size, replace=False) for _ in range(ROW_COUNT)])
    values = rng.normal(size=ids.shape) * np.geomspace(*VALUE_RANGE, ROW_COUNT)[:, None]
    values[::4] = 1
    probes = Probes(ids, values.astype(np.float32), np.zeros(0))
    return probes._replace(raw_scores=compute_article_scores(weights, probes.rows)[0])


def compute_article_scores(weights: Weights, rows: SparseBatch) -> tuple[np.ndarray, np.ndarray]:
    """Return the raw scores of the article's FM, and the sum of the sizes of each one's terms.

    This does not call `FM.forward`, which a reader may have edited.
    """
    features = np.unique(rows.feature_indices)
    x = rows.to_matrix(len(weights.w), np.float64)[:, features]
    b, w, v = weights.b, weights.w[features], weights.v[features].astype(np.float64)
    pairs = (apply_weights(x, v) ** 2 - apply_weights(x * x, v * v)).sum(axis=-1) / 2
    magnitudes = abs(b) + abs(x) @ abs(w) + (apply_weights(abs(x), abs(v)) ** 2).sum(axis=-1)
    return b + x @ w + pairs, magnitudes


def are_scores_close(actual: np.ndarray, expected: np.ndarray, magnitudes: np.ndarray) -> bool:
    """Return whether two arrays of scores differ by no more than float32's rounding."""
    is_close = np.abs(actual - expected) <= TOLERANCE * (magnitudes + 0.1)
    return bool((is_close | (magnitudes > MAX_MAGNITUDE)).all())


def can_reproduce_scores(scorer: Scorer, rows: SparseBatch, raw_scores: np.ndarray) -> bool:
    """Return whether both `scorer` and the article's FM, which attributions assume, give `rows`
    these scores."""
    expected, magnitudes = compute_article_scores(scorer.weights, rows)
    if not are_scores_close(raw_scores, expected, magnitudes):
        return False
    try:
        return are_scores_close(scorer.compute_raw_scores(rows), expected, magnitudes)
    except Exception:  # an edited `FM.forward` may need a graph, and fail in any way without one
        return False
