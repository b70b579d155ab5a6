"""The validation metrics against scikit-learn, a direct count and a simulation."""

import numpy as np
import pytest
from sklearn import metrics

from fmchurn.model.tasks import BinaryTask, RegressionTask


@pytest.fixture(params=range(3))
def sample(request):
    """Labels, predictions with ties, and weights."""
    rng = np.random.default_rng(request.param)
    labels, weights = rng.integers(0, 2, 500), rng.integers(1, 4, 500)
    return labels, (rng.random(500) + labels / 3).round(1) / 2 + 0.1, weights


def test_weighted_binary_metrics_match_sklearn(sample):
    labels, predictions, weights = sample
    functions = {"auc": metrics.roc_auc_score, "log_loss": metrics.log_loss}
    for name, actual in BinaryTask().compute_metrics(*sample).items():
        if name != "top_tenth_lift":
            function = functions.get(name) or getattr(metrics, f"{name}_score")
            is_thresholded = name in ("accuracy", "precision", "recall", "f1")
            values = predictions > 0.5 if is_thresholded else predictions
            assert actual == pytest.approx(function(labels, values, sample_weight=weights))


def test_weighted_regression_metrics_match_sklearn(sample):
    labels, predictions, weights = sample
    functions = {"rmse": metrics.root_mean_squared_error, "mae": metrics.mean_absolute_error}
    expected = {
        name: function(labels, predictions, sample_weight=weights)
        for name, function in functions.items()
    }
    assert RegressionTask().compute_metrics(*sample) == pytest.approx(expected)


def test_top_tenth_lift_matches_direct_count(sample):
    labels, predictions = sample[0], sample[1] + np.random.default_rng(0).random(500) / 100
    expected = labels[np.argsort(-predictions)[:50]].mean() / labels.mean()
    actual = BinaryTask().compute_metrics(labels, predictions)["top_tenth_lift"]
    assert actual == pytest.approx(expected)


def test_auc_half_width_is_two_standard_deviations_over_resampled_groups():
    rng, groups, task = np.random.default_rng(0), np.repeat(np.arange(300), 5), BinaryTask()
    aucs, half_widths = [], []
    for _ in range(300):
        labels = (rng.random(300) < 0.3)[groups]
        predictions = labels + rng.normal(size=300)[groups] + rng.normal(0, 0.3, 1500)
        positive_ranks = predictions.argsort().argsort()[labels]
        aucs.append((positive_ranks.mean() - (labels.sum() - 1) / 2) / (~labels).sum())
        half_widths.append(task.compute_ci_half_width(labels, predictions, np.ones(1500), groups))
    assert np.mean(half_widths) == pytest.approx(2 * np.std(aucs), rel=0.1)


def test_auc_half_width_of_perfect_ranking_is_positive():
    labels = np.arange(20) % 2
    assert BinaryTask().compute_ci_half_width(labels, labels, np.ones(20), np.arange(20)) == 0.1
