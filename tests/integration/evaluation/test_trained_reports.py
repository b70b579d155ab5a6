"""The report and `evaluate`, for models that `fit` and train.py have trained."""

import html
import re
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.commands import MCMC_FLAGS, run_command
from support.paths import GOLDEN
from support.references import sigmoid
from support.reports import assert_valid_page
from support.synthetic import make_customers

import fmchurn


def read_page(directory):
    return Path(directory, "1", "report.html").read_text()


def test_summary_states_validation_metrics(monthly):
    model, page = fmchurn.load(monthly / "churn"), read_page(monthly / "churn")
    summary = html.unescape(re.search(r'(?s)id="summary">(.*?)</div>', page)[1])
    auc, half_width = model.metrics["FM"]["auc"], model.validation.split.ci_half_width
    rate = model.metrics["base rate"]["average_precision"]
    assert "predicts whether churn is yes" in summary
    assert f"In the 3,000 test rows, the positive rate is {rate:.1%}" in summary
    assert model.validation.split.is_by_time and model.validation.split.description in summary
    assert f"{auc:.3f} (95% interval: {auc - half_width:.3f} to {auc + half_width:.3f})" in summary
    assert f"the top 10% hold {model.metrics['FM']['top_tenth_lift'] / 10:.0%}" in summary
    assert "factors" not in summary


def test_sections_are_in_order(monthly):
    headings = re.findall("<h2>(.*?)<", read_page(monthly / "churn"))
    assert headings == [
        "Gains",
        "By period",
        "Field importance",
        "Interactions",
        "Technical details",
    ]


@pytest.mark.parametrize(("name", "min_chart_count"), [("churn", 7), ("fee", 3), ("region", 6)])
def test_charts_are_valid_for_each_task(monthly, name, min_chart_count):
    assert_valid_page(page := read_page(monthly / name), min_chart_count)
    assert "days ago" in page and ">Monthly<" in page


def test_calibration_axes_fit_low_positive_rate(monthly):
    chart = read_page(monthly / "churn").split('aria-label="Calibration"')[1].split("</svg>")[0]
    assert 4 <= max(map(float, re.findall(r">([\d.]+)%<", chart))) <= 15


def test_next_month_is_within_sampling_error(monthly, churn):
    out = run_command("evaluate", monthly / "november_outcomes.csv", churn).out
    assert "within sampling error" in out and "significantly too" not in out


def test_training_files_are_recognized(monthly, churn):
    assert (
        "appear to be the training rows" in run_command("evaluate", monthly / "history", churn).out
    )


def test_additive_data_shows_no_interactions():
    table = make_customers(1500)
    score = 2 * (table.plan == "Gold") - table.tenure / 20 + (table.region == "North")
    table["churn"] = np.random.default_rng(1).random(1500) < sigmoid(score)
    table.to_csv("table.csv", index=False)
    run_command("fit", "table.csv", "--label=churn")
    page = read_page("FM_churn.pb")
    assert "no strong interactions" in page and 'class="heat"' not in page


def test_libsvm_metrics_match_train_script(quick_run):
    auc = f"auc: {fmchurn.load(quick_run).metrics['test']['auc']:.4f}"
    flags = f"--model={quick_run}", "--report=page.html"
    out = run_command("evaluate", GOLDEN / "onehot_test.svm", *flags).out
    assert f"[at training] {auc}" in out and f"[now] {auc}" in out and "drift" not in out
    assert "slot " in Path("page.html").read_text()


@pytest.fixture(scope="module")
def degenerate(tmp_path_factory):
    """A table of degenerate columns and markup, and the directory of its model."""
    rng, row_count = np.random.default_rng(0), 300
    table = pd.DataFrame(
        {
            "<b>bold</b>": rng.choice(["<i>", "a & b", "x" * 300, None], row_count),
            "nearly constant": np.append(np.zeros(row_count - 3), [1, 2, 3]),
            "nearly empty": np.append(np.full(row_count - 4, np.nan), [1.5, 2.5, 3.5, 9]),
            "tiny": rng.normal(size=row_count) * 1e-9,
            "huge": rng.normal(size=row_count) * 1e18,
            "waited": pd.to_timedelta(rng.integers(1, 9000, row_count), "s"),
            "at": pd.to_datetime(rng.integers(9000, size=row_count), unit="s", origin="2024-01-01"),
            "rare": [f"v{i % 100}" for i in range(row_count)],
            "<u>": rng.choice(["<yes>", "no"], row_count),
        }
    )
    with chdir(directory := tmp_path_factory.mktemp("degenerate")):
        table.to_parquet("table.parquet")
        run_command("fit", "table.parquet", "--label=<u>", "--positive_label=<yes>", *MCMC_FLAGS)
    return table, directory / "FM_churn.pb"


def assert_valid_escaped_page(page):
    assert_valid_page(page)
    assert not re.search("<b>bold|<i>|<u>|<s>|<yes>", page) and "&lt;b&gt;bold" in page


def test_degenerate_columns_get_valid_page(degenerate):
    assert_valid_escaped_page(read_page(degenerate[1]))


@pytest.mark.parametrize("case", ["one_row", "twelve_rows", "blank_columns", "unlabeled"])
def test_degenerate_evaluation_data_gets_valid_page(degenerate, case):
    table, model_directory = degenerate
    {
        "one_row": table[:1],
        "twelve_rows": table[:12],
        "blank_columns": table.assign(**{"<b>bold</b>": "<s>", "tiny": None, "waited": None}),
        "unlabeled": table.drop(columns="<u>"),
    }[case].to_parquet("later.parquet")
    run_command("evaluate", "later.parquet", f"--model={model_directory}", "--report=page.html")
    assert_valid_escaped_page(Path("page.html").read_text())
