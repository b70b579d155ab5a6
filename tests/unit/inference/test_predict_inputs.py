"""`predict` on unusual input: other locales, unknown values, summary rows and drift."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.commands import get_command_error, parse_scores, predict_scores, run_command
from support.scoring_models import (
    ACCOUNT_HEADER,
    ACCOUNT_RECORD,
    EUROPEAN_CSV,
    SUMMARY_ROWS,
    make_account_model,
    make_accounts,
    write_with_summary_row,
)
from support.synthetic import make_model, write_model

import fmchurn


@pytest.fixture
def model_flag(models):
    return f"--model={models}/iso"


@pytest.fixture
def accounts():
    """200 unlabeled rows, which are also in accounts.csv."""
    table = make_accounts()
    table.to_csv("accounts.csv", index=False)
    return table


def predict_text(text, *flags):
    Path("rows.csv").write_text(text)
    return predict_scores("rows.csv", *flags).tolist()


def test_unparsable_value_is_unknown_and_affects_no_other_row(accounts, model_flag):
    text = accounts[accounts.amount >= 1].to_csv(index=False, float_format="%.3f")
    Path("input.csv").write_text(text + '"2,5",2024-03-01,plus,no\n')
    _, out, err = run_command("predict", "input.csv", model_flag)
    assert parse_scores(out)[:-1].tolist() == predict_text(text, model_flag)
    assert "amount: 1 unknown" in err and "'2,5'" in err


def test_single_ambiguous_row_uses_training_locale(models, model_flag):
    expected = predict_text(ACCOUNT_HEADER + "1.05,2024-12-01,plus,no\n", model_flag)
    text = "amount;signup;plan;autopay\n1,050;01/12/2024;plus;no\n"
    assert predict_text(text, f"--model={models}/european") == expected


@pytest.mark.parametrize("locale", ["iso", "european"])
@pytest.mark.parametrize(
    "options",
    [
        EUROPEAN_CSV,
        {"sep": ";", "decimal": ",", "float_format": "%.3f", "date_format": "%d.%m.%y"},
        {"sep": "\t", "decimal": ",", "date_format": "%m/%d/%Y"},
        {"float_format": "%.3f", "date_format": "%m/%d/%y"},
    ],
)
def test_other_locale_gives_same_scores_with_note(models, model_flag, locale, options, monkeypatch):
    table = make_accounts(120).query("amount >= 1")
    table = table.iloc[np.argsort(table.signup.dt.day)]  # dates in the first blocks are ambiguous
    expected = predict_text(table.to_csv(index=False), model_flag)
    monkeypatch.setattr("fmchurn.io.csv.BLOCK_BYTES", 1024)
    table.to_csv("input.csv", index=False, **options)
    _, out, err = run_command("predict", "input.csv", f"--model={models / locale}")
    assert parse_scores(out).tolist() == expected
    assert ("'amount' with a decimal" in err) == ((locale == "iso") == ("decimal" in options))
    assert ("'signup' with the month first" in err) == options["date_format"].startswith("%m")


@pytest.fixture
def part_scores(accounts, model_flag):
    """The expected scores of three parts: one ambiguous row, European rows and ISO rows."""
    accounts.loc[0, ["amount", "signup"]] = [5.25, pd.Timestamp("2024-12-01")]
    accounts[:1].to_csv("part-0.csv", index=False, **EUROPEAN_CSV)
    accounts[1:100].to_csv("part-1.csv", index=False, **EUROPEAN_CSV)
    accounts[100:].iloc[:, ::-1].to_csv("part-2.csv", index=False, float_format="%.3f")
    return predict_text(accounts.to_csv(index=False), model_flag)


def test_parts_can_differ_in_locale(part_scores, model_flag):
    assert predict_scores("part-*.csv", model_flag)[1:].tolist() == part_scores[1:]


def test_ambiguous_part_uses_locale_of_other_parts(part_scores, model_flag):
    assert predict_scores("part-[01].csv", model_flag)[0] == part_scores[0]


def test_ambiguous_date_without_context_is_rejected(part_scores, model_flag):
    error = get_command_error("predict", "part-0.csv", model_flag)
    assert "'01/12/2024'" in error and "--date_order" in error


def test_numeric_label_uses_training_locale():
    write_model(make_account_model("european", labels=None))
    header = "amount;signup;plan;autopay;churn\n"
    Path("input.csv").write_text(header + "1,050;25/12/2024;plus;no;1,050\n")
    _, out, err = run_command("predict", "input.csv")
    assert f"rmse: {abs(parse_scores(out)[0] - 1.05):.3f}"[:-1] in err


def test_frame_of_text_in_other_locale_warns(models, accounts, model_flag):
    accounts.to_csv("european.csv", index=False, **EUROPEAN_CSV)
    with pytest.warns(UserWarning, match="with a decimal comma|with the day first"):
        actual = fmchurn.load(models / "iso").predict(pd.read_csv("european.csv", sep=";"))
    np.testing.assert_allclose(actual, predict_scores("accounts.csv", model_flag), atol=1e-7)


def test_decimal_flag_does_not_affect_typed_numbers(accounts, model_flag):
    accounts.to_excel("typed.xlsx", index=False)
    actual = predict_scores("typed.xlsx", model_flag, "--decimal=,")
    np.testing.assert_array_equal(actual, predict_scores("accounts.csv", model_flag))


@pytest.mark.parametrize(("step", "blank_count"), [(3, 67), (1, 200)])
def test_blank_values_are_scored_and_counted(accounts, model_flag, step, blank_count):
    accounts.loc[::step, "amount"] = np.nan
    accounts.to_csv("input.csv", index=False)
    _, out, err = run_command("predict", "input.csv", model_flag)
    assert len(parse_scores(out)) == 200
    assert f"amount: {blank_count} of 200 blank" in err and "unknown" not in err


@pytest.mark.parametrize("row_count", [3, 100])
@pytest.mark.parametrize(("name", "value"), [("amount", None), ("plan", "new")])
def test_frame_of_blank_or_unknown_values_warns(models, model_flag, name, value, row_count):
    frame = pd.DataFrame([ACCOUNT_RECORD | {name: value}] * row_count)
    [expected] = predict_text(frame[:1].to_csv(index=False), model_flag)
    with pytest.warns(UserWarning, match=f"{name}: {row_count}"):
        np.testing.assert_allclose(fmchurn.load(models / "iso").predict(frame), expected, atol=1e-7)


def test_infinity_scores_as_outermost_value(model_flag):
    amounts = "1e9", "inf", "-1e9", "-Infinity"
    rows = "".join(f"{amount},2024-03-01,plus,no\n" for amount in amounts)
    high, positive_infinity, low, negative_infinity = predict_text(
        ACCOUNT_HEADER + rows, model_flag
    )
    assert high == positive_infinity != low == negative_infinity


@pytest.mark.parametrize("name", SUMMARY_ROWS)
def test_summary_row_is_rejected_with_its_line(model_flag, name):
    fragments = write_with_summary_row("input.csv", name)
    error = get_command_error("predict", "input.csv", model_flag)
    assert [fragment for fragment in fragments if fragment not in error] == []


def test_total_row_in_unlabeled_file_is_rejected(accounts, model_flag):
    text = accounts.to_csv(index=False) + f"{accounts.amount.sum():.3f},,Total,\n"
    Path("input.csv").write_text(text)
    assert "line 202" in get_command_error("predict", "input.csv", model_flag)


def test_category_named_total_is_scored(accounts, model_flag):
    text = accounts.to_csv(index=False) + "3,2024-03-01,Total,no\n"
    assert len(predict_text(text, model_flag)) == 201


def test_drift_note_names_only_the_drifted_column(accounts, model_flag):
    expected = run_command("predict", "accounts.csv", model_flag).err.splitlines()
    accounts.assign(amount=accounts.amount * 100).to_csv("input.csv", index=False)
    _, out, err = run_command("predict", "input.csv", model_flag)
    [note] = [line for line in err.splitlines() if line not in expected]
    assert "amount has " in note and len(parse_scores(out)) == 200


@pytest.mark.parametrize("row_count", [1, 5, 20, 200])
def test_training_distribution_gives_no_drift_note(accounts, model_flag, row_count):
    accounts[:row_count].to_csv("input.csv", index=False)
    _, *notes = run_command("predict", "input.csv", model_flag).err.splitlines()
    assert notes == [f"scored {row_count} row" + "s" * (row_count > 1)]


def test_empty_rows_are_skipped_and_counted(model_flag):
    rows = ",,,\n1,2024-03-01,plus,no\n\n \n2,2024-03-01,plus,no\n"
    Path("input.csv").write_text(ACCOUNT_HEADER + rows)
    err = run_command("predict", "input.csv", model_flag).err
    assert "skipped 3 empty rows\nscored 2 rows" in err


@pytest.fixture
def agent_table():
    """Rows with a high-cardinality column. Their model is in FM_churn.pb."""
    table = make_accounts(600).assign(agent=[f"agent {row % 30}" for row in range(600)])
    write_model(make_model(table))
    return table


def test_unknown_high_cardinality_values_are_scored(agent_table):
    agent_table.assign(agent="new " + agent_table.agent).to_csv("input.csv", index=False)
    assert "agent: 600 un" in run_command("predict", "input.csv").err


@pytest.mark.parametrize("command", [["predict"], ["recommend", "--field=autopay", "--top=1"]])
def test_unknown_low_cardinality_values_require_allow_unknown(agent_table, command):
    agent_table.assign(plan="other " + agent_table.plan).to_csv("input.csv", index=False)
    assert "--allow_unknown" in get_command_error(*command, "input.csv", "--output=out.csv")
    assert not Path("out.csv").exists()
    assert len(parse_scores(run_command(*command, "input.csv", "--allow_unknown").out)) == 600
