"""The names of stored metrics, and the comparison with the base rate."""

import pytest

from fmchurn.model.metadata import ValidationInfo
from fmchurn.model.tasks import BinaryTask, RegressionTask


@pytest.mark.parametrize(
    ("linear_metrics", "expected"),
    [(None, ["test", "base rate"]), ({"rmse": 2}, ["FM", "ridge regression", "base rate"])],
)
def test_metric_names_depend_on_linear_baseline(linear_metrics, expected):
    validation = ValidationInfo({"rmse": 1}, {"rmse": 3}, linear_metrics)
    assert list(validation.get_named_metrics(RegressionTask())) == expected


@pytest.mark.parametrize(
    ("loss", "expected"),
    [(0.4, None), (0.5, None), (0.75, "its test log_loss is 0.75 against 0.5")],
)
def test_base_rate_deficit_requires_higher_loss(loss, expected):
    validation = ValidationInfo({"log_loss": loss}, {"log_loss": 0.5})
    assert validation.describe_base_rate_deficit(BinaryTask()) == expected
