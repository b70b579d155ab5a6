"""libffm files train the same model as libsvm files, and their fields name the reasons."""

from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from support.commands import MCMC_FLAGS, get_command_error, read_command_csv, run_command
from support.files import are_weights_equal, read_exported_weights
from support.references import compute_shapley_by_enumeration

import fmchurn

FIELD_FEATURES = {2: range(4), 7: range(4, 9), 40: range(9000, 9003)}


def write_rows(name, separator=" "):
    """Write rows whose label depends on field 7, and return them as an array [400, 9003]."""
    rng, x, lines = np.random.default_rng(0), np.zeros((400, 9003)), []
    for row in x:
        indices = {field: rng.choice(features) for field, features in FIELD_FEATURES.items()}
        row[list(indices.values())] = 1, 1, rng.choice([0.5, 2])
        has_fields = name.endswith(".ffm")
        entries = [f"{field}:" * has_fields + f"{i}:{row[i]:g}" for field, i in indices.items()]
        lines.append(separator.join([str(indices[7] % 2), *rng.permutation(entries)]))
    Path(name).write_text("\n".join(lines) + "\n")
    return x


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """The same rows in both formats, with model version 1 from libsvm and 2 from libffm."""
    with chdir(path := tmp_path_factory.mktemp("libffm")):
        for name, separator in [("rows.svm", " "), ("rows.ffm", ",")]:
            write_rows(name, separator)
            flags = [f"--train_file={name}", f"--test_file={name}", "--feature_size=0"]
            run_command("train", *flags, "--epoches=20", "--report")
    return path


def test_train_gives_same_weights_for_both_formats(directory):
    weights = [read_exported_weights(version, directory / "FM_churn.pb") for version in (1, 2)]
    assert are_weights_equal(*weights)


def test_train_report_names_fields(directory):
    assert "field 7" in (directory / "FM_churn.pb/2/report.html").read_text()


def test_reasons_name_fields_for_either_input_format(directory):
    lines = (directory / "rows.ffm").read_text().splitlines(keepends=True)
    Path("new.txt").write_text("".join(line[2:] for line in lines))  # without the labels
    flags = ["--reasons=3", f"--model={directory}/FM_churn.pb/2"]
    table = read_command_csv("predict", "new.txt", *flags)
    expected = read_command_csv("predict", directory / "rows.svm", *flags)
    pd.testing.assert_frame_equal(table, expected[table.columns])
    assert set(table.reason_1) == {"field 7"} and set(table.reason_3) <= {"field 2", "field 40"}


def test_reasons_are_rejected_for_wide_model_without_fields(directory):
    flags = ["--reasons=1", f"--model={directory}/FM_churn.pb/1"]
    assert "5,000" in get_command_error("predict", directory / "rows.svm", *flags)


def test_fit_reasons_are_shapley_values_of_fields():
    x = write_rows("rows.ffm")
    run_command("fit", "rows.ffm", *MCMC_FLAGS)
    model, is_used = fmchurn.load("FM_churn.pb"), x.any(axis=0)
    b, w, v = model.weights
    compact = SimpleNamespace(
        weights=(b, w[is_used], v[is_used]),
        field_names=[f"field {field}" for field in FIELD_FEATURES],
        feature_fields=np.repeat(range(3), list(map(len, FIELD_FEATURES.values()))),
    )
    expected = compute_shapley_by_enumeration(compact, x[0, is_used], x[:, is_used])
    row = read_command_csv("predict", "rows.ffm", "--reasons=3").iloc[0]
    actual = {row[f"reason_{rank}"]: row[f"effect_{rank}"] for rank in (1, 2, 3)}
    assert actual == pytest.approx(expected, abs=1e-4)
    assert row.reason_1 == "field 7"
    assert "field 7" in Path("FM_churn.pb/1/report.html").read_text()


def test_features_without_field_share_one_reason():
    Path("a.ffm").write_text("1 3:0:1\n0 3:1:1\n")
    Path("b.txt").write_text("1 2:1\n")
    run_command("train", "--train_file=[ab].*", "--epoches=3")
    table = read_command_csv("predict", "b.txt", "--reasons=2")
    assert (table.reason_1[0], table.reason_2[0]) == ("other slots", "field 3")


@pytest.mark.parametrize("command", [("train", "--train_file=rows.ffm"), ("fit", "rows.ffm")])
def test_numbering_within_each_field_is_rejected(command):
    Path("rows.ffm").write_text("1 0:0:1 1:2:1\n0 0:1:1 1:0:1\n")
    assert "every field has an index 0" in get_command_error(*command)
