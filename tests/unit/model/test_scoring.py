"""The NumPy scorer, compared with the model's definition."""

import numpy as np
import pytest
from scipy import sparse
from scipy.special import softmax
from support.references import score_by_pairs, sigmoid

from fm_graph import Weights
from fmchurn.data.dataset import SparseBatch
from fmchurn.model.scoring import Scorer, uncenter_weights
from fmchurn.settings import Settings

FORMULAS = Settings(6, 3).formulas


def make_weights(n=6, class_axis=()):
    rng = np.random.default_rng(0)
    shapes = class_axis, (n, *class_axis), (n, *class_axis, 3)
    return Weights(*(rng.normal(size=shape) for shape in shapes))


@pytest.fixture
def x():
    return np.random.default_rng(1).integers(-2, 3, (20, 6)) / 2


@pytest.mark.parametrize("convert", [np.asarray, sparse.coo_array, SparseBatch.from_matrix])
@pytest.mark.parametrize("is_binary", [False, True])
def test_predict_follows_definition(x, convert, is_binary):
    x, weights = (x > 0) * 1.0 if is_binary else x, make_weights()
    expected = sigmoid(score_by_pairs(x, *weights))
    np.testing.assert_allclose(Scorer(weights, FORMULAS).predict(convert(x)), expected)


def test_multiclass_predict_is_softmax_of_one_model_per_class(x):
    b, w, v = weights = make_weights(class_axis=(4,))
    scores = np.column_stack([score_by_pairs(x, b[c], w[:, c], v[:, c]) for c in range(4)])
    scorer = Scorer(weights, Settings(6, 3, num_classes=4).formulas)
    np.testing.assert_allclose(scorer.predict(sparse.csr_array(x)), softmax(scores, axis=1))


def test_scorer_subtracts_offset_from_binary_rows(x):
    x, weights, offset = (x > 0) * 1.0, make_weights(), np.array([0, 5, 0, 0, -1.5, 0])
    actual = Scorer(weights, FORMULAS, offset).compute_raw_scores(SparseBatch.from_matrix(x))
    np.testing.assert_allclose(actual, score_by_pairs(x - offset, *weights))


def test_scorer_sums_duplicate_entries():
    scorer = Scorer(make_weights(), FORMULAS)
    x = sparse.csr_array(([1.0, 2.0, 1.0], [0, 0, 3], [0, 3]), (1, 6))
    np.testing.assert_allclose(scorer.predict(x), scorer.predict(np.array([[3.0, 0, 0, 1, 0, 0]])))


def test_compacted_wide_rows_follow_definition(x):
    b, w, v = weights = make_weights(n=3000)
    features, wide = np.arange(6) * 500, np.zeros((len(x), 3000))
    wide[:, features] = x
    actual = Scorer(weights, FORMULAS).compute_raw_scores(sparse.csr_array(wide))
    np.testing.assert_allclose(actual, score_by_pairs(x, b, w[features], v[features]))


def test_uncenter_weights_preserves_scores(x):
    weights, means = make_weights(), x.mean(axis=0)
    actual = score_by_pairs(x, *uncenter_weights(FORMULAS, weights, means))
    np.testing.assert_allclose(actual, score_by_pairs(x - means, *weights))
