"""Checkpoints of earlier releases must resume. Never regenerate tests/released."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.commands import QUICK_TRAIN_FLAGS, get_command_error, run_command
from support.files import read_exported_weights
from support.paths import ROOT

RELEASED = ROOT / "tests" / "released"
LOG_DIRECTORY = Path("FM_churn.log/1")


@pytest.fixture
def early_checkpoint():
    """Write a checkpoint from before three of the settings existed."""
    with np.load(RELEASED / "format_1/checkpoint.npz") as file:
        arrays = dict(file)
    header = json.loads(arrays["header"].item())
    for name in ("initializer", "sparse", "shuffle"):
        del header["identity"][name]
    LOG_DIRECTORY.mkdir(parents=True)
    np.savez(LOG_DIRECTORY / "checkpoint.npz", **arrays | {"header": json.dumps(header)})


def test_absent_setting_resumes_at_its_default(early_checkpoint):
    assert "after step 10" in run_command("train", *QUICK_TRAIN_FLAGS, "--resume").out


def test_absent_setting_rejects_other_value(early_checkpoint):
    error = get_command_error("train", *QUICK_TRAIN_FLAGS, "--resume", "--noshuffle")
    assert all(word in error for word in ("shuffle", "True", "False"))


def test_format_1_checkpoint_resumes_to_uninterrupted_weights(quick_run):
    LOG_DIRECTORY.mkdir(parents=True)
    shutil.copy(RELEASED / "format_1/checkpoint.npz", LOG_DIRECTORY)
    assert "after step 10" in run_command("train", *QUICK_TRAIN_FLAGS, "--resume").out
    expected_weights = read_exported_weights(1, quick_run)
    for actual, expected in zip(read_exported_weights(), expected_weights, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-3)  # it may be from another processor


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("adam", "--early_stopping=50 --learning_rate=0.01"),
        ("ftrl", "--train_optimizer=Ftrl"),
        ("replicas", "--train_optimizer=LazyAdam --replicas=2 --sync_every=5 --batch_size=64"),
    ],
)
def test_a9cc51d_checkpoint_resumes_to_its_final_weights(name, flags):
    shutil.copytree(RELEASED / "a9cc51d/checkpoints" / name, LOG_DIRECTORY)
    result = run_command("train", *QUICK_TRAIN_FLAGS, *flags.split(), "--fm_v_size=2", "--resume")
    assert "after step 10" in result.out
    stored_weights = read_exported_weights(1, LOG_DIRECTORY.parent)
    for actual, expected in zip(read_exported_weights(), stored_weights, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)
