"""Preparing a job: parameter validation, the step schedule, the fingerprint and warm starts."""

import os
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from support.commands import QUICK_TRAIN_FLAGS, get_command_error
from support.paths import GOLDEN
from support.training import TWO_ROWS, format_tf_config, make_job, write_churn_files

from fm_graph import Weights
from fmchurn.exceptions import ParameterError, ResourceError
from fmchurn.training.warm_start import initialize_weights

ADDRESSES = ["127.0.0.1:2222", "127.0.0.1:2223"]


@pytest.fixture(autouse=True)
def skip_tensorflow_import(monkeypatch):
    monkeypatch.setattr("fmchurn.training.job.import_in_background", lambda: None)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--positive_label=5"], "--positive_label"),
        (["--export_dir=churn_train.svm/x"], "choose another --export_dir"),
        (["--log_dir=churn_train.svm"], "choose another --log_dir"),
        (["--test_file=absent.svm"], "absent.svm: no such file"),
        (["--reg_type=l3"], "l2_reg, l1_reg"),
        (["--early_stopping=3", "--eval_every=0"], "needs evaluations"),
        (["--batch_size=0"], "batch_size"),
        (["--epochs=1"], "epoches"),
        (["--epoches=3000000000"], "lower --epoches"),
        (["--replicas=3"], "too few rows for --replicas=3"),
    ],
)
def test_train_rejects_invalid_flag_before_writing(flags, message):
    write_churn_files(TWO_ROWS)
    assert message in get_command_error("train", *flags)
    assert not list(Path().glob("FM_churn*"))


@pytest.mark.parametrize(("row_count", "step_count"), [(3, 1), (4, 1), (8, 2), (11, 2)])
def test_epoch_has_only_full_batches_and_at_least_one(row_count, step_count):
    write_churn_files("".join(f"{i % 2} {i % 2}:1\n" for i in range(row_count)))
    job = make_job("--batch_size=4", "--epoches=1")
    assert (job.last_step, job.batches[0].layout.batch_size) == (step_count, min(row_count, 4))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], 1000),
        (["--eval_every=0"], 0),
        (["--early_stopping=1", "--batch_size=64"], 16),
        (["--early_stopping=1", "--batch_size=512"], 10),
        (["--early_stopping=1", "--batch_size=1"], 1000),
    ],
)
def test_evaluation_interval(flags, expected):
    assert make_job(*QUICK_TRAIN_FLAGS, *flags).eval_every == expected


def test_fingerprint_has_stored_keys():
    job = make_job(*QUICK_TRAIN_FLAGS, "--replicas=2", "--early_stopping=3", "--noshuffle")
    assert job.fingerprint == asdict(job.settings) | {
        "epoches": 2,
        "batch_size": 128,
        "shuffle": False,
        "positive_label": [],
        "warm_start": None,
        "early_stopping": 3,
        "replicas": 2,
        "architecture": "fm",
        "sync_every": 100,
        "eval_every": 10,
        "data": [job.inputs.train.checksum],
        "test_data": job.inputs.test.checksum,
    }


def test_replica_shards_hold_each_row_once():
    write_churn_files("".join(f"{row} 0:1\n" for row in range(97)))
    job = make_job("--loss_fuc=Squared_error", "--replicas=3", "--batch_size=1", "--noshuffle")
    shards = [next(b.iter_chunks(0, b.row_count))[1]["labels"][: b.row_count] for b in job.batches]
    assert sorted(map(len, shards)) == [32, 32, 33]
    assert sorted(np.concatenate(shards).ravel()) == list(range(97))


def test_several_files_on_disk_give_same_batches_as_one_in_memory(monkeypatch):
    expected = make_job(*QUICK_TRAIN_FLAGS, "--noshuffle")
    lines = (GOLDEN / "onehot_train.svm").read_text().splitlines(keepends=True)
    for name, part in {"a.svm": lines[:300], "b.svm": [], "c.svm": lines[300:]}.items():
        Path(name).write_text("".join(part))
    [(_, expected_chunk)] = expected.batches[0].iter_chunks(0, expected.last_step)
    monkeypatch.setattr("fmchurn.data.dataset.MAX_IN_MEMORY_BYTES", 1000)
    monkeypatch.setattr("fmchurn.training.batching.BUCKET_BYTES", (3000, 3000))
    monkeypatch.setattr("fmchurn.io.libsvm.BLOCK_BYTES", 5000)
    actual = make_job(*QUICK_TRAIN_FLAGS, "--noshuffle", "--train_file=*.svm")
    [(_, actual_chunk)] = actual.batches[0].iter_chunks(0, actual.last_step)
    np.testing.assert_equal(actual_chunk, expected_chunk)
    np.testing.assert_equal(actual.statistics.used_features, expected.statistics.used_features)
    assert sorted(os.listdir()) == ["a.svm", "b.svm", "c.svm"]  # temporary files have no name


def test_prepare_job_rejects_replicas_beyond_memory(monkeypatch):
    monkeypatch.setattr("fmchurn.utils.resources.get_total_memory", lambda: 4e9)
    with pytest.raises(ResourceError, match="`replicas`"):
        make_job(*QUICK_TRAIN_FLAGS, "--replicas=64")


def test_train_rejects_feature_count_beyond_memory():
    write_churn_files("1 2000000000:1\n0 1:2\n")
    error = get_command_error("train", "--feature_size=0")
    assert "2,000,000,001 " in error and "8 factors need about 576.0 GB" in error


def test_initialize_weights_zeroes_unused_features_beyond_warm_start():
    initial = Weights(np.float32(1), np.ones(3), np.ones((3, 1)))
    warm = Weights(np.float32(2), np.full(1, 2), np.full((1, 1), 2))
    b, w, v = initialize_weights(initial, np.array([False, True, False]), warm)
    assert (b, w.tolist(), v.tolist()) == (2, [2, 1, 0], [[2], [1], [0]])


def test_warm_start_rejects_other_factor_count():
    with pytest.raises(ParameterError, match=r"\(186, 8\), expected \(186, 4\).*`fm_v_size=8`"):
        make_job(*QUICK_TRAIN_FLAGS, f"--warm_start={GOLDEN}/onehot_init.npz", "--fm_v_size=4")


def test_several_workers_require_distributed_flag(monkeypatch):
    monkeypatch.setenv("TF_CONFIG", format_tf_config({"worker": ADDRESSES}, ("worker", 0)))
    error = get_command_error("train", *QUICK_TRAIN_FLAGS)
    assert all(text in error for text in ("--distributed", "--replicas", "no authentication"))


def test_single_worker_needs_no_server(monkeypatch):
    monkeypatch.setenv("TF_CONFIG", format_tf_config({"worker": ADDRESSES[:1]}, None))
    cluster = make_job(*QUICK_TRAIN_FLAGS).cluster  # a server would use TensorFlow, and fail
    cluster.wait_for_peers()
    assert (cluster.size, cluster.is_chief) == (1, True)


@pytest.mark.parametrize("jobs", [{"worker": ADDRESSES, "evaluator": ["127.0.0.1:2224"]}, {}])
def test_evaluator_exits_without_output_files(jobs, monkeypatch, capsys):
    monkeypatch.setenv("TF_CONFIG", format_tf_config(jobs, ("evaluator", 0)))
    with pytest.raises(SystemExit) as caught:
        make_job(*QUICK_TRAIN_FLAGS)
    assert not caught.value.code and "nothing to do" in capsys.readouterr().out
    assert not os.listdir()
