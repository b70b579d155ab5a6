"""The feature index stores the label mapping of the transform."""

from pathlib import Path

import pytest
from support.commands import get_command_error, run_command

TABLE = "plan,autopay,churn\n" + "basic,yes,0\ngold,no,1\n" * 10


@pytest.fixture(params=["in_one_run", "index_first"])
def transformed(request):
    """The rows that the transform wrote with 0 as the positive label."""
    Path("churn_train.csv").write_text(TABLE)
    if request.param == "index_first":
        run_command("transform", "--build_featindex")
        run_command("transform", "--positive_label=0")
    else:
        run_command("transform", "--positive_label=0", "--build_featindex")
    return Path("churn_train.svm").read_text()


def test_transform_reuses_stored_mapping(transformed):
    run_command("transform", "churn_train.csv", "again.svm")
    assert [line[0] for line in transformed.splitlines()] == ["1", "0"] * 10
    assert Path("again.svm").read_text() == transformed


def test_transform_rejects_conflicting_positive_label(transformed):
    assert "--positive_label=0" in get_command_error("transform", "--positive_label=1")


def test_transform_rejects_label_outside_stored_mapping(transformed):
    Path("churn_test.csv").write_text("plan,autopay,churn\nbasic,yes,2\n")
    assert "churn_test.csv, line 2: column 'churn': the label '2'" in get_command_error("transform")
