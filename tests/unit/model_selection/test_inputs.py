"""Reading training data and test files."""

import pandas as pd
import pytest
from support.files import write_libsvm
from support.fitting import assert_batches_equal, build_plan, load_table
from support.paths import GOLDEN, SHARED, needs_shared
from support.synthetic import make_customers

from fmchurn.exceptions import DataError, InputError, ParameterError

CUSTOMERS = make_customers(101)


@pytest.mark.parametrize(
    ("last_label", "options", "message"),
    [
        ("", {}, "line 102: column 'churn'.* blank"),
        ("", {"positive_label": ["Yes"]}, "line 102: column 'churn'.* blank"),
        ("41", {}, "line 102: column 'churn'.*'41' is neither"),
        ("41", {"positive_label": ["Yes"]}, "line 102: column 'churn'.*'41' looks like"),
        ("No", {"label": "tenure"}, "`loss_fuc=Squared_error`"),
        ("No", {"weight_column": "plan"}, "line 2: column 'plan'"),
        ("No", {"loss_fuc": "Squared_error"}, "is not a number"),
    ],
)
def test_invalid_targets_are_rejected(last_label, options, message):
    table = CUSTOMERS.assign(churn=[*CUSTOMERS.churn[:-1], last_label])
    with pytest.raises(InputError, match=message):
        load_table(table, **options)


def test_weights_that_leave_one_class_are_rejected():
    with pytest.raises(DataError, match="two classes"):
        load_table(CUSTOMERS.assign(w=(CUSTOMERS.churn == "Yes") * 1), weight_column="w")


@pytest.mark.parametrize(
    ("test", "message"),
    [
        (CUSTOMERS.drop(columns="churn"), "test.csv has no label column"),
        (CUSTOMERS.drop(columns="plan"), "test.csv has no column 'plan'"),
        (CUSTOMERS.assign(churn="maybe"), "test.csv, line 2: column 'churn'"),
    ],
)
def test_invalid_test_file_is_rejected(test, message):
    with pytest.raises(InputError, match=message):
        load_table(CUSTOMERS, test=test)


@pytest.mark.parametrize("name", ["oversampled.csv", "repeated.csv"])
def test_test_file_that_overlaps_training_gets_warning(case_files, name):
    table = pd.read_csv(case_files / name, dtype=str).rename(columns={"customer_id": "客户"})
    table = table.sample(frac=1, random_state=0)
    [warning] = build_plan(table[500:], test=table[:500]).summary.warnings
    assert "of the 500 rows of test.csv repeat a training row" in warning


def test_libsvm_duplicates_stay_on_one_side(case_files):
    table = pd.read_csv(case_files / "oversampled.csv")
    write_libsvm("train.svm", 50 + 9 * table.filter(like="x").to_numpy(), table.churn)
    description = build_plan("train.svm", None).validation_set.description
    assert "with each row's copies on one side only" in description


def test_libsvm_rejects_column_option():
    with pytest.raises(ParameterError) as raised:
        load_table(GOLDEN / "onehot_train.svm", None, drop=["x"])
    assert (raised.value.parameter, raised.value.value) == ("drop", ["x"])


@needs_shared
def test_french_excel_copy_gives_same_training_rows():
    expected = load_table(SHARED / "tables/orange.csv", "Churn", solver="sgd")
    path = SHARED / "tables/orange-french-excel.csv"
    actual = load_table(path, "Churn", solver="sgd", positive_label=["VRAI"])
    assert_batches_equal(actual.full_set.train, expected.full_set.train)
    assert actual.groups is expected.groups is None
