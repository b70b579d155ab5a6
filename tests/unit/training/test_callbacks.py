"""Checkpoint selection and early stopping."""

from pathlib import Path

import numpy as np
import pytest
from support.commands import QUICK_TRAIN_FLAGS
from support.paths import GOLDEN
from support.training import make_job

from fm_graph import Weights
from fmchurn.exceptions import ModelError, ParameterError
from fmchurn.training.callbacks import EarlyStopping, restore_checkpoint, write_checkpoint

LOG_DIRECTORY = Path("logs")


def write_run(number, fingerprint):
    write_checkpoint({"number": number}, LOG_DIRECTORY / str(number), fingerprint)


def restore_run(fingerprint, defaults=None):
    """Return the restored state's run number, or None."""
    state = {}
    directory = restore_checkpoint(state.update, LOG_DIRECTORY, fingerprint, defaults or {})
    assert directory == (LOG_DIRECTORY / str(state["number"]) if state else None)
    return state.get("number")


def test_restore_checkpoint_returns_none_without_checkpoint():
    (LOG_DIRECTORY / "1").mkdir(parents=True)
    assert restore_run({"seed": 1}) is None


def test_restore_checkpoint_selects_latest_matching_run():
    for number, seed in enumerate([1, 1, 2], 1):
        write_run(number, {"seed": seed})
    assert restore_run({"seed": 1}) == 2


def test_restore_checkpoint_assumes_default_for_missing_key():
    write_run(1, {"seed": 1})
    assert restore_run({"seed": 1, "shuffle": True}, {"shuffle": True, "replicas": 1}) == 1


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--learning_rate=0.2", "learning_rate 0.1, not 0.2"),
        ("--replicas=2", "replicas 1, not 2"),
        ("--train_file=edited.svm", "other training data"),
    ],
)
def test_restore_checkpoint_rejects_other_fingerprint(flag, message):
    Path("edited.svm").write_text("1" + (GOLDEN / "onehot_train.svm").read_text()[1:])
    write_run(1, make_job(*QUICK_TRAIN_FLAGS).fingerprint)
    job = make_job(*QUICK_TRAIN_FLAGS, flag)
    with pytest.raises(ParameterError, match=message):
        restore_run(job.fingerprint, job.fingerprint_defaults)


def test_restore_checkpoint_rejects_corrupt_file():
    write_run(1, {})
    (LOG_DIRECTORY / "1/checkpoint.npz").write_bytes(b"PK")
    with pytest.raises(ModelError, match="cannot be read"):
        restore_run({})


def test_early_stopping_counts_consecutive_evaluations_without_improvement():
    early_stopping, decisions = EarlyStopping(2), []
    for step, loss in enumerate([3, 4, 2, 2, 5], 1):
        early_stopping.record_loss(step, loss, Weights(step, step, step), {})
        decisions.append(early_stopping.should_stop)
    assert decisions == [False, False, False, False, True]
    assert (early_stopping.best_step, early_stopping.best_weights) == (3, (3, 3, 3))


def test_early_stopping_state_round_trip():
    original, restored = EarlyStopping(3, 2, 0.5, 16, Weights(*np.arange(3))), EarlyStopping(3)
    restored.restore_state(original.state)
    assert restored == original
    assert set(original.state) == {f"best/{key}" for key in ("misses", "loss", "step", *"bwv")}
