"""Label standardization, and the check of a model against a baseline."""

from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pytest
from support.references import score_by_pairs

from fm_graph import Weights
from fmchurn.data.dataset import SparseBatch
from fmchurn.model.tasks import get_task
from fmchurn.settings import Settings
from fmchurn.solvers import base

SETTINGS = Settings(1, 1, "Squared_error")
TASK = get_task(SETTINGS)


def make_linear_model(slope):
    return base.SolverResult(Weights(0.0, np.array([slope]), np.zeros((1, 1))), SETTINGS, 0, 1)


def build_check(row_count=200):
    """Return a check whose labels are 2x plus noise, and whose baseline predicts 2x."""
    x, noise = np.random.default_rng(0).normal(size=(2, row_count))
    rows = SparseBatch.from_matrix(x[:, None], 2 * x + 0.1 * noise, np.ones(row_count))
    baseline, split = Future(), SimpleNamespace(train=rows, test=rows)
    baseline.set_result(2 * x)
    plan = SimpleNamespace(task=TASK, full_set=split, inner_split=split)
    return base.build_quality_check(plan, baseline)


def test_restored_weights_score_in_original_label_units():
    rng = np.random.default_rng(0)
    x, labels = rng.normal(size=(50, 3)), rng.normal(1000, 30, 50)
    rows = SparseBatch.from_matrix(x, labels, np.full(50, 2.0), np.float64)
    standardized, scaler = base.standardize_targets(rows, TASK)
    assert standardized.weights is None
    np.testing.assert_allclose(standardized.labels * scaler.scale + scaler.offset, labels)
    weights = Weights(0.3, rng.normal(size=3), rng.normal(size=(3, 2)))
    expected = score_by_pairs(x, *weights) * scaler.scale + scaler.offset
    np.testing.assert_allclose(score_by_pairs(x, *scaler.restore_weights(weights)), expected)


@pytest.mark.parametrize(("slope", "expected"), [(2.0, False), (2.01, False), (2.2, True)])
def test_has_diverged_compares_final_model_with_baseline(slope, expected):
    assert build_check().has_diverged([make_linear_model(slope)]) == expected


def test_baseline_predictions_match_subsampled_rows(monkeypatch):
    monkeypatch.setattr(base, "CHECK_SAMPLE_SIZE", 40)
    check = build_check()
    expected = base.compute_row_errors(make_linear_model(2.0), check.rows, TASK)
    np.testing.assert_allclose(check.baseline_errors, expected, atol=1e-6)


def test_few_validation_rows_select_base_rate_as_baseline():
    assert build_check(base.MIN_VALIDATION_ROWS - 1).baseline_name == "the base rate"


def test_get_warnings_covers_validation_model():
    [warning] = build_check().get_warnings([make_linear_model(2.0), make_linear_model(3.0)])
    assert "clearly worse than ridge regression" in warning


def test_check_scores_each_model_once(monkeypatch):
    calls, compute_errors = [], base.compute_row_errors
    monkeypatch.setattr(
        base, "compute_row_errors", lambda *a: calls.append(a) or compute_errors(*a)
    )
    check, models = build_check(), [make_linear_model(3.0), make_linear_model(2.0)]
    assert check.has_diverged(models) and check.get_warnings(models)
    assert len(calls) == 2
