"""What training stores about a column's type and format, and how `predict` applies it.

The models share one synthetic table, so that the training step is compiled once.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.commands import fit_with_sgd, get_command_error, predict_scores, run_command
from support.references import sigmoid
from support.scoring_models import SUMMARY_ROWS, make_accounts, write_with_summary_row

import fmchurn

ROW_COUNT = 1500
TIMESTAMP_FORMATS = {
    "bigquery": "%Y-%m-%d %H:%M:%S UTC",
    "snowflake": "%Y-%m-%d %H:%M:%S.000 -0800",
    "oracle": "%d-%b-%Y %H:%M",
    "unpadded": "%Y/%-m/%-d %-H:%-M:%-S",
}
VERSION_EFFECTS = {"1.1": -2, "1.10": 2, "beta": 0}


@pytest.fixture(scope="module")
def table():
    """Churn depends on `version`, and on one time that six columns hold in different types."""
    rng, accounts = np.random.default_rng(0), make_accounts(ROW_COUNT)
    days, versions = rng.uniform(0, 1500, ROW_COUNT), rng.choice(list(VERSION_EFFECTS), ROW_COUNT)
    tenure = pd.Series(pd.to_timedelta(days, "D")).dt.floor("s").dt.as_unit("ns")
    times = (pd.Timestamp("2020-01-01") + tenure).dt.as_unit("us")
    logit = (days - 750) / 200 + list(map(VERSION_EFFECTS.get, versions))
    return pd.DataFrame(
        {
            # Amounts such as 5.733 are ambiguous, and one has a decimal comma.
            "amount": ["2,5", *(accounts.amount[1:] + 1).map("{:.3f}".format)],
            "signup": accounts.signup,
            "balance": np.where(accounts.index % 9, accounts.amount.round(2), np.inf),
            "version": versions,
            **{name: times.dt.strftime(form) for name, form in TIMESTAMP_FORMATS.items()},
            "tenure": tenure,
            "ends": times.mask(days > 1200, pd.Timestamp("9999-12-31")),
            "churn": (rng.random(ROW_COUNT) < sigmoid(logit)).astype(int),
        }
    )


@pytest.fixture(scope="module")
def trained(table, tmp_path_factory):
    """A directory with the models `iso`, `european` and `typed`, and a log of each one's `fit`."""
    directory = tmp_path_factory.mktemp("trained")
    table.to_csv(directory / "iso.csv", index=False)
    table.replace({"amount": {"2,5": "abc"}}).to_parquet(directory / "typed.parquet")
    european = table.assign(
        amount=["abc", *table.amount[1:].str.replace(".", ",")],
        signup=table.signup.dt.strftime("%d/%m/%Y"),
    )
    european.to_csv(directory / "european.csv", index=False, sep=";", decimal=",")
    for path in list(directory.iterdir()):
        log = fit_with_sgd(path, f"--export_dir={directory / path.stem}")
        path.with_suffix(".log").write_text(log)
    return directory


def get_field(trained, name, model="iso"):
    return fmchurn.load(trained / model).encoder.get_field(name)


def predict_as_csv(table, model_directory):
    table.to_csv("input.csv", index=False)
    return predict_scores("input.csv", f"--model={model_directory}")


def select_row_near(table, day):
    """Return the one row whose tenure is closest to `day`."""
    return table.loc[[(table.tenure.dt.days - day).abs().idxmin()]]


def test_fit_stores_locale_formats(trained):
    fields = json.loads((trained / "european/1/model.json").read_text())["encoder"]["fields"]
    actual = [(field["kind"], field["convention"]) for field in fields[:2]]
    assert actual == [("number", ","), ("date", "dmy")]


def test_training_locale_does_not_change_scores(trained):
    expected = predict_scores(trained / "iso.csv", f"--model={trained}/iso")
    actual = predict_scores(trained / "european.csv", f"--model={trained}/european")
    np.testing.assert_array_equal(actual, expected)


def test_fit_counts_single_decimal_comma_as_unknown(trained):
    assert "amount: 1 unknown" in (trained / "iso.log").read_text()
    assert get_field(trained, "amount").knots[-1] <= 10


