"""Selecting, reading and validating train.py's data."""

from pathlib import Path

import pytest
from support.commands import get_command_error
from support.paths import ROOT
from support.training import TWO_ROWS, make_job, write_churn_files

from fmchurn.cli.parser import format_flags
from fmchurn.exceptions import InputError, ParameterError


@pytest.mark.parametrize(
    ("train_text", "test_text", "message"),
    [
        (TWO_ROWS + "1 2\n", None, "churn_train.svm, line 3: expected"),
        (TWO_ROWS, "1 2:nan\n", "churn_test.svm, line 1: a value is"),
        (TWO_ROWS + "1 186:1\n", None, "line 3: index 186 is outside 0 to 185; raise --feature"),
        ("1 0:1\n1 1:1\n", None, "churn_train.svm: every label is '1'"),
        ("1 0:1\n2 1:1\n", None, "--positive_label"),
        (TWO_ROWS * 2 + "7 1:1\n", None, "line 5: the label '7'"),
        (TWO_ROWS, "1 0:1\n-1 1:1\n", "churn_test.svm, line 2: the label '-1'"),
        ("", None, "churn_train.svm has no rows"),
        (TWO_ROWS, "# nothing\n", "churn_test.svm has no rows"),
    ],
)
def test_train_rejects_invalid_data_before_writing(train_text, test_text, message, monkeypatch):
    monkeypatch.setattr("fmchurn.training.job.import_in_background", lambda: None)
    write_churn_files(train_text, test_text)
    assert message in get_command_error("train")
    assert not list(Path().glob("FM_churn*"))


@pytest.mark.parametrize(
    ("flags", "parameter", "message"),
    [
        (["--early_stopping=3"], "early_stopping", "--early_stopping needs test data"),
        (["--report"], "report", "--report needs test data"),
        ([f"--featindex={ROOT}/churn_featindex.txt", "--feature_size=9"], "feature_size", "186"),
    ],
)
def test_read_inputs_rejects_parameter(flags, parameter, message):
    write_churn_files(TWO_ROWS)
    with pytest.raises(ParameterError) as caught:
        make_job(*flags)
    assert caught.value.parameter == parameter and message in format_flags(str(caught.value))


def test_read_inputs_ignores_default_test_file_if_train_file_is_given():
    write_churn_files(TWO_ROWS, "not libsvm")
    assert make_job("--train_file=churn_train.svm").inputs.test is None


def test_read_inputs_infers_feature_count(capsys):
    write_churn_files("0 0:1\n1 6:1\n")
    assert make_job("--feature_size=0").settings.feature_size == 7
    assert "2 training rows, 0 test rows, 7 features" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("negative", "positive", "flags"), [("-1", "+1", []), ("2", "1", ["--positive_label=1"])]
)
def test_read_inputs_maps_labels(negative, positive, flags):
    write_churn_files(f"{negative} 0:1\n{positive} 1:1\n", f"{negative} 0:1\n")
    inputs = make_job(*flags).inputs
    assert (inputs.train.get_targets().tolist(), inputs.test.get_targets().tolist()) == (
        [0, 1],
        [0],
    )


def test_read_inputs_excludes_test_file_from_training(capsys):
    write_churn_files(TWO_ROWS, TWO_ROWS * 2)
    assert make_job("--train_file=*.svm", "--test_file=churn_test.svm").inputs.train.row_count == 2
    message = "churn_test.svm is test data, so it is excluded from training"
    assert capsys.readouterr().out.count(message) == 1


def test_read_inputs_warns_if_test_file_is_training_data(capsys):
    write_churn_files(TWO_ROWS, TWO_ROWS)
    assert make_job().inputs.train.row_count == 2
    assert "warning: --test_file is the training data" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "hint"), [("churn_train.csv", "libsvm_transform.py"), ("churn_test.svm", "train_file")]
)
def test_read_inputs_rejects_demo_fallback_beside_user_data(name, hint):
    Path(name).touch()
    with pytest.raises(InputError, match=hint):
        make_job()
