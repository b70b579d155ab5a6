"""`fit` on split categories, sets, free text and dates. All data is synthetic."""

import re
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from sklearn.metrics import roc_auc_score
from support.commands import (
    fit_with_sgd,
    get_command_error,
)
from support.references import sigmoid
from support.synthetic import make_customers, make_model

import fmchurn
from fmchurn.model.saved_model import export_model

WORDS = ["the", "bill,", "was", "Fine.", "SLOW!", "router", "again", "thanks", "网速很慢", "ok"]


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """A model in which only the tokens t0 and t1 matter, test rows, and the output of `fit`."""
    rng, names = np.random.default_rng(0), [f"t{index}" for index in range(15)]
    sets = [rng.choice(names, size, replace=False) for size in rng.integers(2, 7, 1500)]
    scores = np.array([4 * ("t0" in tokens) + 4 * ("t1" in tokens) - 3 for tokens in sets])
    born = pd.Timestamp("1935-01-01") + pd.to_timedelta(rng.integers(0, 45 * 365, 1500), "D")
    table = pd.DataFrame({"has": map("|".join, sets), "born": born.strftime("%d%b%y").str.upper()})
    table["note"] = [" ".join(rng.choice(WORDS, 7)) for _ in range(1500)]
    table["zoned"] = rng.choice([f"2024-01-0{day} 08:00:00 CST +0800" for day in (1, 2)], 1500)
    table["churn"] = (rng.random(1500) < sigmoid(scores)).astype(int)
    with chdir(directory := tmp_path_factory.mktemp("fitted")):
        table[:1200].to_csv("t.csv", index=False)
        output = fit_with_sgd("t.csv", "--multi_valued=note")
    return fmchurn.load(directory / "FM_churn.pb"), table[1200:], output


@pytest.mark.parametrize(
    "pattern",
    [
        "has +set: 15 values",
        "note +words: 13 values",
        "zoned +date",
        "born +date.*a two-digit year means 1925 to 2024",
    ],
)
def test_fit_describes_field(fitted, pattern):
    assert re.search(pattern, fitted[2])


def test_fit_learns_set_column(fitted):
    model, table, _ = fitted
    assert roc_auc_score(table.churn, model.predict(table)) > 0.85


def test_loaded_model_reads_iso_dates_as_two_digit_years(fitted):
    model, table, _ = fitted
    iso = pd.to_datetime(table.born.str[:5] + "19" + table.born.str[5:], format="%d%b%Y")
    np.testing.assert_array_equal(
        model.predict(table.assign(born=iso.astype(str))), model.predict(table)
    )


@pytest.mark.filterwarnings("ignore:.*counted as")
def test_exported_graph_splits_same_categories():
    training = {
        "region": ["NA", "EU", ""],
        "voucher": ["$10", "€10", "none"],
        "code": ["aB3x", "Ab3X", "zz9"],
        "markets": ["NA|EU", "EU|APAC", "APAC|EU"],
    }
    table = pd.DataFrame({name: values * 20 for name, values in training.items()})
    table.loc[0, "markets"] = ""
    model = make_model(table)
    assert [len(field.vocabulary) for field in model.encoder.fields] == [3, 3, 3, 4]
    columns = {
        "region": ["NA", " na ", "", "NULL", "eu", "Na"],
        "voucher": ["$10", "€10", "£10", "10", " €10", "NONE"],
        "code": ["aB3x", " Ab3X", "AB3X", "ZZ9", '"aB3x"', ""],
        "markets": ["NA", "na|EU", "EU|N/A", "", "NULL", "EU"],
    }
    signature = tf.saved_model.load(str(export_model(model, Path("export")))).signatures["records"]
    actual = signature(**{name: tf.constant(values) for name, values in columns.items()})["output"]
    np.testing.assert_allclose(actual, model.predict(pd.DataFrame(columns)), atol=1e-6)


def test_report_shows_effects_of_tokens(fitted):
    page = (fitted[0].directory / "report.html").read_text()
    effects = dict(re.findall(r"(?s)<tr><td>(t\d+)</td>.*?>([-+][\d.]+)<", page))
    assert min(float(effects.pop(name)) for name in ("t0", "t1")) > 20  # percentage points
    assert max(abs(float(effect)) for effect in effects.values()) < 10


@pytest.mark.parametrize("zone", ["CST", "IST", "bst"])
def test_fit_rejects_ambiguous_zone(zone):
    table = make_customers(300)
    table.assign(joined=table.joined + f" 10:30:00 {zone}").to_csv("t.csv", index=False)
    error = get_command_error("fit", "t.csv", "--label=churn")
    assert "line 2: column 'joined'" in error and "write an offset" in error


def test_fit_rejects_description_row():
    table = make_customers(300)[["spend", "joined", "plan", "churn"]]
    header, rows = table.to_csv(index=False).split("\n", 1)
    Path("t.csv").write_text(f"{header}\nAmount billed,Day of signing,Tariff,Did they go\n{rows}")
    error = get_command_error("fit", "t.csv", "--label=churn", "--positive_label=Yes")
    assert "line 2:" in error and "descriptions" in error


def test_fit_and_transform_reject_unknown_positive_label_identically():
    Path("t.csv").write_text("plan,autopay,churn\n" + "basic,yes,left\ngold,no,stayed\n" * 20)
    flag = "--positive_label=lfet"
    transform_error = get_command_error("transform", "t.csv", "t.svm", "--build_featindex", flag)
    fit_error = get_command_error("fit", "t.csv", "--label=churn", flag)
    assert transform_error.split(": ")[-1] == fit_error.split(": ")[-1]
    assert list(Path().iterdir()) == [Path("t.csv")]
