"""train.py in this process: evaluation, determinism, early stopping, resuming and export."""

import json
import os
import re
import shutil
import signal
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from sklearn import metrics
from support.commands import (
    ONE_HOT_FLAGS,
    QUICK_TRAIN_FLAGS,
    get_command_error,
    parse_logged_metrics,
    predict_scores,
    run_command,
    try_command,
)
from support.files import are_weights_equal, read_dense_libsvm, read_exported_weights, write_libsvm
from support.paths import GOLDEN
from support.training import TWO_ROWS, get_step_lines, record_gpu_counts, write_churn_files

import fmchurn
import train
from fmchurn.cli.parser import format_flags

REFERENCE_FLAGS = [*QUICK_TRAIN_FLAGS, "--epoches=30", "--log_every=60", "--eval_every=60"]
EARLY_STOPPING_FLAGS = [*ONE_HOT_FLAGS, "--batch_size=64", "--learning_rate=0.001", "--log_every=7"]
EPOCH_STEPS = 16  # under EARLY_STOPPING_FLAGS


def run_training(directory, *flags):
    with chdir(directory), record_gpu_counts() as gpu_counts:
        out = run_command("train", *flags).out
    model = fmchurn.load(directory / "FM_churn.pb")
    return SimpleNamespace(directory=directory, out=out, model=model, gpu_counts=gpu_counts)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """A run of 240 steps that overfits. Its last checkpoint is at step 132."""
    flags = [*REFERENCE_FLAGS, "--checkpoint_every=132", "--resume"]
    return run_training(tmp_path_factory.mktemp("reference"), *flags)


@pytest.fixture(scope="module")
def flipped(tmp_path_factory):
    """`reference` with inverted test labels and shorter intervals."""
    directory = tmp_path_factory.mktemp("flipped")
    x, y = read_dense_libsvm(GOLDEN / "onehot_test.svm", 186)
    write_libsvm(directory / "flipped.svm", x, 1 - y)
    flags = ["--test_file=flipped.svm", "--log_every=1", "--eval_every=12", "--summary_every=13"]
    return run_training(directory, *REFERENCE_FLAGS, *flags)


@pytest.fixture(scope="module")
def early_stopped(tmp_path_factory):
    flags = [*EARLY_STOPPING_FLAGS, "--early_stopping=3"]
    return run_training(tmp_path_factory.mktemp("early_stopped"), *flags)


@pytest.fixture(scope="module")
def two_rows(tmp_path_factory):
    """A run on two rows with the labels -1 and +1, whose test file is narrower and of one class."""
    with chdir(directory := tmp_path_factory.mktemp("two_rows")):
        write_churn_files("-1 0:1\n+1 1:1 5:1\n", "-1 0:1\n")
    return run_training(directory, "--feature_size=8")


