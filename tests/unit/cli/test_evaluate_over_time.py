"""Metrics by period, drift and leaks in `evaluate` and `predict`. A linear model stands in."""

import re

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from support import role_cases as cases
from support.commands import run_command
from support.fitting import fit_table, patch_linear_solver
from support.synthetic import write_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(params=cases.VARIANTS)
def variant(request):
    return request.param


@pytest.fixture
def fit(monkeypatch):
    """A function that fits a table, and writes the model to the default directory."""
    patch_linear_solver(monkeypatch)

    def fit_and_write(table):
        table.to_parquet("train.parquet", index=False)
        write_model(model := fit_table("train.parquet"))
        return model

    return fit_and_write


def run_on(command, table):
    table.to_csv("new.csv", index=False)
    return run_command(command, "new.csv")


def find_drifted_columns(table):
    return set(re.findall(r"(?m)^  (\S+) +[\d.]+ +moved", run_on("evaluate", table).out))


def make_panel(rng, scale):
    """A third of the customers, to save time."""
    return [t[t.customer_id.str[-1] < "4"] for t in cases.make_leaky_panel(rng, scale)]


def test_latest_period_is_steady_and_changed_leak_is_named(variant, fit):
    train, test, names = cases.make_variant(variant, make_panel)
    fit(train)
    month = train[names["month"]]
    out = run_on("evaluate", train[month == "2025-12"]).out
    assert "No column has drifted" in out and re.search(
        rf"{names['fee']} +0\.0[01]\d\d +steady", out
    )
    assert find_drifted_columns(train[month == "2024-06"]) == {names["fee"]}
    out = run_on("evaluate", test).out
    assert re.search(f"worse, and the probable leak in .*{names['days_billed']}", out)
    assert "so refit it" not in out


@pytest.mark.parametrize("generator", [cases.make_seasonal_panel, cases.make_year_month_panel])
def test_period_table_matches_sklearn(fit, generator):
    train, _ = generator(np.random.default_rng(0), 1)
    model, out = fit(train), run_on("evaluate", train).out
    assert (
        "appear to be the training rows" in out and len(re.findall(r"\n  202\d-\d\d ", out)) == 24
    )
    rows = train[-(count := (train.month[-5000:] == train.month.iloc[-1]).sum()) :]
    scores = model.predict(rows)
    expected = f"{count:,} +{rows.churn.mean():.1%} +{scores.mean():.1%}"
    assert re.search(rf"2025-12 +{expected} +{roc_auc_score(rows.churn, scores):.3f}\n", out)


def test_whole_table_that_is_sorted_by_signup_does_not_drift(fit):
    rng, days = np.random.default_rng(0), np.arange(8000) // 8
    table = pd.DataFrame(
        {"joined": cases.START + days.astype("m8[D]"), "fee": rng.normal(days / 300)}
    )
    assert fit(table.assign(churn=rng.random(8000) < 0.2)).validation.split.is_by_time
    assert not find_drifted_columns(table[::2]) and not find_drifted_columns(table[-900:])


def test_tail_drift_is_named_by_both_commands(variant, fit):
    train, test, names = cases.make_variant(variant, cases.make_tailed_columns)
    fit(train)
    test, rng = test[:6000], np.random.default_rng(1)
    overdue, fee, store = (names[name] for name in ("overdue", "fee", "store"))
    assert not find_drifted_columns(test) and "moved" not in run_on("predict", test).err
    changes = {fee: test[fee].mask(rng.random(6000) < 0.08, 999_999)}
    changes[store] = cases.to_codes("s", rng.integers(5, size=6000))
    for factor in (100, 0.01):
        shifted = test.assign(**changes, **{overdue: factor * test[overdue]})
        assert find_drifted_columns(shifted) == {overdue, fee, store}
        notes = run_on("predict", shifted).err
        assert set(re.findall(r"(\S+) has moved far", notes)) == {overdue, fee, store}
