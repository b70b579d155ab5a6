"""How `fit` and train.py treat the files and the paths that they are given."""

import os
import re
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.commands import QUICK_TRAIN_FLAGS, get_command_error, predict_scores, run_command
from support.fitting import fit_random_weights
from support.paths import GOLDEN

import fmchurn


@pytest.fixture(scope="module")
def table(case_files):
    return pd.read_csv(case_files / "clean.csv")[:600]


@pytest.fixture(scope="module")
def parts_fit(table, tmp_path_factory):
    """The directory and output of one fit on two workbooks, of which the second is the test file.

    The table has an index that was saved twice, unusable columns, one `Average` rating, and a
    column of uncomputed formulas, which is dropped.
    """
    rows = range(len(table))
    table = table.assign(
        rating=["Good", "Poor"] * 300,
        comment=[f"rang {i} times today" for i in rows],
        weight=[f"{i / 7:.2f} kg" for i in rows],
        seen=[f"3 janvier 2024 {i // 60}:{i % 60:02}" for i in rows],
        fax="",
        double="=C2*2",
    )
    table.loc[50, ["rating", "amount"]] = "Average", np.nan
    table = table.reset_index(names="Unnamed: 0")
    with chdir(directory := tmp_path_factory.mktemp("parts_fit")):
        Path("parts").mkdir()
        table[:450].to_excel("parts/a.xlsx")
        table[450:].to_excel("parts/b.xlsx")
        flags = ["--test_file=parts/b.xlsx", "--drop=double", "--label=churn"]
        return directory, fit_random_weights("parts", *flags)


@pytest.fixture(scope="module")
def glob_train(tmp_path_factory):
    """The directory and output of one run whose glob matches the test file, with paths in `~`."""
    with (
        chdir(directory := tmp_path_factory.mktemp("train")),
        pytest.MonkeyPatch.context() as patch,
    ):
        (directory / "home").mkdir()
        patch.setenv("HOME", str(directory / "home"))
        flags = [f"--train_file={GOLDEN}/onehot_*.svm", "--export_dir=~/model", "--log_dir=~/log"]
        return directory, run_command("train", *QUICK_TRAIN_FLAGS, *flags).out


def test_fit_excludes_test_file_from_training_directory(parts_fit):
    _, out = parts_fit
    assert "read 450 rows" in out and "parts/b.xlsx is test data" in out


def test_fit_does_not_use_index_as_field(parts_fit):
    directory, out = parts_fit
    encoder = fmchurn.load(directory / "FM_churn.pb").encoder
    assert encoder.field_names == ["amount", "signup", "plan", "autopay", "rating"]
    assert len(re.findall(r"(c0|Unnamed: 0) +.*index", out)) == 2


@pytest.mark.parametrize(
    "line", ["comment +free text", "weight +numbers mixed", "seen +dates ", "fax +empty"]
)
def test_fit_reports_why_column_is_excluded(parts_fit, line):
    assert re.search(line, parts_fit[1])


def test_fit_does_not_treat_unusable_column_as_id(parts_fit):
    directory, out = parts_fit
    assert fmchurn.load(directory / "FM_churn.pb").encoder.id_columns == ["c0", "Unnamed: 0"]
    assert "an ID" not in out


def test_predict_needs_no_index_and_keeps_rare_average_rating(parts_fit):
    directory, _ = parts_fit
    table = pd.read_excel(directory / "parts/a.xlsx", engine="openpyxl")
    table.iloc[:, 2:].to_csv("t.csv", index=False)
    assert len(predict_scores("t.csv", f"--model={directory}/FM_churn.pb")) == 450


@pytest.mark.parametrize("test_file", ["a.csv", "./a.csv", "copy.csv"])
def test_fit_rejects_training_data_as_test_file(table, test_file):
    table.to_csv("a.csv", index=False)
    shutil.copy("a.csv", "copy.csv")
    error = get_command_error("fit", "a.csv", "--label=churn", f"--test_file={test_file}")
    assert "is the training data" in error


def test_fit_reports_part_and_line_of_blank_label(table):
    Path("parts").mkdir()
    table.to_csv("parts/1.csv", index=False)
    table[:5].assign(churn=[0, 1, 0, None, 1]).to_csv("parts/2.csv", index=False)
    error = get_command_error("fit", "parts", "--label=churn")
    assert "parts/2.csv, line 5: column 'churn'" in error


def test_fit_rejects_duplicate_id_column(table):
    ids = pd.Series([f"C{index}" for index in table.index], name="customer_id")
    pd.concat([ids, table, ids], axis=1).to_csv("t.csv", index=False)
    assert "2 columns are named 'customer_id'" in get_command_error("fit", "t.csv", "--label=churn")


def test_fit_rejects_uncomputed_formulas_unless_dropped(parts_fit):
    directory, _ = parts_fit
    error = get_command_error("fit", directory / "parts", "--label=churn")
    assert "a.xlsx, row 2: column 'double' has formulas" in error


def test_train_excludes_test_file_from_training_glob(glob_train):
    _, out = glob_train
    assert "1,024 training rows, 256 test rows" in out and "onehot_test.svm is test data" in out


def test_train_expands_home_directory(glob_train):
    directory, _ = glob_train
    assert os.listdir(directory) == ["home"]
    assert sorted(os.listdir(directory / "home")) == ["log", "model"]


@pytest.mark.parametrize(
    "command",
    [
        ("fit", GOLDEN / "onehot_train.svm", "--export_dir=gs://bucket/model"),
        ("train", *QUICK_TRAIN_FLAGS, "--log_dir=hdfs:///log"),
    ],
)
def test_training_rejects_url_before_writing(command):
    assert "is a URL" in get_command_error(*command)
    assert os.listdir() == []
