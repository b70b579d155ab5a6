"""`predict`: ranked lists, reasons, line numbers, metrics and the choice of a version."""

import re
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.commands import (
    get_command_error,
    parse_scores,
    predict_scores,
    read_command_csv,
    run_command,
)
from support.scoring_models import make_account_model, make_accounts, replace_encoder
from support.synthetic import write_model

import fmchurn
from fmchurn.data.dataset import SparseBatch
from fmchurn.data.labels import Labels
from fmchurn.exceptions import ParameterError
from fmchurn.inference.predict import TopKLimit
from fmchurn.model.metadata import ValidationInfo
from fmchurn.model.model import build_model


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr("fmchurn.io.csv.BLOCK_BYTES", 4096)


@pytest.fixture
def model_flag(models):
    return f"--model={models}/churn"


@pytest.fixture(scope="module")
def account_model():
    return make_account_model()


@pytest.fixture
def libsvm_model(account_model):
    """A model without an encoder, which is also in FM_churn.pb."""
    rows = SparseBatch.from_matrix(np.eye(account_model.encoder.feature_count))
    arguments = account_model.weights, account_model.settings, account_model.training, [rows]
    model = build_model(*arguments, labels=Labels(["1"], ["0"]))
    write_model(model)
    return model


@pytest.mark.parametrize(
    ("text", "expected"),
    [("1", 1), ("37", 37), ("7%", 70), ("0.01%", 1), ("100%", 1000), ("5000", 1000)],
)
def test_top_k_limit_counts_rows(text, expected):
    assert TopKLimit.parse(text).get_count(1000) == expected


@pytest.mark.parametrize("text", ["0", "0.05", "101%", "-1", "", "0%"])
def test_top_k_limit_rejects_invalid_text(text):
    with pytest.raises(ParameterError) as error:
        TopKLimit.parse(text)
    assert (error.value.parameter, error.value.value) == ("top", text)


@pytest.mark.parametrize(("top", "count"), [("1", 1), ("37", 37), ("7%", 11), ("5000", 150)])
def test_top_equals_head_of_stable_sort(subscribers, model_flag, small_blocks, top, count):
    tied = subscribers[::9].sample(150, replace=True, random_state=0)
    tied.assign(customer_id=subscribers.customer_id.to_numpy()).to_csv("tied.csv", index=False)
    scores = read_command_csv("predict", "tied.csv", model_flag, "--keep=fee")
    expected = scores.sort_values("score", ascending=False, kind="stable", ignore_index=True)
    expected.insert(3, "rank", expected.index + 1)
    flags = [model_flag, "--keep=FEE,customer_id", f"--top={top}"]
    actual = read_command_csv("predict", "tied.csv", *flags)
    assert list(actual) == ["customer_id", "month", "fee", "rank", "score"]
    pd.testing.assert_frame_equal(actual, expected[:count])


def test_top_lists_only_positive_effects(models, subscribers, model_flag, small_blocks):
    actual = read_command_csv("predict", "subscribers.csv", model_flag, "--top=90%", "--reasons=3")
    table = subscribers.set_index("customer_id")
    effects = fmchurn.load(models / "churn").explain(table)
    for row in actual[::20].to_dict("records"):
        expected = effects.loc[row["customer_id"]].nlargest(3).loc[lambda effect: effect > 0]
        ranks = range(1, len(expected) + 1)
        assert [row[f"reason_{rank}"] for rank in ranks] == list(expected.index)
        assert [row[f"effect_{rank}"] for rank in ranks] == pytest.approx(expected, 1e-6)
        assert row["value_1"] == str(table.at[row["customer_id"], row["reason_1"]])
    assert actual.effect_3.min() > 0 and actual.effect_3.isna().any()
    assert actual.reason_3.isna().equals(actual.effect_3.isna())


def test_reasons_mark_only_unknown_values(models):
    make_accounts(3).assign(plan=["gold", "new", "plus"]).to_csv("input.csv", index=False)
    actual = read_command_csv("predict", "input.csv", f"--model={models}/iso", "--reasons=4")
    is_plan = actual.filter(like="reason_").to_numpy() == "plan"
    gold, new, plus = actual.filter(like="value_").to_numpy()[is_plan]
    assert (gold, plus) == ("gold", "plus") and new.startswith("new ")


