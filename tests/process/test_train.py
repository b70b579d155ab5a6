"""train.py as a process: the README's command, terminals, limits, SIGKILL and start-up."""

import os
import pty
import re
import signal
import sys
import termios
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from support.commands import (
    QUICK_TRAIN_FLAGS,
    parse_logged_metrics,
    run_command,
    start_command,
    wait_for_process,
)
from support.files import are_weights_equal, read_exported_weights
from support.training import get_step_lines
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fmchurn.data.labels import LabelConfig
from fmchurn.training.inputs import load_demo_inputs
from fmchurn.utils.resources import LIBRARY_ADDRESS_SPACE_BYTES

SUFFICIENT_ADDRESS_SPACE = LIBRARY_ADDRESS_SPACE_BYTES + 1e8
KILLED_FLAGS = [*QUICK_TRAIN_FLAGS, "--train_optimizer=LazyAdam", "--epoches=30", "--log_every=7"]
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has this limit")


def make_ulimit_prefix(byte_count):
    return ["sh", "-c", f'ulimit -v {int(byte_count) >> 10} && exec "$@"', "sh"]


@pytest.fixture(scope="module")
def readme_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("readme")
    result = wait_for_process(start_command("train", "--feature_size=186", cwd=directory))
    assert (result.status, result.err) == (0, "")
    return SimpleNamespace(directory=directory, out=result.out)


@pytest.fixture(scope="module")
def concurrent_runs(tmp_path_factory):
    """Two runs in one directory: one with a terminal and an XLA flag file, one under `ulimit`."""
    directory = tmp_path_factory.mktemp("concurrent")
    (directory / "flags.txt").write_text("--xla_dump_to=dump\n")
    controller, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    prefix = make_ulimit_prefix(SUFFICIENT_ADDRESS_SPACE) if sys.platform == "linux" else []
    processes = [
        start_command("train", *QUICK_TRAIN_FLAGS, "--feature_size=300000", cwd=directory, **extra)
        for extra in [
            {"stderr": terminal, "environment": {"XLA_FLAGS": "flags.txt"}},
            {"prefix": prefix},
        ]
    ]
    interactive, limited = map(wait_for_process, processes)
    os.set_blocking(controller, False)
    screen = os.read(controller, 4096)
    os.close(controller)
    os.close(terminal)
    return SimpleNamespace(
        directory=directory, interactive=interactive, limited=limited, screen=screen
    )


@pytest.fixture(scope="module")
def killed_directory(tmp_path_factory):
    """The directory of a run that got SIGKILL after it had written every file of its export."""
    directory = tmp_path_factory.mktemp("killed")
    code = """
        import signal
        from fmchurn.model.model import Model

        write = Model.write
        Model.write = lambda *arguments: (write(*arguments), signal.raise_signal(signal.SIGKILL))
    """
    flags = [*KILLED_FLAGS, "--checkpoint_every=132"]
    process = start_command("train", *flags, first=code, cwd=directory)
    assert wait_for_process(process).status == -signal.SIGKILL
    return directory


def test_readme_command_trains_on_demo_data(readme_run):
    assert "synthetic" in readme_run.out.splitlines()[0]
    assert len(parse_logged_metrics(readme_run.out)) == 78
    assert len(parse_logged_metrics(readme_run.out, "[evaluation]")) == 8
    assert sorted(os.listdir(readme_run.directory)) == ["FM_churn.log", "FM_churn.pb"]


def test_readme_command_approaches_best_possible_auc(readme_run):
    inputs = load_demo_inputs(0, LabelConfig())
    train, [test] = next(iter(inputs.train)), inputs.test
    linear = LogisticRegression().fit(train.to_matrix(), train.labels)
    linear_auc = roc_auc_score(test.labels, linear.decision_function(test.to_matrix()))
    best_auc = float(re.search(r"\[best possible\] auc: (.*)", readme_run.out)[1])
    auc = parse_logged_metrics(readme_run.out, "[evaluation]")[-1, 1]
    assert linear_auc + 0.05 < best_auc - 0.01 < auc < best_auc


