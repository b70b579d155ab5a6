"""Distributed training with real worker processes, in a private network namespace."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from support.commands import (
    ENVIRONMENT,
    ONE_HOT_FLAGS,
    QUICK_TRAIN_FLAGS,
    parse_logged_metrics,
    run_command,
)
from support.files import are_weights_equal, read_exported_weights
from support.paths import ROOT
from support.training import format_tf_config, get_demo_flags
from support.workers import Worker

import fmchurn
from fmchurn.utils.tf_runtime import build_xla_environment

NAMESPACE_PREFIX = ["unshare", "--map-root-user", "--net"]
PEER_TIMEOUT = 6


@pytest.fixture(scope="module")
def fork_server(tmp_path_factory):
    if not shutil.which("unshare") or subprocess.run([*NAMESPACE_PREFIX, "true"]).returncode:
        pytest.skip("this user cannot create a network namespace")
    environment = ENVIRONMENT | build_xla_environment(str(tmp_path_factory.mktemp("xla_cache")))
    command = [*NAMESPACE_PREFIX, sys.executable, "-P", ROOT / "tests/support/workers.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as server:
        assert server.stdout.readline() == "ready\n"
        yield server


@pytest.fixture
def start_workers(fork_server):
    """A function that starts the workers of a cluster, except for the last `absent_count`."""
    workers = []

    def start_cluster(size, *flags, absent_count=0):
        jobs, start = {"worker": [f"127.0.0.1:{2222 + i}" for i in range(size)]}, len(workers)
        for index in range(size - absent_count):
            tf_config, name = format_tf_config(jobs, ("worker", index)), f"worker{len(workers)}"
            workers.append(Worker(fork_server, ["--distributed", *flags], tf_config, name))
        return workers[start:]

    yield start_cluster
    for worker in workers:
        worker.send_signal(signal.SIGKILL)
        worker.wait()


def wait_for_success(workers):
    """Return the chief's output, after all workers have finished with the same weights."""
    statuses, outputs, errors = zip(*(worker.wait() for worker in workers), strict=True)
    assert (set(statuses), set(errors)) == ({0}, {""})
    assert len({re.search("checksum (.*)", out)[1] for out in outputs}) == 1
    assert not any("step:" in out or "exported" in out for out in outputs[1:])
    return outputs[0]


def test_three_workers_match_auc_of_one_process(start_workers, build_once):
    flags = get_demo_flags(build_once)
    single_out = run_command("train", *flags, "--log_dir=single", "--export_dir=single").out
    out = wait_for_success(start_workers(3, *flags))
    assert "80,000 training rows" in out
    actual, expected = (parse_logged_metrics(o, "[evaluation]")[-1, 1] for o in (out, single_out))
    assert actual == pytest.approx(expected, abs=0.002)
    assert os.listdir("FM_churn.pb") == os.listdir("FM_churn.log") == ["1"]


def test_unequal_shards_agree_on_labels_features_and_early_stopping(start_workers):
    Path("a.svm").write_text("-1 0:1\n" * 500)
    Path("b.svm").write_text("1 7:1\n" * 3)
    Path("test.txt").write_text("1 0:1\n")
    flags = ["--train_file=*.svm", "--feature_size=0", "--batch_size=50", "--sync_every=1"]
    out = wait_for_success(start_workers(2, *flags, "--test_file=test.txt", "--early_stopping=3"))
    assert "Keeping step 10 of 41" in out and out.count("[evaluation]") == 4
    _, w, _ = read_exported_weights()
    assert len(w) == 8 and np.flatnonzero(w).tolist() == [0, 7] and w[0] < 0 < w[7]


def test_workers_with_replicas_match_one_process_on_wide_libffm(start_workers):
    Path("a.ffm").write_text("-1 4:0:1\n" * 40)
    Path("b.ffm").write_text("1 9:70000:1\n" * 10)
    flags = ["--train_file=*.ffm", "--feature_size=0", "--train_optimizer=gd", "--epoches=9"]
    flags += ["--decaylearning_rate=1"]
    wait_for_success(start_workers(2, *flags, "--replicas=2", "--sync_every=1"))
    run_command("train", *flags)  # in both runs, each step has all the rows
    for actual, expected in zip(read_exported_weights(1), read_exported_weights(2), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)
    assert fmchurn.load("FM_churn.pb/1").field_names == ["field 4", "field 9"]


def test_resume_after_peer_failures_matches_uninterrupted_run(start_workers):
    flags = [*ONE_HOT_FLAGS, "--batch_size=64", "--sync_every=10", "--checkpoint_every=25"]
    wait_for_success(start_workers(2, *flags, "--log_dir=uninterrupted"))
    for number in (signal.SIGKILL, signal.SIGSTOP, signal.SIGINT):
        options = ["--resume", f"--peer_timeout={PEER_TIMEOUT}", "--log_every=1"]
        chief, peer = start_workers(2, *flags, *options)
        assert list(islice(chief.stdout, 40))[-1].startswith("step:")
        peer.send_signal(number)
        start_time = time.monotonic()
        status, _, err = chief.wait()
        assert time.monotonic() - start_time < PEER_TIMEOUT + 10
        cause = "interrupted at step" if number == signal.SIGINT else "a peer (127.0.0.1:2223)"
        assert status and cause in err and len(err.splitlines()) == 1
        peer.send_signal(signal.SIGKILL)
        peer.wait()
    out = wait_for_success(start_workers(2, *flags, "--resume"))
    assert "resuming FM_churn.log/1 after step" in out
    assert are_weights_equal(read_exported_weights(1), read_exported_weights(2))


def test_absent_peer_times_out(start_workers):
    [chief] = start_workers(2, *QUICK_TRAIN_FLAGS, "--peer_timeout=1", absent_count=1)
    status, _, err = chief.wait()
    assert status == 1 and "did not respond in 1 s" in err and len(err.splitlines()) == 1
