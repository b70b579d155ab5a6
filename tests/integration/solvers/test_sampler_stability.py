"""The sampler on correlated columns, and the response to a chain that diverges.

Most tests fit 1,500 rows of 50 columns, so that they share one compiled loop. Without the step
size limit, classification diverges only with more columns, and a table only with as many rows.
"""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss, root_mean_squared_error

from fm_graph import Weights
from fmchurn import FMClassifier, FMRegressor
from fmchurn.solvers.mcmc import Chain

TRAIN, SHORT_TRAIN, TEST = slice(1500), slice(600), slice(1500, None)


def make_correlated(correlation, column_count, noise):
    rng = np.random.default_rng(0)
    x = correlation**0.5 * rng.normal(size=(3000, 1))
    x = x + (1 - correlation) ** 0.5 * rng.normal(size=(3000, column_count))
    y = x[:, :3] @ [1.5, -1, 0.7] + rng.normal(0, noise, 3000)
    return x * rng.choice([-1, 1], column_count), y


def compute_test_rmse(model, x, y, rows=TRAIN):
    return root_mean_squared_error(y[TEST], model.fit(x[rows], y[rows]).predict(x[TEST]))


def patch_final_chain(monkeypatch, x, y, attempt_count):
    """Replace the first attempts' samples by the ridge solution, with an error in the final chain.

    Later attempts run the sampler. Return a list that receives the step scale of each attempt.
    """
    iter_samples, step_scales = Chain.iter_samples, []
    standardized = (x[TRAIN] - x[TRAIN].mean(axis=0)) / x[TRAIN].std(axis=0)
    coefficients = Ridge(0.01).fit(standardized, y[TRAIN]).coef_

    def iter_corrupt_samples(chain, step_scale):
        if is_final := chain.batches.row_count == TRAIN.stop:  # the first chain of an attempt
            step_scales.append(step_scale)
        if len(step_scales) > attempt_count:
            return iter_samples(chain, step_scale)
        w = coefficients / chain.scaler.scale + 0.2 * is_final
        v = np.zeros((len(w), chain.settings.fm_v_size), np.float32)
        return iter([(chain.step_count, Weights(np.zeros(()), w, v))])

    monkeypatch.setattr(Chain, "iter_samples", iter_corrupt_samples)
    return step_scales


@pytest.mark.parametrize(
    ("correlation", "column_count", "noise", "rows"),
    [(0, 50, 1, TRAIN), (0.9, 50, 0.1, TRAIN), (0.99, 200, 0.3, SHORT_TRAIN)],
)
def test_regression_is_within_20_percent_of_ridge(correlation, column_count, noise, rows):
    x, y = make_correlated(correlation, column_count, noise)
    expected = compute_test_rmse(Ridge(0.01), x, y, rows)
    assert compute_test_rmse(FMRegressor(), x, y, rows) < 1.2 * expected


def test_duplicated_columns_converge():
    x, y = make_correlated(0, 5, 0.3)
    assert compute_test_rmse(FMRegressor(), np.tile(x, 10), y) < 0.36


def test_interaction_of_correlated_columns_is_learned():
    x, y = make_correlated(0.9, 50, 0.3)
    assert compute_test_rmse(FMRegressor(), x, y + 0.7 * x[:, 3] * x[:, 4]) < 0.36


def test_correlated_table_converges():
    x, y = make_correlated(0.9, 30, 0.3)
    assert compute_test_rmse(FMRegressor(), pd.DataFrame(x).add_prefix("x"), y) < 0.4


def test_classification_is_within_20_percent_of_logistic_regression():
    (x, y), rows = make_correlated(0.99, 200, 0.3), SHORT_TRAIN
    actual, expected = (
        log_loss(y[TEST] > 0, model.fit(x[rows], y[rows] > 0).predict_proba(x[TEST]))
        for model in (FMClassifier(), LogisticRegression())
    )
    assert actual < 1.2 * expected


def test_diverged_final_chain_runs_again_with_smaller_step(monkeypatch):
    (x, y), model = make_correlated(0, 50, 0.3), FMRegressor()
    step_scales = patch_final_chain(monkeypatch, x, y, attempt_count=1)
    assert compute_test_rmse(model, x, y) < 0.36
    assert step_scales == [1, 0.3] and not model.model_.warnings


def test_persistent_divergence_is_first_warning(monkeypatch):
    (x, y), model = make_correlated(0, 50, 0.3), FMRegressor()
    patch_final_chain(monkeypatch, x, y, attempt_count=3)
    with pytest.warns(UserWarning) as records:
        model.fit(x[TRAIN], y[TRAIN])
    assert "clearly worse than ridge regression" in str(records[0].message)
    assert "clearly worse than ridge regression" in model.model_.warnings[0]
