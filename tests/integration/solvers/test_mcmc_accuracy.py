"""The MCMC solver's predictions, on synthetic data whose distribution is known."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error
from support.references import sigmoid

from fmchurn import FMClassifier, FMRegressor

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def compute_test_log_loss(model, x, y, train_count):
    model.fit(x[:train_count], y[:train_count])
    return log_loss(y[train_count:], model.predict_proba(x[train_count:]))


def test_smooth_curve_is_recovered_among_noise_columns():
    """This fails without the hat basis, and if the scales keep their initial values."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({f"noise{i}": rng.integers(25, size=3500) for i in range(8)})
    table = table.map("v{}".format).assign(x=rng.uniform(0, 6, 3500).round(3))
    expected = np.sin(table.x)
    model = FMRegressor().fit(table[:500], (expected + rng.normal(0, 0.7, 3500))[:500])
    assert root_mean_squared_error(expected[500:], model.predict(table[500:])) < 0.21


def test_clicks_of_users_with_few_rows_are_learned_at_fixed_rank(case_files):
    table, later = (pd.read_csv(case_files / name) for name in ("clicks.csv", "clicks_next.csv"))
    model = FMClassifier(fm_v_size=4).fit(table.drop(columns="click"), table.click)
    assert roc_auc_score(later.click, model.decision_function(later)) > 0.7
    assert model.model_.weights.v.shape[1] == 4


@pytest.mark.parametrize("inflation", ["duplicates", "weights"])
def test_duplicates_and_large_weights_are_not_memorized(inflation):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4300, 6))
    y, model = rng.random(4300) < sigmoid(x[:, 0]), FMClassifier()
    if inflation == "duplicates":
        model.fit(x[:300].repeat(20, axis=0), y[:300].repeat(20))
    else:
        model.fit(x[:300], y[:300], sample_weight=rng.integers(500, 1500, 300))
    optimal_loss = log_loss(y[300:], sigmoid(x[300:, 0]))
    assert log_loss(y[300:], model.predict_proba(x[300:])) < optimal_loss + 0.02


def test_count_weights_are_treated_as_independent_rows():
    rates, labels = np.linspace(0.1, 0.9, 30), np.repeat([1, 0], 30)
    counts = (1000 * np.append(rates, 1 - rates)).round()
    table = pd.DataFrame({"plan": [f"plan{i}" for i in range(30)] * 2, "rows": counts})
    model = FMClassifier(weight_column="rows").fit(table, labels)
    np.testing.assert_allclose(model.predict_proba(table[:30])[:, 1], rates, atol=0.02)
    optimal_auc = roc_auc_score(labels, np.tile(rates, 2), sample_weight=counts)
    assert model.model_.metrics["FM"]["auc"] == pytest.approx(optimal_auc, abs=0.02)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("is_separable", "max_loss"), [(False, 0.6), (True, 0.25)])
def test_thirty_rows_converge_with_any_seed(is_separable, max_loss, seed):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2030, 4))
    y = x[:, 0] > 0 if is_separable else rng.random(2030) < sigmoid(2 * x[:, 0])
    assert compute_test_log_loss(FMClassifier(random_state=seed), x, y, 30) < max_loss


def test_few_rows_of_many_columns_are_not_overconfident():
    """Without calibration, the loss is above log(2)."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2080, 30))
    y = rng.random(2080) < sigmoid(0.75 * x.sum(axis=1))
    assert compute_test_log_loss(FMClassifier(), x, y, 80) < 0.65


def test_multiclass_interaction_of_sparse_columns_is_learned():
    first, second = np.random.default_rng(0).integers(3, size=(2, 1500))
    x, y = np.hstack([np.eye(3)[first], np.eye(3)[second]]), (first + second) % 3
    assert log_loss(y, FMClassifier().fit(x, y).predict_proba(x)) < 0.05


def test_constant_label_is_predicted_for_empty_rows():
    x = np.zeros((20, 2))
    np.testing.assert_allclose(FMRegressor().fit(x, np.full(20, 7.0)).predict(x), 7, atol=0.01)