def test_top_ranks_and_explains_the_class_in_rank_by(models, subscribers):
    arguments = "predict", "subscribers.csv", f"--model={models}/region"
    actual = read_command_csv(*arguments, "--top=5", "--rank_by=south", "--reasons=1")
    assert list(actual.score_South) == list(read_command_csv(*arguments).score_South.nlargest(5))
    table = subscribers.set_index("customer_id").loc[actual.customer_id].reset_index()
    effects = fmchurn.load(models / "region").explain(table)["South"]
    np.testing.assert_allclose(actual.effect_1, effects.max(axis=1), atol=1e-6)


def test_top_memory_is_independent_of_row_count(models, monkeypatch):
    monkeypatch.setattr("fmchurn.io.csv.BLOCK_BYTES", 1 << 16)
    monkeypatch.setattr("fmchurn.data.dataset.MAX_IN_MEMORY_BYTES", 1 << 15)
    header, rows = make_accounts(50).to_csv(index=False).split("\n", 1)
    flags, peaks = [f"--model={models}/iso", "--top=50", "--reasons=2"], []
    for repeat_count in (200, 1200):
        Path("input.csv").write_text(f"{header}\n{rows * repeat_count}")
        tracemalloc.start()
        out = run_command("predict", "input.csv", *flags).out
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert len(parse_scores(out)) == 50 and peaks[1] < 1.5 * peaks[0]


