from pathlib import Path

import pandas as pd
import pytest
from support.commands import run_command

from fmchurn.datasets import DEMO_FIELDS, write_demo_split, write_monthly_tables
from fmchurn.exceptions import ResourceError


def test_demo_split_numbers_rows_across_batches_and_files(monkeypatch):
    monkeypatch.setattr("fmchurn.datasets.BATCH_SIZE", 30)
    assert "wrote 103 synthetic rows" in run_command("demo", "--rows=103").out
    train, test = pd.read_csv("churn_train.csv"), pd.read_csv("churn_test.csv")
    assert list(train) == list(test) == ["customer_id", *DEMO_FIELDS, "label"]
    assert len(test) == 20 and [*train.customer_id, *test.customer_id] == list(range(1, 104))


def test_demo_split_accepts_its_own_feature_index():
    write_demo_split(5)
    for path in Path().glob("*.csv"):
        path.unlink()
    write_demo_split(5)
    assert Path("churn_test.csv").exists()


def test_monthly_tables_replace_churned_customers():
    run_command("demo", "--monthly", "--rows=2200")
    october, november = pd.read_csv("history/2025-10.csv"), pd.read_csv("november_outcomes.csv")
    assert len(list(Path("history").iterdir())) == 10 and len(november) == 200
    assert october.customer_id.isin(november.customer_id).equals(october.churn == "no")
    pd.testing.assert_frame_equal(pd.read_csv("november.csv"), november.drop(columns="churn"))


@pytest.mark.parametrize(
    ("write_files", "name"),
    [
        (write_demo_split, "churn_test.csv"),
        (write_demo_split, "churn_featindex.txt"),
        (write_monthly_tables, "november.csv"),
    ],
)
def test_existing_file_is_not_overwritten(write_files, name):
    Path(name).write_text("existing")
    with pytest.raises(ResourceError, match=f"{name} exists already"):
        write_files(20)
    assert list(Path().iterdir()) == [Path(name)] and Path(name).read_text() == "existing"
