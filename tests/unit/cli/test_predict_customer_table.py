"""`predict` on a table with categories, numbers and dates, and with a formula as a column name."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from support.commands import get_command_error, parse_csv_records, parse_scores, run_command
from support.references import compute_shapley_by_enumeration
from support.synthetic import make_customers, make_model, write_model

import fmchurn
from fmchurn.preprocessing.batches import encode_frame

UNSAFE_NAME = "=套餐<script>"
TABLE = make_customers(300).rename(columns={"plan": UNSAFE_NAME})


@pytest.fixture(scope="module")
def model():
    return make_model(TABLE, id_columns=["customer"])


@pytest.fixture(autouse=True)
def exported_model(model, empty_working_directory):
    write_model(model)


def run_predict(table, *flags):
    table.to_csv("new.csv", index=False)
    return run_command("predict", "new.csv", *flags)


def test_predict_copies_ids_and_prints_auc():
    _, out, err = run_predict(TABLE)
    assert [row["customer"] for row in parse_csv_records(out)] == TABLE.customer.tolist()
    assert f"auc: {roc_auc_score(TABLE.churn == 'Yes', parse_scores(out)):.4f}" in err


def test_score_is_independent_of_other_rows_and_column_order():
    expected = parse_scores(run_predict(TABLE).out)
    reordered = TABLE.iloc[::-1, -2::-1].assign(extra="x")  # and without the label
    assert (parse_scores(run_predict(reordered).out)[::-1] == expected).all()
    assert parse_scores(run_predict(TABLE[7:8]).out) == expected[7]


def test_typed_frame_scores_as_file():
    typed = TABLE.assign(joined=pd.to_datetime(TABLE.joined), tenure=TABLE.tenure * 1.0)
    expected = parse_scores(run_predict(TABLE).out)
    np.testing.assert_allclose(fmchurn.load("FM_churn.pb").predict(typed), expected, atol=1e-7)


def test_reasons_are_sorted_shapley_values(model):
    x = encode_frame(model.encoder, TABLE).to_matrix().toarray()
    [row] = parse_csv_records(run_predict(TABLE[:1], "--reasons=9").out)
    actual = {row[f"reason_{i}"].lstrip("'"): float(row[f"effect_{i}"]) for i in range(1, 7)}
    assert actual == pytest.approx(compute_shapley_by_enumeration(model, x[0], x), abs=1e-4)
    assert list(actual) == sorted(actual, key=lambda name: -abs(actual[name]))
    assert row[f"value_{list(actual).index('region') + 1}"] == TABLE.region[0]


def test_output_escapes_spreadsheet_formulas():
    ids = ["=1+1", "@x", "+A1", " -A1", "-7", "007", 'a,"b"', " NA "]
    rows = parse_csv_records(run_predict(TABLE[:8].assign(customer=ids), "--reasons=6").out)
    assert [row["customer"] for row in rows] == ["'" + value for value in ids[:4]] + ids[4:]
    assert "'" + UNSAFE_NAME in rows[0].values()


def test_unseen_values_are_counted():
    table = TABLE.assign(region=TABLE.region.mask(TABLE.index < 3, "Mars"))
    assert "region: 3 unseen" in run_predict(table).err


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.assign(region="N"), "300 of 300 values in column 'region' are unknown"),
        (TABLE.assign(tenure="long"), "column 'tenure' are unknown"),
        (TABLE.drop(columns="spend"), "no column 'spend'"),
    ],
)
def test_schema_mismatch_is_rejected_without_output(table, message):
    table.to_csv("new.csv", index=False)
    assert message in get_command_error("predict", "new.csv", "--output=scores.csv")
    assert not Path("scores.csv").exists()
