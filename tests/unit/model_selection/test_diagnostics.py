"""Warnings about leakage, outliers and a model that has learned nothing."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from support.fitting import build_plan

from fmchurn.data.dataset import SparseBatch
from fmchurn.model.tasks import BinaryTask, RegressionTask
from fmchurn.model_selection.diagnostics import detect_target_outliers, validate_model
from fmchurn.model_selection.training_data import EncodedSplit, ValidationSet

LABELS = np.arange(200) % 2.0


def validate_predictions(predictions, task, is_by_time=False):
    rows = SparseBatch.from_matrix(np.ones((200, 1)), LABELS, np.ones(200))
    validation_set = ValidationSet(EncodedSplit(rows, rows), "", np.arange(200), is_by_time)
    scorer = SimpleNamespace(predict=lambda _: predictions)
    return validate_model(scorer, validation_set, predictions, task)


@pytest.mark.parametrize(
    ("predictions", "task", "reason"),
    [
        (np.linspace(0.4, 0.6, 200), BinaryTask(), "its AUC of 0.5"),
        (0.01 + 0.01 * LABELS, BinaryTask(), "log_loss is 1.961 against 0.6931"),
        (LABELS + 1, RegressionTask(), "rmse is 1 against 0.5"),
        (np.append(1, np.full(199, 0.5))[::-1], RegressionTask(), "not significantly lower"),
    ],
)
def test_model_no_better_than_base_rate_gets_warning(predictions, task, reason):
    [warning] = validate_predictions(predictions, task).warnings
    assert "no better than the base rate" in warning and reason in warning


@pytest.mark.parametrize("task", [BinaryTask(), RegressionTask()])
def test_accurate_model_gets_no_warning(task):
    assert not validate_predictions(0.1 + 0.8 * LABELS, task).warnings


def test_split_by_time_widens_interval():
    predictions = np.random.default_rng(0).random(200)
    by_group, by_time = (
        validate_predictions(predictions, BinaryTask(), is_by_time).info.split.ci_half_width
        for is_by_time in (False, True)
    )
    assert by_time == pytest.approx(by_group * 2**0.5)


def test_column_that_determines_label_is_a_leak(case_files):
    table = pd.read_csv(case_files / "panel.csv", nrows=12_000)
    reasons = np.where((table.churn == 1) & (table.index % 7 > 0), "moved", "")
    [warning] = build_plan(table.assign(reason=reasons)).summary.warnings
    assert "'reason' alone" in warning


def test_column_that_localizes_rare_positives_is_no_leak(case_files):
    assert not build_plan(case_files / "no_leak.csv", "bought").summary.warnings


def test_outlier_label_is_reported_with_its_line():
    table = pd.DataFrame(np.random.default_rng(0).normal(50, 5, (300, 2)), columns=["x", "churn"])
    table.loc[98, "churn"] = 999999
    [warning] = build_plan(table, loss_fuc="Squared_error").summary.warnings
    assert warning.startswith("train.csv, line 100: the label 999999 is an extreme outlier")


def test_long_tail_has_no_outlier():
    rng = np.random.default_rng(0)
    assert not detect_target_outliers(rng.lognormal(3, 1.5, 3000) * (rng.random(3000) < 0.2), str)
