"""The regression, binary and multiclass tasks."""

import numpy as np
import pytest
from scipy.special import expit, rel_entr, softmax
from sklearn import metrics as sklearn_metrics

from fmchurn.model.tasks import BinaryTask, MulticlassTask, RegressionTask, get_task
from fmchurn.settings import Settings


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, BinaryTask),
        ({"num_classes": 3}, MulticlassTask),
        ({"loss_fuc": "Squared_error"}, RegressionTask),
    ],
)
def test_get_task_follows_settings(arguments, expected):
    assert type(get_task(Settings(5, **arguments))) is expected


def test_binary_inverse_link_does_not_overflow():
    scores = np.array([-1000, -2, 0, 2, 1000.0])
    with np.errstate(over="raise"):
        np.testing.assert_allclose(BinaryTask().apply_inverse_link(scores), expit(scores))


@pytest.mark.parametrize("task", [RegressionTask(), BinaryTask(), MulticlassTask(3)], ids=type)
def test_link_inverts_inverse_link(task):
    scores = np.array([[-2.0, 0.5, 1.5], [1.0, 0.0, -1.0]])
    np.testing.assert_allclose(task.apply_link(task.apply_inverse_link(scores)), scores, atol=1e-12)


def test_regression_metrics_equal_sklearn():
    labels, predictions, weights = np.random.default_rng(0).random((3, 100))
    assert RegressionTask().compute_metrics(labels, predictions, weights) == pytest.approx(
        {
            "rmse": sklearn_metrics.root_mean_squared_error(
                labels, predictions, sample_weight=weights
            ),
            "mae": sklearn_metrics.mean_absolute_error(labels, predictions, sample_weight=weights),
        }
    )


def test_binary_summary_has_metrics_in_printed_order():
    task = BinaryTask()
    values = task.compute_metrics(np.array([0, 1.0]), np.array([0.2, 0.7]))
    expected = ["auc", "log_loss", "average_precision", "top_tenth_lift"]
    assert list(task.select_summary_metrics(values)) == expected
    assert values["log_loss"] == pytest.approx(sklearn_metrics.log_loss([0, 1], [0.2, 0.7]))


@pytest.mark.parametrize("seed", range(3))
def test_weighted_multiclass_metrics_equal_sklearn(seed):
    rng = np.random.default_rng(seed)
    labels, weights = rng.choice(4, 400, p=[0.6, 0.25, 0.1, 0.05]), rng.random(400) * 3
    predictions = softmax(rng.normal(size=(400, 4)).round() + np.eye(4)[labels], axis=1)
    weighted, one_vs_rest = (
        {"sample_weight": weights},
        {"multi_class": "ovr", "average": "weighted"},
    )
    assert MulticlassTask(4).compute_metrics(labels, predictions, weights) == pytest.approx(
        {
            "accuracy": sklearn_metrics.accuracy_score(labels, predictions.argmax(1), **weighted),
            "auc": sklearn_metrics.roc_auc_score(labels, predictions, **weighted, **one_vs_rest),
            "log_loss": sklearn_metrics.log_loss(labels, predictions, **weighted),
        }
    )


def test_multiclass_ci_half_width_is_two_standard_deviations():
    rng, task, aucs, widths = np.random.default_rng(0), MulticlassTask(3), [], []
    for _ in range(300):
        labels = rng.choice(3, 300, p=[0.6, 0.3, 0.1])
        predictions = softmax(rng.normal(size=(300, 3)) + np.eye(3)[labels], axis=1)
        aucs.append(task.compute_metrics(labels, predictions)["auc"])
        widths.append(task.compute_ci_half_width(labels, predictions, np.ones(300), np.arange(300)))
    assert np.mean(widths) == pytest.approx(2 * np.std(aucs), rel=0.1)


def test_regression_ci_half_width_is_two_standard_deviations_over_groups():
    task, zeros, groups = RegressionTask(), np.zeros(600), np.repeat(np.arange(200), 3)
    samples = np.random.default_rng(0).normal(size=(400, 200))[:, groups]
    rmses = [task.compute_metrics(labels, zeros)["rmse"] for labels in samples]
    widths = [task.compute_ci_half_width(labels, zeros, zeros + 1, groups) for labels in samples]
    assert np.mean(widths) == pytest.approx(2 * np.std(rmses), rel=0.1)


def test_binary_divergence_is_kullback_leibler():
    p, q = np.array([0.2, 0.9]), np.array([0.4, 0.5])
    expected = (rel_entr(p, q) + rel_entr(1 - p, 1 - q)).mean()
    assert BinaryTask().compute_divergence(p, q, np.zeros(2)) == pytest.approx(expected)


def test_multiclass_base_rate_is_weighted_and_covers_absent_class():
    rates = MulticlassTask(3).compute_base_rate(np.array([0, 1.0]), np.array([3, 1.0]))
    assert rates.tolist() == [0.75, 0.25, 0]


def test_multiclass_strata_are_majority_class_and_rest():
    strata = MulticlassTask(3).get_strata(np.array([1, 1, 0, 2.0]))
    assert strata.T.tolist() == [[True, True, False, False], [False, False, True, True]]


def test_linear_baseline_gives_absent_class_zero_probability():
    x = np.array([[0.0], [1.0]] * 5)
    predictions = MulticlassTask(3).fit_linear(x, 2 * x[:, 0], np.ones(10))(x[:2])
    assert predictions.argmax(axis=1).tolist() == [0, 2] and not predictions[:, 1].any()


def test_target_scale_of_constant_labels_is_one():
    assert RegressionTask().compute_target_scale(np.full(4, 7.0), np.ones(4)) == (7, 1)
