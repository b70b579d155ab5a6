"""Commands reject labels that would silently get the wrong class. The data is synthetic."""

import shutil
from pathlib import Path

import pytest
from support.commands import get_command_error, run_command
from support.synthetic import make_customers

TRAIN_FLAGS = ["--train_file=t.svm", "--feature_size=0", "--epoches=10"]
RESUME_FLAGS = ["--test_file=t.svm", "--checkpoint_every=5", "--early_stopping=9", "--resume"]


def make_table():
    table = make_customers(400)[["plan", "colour", "churn"]]
    return table.assign(churn=table.churn.map({"Yes": "left", "No": "stayed"}))


def build_feature_index(positive_label):
    """Write t.csv, t.svm and index.txt."""
    make_table().to_csv("t.csv", index=False)
    flags = ["--featindex=index.txt", "--build_featindex", f"--positive_label={positive_label}"]
    run_command("transform", "t.csv", "t.svm", *flags)


@pytest.fixture
def training_run(build_once):
    """Copy the inputs, checkpoint and export of a run with a feature index."""

    def train_model():
        build_feature_index("left")
        run_command("train", *TRAIN_FLAGS, *RESUME_FLAGS, "--featindex=index.txt")

    shutil.copytree(build_once("label_consistency", train_model), ".", dirs_exist_ok=True)


@pytest.mark.parametrize("typo", ["left.", "lfet", "lef", "lefr"])
@pytest.mark.parametrize(
    "command",
    [("fit", "t.csv", "--label=churn"), ("transform", "t.csv", "t.svm", "--build_featindex")],
    ids=["fit", "transform"],
)
def test_misspelled_positive_label_is_reported_with_its_line(typo, command):
    table = make_table()
    table.loc[[100, 200, 300], "churn"] = typo
    table.to_csv("t.csv", index=False)
    error = get_command_error(*command, "--positive_label=left")
    assert "t.csv, line 102" in error and f"{typo!r} looks like" in error


def test_build_featindex_backs_up_only_different_index():
    for number in (1, 2):
        Path("index.txt").write_text(f"0:other {number}\n")
        build_feature_index("left")
        build_feature_index("left")
    backups = {path.name: path.read_text() for path in Path().glob("*.bak")}
    assert backups == {"index.txt.1.bak": "0:other 1\n", "index.txt.2.bak": "0:other 2\n"}


def test_model_trained_with_featindex_scores_csv(training_run):
    assert "400 labeled rows" in run_command("predict", "t.csv").err


def test_warm_start_rejects_flipped_positive_label(training_run):
    flags = ["--warm_start=FM_churn.pb", "--positive_label=0"]
    assert "other class" in get_command_error("train", *TRAIN_FLAGS, *flags)


def test_warm_start_rejects_index_with_flipped_labels(training_run):
    build_feature_index("stayed")
    flags = ["--warm_start=FM_churn.pb", "--featindex=index.txt"]
    assert "other class" in get_command_error("train", *TRAIN_FLAGS, *flags)


def test_resume_rejects_other_test_file(training_run):
    Path("other.svm").write_text("".join(Path("t.svm").read_text().splitlines(True)[:100]))
    flags = [*TRAIN_FLAGS, *RESUME_FLAGS, "--featindex=index.txt", "--test_file=other.svm"]
    assert "test data" in get_command_error("train", *flags)
