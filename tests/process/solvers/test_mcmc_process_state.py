"""What MCMC fits share within a process: compiled code, TensorFlow's log and the terminal."""

import json
import os
import pty
import termios
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from support.commands import ENVIRONMENT, run_python, start_command, wait_for_process
from support.files import are_weights_equal, read_exported_weights

SINGLE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
LIBRARY_PROGRAM = """
    import io, json, logging, os
    import pandas as pd
    import tensorflow as tf
    from fmchurn import FMClassifier

    def fit_table(name, row_count=None, **parameters):
        table = pd.read_csv(f"{name}.csv", nrows=row_count, float_precision="round_trip")
        labels = table.pop("label")
        return FMClassifier(epoches=2, **parameters).fit(table, labels)

    tf.constant(1) + 1  # the host program uses TensorFlow first
    tf.get_logger().addHandler(logging.StreamHandler(log := io.StringIO()))
    dump_counts = []
    for row_count, seed in [(300, 1), (290, 2)]:
        fit_table("coarse", row_count, random_state=seed)
        dump_counts.append(len(os.listdir("xla_dump")))
    fit_table("fine").export("library_model")
    FMClassifier(learning_rate=0.01, epoches=1).fit([[0], [1]] * 10, [0, 1] * 10)
    print(json.dumps({"dump_counts": dump_counts, "log": log.getvalue()}))
"""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Two tables whose hat bases differ in depth. XLA caches constants only for arrays so large."""
    path, rng = tmp_path_factory.mktemp("mcmc"), np.random.default_rng(0)
    for name, shape, value_count in [("coarse", (300, 85), 9), ("fine", (1600, 56), 1000)]:
        x = rng.integers(value_count, size=shape)
        table = pd.DataFrame(x / 7).add_prefix("x").assign(label=(x[:, 0] > x[:, 1]).astype(int))
        table.to_csv(path / f"{name}.csv", index=False)
    return path


@pytest.fixture(scope="module")
def library_output(directory):
    environment = ENVIRONMENT | SINGLE_THREAD | {"XLA_FLAGS": "--xla_dump_to=xla_dump"}
    return json.loads(run_python(LIBRARY_PROGRAM, env=environment, cwd=directory))


@pytest.fixture(scope="module")
def terminal_output(directory):
    """What `fit` writes to a terminal while it fits only the second table."""
    (controller, terminal), output = pty.openpty(), b""
    termios.tcsetwinsize(terminal, (24, 80))
    options = {"environment": SINGLE_THREAD, "cwd": directory, "stderr": terminal}
    process = start_command("fit", "fine.csv", "--epoches=2", pipesize=-1, **options)
    os.close(terminal)
    with suppress(OSError):  # a read fails with EIO once the process has closed the terminal
        while data := os.read(controller, 4096):
            output += data
    os.close(controller)
    assert wait_for_process(process).status == 0, output
    return output


def test_second_fit_of_similar_data_compiles_nothing(library_output):
    first_count, second_count = library_output["dump_counts"]
    assert second_count == first_count > 0


def test_estimator_logs_no_deprecation_warning(library_output):
    assert "deprecat" not in library_output["log"]


def test_fit_command_shows_progress_bar_in_terminal(terminal_output):
    assert terminal_output.count(b"fitting") > 1


@pytest.mark.usefixtures("library_output", "terminal_output")
def test_weights_do_not_depend_on_earlier_fits(directory):
    actual = read_exported_weights(1, directory / "library_model")
    assert are_weights_equal(actual, read_exported_weights(1, directory / "FM_churn.pb"))
