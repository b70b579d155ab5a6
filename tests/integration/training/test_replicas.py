"""Several replicas in one process."""

import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
from support.commands import QUICK_TRAIN_FLAGS, get_command_error, parse_logged_metrics, run_command
from support.files import are_weights_equal, read_dense_libsvm, read_exported_weights
from support.paths import GOLDEN
from support.references import compute_gradients
from support.training import get_demo_flags, get_step_lines, make_job

from fmchurn.training.cluster import Cluster
from fmchurn.training.replicas import SparseVariableSync

INITIAL_WEIGHTS = GOLDEN / "onehot_init.npz"


@pytest.fixture(scope="module", autouse=True)
def forbid_server():
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(Cluster, "_start_server")
        yield


@pytest.fixture(scope="module")
def demo_flags(build_once):
    hyperparameters = ["--batch_size=256", "--epoches=25", "--learning_rate=0.02"]
    return get_demo_flags(build_once, is_sorted=True) + hyperparameters


@pytest.fixture(scope="module")
def three_replicas(demo_flags, tmp_path_factory):
    """The directory and the output of a run of 2,600 steps on rows that are sorted by label."""
    with chdir(directory := tmp_path_factory.mktemp("three_replicas")):
        flags = ["--replicas=3", "--checkpoint_every=1333"]
        return directory, run_command("train", *demo_flags, *flags).out


def train_averaged_adagrad(x, y, shards, shard_sizes):
    """Return b, w and V after 8 steps. `shards` has each replica's row indices, [4, batch_size]."""
    weights = [np.load(INITIAL_WEIGHTS)[name].astype(float).squeeze() for name in "bwv"]
    state = weights + [np.full_like(array, 0.1) for array in weights]
    for steps in ([0, 1, 2], [3, 4, 5], [6, 7]):
        replicas = [list(state) for _ in shards]
        for replica, shard in zip(replicas, shards, strict=True):
            for step in steps:
                rows, (b, w, v) = shard[step % 4], replica[:3]
                scores = b + x[rows] @ w + ((x[rows] @ np.triu(v @ v.T, 1)) * x[rows]).sum(axis=1)
                error, rate = 2 * (scores - y[rows]) / 8, 0.05 * 0.9 ** (3 * step / 100)
                for i, gradient in enumerate(compute_gradients(x[rows], None, b, w, v, error)):
                    replica[3 + i] = replica[3 + i] + gradient**2
                    replica[i] = replica[i] - rate * gradient / np.sqrt(replica[3 + i])
        state = [np.average(arrays, 0, shard_sizes) for arrays in zip(*replicas, strict=True)]
    return state[:3]


@pytest.mark.parametrize("is_row_wise", [False, True])
def test_replicas_match_averaged_numpy_adagrad(is_row_wise, monkeypatch):
    monkeypatch.setattr("fm_graph.WIDE_FEATURE_COUNT", 10 if is_row_wise else 1000)
    monkeypatch.setattr("fmchurn.training.replicas.MAX_BLOCK_ELEMENTS", 8 * 50)
    lines = (GOLDEN / "rare_train.svm").read_text().splitlines()[:97]
    # Each label is the row index / 128, which identifies the rows of each shard.
    Path("rows.svm").write_text("".join(f"{i / 128} {line[2:]}\n" for i, line in enumerate(lines)))
    flags = ["--train_file=rows.svm", f"--warm_start={INITIAL_WEIGHTS}", "--loss_fuc=Squared_error"]
    flags += ["--train_optimizer=Adagrad", "--learning_rate=0.05", "--noshuffle", "--batch_size=8"]
    flags += ["--epoches=2", "--replicas=3", "--sync_every=3"]
    run_command("train", *flags)
    job = make_job(*flags)
    assert job.settings.formulas.is_row_wise == is_row_wise
    labels = (next(batches.iter_chunks(0, 4))[1]["labels"][:4] for batches in job.batches)
    shards = [np.rint(array * 128).astype(int) for array in labels]
    shard_sizes = [batches.row_count for batches in job.batches]
    expected = train_averaged_adagrad(*read_dense_libsvm("rows.svm", 186), shards, shard_sizes)
    for actual_array, expected_array in zip(read_exported_weights(), expected, strict=True):
        np.testing.assert_allclose(actual_array, expected_array, atol=1e-5)


def test_wide_model_averages_only_updated_rows(monkeypatch):
    split_blocks, averaged_rows = SparseVariableSync.split_blocks, []

    def record_rows(self, indices):
        averaged_rows.append(indices)
        return split_blocks(self, indices)

    monkeypatch.setattr(SparseVariableSync, "split_blocks", record_rows)
    Path("wide.svm").write_text("".join(f"{i % 2} 5:1 {1000 * (i + 1)}:1\n" for i in range(80)))
    flags = ["--train_file=wide.svm", "--feature_size=0", "--train_optimizer=Ftrl", "--epoches=1"]
    run_command("train", *flags, "--batch_size=10", "--replicas=2", "--sync_every=2")
    assert list(map(len, averaged_rows)) == [41, 41]
    assert set(np.concatenate(averaged_rows)) == {5, *range(1000, 81_000, 1000)}


def test_three_replicas_match_auc_of_one_on_sorted_rows(demo_flags, three_replicas):
    directory, out = three_replicas
    single_out = run_command("train", *demo_flags).out
    actual, expected = (parse_logged_metrics(o, "[evaluation]")[-1, 1] for o in (out, single_out))
    assert actual == pytest.approx(expected, abs=0.002)
    weights = read_exported_weights(1, directory / "FM_churn.pb")
    assert not are_weights_equal(weights, read_exported_weights())


def test_resume_with_other_intervals_matches_uninterrupted_run(demo_flags, three_replicas):
    directory, expected_out = three_replicas
    shutil.copytree(directory / "FM_churn.log", "FM_churn.log")
    flags = ["--replicas=3", "--resume", "--log_every=20", "--eval_every=333"]
    out = run_command("train", *demo_flags, *flags).out
    assert "after step 1400\n" in out  # 1333, rounded up to a sync step
    assert get_step_lines(out)[4::5] == get_step_lines(expected_out)[14:]
    expected = read_exported_weights(1, directory / "FM_churn.pb")
    assert are_weights_equal(read_exported_weights(), expected)


def test_early_stopping_averages_before_each_evaluation():
    flags = [*QUICK_TRAIN_FLAGS, "--replicas=2", "--epoches=100000", "--early_stopping=2"]
    for interval in (10, 1000):
        assert "Keeping step" in run_command("train", *flags, f"--sync_every={interval}").out
    assert are_weights_equal(read_exported_weights(1), read_exported_weights(2))


def test_divergence_stops_every_replica():
    flags = ["--replicas=2", "--epoches=100000", "--sync_every=9999999", "--learning_rate=100"]
    flags += ["--loss_fuc=Squared_error", "--train_optimizer=gd"]
    assert "diverged" in get_command_error("train", *QUICK_TRAIN_FLAGS, *flags)
