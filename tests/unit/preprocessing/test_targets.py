"""Reading of label and weight columns."""

import pytest

from fmchurn.data.column import Column
from fmchurn.data.labels import LabelConfig
from fmchurn.exceptions import ParameterError, RowError
from fmchurn.preprocessing import targets


def fit_labels(values, *config):
    return targets.fit_column_labels(Column.from_values("y", values), LabelConfig(*config), "t.csv")


def test_fit_column_labels_orders_numeric_classes_by_value():
    assert fit_labels(["10", "9", "2"] * 20, (), None).classes == ["2", "9", "10"]


def test_fit_column_labels_adds_source_to_parameter_error():
    with pytest.raises(ParameterError, match="^t.csv, column 'y': ") as error:
        fit_labels(["left", "stayed"], ["lfet"])
    assert error.value.parameter == "positive_label"


@pytest.mark.parametrize("label", ["", "lefft", "y", "41"])
def test_fit_column_labels_reports_row_of_invalid_label(label):
    with pytest.raises(RowError) as error:
        fit_labels(["left", "stayed"] * 50 + [label], ["left"])
    assert error.value.row == 100


@pytest.mark.parametrize("weight", [-1, "", "inf"])
def test_read_weights_reports_row_of_invalid_weight(weight):
    with pytest.raises(RowError) as error:
        targets.read_weights(Column.from_values("weight", [0, weight]))
    assert error.value.row == 1