@pytest.fixture(scope="module")
def warm_started(tmp_path_factory, reference):
    """Two steps from `reference`, without test data, and with a low limit for frozen graphs."""
    directory = tmp_path_factory.mktemp("warm_started")
    (directory / "churn_train.svm").write_text(TWO_ROWS)
    flags = [f"--warm_start={reference.directory}/FM_churn.pb", "--epoches=2", "--log_every=1"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fmchurn.model.saved_model.MAX_FROZEN_BYTES", 1000)
        return run_training(directory, *flags)


def test_intervals_do_not_change_weights(reference, flipped):
    assert are_weights_equal(reference.model.weights, flipped.model.weights)


def test_seed_changes_weights(reference):
    run_command("train", *REFERENCE_FLAGS, "--seed=1")
    assert not are_weights_equal(read_exported_weights(), reference.model.weights)


def test_step_lines_do_not_depend_on_test_data(reference, flipped):
    assert get_step_lines(reference.out) == get_step_lines(flipped.out)[59::60]


def test_evaluation_uses_only_test_data(reference, flipped):
    aucs, flipped_aucs = (
        parse_logged_metrics(run.out, "[evaluation]")[:, 1] for run in (reference, flipped)
    )
    np.testing.assert_allclose(aucs + flipped_aucs[4::5], [1] * 4, atol=1e-6)


def test_test_metrics_match_scikit_learn(early_stopped):
    _, y = read_dense_libsvm(GOLDEN / "onehot_test.svm", 186)
    scores = predict_scores(GOLDEN / "onehot_test.svm", f"--model={early_stopped.model.directory}")
    expected = {
        "accuracy": metrics.accuracy_score(y, scores > 0.5),
        "precision": metrics.precision_score(y, scores > 0.5),
        "recall": metrics.recall_score(y, scores > 0.5),
        "f1": metrics.f1_score(y, scores > 0.5),
        "auc": metrics.roc_auc_score(y, scores),
        "log_loss": metrics.log_loss(y, scores),
    }
    assert early_stopped.model.metrics["test"] == pytest.approx(expected, abs=1e-4)


def test_base_rate_is_mean_training_label(reference):
    y_train, y = (read_dense_libsvm(GOLDEN / f"onehot_{n}.svm", 186)[1] for n in ("train", "test"))
    expected = metrics.log_loss(y, np.full(len(y), y_train.mean()))
    assert f"log_loss: {expected:.4f}" in reference.out.split("[base rate]")[1]


def test_sessions_exclude_gpus(reference):
    assert len(reference.gpu_counts) >= 2 and set(reference.gpu_counts) == {0}


def test_flags_json_has_every_flag_with_resolved_defaults(early_stopped):
    stored = json.loads((early_stopped.directory / "FM_churn.log/1/flags.json").read_text())
    expected, flags = {}, [*EARLY_STOPPING_FLAGS, "--early_stopping=3"]
    train.command.run(lambda parsed: expected.update(parsed.flag_values_dict()), flags)
    assert stored == expected | {"decaylearning_rate": 0.9, "eval_every": EPOCH_STEPS}


def test_one_class_test_set_has_no_auc(two_rows):
    assert "auc: n/a" in two_rows.out


def test_model_fits_signed_labels(two_rows):
    path, model_flag = two_rows.directory / "churn_train.svm", f"--model={two_rows.model.directory}"
    assert predict_scores(path, model_flag).round(2).tolist() == [0, 1]


def test_unused_features_have_zero_weights(two_rows):
    _, w, v = two_rows.model.weights
    assert np.flatnonzero(w).tolist() == np.flatnonzero(v.any(axis=1)).tolist() == [0, 1, 5]


def test_warm_start_keeps_weights_of_unused_features(reference, warm_started):
    np.testing.assert_array_equal(warm_started.model.weights.v[2:], reference.model.weights.v[2:])


def test_partial_batch_is_one_step_per_epoch(warm_started):
    assert len(get_step_lines(warm_started.out)) == 2


def test_missing_test_data_is_reported(warm_started):
    assert "nothing was evaluated; pass --test_file" in warm_started.out


def test_model_too_large_to_freeze_has_saved_model(warm_started):
    directory = warm_started.model.directory
    assert "too large for a frozen graph" in warm_started.out
    assert not (directory / "frozen_graph.pb").exists()
    assert "sparse" in tf.saved_model.load(str(directory)).signatures


@pytest.mark.parametrize("loss_fuc", ["Cross_entropy", "Squared_error"])
def test_base_rate_warning_names_flags_that_resolve_it(loss_fuc, reference):
    flags, run = [*REFERENCE_FLAGS, f"--loss_fuc={loss_fuc}"], reference
    if loss_fuc != "Cross_entropy":
        run = run_training(Path.cwd(), *flags)
    last_line = run.out.splitlines()[-1]
    assert "worse than the base rate" in last_line
    assert [f"warning: {format_flags(text)}" for text in run.model.warnings] == [last_line]
    run = run_training(Path.cwd(), *flags, *re.findall(r"--\w+=[\d.]+", last_line))
    assert "warning" not in run.out and not run.model.warnings


def test_early_stopping_reports_best_step(early_stopped):
    losses = parse_logged_metrics(early_stopped.out, "[evaluation]")[:, 0]
    best_epoch, training = losses.argmin() + 1, early_stopped.model.training
    best_step = EPOCH_STEPS * best_epoch
    assert 4 < len(losses) == best_epoch + 3 < 100
    assert training.step_count == best_step and training.is_selected_on_test_data
    assert f"Keeping step {best_step} of {best_step + 3 * EPOCH_STEPS}" in early_stopped.out
    assert "selected on the test rows" in early_stopped.out


def test_early_stopping_exports_best_weights(early_stopped):
    epoch_count = early_stopped.model.training.step_count // EPOCH_STEPS
    expected = run_training(Path.cwd(), *EARLY_STOPPING_FLAGS, f"--epoches={epoch_count}").model
    assert are_weights_equal(early_stopped.model.weights, expected.weights)
    assert early_stopped.model.metrics == expected.metrics


def test_resume_without_checkpoint_starts_from_step_zero(reference):
    assert "starts from step 0" in reference.out


def test_resume_from_periodic_checkpoint_matches_uninterrupted_run(reference):
    shutil.copytree(reference.directory / "FM_churn.log", "FM_churn.log")
    out = run_command("train", *REFERENCE_FLAGS, "--resume").out
    assert "after step 132\n" in out and get_step_lines(out) == get_step_lines(reference.out)[2:]
    assert are_weights_equal(read_exported_weights(), reference.model.weights)
    assert os.listdir("FM_churn.log") == ["1"]


def test_resume_after_sigterm_keeps_earlier_best_step(early_stopped, monkeypatch):
    flags = [*EARLY_STOPPING_FLAGS, "--early_stopping=3"]
    signal_step = early_stopped.model.training.step_count + EPOCH_STEPS

    def is_due_with_signal(step, interval, is_due=train.is_due):
        if step == signal_step and interval == 7:
            signal.raise_signal(signal.SIGTERM)
        return is_due(step, interval)

    with monkeypatch.context() as patch:
        patch.setattr(train, "is_due", is_due_with_signal)
        status, _, err = try_command("train", *flags)
    assert status == 130 and "--resume" in err
    out = run_command("train", *flags, "--resume").out
    assert f"after step {re.search('at step ([0-9]+)', err)[1]}\n" in out
    lines, expected_lines = get_step_lines(out), get_step_lines(early_stopped.out)
    assert 0 < len(lines) < len(expected_lines) and lines == expected_lines[-len(lines) :]
    assert re.search("Keeping step .*", out)[0] in early_stopped.out
    assert are_weights_equal(read_exported_weights(), early_stopped.model.weights)


def test_divergence_reports_exact_step_and_exports_nothing():
    flags = ["--train_optimizer=gd", "--loss_fuc=Squared_error", "--learning_rate=50"]
    error = get_command_error("train", *QUICK_TRAIN_FLAGS, *flags)
    assert re.search(r"diverged at step \d\b", error)
    assert error == get_command_error("train", *QUICK_TRAIN_FLAGS, *flags, "--log_every=1")
    assert error == get_command_error("train", *QUICK_TRAIN_FLAGS, *flags, "--nocompile")
    assert not Path("FM_churn.pb").exists()
