"""The estimators' predictions do not depend on the scale or the storage of a matrix."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.metrics import roc_auc_score

from fmchurn import FMClassifier, FMRegressor

PARAMETERS = {"fm_v_size": 4, "reg_param_w": 0.01, "reg_param_v": 0.01, "epoches": 200}
TRANSFORMS = pytest.mark.parametrize(
    ("scale", "offset"), [(1e-12, 0), (1e-60, 0), (1e45, 0), (1, 2000), (1, 1.7e9), (1e-12, 1e-6)]
)


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 4)).round(2)
    x[:, 3] *= rng.random(600) < 0.3
    return x, x[:, 0] * x[:, 1] + x[:, 2] + x[:, 3]


@pytest.fixture(scope="module")
def probabilities(data):
    x, y = data
    return FMClassifier(**PARAMETERS).fit(x, y > 0).predict_proba(x)


@pytest.fixture(scope="module")
def predictions(data):
    x, y = data
    return FMRegressor(**PARAMETERS).fit(x, y).predict(x)


def test_classifier_fits_unscaled_matrix(data, probabilities):
    assert roc_auc_score(data[1] > 0, probabilities[:, 1]) > 0.98


@TRANSFORMS
def test_classifier_is_invariant_to_feature_scale(data, probabilities, scale, offset):
    x = data[0] * scale + [offset, 0, -offset, 0]
    model = FMClassifier(**PARAMETERS).fit(x, data[1] > 0)
    for convert in (np.asarray, sparse.csr_array):
        np.testing.assert_allclose(model.predict_proba(convert(x)), probabilities, atol=1e-4)


@TRANSFORMS
def test_regressor_is_equivariant_to_target_scale(data, predictions, scale, offset):
    x, y = data
    actual = FMRegressor(**PARAMETERS).fit(x, y * scale + offset).predict(x)
    np.testing.assert_allclose((actual - offset) / scale, predictions, atol=1e-4)


def test_classifier_sums_duplicate_sparse_entries(data, probabilities):
    x, y = data
    halves, indices = np.repeat(x.ravel() / 2, 2), np.tile(np.repeat(range(4), 2), 600)
    matrix = sparse.csr_matrix((halves, indices, range(0, 4801, 8)), shape=x.shape)
    actual = FMClassifier(**PARAMETERS).fit(matrix, y > 0).predict_proba(matrix)
    np.testing.assert_allclose(actual, probabilities, atol=1e-6)
    assert matrix.nnz == 4800  # the input is not modified
