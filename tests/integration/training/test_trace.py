"""`record_trace` and `check_trace`."""

import json
import re
import shutil
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support.commands import (
    QUICK_TRAIN_FLAGS,
    get_command_error,
    parse_logged_metrics,
    run_command,
    try_command,
)
from support.paths import GOLDEN, ROOT

GOLDEN_TRACE = json.loads((GOLDEN / "adam_defaults.json").read_text())
CHECK_FLAGS = ["--check_trace=trace.json", "--nocompile"]


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """A directory with data and a trace of the compiled loop, and that run's output."""
    with chdir(path := tmp_path_factory.mktemp("trace")):
        for name in "train", "test":
            shutil.copy(GOLDEN / f"onehot_{name}.svm", f"churn_{name}.svm")
        flags = ["--batch_size=128", "--epoches=2", "--learning_rate=0.01", "--log_every=1"]
        return path, run_command("train", *flags, "--record_trace=traces/trace.json").out


@pytest.fixture
def trace(recording):
    """The trace, with its data in the parent of the working directory."""
    shutil.copytree(recording[0], "copy")
    with chdir("copy/traces"):
        yield json.loads(Path("trace.json").read_text())


def test_recorded_trace_has_golden_form_and_printed_values(trace, recording):
    assert trace.keys() >= GOLDEN_TRACE.keys() | {"checksums"}
    assert (trace["train"], trace["flags"]["learning_rate"]) == ("../churn_train.svm", 0.01)
    assert [trace["loss"], trace["auc"]] == parse_logged_metrics(recording[1]).T.tolist()


def test_check_repeats_recorded_run_and_exports_nothing(trace):
    assert "all 16 steps match" in run_command("train", *CHECK_FLAGS).out
    assert not Path("FM_churn.pb").exists()


@pytest.mark.parametrize("name", ["adam_defaults", "squared_error"])
def test_check_accepts_golden_trace(name):
    assert "steps match" in run_command("train", f"--check_trace={GOLDEN / name}.json").out


@pytest.mark.parametrize(
    ("key", "change", "subject"),
    [("loss", 2e-4, "step 5: loss"), ("auc", 3e-4, "step 5: auc"), ("test_scores", 2e-3, "row 5")],
)
def test_check_names_first_value_outside_tolerance(trace, key, change, subject):
    actual = trace[key][4]
    trace[key] = (
        np.array(trace[key]) + change * np.r_[[0.1] * 4, [1] * (len(trace[key]) - 4)]
    ).tolist()
    Path("trace.json").write_text(json.dumps(trace))
    error = get_command_error("train", *CHECK_FLAGS)
    values = re.search(rf"{subject} is (\S+), but the trace has (\S+)", error).groups()
    assert list(map(float, values)) == pytest.approx([actual, actual + change], abs=1e-5)


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("--learning_rate=0.02", "step 2: loss .* with learning_rate 0.01, not 0.02"),
        ("--epoches=1", "ends at step 8, and the trace at 16"),
        ("--epoches=3", "goes on after step 16"),
        (f"--train_file={GOLDEN}/rare_train.svm", "step 1: .* with other training data"),
        ("--resume", "omit --resume"),
    ],
)
def test_check_names_changed_input(trace, flag, expected):
    assert re.search(expected, get_command_error("train", *CHECK_FLAGS, flag))


@pytest.mark.parametrize("text", ["0 1:1", "[]", '{"flags": {"export_dir": "x"}, "loss": []}'])
def test_other_file_is_neither_checked_nor_overwritten(text):
    Path("other").write_text(text)
    for flag in "--check_trace=other", "--record_trace=other":
        assert "other is not a trace" in get_command_error("train", *QUICK_TRAIN_FLAGS, flag)
    assert Path("other").read_text() == text


def test_documented_test_passes_until_trace_changes(monkeypatch):
    def run_in_process(command, **_):
        result = try_command("train", *command[2:], "--nocompile")
        return SimpleNamespace(returncode=result.status, stderr=result.err)

    manual, namespace = (ROOT / "docs" / "training.md").read_text("utf-8"), {}
    exec(re.search(r"(?s)```python\n(.*?)```", manual)[1], namespace)
    monkeypatch.setattr("subprocess.run", run_in_process)
    run_command("train", *QUICK_TRAIN_FLAGS, "--nocompile", "--record_trace=tests/trace.json")
    namespace["test_training_matches_trace"]("logs")
    path = Path("tests/trace.json")
    path.write_text(path.read_text().replace('"seed": 23', '"seed": 1'))
    with pytest.raises(AssertionError, match="step 1: loss"):
        namespace["test_training_matches_trace"]("logs")