def test_fit_rejects_mixed_decimals_if_separator_suggests_comma(table):
    table[["amount", "version", "churn"]][:300].to_csv("input.csv", index=False, sep=";")
    assert "--decimal" in get_command_error("fit", "input.csv", "--label=churn")


def test_fit_excludes_infinity_from_knots(trained):
    balance = get_field(trained, "balance", "typed")
    assert balance.knots[-1] <= 9 and not balance.vocabulary


@pytest.mark.parametrize("name", SUMMARY_ROWS)
def test_fit_rejects_summary_row_with_its_line(name):
    fragments = write_with_summary_row("input.csv", name)
    error = get_command_error("fit", "input.csv", "--label=churn")
    assert [fragment for fragment in fragments if fragment not in error] == []


def test_numerically_equal_version_strings_are_distinct_categories(trained, table):
    assert set(get_field(trained, "version").vocabulary) == set(VERSION_EFFECTS)
    rows = pd.concat([select_row_near(table, 750)] * 2).assign(version=["1.1", "1.10"])
    short, long = predict_as_csv(rows, trained / "iso")
    assert short < 0.3 and long > 0.7


@pytest.mark.parametrize("dialect", TIMESTAMP_FORMATS)
def test_fit_reads_timestamp_as_date(trained, table, dialect):
    field = get_field(trained, dialect)
    start = (pd.Timestamp("2020-01-01") - pd.Timestamp("1970-01-01")).days
    assert field.column_type == "date"
    expected = start + table.tenure.agg(["min", "max"]).dt.total_seconds() / 86400
    np.testing.assert_allclose([field.knots[0], field.knots[-1]], expected, atol=0.5)


def test_model_of_timestamps_scores_iso_dates(trained, table):
    rows = pd.concat([select_row_near(table, 31), select_row_near(table, 1430)])
    dates = dict.fromkeys(TIMESTAMP_FORMATS, ["2020-02-01", "2023-12-01"])
    early, late = predict_as_csv(rows.assign(version="beta", **dates), trained / "iso")
    assert early < 0.2 and late > 0.8


def test_duration_scores_are_independent_of_unit(trained, table):
    model, flag = fmchurn.load(trained / "typed"), f"--model={trained}/typed"
    expected = predict_scores(trained / "typed.parquet", flag)[1:]
    assert model.encoder.get_field("tenure").column_type == "duration" and expected.std() > 0.2
    table[1:].astype({"tenure": "m8[us]"}).to_parquet("input.parquet", index=False)
    np.testing.assert_array_equal(predict_scores("input.parquet", flag), expected)
    frame = table[1:].astype({"tenure": "m8[s]"})
    np.testing.assert_array_equal(predict_as_csv(frame, model.directory), expected)
    np.testing.assert_allclose(model.predict(frame), expected, atol=1e-7)


def test_int96_timestamps_score_as_text(trained, table):
    rows = pa.Table.from_pandas(table[1:200].astype({"tenure": str}), preserve_index=False)
    pq.write_table(rows, "input.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    actual = predict_scores("input.parquet", f"--model={trained}/iso")
    np.testing.assert_array_equal(actual, predict_as_csv(table[1:200], trained / "iso"))


@pytest.mark.parametrize(
    ("unit", "zone"), [("s", "UTC"), ("ms", "Asia/Kolkata"), ("ns", "America/New_York")]
)
def test_timestamp_scores_are_independent_of_unit_and_zone(trained, table, unit, zone):
    rows = table[1:200].query("ends < '3000-01-01'")
    ends = rows.ends.dt.tz_localize("UTC").dt.as_unit(unit).dt.tz_convert(zone)
    rows.assign(ends=ends).to_parquet("input.parquet", index=False)
    actual = predict_scores("input.parquet", f"--model={trained}/iso")
    np.testing.assert_array_equal(actual, predict_as_csv(rows, trained / "iso"))


def test_predict_prints_warning_stored_by_train(quick_run):
    Path("input.svm").write_text("1 3:1\n")
    err = run_command("predict", "input.svm", f"--model={quick_run}").err
    assert "warning: the model is worse than the base rate" in err
