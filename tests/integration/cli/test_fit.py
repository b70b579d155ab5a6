"""What `fit` prints and exports, and whether its metrics hold for new rows."""

import html
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import commands
from support.commands import get_command_error, parse_csv_records, parse_scores, run_command
from support.files import write_libsvm
from support.paths import GOLDEN
from support.synthetic import make_customers

import fmchurn

NEUTRAL_NAMES = {"customer_id": "客户", "month": "t", "signup_date": "s"}


def parse_metric(name, text):
    return float(re.search(rf"\[(?:FM|.* rows)\].*\b{name}: (\S+)", text)[1])


def run_fit(table, *flags):
    table.to_csv("t.csv", index=False)
    return run_command("fit", "t.csv", "--label=churn", *flags).out


@pytest.fixture(scope="module")
def panel(case_files, tmp_path_factory):
    """The version directory and the output of a default fit of the panel."""
    directory = tmp_path_factory.mktemp("panel")
    flags = "--label=churn", f"--export_dir={directory}"
    return directory / "1", run_command("fit", case_files / "panel.csv", *flags).out


@pytest.fixture(scope="module")
def later_rows(case_files):
    table = pd.read_csv(case_files / "panel_next.csv", parse_dates=["signup_date", "month"])[-200:]
    return table[table.region == "R1"]


def test_panel_auc_interval_covers_later_months(case_files, panel):
    directory, out = panel
    later = run_command("predict", case_files / "panel_next.csv", f"--model={directory}")
    auc, half_width = parse_metric("auc", later.err), float(re.search(r"±([\d.]+\d)", out)[1])
    assert auc >= 0.715 and abs(parse_metric("auc", out) - auc) < half_width < 0.04
    assert list(parse_csv_records(later.out)[0]) == ["customer_id", "month", "score"]
    assert "recall" not in later.err


def test_panel_output_has_summary_metrics_and_no_warning(panel):
    directory, out = panel
    assert re.search(r"\[FM\] auc: \S+ log_loss: \S+ average_precision: \S+ top_tenth_lift", out)
    assert "recall" not in out and "warning" not in out and "SGD" not in out
    assert not {"customer_id", "month"} & set(fmchurn.load(directory).encoder.field_names)


def test_split_description_is_in_output_model_and_report(panel):
    directory, out = panel
    description = json.loads((directory / "model.json").read_text())["held_out"]["how"]
    assert "latest periods, from 'month' 2025-08-01 on" in description
    assert "'customer_id'" in description and description in out.splitlines()
    assert description in html.unescape((directory / "report.html").read_text())


def test_panel_dates_are_ages_at_snapshot_time(panel, later_rows):
    model, table, shift = fmchurn.load(panel[0]), later_rows, pd.Timedelta(days=1000)
    expected = model.predict(table)
    shifted = table.assign(signup_date=table.signup_date + shift, month=table.month + shift)
    shifted.to_csv("later.csv", index=False)
    actual = parse_scores(run_command("predict", "later.csv", f"--model={panel[0]}").out)
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    assert model.predict(table.assign(month=shifted.month)).mean() < 0.8 * expected.mean()


def test_blank_snapshot_time_gets_warning(panel, later_rows):
    with pytest.warns(UserWarning, match="month: .* blank"):
        assert np.isfinite(fmchurn.load(panel[0]).predict(later_rows.assign(month=None))).all()


def test_missing_snapshot_column_is_rejected(panel, later_rows):
    later_rows.drop(columns="month").to_csv("new.csv", index=False)
    assert "no column 'month'" in get_command_error("predict", "new.csv", f"--model={panel[0]}")


def test_test_file_metrics_equal_those_of_predict(case_files):
    train, test = (
        pd.read_csv(case_files / name, dtype=str)
        .rename(columns=NEUTRAL_NAMES)
        .sample(frac=1, random_state=0)
        for name in ("panel.csv", "panel_next.csv")
    )
    test.to_csv("test.csv", index=False)
    flags = ["--fm_v_size=4", "--reg_param_w=0.0002", "--reg_param_v=0.001", "--epoches=20"]
    out, later = run_fit(train, "--test_file=test.csv", *flags), run_command("predict", "test.csv")
    assert parse_metric("auc", out) == parse_metric("auc", later.err) >= 0.715
    assert list(parse_csv_records(later.out)[0]) == ["客户", "t", "score"]
    assert "Held out the 24,000 rows of test.csv, as --test_file" in out and "warning" not in out
    assert f"With {test['客户'].nunique():,} distinct customers" in out
    assert fmchurn.load("FM_churn.pb").training.row_count == 60_000