def test_readme_command_logs_printed_metrics_to_tensorboard(readme_run):
    log = EventAccumulator(str(readme_run.directory / "FM_churn.log/1")).Reload()
    prefixes, names = {"summaries": "step:", "test": "[evaluation]"}, ("loss", "auc")
    assert set(log.Tags()["scalars"]) == {f"{scope}/{name}" for scope in prefixes for name in names}
    assert set(log.Tags()["histograms"]) == {"summaries/FM_W", "summaries/FM_V"}
    for scope, prefix in prefixes.items():
        logged = [[event.value for event in log.Scalars(f"{scope}/{name}")] for name in names]
        printed = parse_logged_metrics(readme_run.out, prefix)
        np.testing.assert_allclose(np.transpose(logged), printed, rtol=1e-6)
    scopes = {node.name.split("/")[0] for node in log.Graph().node}
    assert {"fm_layers", "predict", "loss", "optimizer", "summaries"} <= scopes


def test_concurrent_runs_get_separate_versions(concurrent_runs):
    for name in ("FM_churn.pb", "FM_churn.log"):
        assert sorted(os.listdir(concurrent_runs.directory / name)) == ["1", "2"]


def test_same_seed_gives_same_output_in_other_process(concurrent_runs):
    runs = concurrent_runs.interactive, concurrent_runs.limited
    assert len({run.out.split("exported")[0] for run in runs}) == 1


def test_only_terminal_gets_progress_bar(concurrent_runs):
    assert b"0/16" in concurrent_runs.screen and concurrent_runs.limited.err == ""


def test_xla_flags_may_name_file(concurrent_runs):
    assert concurrent_runs.interactive.status == 0
    assert os.listdir(concurrent_runs.directory / "dump")


@needs_linux
def test_train_succeeds_within_address_space_limit(concurrent_runs):
    assert concurrent_runs.limited.status == 0


@needs_linux
@pytest.mark.parametrize(
    ("shortfall", "feature_size", "subject"), [(0, 10**7, "8 factors"), (8e8, 186, "libraries")]
)
def test_train_rejects_insufficient_address_space(shortfall, feature_size, subject):
    flags = [*QUICK_TRAIN_FLAGS, f"--feature_size={feature_size}"]
    prefix = make_ulimit_prefix(SUFFICIENT_ADDRESS_SPACE - shortfall)
    status, _, err = wait_for_process(start_command("train", *flags, prefix=prefix))
    assert status == 1 and subject in err and "`ulimit -v` allows" in err and err.count("\n") == 1


def test_sigkill_during_export_leaves_no_version(killed_directory):
    [partial] = (killed_directory / "FM_churn.pb").iterdir()
    assert partial.name.startswith(".") and (partial / "model.json").exists()


def test_resume_after_sigkill_matches_uninterrupted_run(killed_directory):
    expected_out = run_command("train", *KILLED_FLAGS).out
    log_flag = f"--log_dir={killed_directory}/FM_churn.log"
    out = run_command("train", *KILLED_FLAGS, log_flag, "--resume").out
    assert get_step_lines(out) == get_step_lines(expected_out)[132 // 7 :]
    assert are_weights_equal(read_exported_weights(1), read_exported_weights(2))


def test_help_is_short_and_does_not_import_tensorflow():
    process = start_command("train", "--help", environment={"PYTHONPROFILEIMPORTTIME": "1"})
    status, out, imports = wait_for_process(process)
    assert status == 0 and len(out.splitlines()) < 45 and "--batch_size=2048" in out
    assert "numpy" in imports and "tensorflow" not in imports


def test_error_during_background_import_is_one_line():
    Path("churn_train.csv").touch()
    status, out, err = wait_for_process(start_command("train"))
    assert (status, out) == (1, "")
    assert "libsvm_transform.py" in err and len(err.splitlines()) == 1
