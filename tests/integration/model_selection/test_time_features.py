"""Time features and excluded columns, as the commands, the estimators and the export show them."""

import html
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from support import role_cases as cases
from support.commands import parse_csv_records, run_command
from support.fitting import fit_random_weights, fit_table

import fmchurn
from fmchurn import FMClassifier
from fmchurn.exceptions import ExcludedColumnWarning

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def make_tables(generator):
    train, test = generator(np.random.default_rng(0), 1)
    return train[train.customer_id < "K2"] if "customer_id" in train else train, test[:300]


@pytest.mark.parametrize("form", ["timestamp", "snapshot", "year_month"])
def test_records_signature_has_time_features(form):
    generator = {"timestamp": cases.make_hourly_events, "snapshot": cases.make_seasonal_panel}
    train, test = make_tables(generator.get(form, cases.make_year_month_panel))
    rng, times = np.random.default_rng(1), ["", "1969-12-31 23:00", "2024-02-29", "2100-03-01"]
    times += (
        (np.datetime64("1900") + rng.integers(2**33, size=196).astype("m8[s]")).astype(str).tolist()
    )
    times += [str(np.datetime64("2027-01-01T00:00:00") + np.timedelta64(s, "s")) for s in (-1, 0)]
    test = test[: len(times)].drop(columns="churn").assign(joined="2019-05-05")
    if form == "timestamp":
        train = train.assign(
            shown_at=train.shown_at + rng.integers(3, size=len(train)) * pd.Timedelta(days=364)
        )
        test["shown_at"] = times
    elif form == "snapshot":
        test["month"] = times
    else:
        test["month"] = rng.choice(["1", "02", "7.0", "Sept", "DECEMBER", "", "13"], len(test))
        test["year"] = rng.choice([2019, 2024, 2031, np.nan], len(test))
    if form != "timestamp":
        train = train.assign(
            joined=cases.START - train.customer_id.str[1:].astype(int).to_numpy().astype("m8[D]")
        )
    train.to_csv("t.csv", index=False)
    fit_random_weights("t.csv", "--label=churn")
    model = fmchurn.load("FM_churn.pb")
    cycles = [field.cycle for field in model.encoder.fields if field.cycle]
    assert cycles == ["month", "weekday", "hour"][: 3 if form == "timestamp" else 1]
    inputs = {
        field.name: tf.constant(
            test[field.name].astype(float if field.is_purely_numeric else str).tolist(),
            tf.float64 if field.is_purely_numeric else tf.string,
        )
        for field in model.encoder.inputs
    }
    actual = tf.saved_model.load("FM_churn.pb/1").signatures["records"](**inputs)["output"]
    np.testing.assert_allclose(actual, model.predict(test), atol=1e-6)


@pytest.mark.parametrize("generator", [cases.make_seasonal_panel, cases.make_year_month_panel])
def test_season_is_attributed_but_is_no_reason(generator):
    train, test = make_tables(generator)
    train.to_csv("t.csv", index=False)
    test.to_csv("new.csv", index=False)
    assert "cyclic features: month" in fit_random_weights("t.csv", "--label=churn")
    assert fmchurn.load("FM_churn.pb").explain(test)["month"].abs().min() > 0
    for flags in ([], ["--top=50"]):
        records = parse_csv_records(run_command("predict", "new.csv", "--reasons=9", *flags).out)
        reasons = {v for record in records for k, v in record.items() if k.startswith("reason")}
        assert reasons - {""} == {"tickets", "contract", "fee"}
    page = html.unescape(Path("FM_churn.pb/1/report.html").read_text())
    assert "<h2>By period</h2>" in page and "<td>2025-12</td>" in page and "month (month)" in page


def test_attributions_of_timestamp_include_its_cycles(plans):
    train, _ = make_tables(cases.make_hourly_events)
    x = train.drop(columns="churn")
    estimator = FMClassifier().fit(x, train.churn)
    values, scores = estimator.explain(x), estimator.decision_function(x)
    assert list(values) == [
        "shown_at",
        "device",
    ] and estimator.feature_importances_.sum() == pytest.approx(1)
    np.testing.assert_allclose(values.sum(axis=1), scores - scores.mean(), atol=1e-6)


@pytest.mark.parametrize("source", ["frame", "parquet"])
def test_category_dtype_is_obeyed(plans, source):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"size": pd.Categorical(size := rng.integers(30, size=500)), "n": size})
    table["churn"] = rng.random(500) < size / 30
    table.to_parquet("t.parquet")
    if source == "frame":
        FMClassifier().fit(table[["size", "n"]], table.churn)
    else:
        fit_table("t.parquet")
    assert plans[0].summary.roles == {"size": "category", "n": "number", "churn": "label"}


def test_each_excluded_column_warns_with_option_that_keeps_it(plans):
    table, _ = cases.make_seasonal_panel(np.random.default_rng(0), 1)
    table = table[:9000].assign(country="UK", event=range(9000), unused=1)
    x, y = table.drop(columns="churn"), table.churn
    with pytest.warns(ExcludedColumnWarning) as caught:
        FMClassifier(drop="unused").fit(x, y)
    messages = {
        str(w.message).split(":")[0]: str(w.message)
        for w in caught
        if w.category is ExcludedColumnWarning
    }
    assert list(messages) == ["customer_id", "month", "country", "event"]
    for name, message in messages.items():
        with pytest.warns(ExcludedColumnWarning):
            model = FMClassifier(**{message.split("`")[1]: name}).fit(x, y).model_
        assert name in model.encoder.field_names