LAYOUTS = {
    "trailing_empty_rows": lambda lines: [*lines, "", ",,,,,,,,"],
    "title": lambda lines: ["Customers of November", "", *lines],
    "inner_empty_rows": lambda lines: [*lines[:100], "", ",,,,,,,,", *lines[100:]],
    "whitespace_row": lambda lines: [*lines[:100], "  ", *lines[100:]],
    "multiline_value": lambda lines: [line.replace(",m99", ',"two\nlines"') for line in lines],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_top_gives_csv_line_without_id(subscribers, model_flag, small_blocks, layout):
    table = subscribers.drop(columns="customer_id").assign(tag="m" + subscribers.index.astype(str))
    text = "\n".join(LAYOUTS[layout](table.to_csv(index=False).splitlines())) + "\n"
    Path("input.csv").write_text(text)
    actual = read_command_csv("predict", "input.csv", model_flag, "--top=100%", "--keep=tag")
    assert list(actual) == ["line", "month", "tag", "rank", "score"] and len(actual) == 150
    lines = text.splitlines()
    for line, tag in zip(actual.line, actual.tag, strict=True):
        assert lines[line - 1].endswith("," + tag.replace("two\nlines", '"two'))


def test_top_gives_file_and_line_of_parts(subscribers, model_flag):
    table = subscribers.drop(columns="customer_id")[:40].assign(line=range(40))
    table[:25].to_parquet("part-a.parquet", index=False)
    table[25:].to_parquet("part-b.parquet", index=False)
    actual = read_command_csv("predict", "part-*", model_flag, "--top=40", "--keep=line")
    assert (actual.line - 1 + 25 * (actual.file == "part-b.parquet")).equals(actual.input_line)


def test_top_gives_workbook_row_number(subscribers, model_flag):
    table = subscribers.drop(columns="customer_id")[:40].assign(line=range(40))
    table.to_excel("input.xlsx", index=False, startrow=2)
    actual = read_command_csv("predict", "input.xlsx", model_flag, "--top=40", "--keep=line")
    assert (actual.line - 4).equals(actual.input_line)


def test_top_gives_libsvm_line(libsvm_model):
    first, *others = (f"{i % 2} {i % 10}:1 {10 + i // 3}:1" for i in range(30))
    Path("input.svm").write_text("\n".join(["# rows", first, "", *others]))
    scores = read_command_csv("predict", "input.svm").score.set_axis([2, *range(4, 33)])
    actual = read_command_csv("predict", "input.svm", "--top=5", "--reasons=1")
    assert list(actual.line) == list(scores.nlargest(5).index)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_unlabeled_libsvm_scores_blank_lines(libsvm_model, newline):
    lines = ["", "3:1 9:1", "# comment", "", "5:1"]
    Path("unlabeled.svm").write_text(newline.join(lines) + newline, newline="")
    Path("labeled.svm").write_text("0\n0 3:1 9:1\n\n0\n0 5:1\n")
    _, out, err = run_command("predict", "unlabeled.svm")
    np.testing.assert_array_equal(parse_scores(out), predict_scores("labeled.svm"))
    assert "unlabeled.svm: read as unlabeled" in err
    assert sorted(read_command_csv("predict", "unlabeled.svm", "--top=9").line) == [1, 2, 4, 5]


def test_libsvm_label_with_weight_is_reported_as_unlabeled(libsvm_model):
    Path("input.svm").write_text("1:0.5 3:1\n0:2 4:1\n")
    assert "XGBoost's label:weight" in run_command("predict", "input.svm").err


def test_keep_rejects_libsvm(libsvm_model):
    Path("input.svm").write_text("1 3:1\n")
    error = get_command_error("predict", "input.svm", "--keep=a")
    assert "no named columns" in error and "--keep" in error


@pytest.mark.parametrize(
    ("model", "flag", "fragment"),
    [
        ("churn", "--top=0", "--top must be"),
        ("churn", "--top=", "--top must be"),
        ("churn", "--keep=phone", "'phone'"),
        ("churn", "--rank_by=yes", "set --top"),
        ("region", "--top=5", "--rank_by"),
    ],
)
def test_invalid_flag_writes_no_output(models, subscribers, model, flag, fragment):
    flags = [f"--model={models / model}", flag, "--output=out.csv"]
    assert fragment in get_command_error("predict", "subscribers.csv", *flags)
    assert list(Path().iterdir()) == [Path("subscribers.csv")]


@pytest.fixture
def weighted_table(account_model):
    """Labeled rows with weights, which are also in weighted.csv. The model is in FM_churn.pb."""
    write_model(replace_encoder(account_model, weight_column="weight"))
    table = make_accounts(300)
    table["churn"] = np.where(table.index % 3, "no", "yes")
    table["weight"] = np.where(table.plan == "basic", 9.5, table.index % 2)
    table.to_csv("weighted.csv", index=False)
    return table


def test_metrics_are_weighted_as_in_evaluate(weighted_table):
    out = run_command("evaluate", "weighted.csv").out
    expected = re.findall(r"\] (auc: \S+ log_loss: \S+)", out)[-1]
    assert expected in run_command("predict", "weighted.csv").err


@pytest.mark.parametrize("weight", [np.nan, -1, np.inf])
def test_invalid_weight_excludes_row_from_metrics_only(weighted_table, weight):
    expected = run_command("predict", "weighted.csv")
    weighted_table.replace({"weight": {0: weight}}).to_csv("invalid.csv", index=False)
    _, out, err = run_command("predict", "invalid.csv")
    assert out == expected.out and err.splitlines()[-1] == expected.err.splitlines()[-1]
    assert f"{(weighted_table.weight == 0).sum()} rows without a valid weight" in err


@pytest.mark.parametrize("defect", ["empty", "missing_graph", "demo_data", "worse_than_base_rate"])
def test_predict_and_load_skip_defective_version(libsvm_model, defect):
    changes = {
        "missing_graph": {},
        "demo_data": {"training": replace(libsvm_model.training, is_demo=True)},
        "worse_than_base_rate": {"validation": ValidationInfo({"log_loss": 2}, {"log_loss": 1})},
    }
    (version := Path("FM_churn.pb/2")).mkdir()
    if defect != "empty":
        (version / "saved_model.pb").write_bytes(b"graph")
        replace(libsvm_model, **changes[defect]).write(version)
    if defect == "missing_graph":
        (version / "saved_model.pb").unlink()
    Path("input.svm").write_text("1 3:1\n")
    err = run_command("predict", "input.svm").err
    assert "skipped FM_churn.pb/2: " in err and "model FM_churn.pb/1," in err
    with pytest.warns(UserWarning, match="skipped FM_churn.pb/2"):
        assert fmchurn.load("FM_churn.pb").directory.name == "1"
