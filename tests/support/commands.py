"""Running commands, in this process or in a subprocess, and parsing their output."""

import contextlib
import csv
import importlib
import io
import os
import re
import subprocess
import sys
import textwrap
from typing import NamedTuple

import numpy as np
import pandas as pd

from support.paths import GOLDEN, ROOT

ONE_HOT_FLAGS = [f"--train_file={GOLDEN}/onehot_train.svm", f"--test_file={GOLDEN}/onehot_test.svm"]
QUICK_TRAIN_FLAGS = [*ONE_HOT_FLAGS, "--batch_size=128", "--epoches=2"]
SGD_FLAGS = ["--fm_v_size=4", "--reg_param_w=0.002", "--reg_param_v=0.002", "--epoches=150"]
MCMC_FLAGS = ["--fm_v_size=4", "--epoches=40"]  # a short chain
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("TF")}
ENVIRONMENT |= {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": ""}  # compile the source once


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str


def try_command(name, *arguments):
    """Run a command in this process, which imports TensorFlow only once, and return its result."""
    scripts = {"train": "train", "transform": "libsvm_transform"}
    module = importlib.import_module(scripts.get(name, f"fmchurn.cli.{name}"))
    out, err = io.TextIOWrapper(io.BytesIO(), "utf-8"), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = module.command.run(module.main, list(map(str, arguments)))
    out.seek(0)
    return CommandResult(status, out.read(), err.getvalue())


def run_command(name, *arguments):
    """Return the result of a command that must succeed."""
    result = try_command(name, *arguments)
    assert result.status == 0, result.err
    return result


def get_command_error(name, *arguments):
    """Return the single `error:` line of a command that must fail."""
    result = try_command(name, *arguments)
    errors = [line for line in result.err.splitlines() if line.startswith("error:")]
    assert result.status == 1 and len(errors) == 1 and result.err.endswith(errors[0] + "\n")
    return errors[0]


def start_command(name, *arguments, prefix=(), environment=None, first=None, **options):
    """Start a command in a subprocess, which runs the Python code `first` before it."""
    entry = [ROOT / "train.py"] if name == "train" else ["-m", "fmchurn", name]
    if first:
        entry = ["-c", f"{textwrap.dedent(first)}\nimport fmchurn.__main__ as m; m.main()", name]
    # A small pipe blocks the command until its lines are read, so a signal cannot come too late.
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "pipesize": 4096} | options
    command = [*prefix, sys.executable, *entry, *map(str, arguments)]
    return subprocess.Popen(command, text=True, env=ENVIRONMENT | (environment or {}), **options)


def wait_for_process(process):
    """Return the result of `process`, and kill it if it exceeds the timeout."""
    try:
        out, err = process.communicate(timeout=180)
    finally:
        process.kill()
    return CommandResult(process.returncode, out, err)


def parse_logged_metrics(out, prefix="step:"):
    """Return the loss and the metric of each line that starts with `prefix`: [line_count, 2]."""
    matches = re.findall(rf"^{re.escape(prefix)}.* loss: (\S+) \w+: (\S+)$", out, re.MULTILINE)
    return np.array(matches, float)


def parse_csv_records(text):
    return list(csv.DictReader(io.StringIO(text)))


def read_command_csv(name, *arguments):
    """Return the CSV that a command prints, as a DataFrame."""
    return pd.read_csv(io.StringIO(run_command(name, *arguments).out))


def parse_scores(text):
    return np.array([float(row["score"]) for row in parse_csv_records(text)])


def run_python(code, **options):
    """Run `code`, which must succeed, in a subprocess, and return its standard output."""
    options = {"env": ENVIRONMENT, "capture_output": True, "text": True, "timeout": 120} | options
    result = subprocess.run([sys.executable, "-c", textwrap.dedent(code)], **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def fit_with_sgd(data, *flags):
    """Fit a small model of the column `churn`, and return the standard output of `fit`."""
    defaults = ["--label=churn", *SGD_FLAGS, "--epoches=40", "--batch_size=64"]
    return run_command("fit", data, *defaults, *flags).out


def predict_scores(data, *flags):
    return parse_scores(run_command("predict", data, *flags).out)
