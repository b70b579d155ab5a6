"""train.py with a feature index, and warm starts whose features have changed."""

import re
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from support.commands import get_command_error, parse_scores, run_command
from support.files import read_exported_weights
from support.references import sigmoid

import fmchurn

FLAGS = ["--feature_size=0", "--epoches=20"]
NO_UPDATE_FLAGS = [
    "--feature_size=0",
    "--epoches=1",
    "--train_optimizer=gd",
    "--learning_rate=1e-30",
]
INDEX = (
    "# columns: ,plan,zone,label\n0:a 0\n0:b 1\n0:c 2\n0:other 3\n1:north 4\n1:south 5\n1:other 6\n"
)


def write_rows(path, feature_count, first_index=0):
    """Write one-hot rows of two fields, whose label is mostly 1 for the second feature."""
    rng = np.random.default_rng(0)
    plans, zones = rng.integers(0, 3, 2000), rng.integers(4, feature_count, 2000)
    labels = rng.random(2000) < sigmoid(6 * (plans == 1) - 3)
    rows = zip(labels.astype(int), plans + first_index, zones + first_index, strict=True)
    Path(path).write_text("".join(f"{label} {plan}:1 {zone}:1\n" for label, plan, zone in rows))
    return f"--train_file={path}"


def write_index(text=INDEX):
    Path("index.txt").write_text(text)
    return "--featindex=index.txt"


@pytest.fixture(scope="module")
def indexed_model(tmp_path_factory):
    """The directory of a model of INDEX's 7 features."""
    with chdir(directory := tmp_path_factory.mktemp("indexed")):
        run_command("train", *FLAGS, write_rows("rows.svm", 6), write_index())
    return directory / "FM_churn.pb" / "1"


def test_indexed_model_scores_table(indexed_model):
    Path("t.csv").write_text("plan,zone\na,north\nb,north\n")
    a, b = parse_scores(run_command("predict", "t.csv", f"--model={indexed_model}").out)
    assert a < 0.2 and b > 0.8


def test_train_rejects_one_based_rows():
    flags = [write_rows("rows.svm", 6, first_index=1), write_index()]
    assert "one feature of each" in get_command_error("train", *FLAGS, *flags)


@pytest.mark.parametrize("row", ["1 0:1 1:1", "1 0:1", "1 0:2 4:1"])
def test_train_rejects_row_that_is_not_one_hot(row):
    Path("rows.svm").write_text(f"0 0:1 5:1\n{row}\n")
    error = get_command_error("train", *FLAGS, "--train_file=rows.svm", write_index())
    assert "line 2: the row is not one feature" in error


def test_model_keeps_label_mapping_of_transform():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"plan": rng.choice(["a", "b", "c"], 2000), "zone": rng.choice(["x", "y"], 2000)}
    )
    table["churn"] = (rng.random(2000) < sigmoid(2 * (table.plan == "a") - 1)).astype(int)
    table.to_csv("churn_train.csv", index=False)
    run_command("transform", "--positive_label=0", "--build_featindex")
    run_command("train", *FLAGS, "--featindex=churn_featindex.txt")
    results = [run_command("predict", f"churn_train.{suffix}") for suffix in ("csv", "svm")]
    csv_auc, libsvm_auc = (float(re.search(r"auc: (\S+)", result.err)[1]) for result in results)
    expected = roc_auc_score(table.churn == 0, parse_scores(results[0].out))
    assert expected > 0.6
    assert libsvm_auc == csv_auc == pytest.approx(expected, abs=1e-4)


def test_warm_start_initializes_appended_features_as_cold_start(indexed_model):
    flags = [
        *NO_UPDATE_FLAGS,
        write_rows("rows.svm", 9),
        write_index(INDEX + "1:east 7\n1:west 8\n"),
    ]
    run_command("train", *flags, f"--warm_start={indexed_model}")
    run_command("train", *flags)
    warm_v, cold_v = (read_exported_weights(version)[2] for version in (1, 2))
    assert len(warm_v) == 9 and cold_v[7:].all()
    expected = np.vstack([fmchurn.load(indexed_model).weights.v, cold_v[7:]])
    np.testing.assert_allclose(warm_v, expected, atol=1e-20)


def test_warm_start_keeps_features_absent_from_data(indexed_model):
    run_command(
        "train", *NO_UPDATE_FLAGS, write_rows("rows.svm", 6), f"--warm_start={indexed_model}"
    )
    assert fmchurn.load("FM_churn.pb").settings.feature_size == 7


def test_warm_start_rejects_renumbered_index(indexed_model):
    index = INDEX.replace("1:north", "1:east") + "1:north 7\n"
    flags = [write_rows("rows.svm", 6), write_index(index), f"--warm_start={indexed_model}"]
    assert "unlike the feature index" in get_command_error("train", *FLAGS, *flags)
