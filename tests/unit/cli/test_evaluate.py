"""The `evaluate` command, against direct calculations. Labels are drawn from the model itself."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.commands import get_command_error, run_command
from support.paths import ROOT
from support.references import sigmoid
from support.reports import assert_valid_page
from support.synthetic import make_customers, make_model, write_model

from fmchurn.data.labels import MulticlassLabels
from fmchurn.model.metadata import SplitInfo, ValidationInfo

COSTS = ["--contact_cost=1", "--save_value=5"]
COLUMNS = ["customer", "plan", "region", "colour", "tenure", "spend", "churn"]


@pytest.fixture(scope="module")
def training():
    return make_customers(500)[COLUMNS]


@pytest.fixture(scope="module")
def model(training):
    model = make_model(training, id_columns=["customer"])
    return replace(model, weights=model.weights._replace(b=model.weights.b - 1))


@pytest.fixture(scope="module")
def table(model):
    table = make_customers(1000, seed=1)[COLUMNS]
    is_positive = np.random.default_rng(2).random(1000) < model.predict(table)
    return table.assign(churn=np.where(is_positive, "yes", "no"))


@pytest.fixture(scope="module")
def multiclass_model(training):
    return make_model(training, "colour", MulticlassLabels(["blue", "green", "red"]), ["customer"])


@pytest.fixture(scope="module")
def regression_model(training):
    return make_model(training, "tenure", None, ["customer"])


def write_inputs(model, table):
    if not Path("FM_churn.pb").exists():
        write_model(model)
    table.to_csv("later.csv", index=False)


def run_evaluate(model, table, *flags):
    write_inputs(model, table)
    return run_command("evaluate", "later.csv", *flags).out


def add_validation(model, **metrics):
    split = SplitInfo("", 1000, 1000, False, 0.02)
    return replace(model, validation=ValidationInfo(metrics, metrics, metrics, split))


def parse_table(out, title):
    lines = out.split(title + "\n")[1].split("\n\n")[0].splitlines()
    header, *rows = (re.split(r"  +", line.strip()) for line in lines)
    return pd.DataFrame([dict(zip(header, row, strict=False)) for row in rows]).set_index(header[0])


def compute_auc(model, table):
    scores, is_positive = model.predict(table), table.churn == "yes"
    return (np.sign(scores[is_positive][:, None] - scores[~is_positive]).mean() + 1) / 2


def test_metric_lines_match_definitions(model, table):
    out = run_evaluate(add_validation(model, auc=0.7, log_loss=0.5), table)
    scores = model.predict(table)
    log_loss = -np.log(np.where(table.churn == "yes", scores, 1 - scores)).mean()
    assert "[at training] auc: 0.7000 log_loss: 0.5000\n" in out
    assert f"[now] auc: {compute_auc(model, table):.4f} log_loss: {log_loss:.4f}" in out


def test_summary_states_rates_and_auc(model, table):
    out, rate = run_evaluate(model, table), (table.churn == "yes").mean()
    assert f"In the 1,000 rows of later.csv, the positive rate is {rate:.1%}" in out
    assert f"the mean prediction is {model.predict(table).mean():.1%}.\n" in out
    assert f"The AUC is {compute_auc(model, table):.3f} (95% interval: " in out


def test_gains_table_matches_sorted_deciles(model, table):
    table = table.assign(score=model.predict(table), actual=table.churn == "yes")
    table = table.drop_duplicates("score")[:400]
    out = run_evaluate(model, table[COLUMNS])
    deciles = table.sort_values("score", ascending=False).groupby(np.arange(400) // 40)
    gains, rates = parse_table(out, "gains by decile"), deciles.actual.mean()
    recall = deciles.actual.sum().cumsum() / table.actual.sum()
    columns = {"predicted": deciles.score.mean(), "actual": rates, "found so far": recall}
    for name, expected in columns.items():
        actual = gains[name].str.rstrip("%").astype(float) / 100
        assert list(actual) == pytest.approx(list(expected), abs=0.00051)
    assert list(gains["lowest score"]) == [f"{score:.4f}" for score in deciles.score.min()]
    assert list(gains.lift) == [f"{rate / table.actual.mean():.2f}" for rate in rates]
    assert f"the top 10% hold {recall[0]:.0%} of the rows where churn is yes" in out


@pytest.mark.parametrize(("cost", "value"), [(50, 90), (1, 500), (0, 1), (0.3, 0.75)])
def test_threshold_maximizes_profit_with_tied_scores(model, table, cost, value):
    table = pd.concat([table, table[::3].assign(churn="no")], ignore_index=True)
    out = run_evaluate(model, table, f"--contact_cost={cost}", f"--save_value={value}")
    scores, is_positive = model.predict(table).astype(np.float32), table.churn.to_numpy() == "yes"

    def compute_profit(threshold):
        return value * is_positive[scores >= threshold].sum() - cost * (scores >= threshold).sum()

    threshold = float(re.search(r"a score of (\S+) or more", out)[1])
    assert compute_profit(threshold) == max(map(compute_profit, np.unique(scores)))
    assert f"({(scores >= threshold).sum():,} rows)" in out
    assert f"a profit of {compute_profit(threshold):,.2f}." in out


def test_unprofitable_costs_select_no_rows(model, table):
    assert "contact nobody" in run_evaluate(model, table, "--contact_cost=9", "--save_value=8")


def test_unlabeled_table_gets_only_drift(model, table):
    out = run_evaluate(model, table.drop(columns="churn").assign(region="North"))
    assert "only drift is measured" in out and "[now]" not in out and "gains" not in out
    assert "1 column drifted since training, led by region: 100% of rows are North" in out
    drifts = parse_table(out, "drift from training")
    assert list(drifts.verdict) == ["moved a lot"] + ["steady"] * 4
    assert drifts["what grew most"]["region"].startswith("100% of rows are North")
    assert drifts["stability index"].astype(float).is_monotonic_decreasing


def test_small_table_reports_no_drift(model, training):
    assert "No column has drifted" in run_evaluate(model, training[:20])


def test_training_rows_are_recognized(model, training):
    assert "appear to be the training rows" in run_evaluate(model, training)


@pytest.mark.parametrize(
    ("offset", "verdict"), [(0.1, "become worse"), (0.02, "sampling error"), (-0.1, "better here")]
)
def test_auc_change_is_compared_with_intervals(model, table, offset, verdict):
    model = add_validation(model, auc=compute_auc(model, table) + offset, log_loss=0.5)
    assert verdict in run_evaluate(model, table)


@pytest.mark.parametrize(("logit", "direction"), [(3, "low"), (-3, "high")])
def test_biased_predictions_are_reported(model, table, logit, direction):
    is_positive = np.random.default_rng(0).random(1000) < sigmoid(logit)
    out = run_evaluate(model, table.assign(churn=np.where(is_positive, "yes", "no")))
    assert f"significantly too {direction}" in out


def test_one_class_has_no_auc(model, table):
    assert "AUC is undefined" in run_evaluate(model, table.assign(churn="no"), "--report=r.html")
    assert_valid_page(Path("r.html").read_text())


def test_repeated_group_counts_once_in_interval(model, table):
    model = replace(model, encoder=replace(model.encoder, group_column="customer"))
    outputs = [run_evaluate(model, pd.concat([table] * count)) for count in (1, 4)]
    assert len({re.search(r"interval: .*?\)", out)[0] for out in outputs}) == 1


def test_blank_and_unknown_labels_in_named_column_are_excluded(model, table):
    expected = re.search(r"\[now].*", run_evaluate(model, table[15:]))[0]
    renamed = table.rename(columns={"churn": "gone"})
    renamed.loc[:9, "gone"], renamed.loc[10:14, "gone"] = None, "paused"
    write_inputs(model, renamed)
    _, out, err = run_command("evaluate", "later.csv", "--label=gone")
    assert "5 rows with labels that training never saw" in err and "15 rows without" in err
    assert expected in out


def test_weights_equal_repeated_rows(model, table):
    model = replace(model, encoder=replace(model.encoder, weight_column="count"))
    counts = np.arange(1000) % 4
    weighted = run_evaluate(model, table.assign(count=counts), "--report=r.html")
    repeated = run_evaluate(model, table.loc[table.index.repeat(counts)])
    assert weighted.split("[now]")[1].startswith(repeated.split("[now]")[1])


def test_regression_reports_rmse_with_interval(regression_model, table):
    out = run_evaluate(add_validation(regression_model, rmse=1.0), table)
    squares = (regression_model.predict(table) - table.tenure) ** 2
    rmse = squares.mean() ** 0.5
    assert f"[now] rmse: {rmse:.4f}" in out and "become worse" in out
    low, high = map(float, re.search(r"interval: (\S+) to (\S+)\)", out).groups())
    assert (high - low) / 2 == pytest.approx(squares.sem() / rmse, rel=0.02)


def test_multiclass_reports_gains_per_class(multiclass_model, table):
    assert run_evaluate(multiclass_model, table).count("gains by decile, for") == 3


def test_multiclass_costs_require_rank_by(multiclass_model, table):
    write_inputs(multiclass_model, table)
    assert "--rank_by" in get_command_error("evaluate", "later.csv", *COSTS)


def test_rank_by_reports_profit_of_one_class(multiclass_model, table):
    out = run_evaluate(multiclass_model, table, "--rank_by=red", *COSTS)
    scores = multiclass_model.predict(table)[:, 2]
    profits = (5 * (table.colour == "red") - 1).groupby(-scores).sum().cumsum()
    assert f"a profit of {profits.max():,.2f}." in out and out.count("gains by decile") == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (COSTS, "has no labels"),
        (["--contact_cost=1"], "must both be set"),
        (["--contact_cost=1", "--save_value=nan"], "must both be set"),
        (["--label=left"], "no column 'left'"),
        (["--rank_by=yes"], "--rank_by"),
        (["--report=later.csv"], "also an input"),
    ],
)
def test_invalid_flags_are_rejected(model, table, flags, message):
    write_inputs(model, table.drop(columns="churn"))
    assert message in get_command_error("evaluate", "later.csv", *flags)


def test_regression_rejects_costs(regression_model, table):
    write_inputs(regression_model, table)
    assert "needs a classifier" in get_command_error("evaluate", "later.csv", *COSTS)


@pytest.mark.parametrize("model_format", ["format_1", "format_2"])
def test_released_model_gets_report(model_format):
    directory = ROOT / "tests" / "released" / model_format
    arguments = directory / "synthetic.csv", f"--model={directory}/model", "--report=r.html"
    assert "drift from training" in run_command("evaluate", *arguments).out
    assert_valid_page(Path("r.html").read_text(), min_chart_count=4)
