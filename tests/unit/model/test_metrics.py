"""Metrics, compared with scikit-learn's and with simulations."""

import numpy as np
import pytest
from sklearn import metrics as sklearn_metrics

from fmchurn.model import metrics


@pytest.fixture
def rows():
    """Labels, predictions with ties, and weights."""
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 2, 500)
    return labels, (rng.random(500) + labels / 3).round(1) / 2 + 0.1, rng.random(500) * 3


@pytest.mark.parametrize(
    ("name", "function"),
    [("auc", "roc_auc_score"), ("average_precision", "average_precision_score")],
)
def test_ranking_metric_equals_sklearn(rows, name, function):
    labels, predictions, weights = rows
    expected = getattr(sklearn_metrics, function)(labels, predictions, sample_weight=weights)
    assert metrics.compute_ranking_metrics(*rows)[name] == pytest.approx(expected)


@pytest.mark.parametrize("name", ["accuracy", "precision", "recall", "f1"])
def test_threshold_metric_equals_sklearn(rows, name):
    actual, predicted, weights = rows[0] > 0, rows[1] > 0.5, rows[2]
    expected = getattr(sklearn_metrics, f"{name}_score")(actual, predicted, sample_weight=weights)
    result = metrics.compute_threshold_metrics(actual, predicted, weights)
    assert result[name] == pytest.approx(expected)


def test_threshold_metrics_are_zero_without_predicted_positives():
    result = metrics.compute_threshold_metrics(np.array([True, False]), np.zeros(2, bool), None)
    assert result == {"accuracy": 0.5, "precision": 0, "recall": 0, "f1": 0}


def test_lift_is_positive_rate_of_top_tenth_over_base_rate():
    labels = np.array([1, 0, *[0] * 15, 1, 1, 1])
    result = metrics.compute_ranking_metrics(labels, -np.arange(20.0), None)
    assert result["top_tenth_lift"] == pytest.approx(0.5 / 0.2)


def test_lift_of_constant_predictions_is_one(rows):
    result = metrics.compute_ranking_metrics(rows[0], np.zeros(500), None)
    assert result["top_tenth_lift"] == pytest.approx(1)


@pytest.mark.parametrize("label", [0, 1])
def test_auc_of_one_class_is_none(label):
    assert metrics.compute_auc(np.full(5, label), np.arange(5.0)) is None


def test_ranked_totals_merge_ties():
    result = metrics.compute_ranked_totals(np.array([0.2, 0.9, 0.2]), np.array([1, 10, 100]))
    assert [array.tolist() for array in result] == [[0.9, 0.2], [10, 111]]


def test_log_loss_of_zero_probability_is_finite():
    assert metrics.compute_log_loss(np.zeros(1))[0] == pytest.approx(34.54, abs=0.01)


def test_auc_half_width_of_perfect_ranking_depends_on_group_count():
    labels = np.arange(20) % 2
    classes = [(1.0, labels > 0, labels)]
    assert metrics.compute_auc_half_width(classes, np.ones(20), np.arange(20)) == 0.1


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"auc": 0.81234, "log_loss": 0.001}, "auc: 0.8123 log_loss: 0.0010"),
        ({"auc": None}, "auc: n/a (one class)"),
        ({"rmse": 0.000012346, "mae": 0.0}, "rmse: 1.235e-05 mae: 0.0000"),
    ],
)
def test_format_metrics(values, expected):
    assert metrics.format_metrics(values) == expected