def test_libsvm_test_file_is_standardized_as_training_rows(case_files, plans):
    for name in ("oversampled", "noise_new"):
        table = pd.read_csv(case_files / f"{name}.csv")
        write_libsvm(f"{name}.svm", 50 + 9 * table.filter(like="x").to_numpy(), table.churn)
    out = run_command("fit", "oversampled.svm", "--test_file=noise_new.svm").out
    expected = parse_metric("log_loss", run_command("predict", "noise_new.svm").err)
    assert parse_metric("log_loss", out) == pytest.approx(expected, abs=2e-4)


def test_libsvm_model_has_reasons_and_report():
    run_command("fit", GOLDEN / "onehot_train.svm")
    _, out, err = run_command("predict", GOLDEN / "onehot_test.svm", "--reasons=1")
    assert float(re.search(r"auc: (\S+)", err)[1]) > 0.79
    assert parse_csv_records(out)[0]["reason_1"].startswith("slot ")
    assert "top 10%" in Path("FM_churn.pb/1/report.html").read_text()


def test_train_script_writes_report(quick_run):
    assert "top 10%" in (quick_run / "1/report.html").read_text()


def test_leak_warning_leads_output_and_report():
    table = make_customers(600)
    table.assign(left_on=table.joined.where(table.churn == "Yes")).to_csv("t.csv", index=False)
    out = commands.fit_with_sgd("t.csv")
    assert out.startswith("warning: column 'left_on' alone") and out.count("warning") == 1
    page = html.unescape(Path("FM_churn.pb/1/report.html").read_text())
    assert re.search(r"</h1>\s*<p class=\"note\">.*'left_on' alone", page)
    assert "'left_on' alone" in fmchurn.load("FM_churn.pb").warnings[0]


def test_data_warning_precedes_and_validation_warning_follows_training(plans):
    table = make_customers(300).assign(churn=np.random.default_rng(0).normal(5e4, 5, 300))
    table.loc[98, "churn"] = 999999
    before, after = run_fit(table, "--loss_fuc=Squared_error").split("\nHeld out")
    assert before.startswith("warning: t.csv, line 100: the label 999999")
    assert "no better than the base rate" in after and "[ridge regression]" in after


def test_tiny_headerless_table_with_two_positive_labels_is_not_validated():
    Path("t.csv").write_text("a,x\nb,y\nc,z\n" * 4)
    out = run_command("fit", "t.csv", "--noheader", "--label=c1", "--positive_label=X,y").out
    a, b, c = parse_scores(run_command("predict", "t.csv", "--noheader").out)[:3]
    assert "nothing was measured" in out and min(a, b) > c


@pytest.mark.parametrize(
    ("flag", "expected_notes"),
    [("--solver=sgd", []), ("--reg_param_w=0.1", ["--reg_param_w selects the SGD solver"])],
)
def test_hyperparameter_that_selects_sgd_is_named(plans, flag, expected_notes):
    out = run_fit(make_customers(40), flag)
    assert re.findall(r"\S+ selects the SGD solver", out) == expected_notes
    assert "trained with" in out and fmchurn.load("FM_churn.pb").training.solver == "sgd"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--label=chrun"], "correct --label, or pass --noheader"),
        (["--reg_param_w=-1"], "--reg_param_w must be 0 or more"),
        (["--solver=mcmc", "--learning_rate=1"], "--solver=mcmc does not take --learning_rate"),
        (["--solver=als"], "auto|mcmc|sgd"),
        (["--test_file=unlabeled.csv"], "no label column"),
    ],
)
def test_invalid_flag_is_rejected_before_training(plans, flags, message):
    make_customers(60).to_csv("t.csv", index=False)
    make_customers(60).drop(columns="churn").to_csv("unlabeled.csv", index=False)
    assert message in get_command_error("fit", "t.csv", "--label=churn", *flags)
    assert not plans and not Path("FM_churn.pb").exists()
