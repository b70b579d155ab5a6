"""Helpers for the tests of train.py and its library."""

import json
from contextlib import contextmanager
from pathlib import Path

import pytest

import train
from fm_graph import tf
from fmchurn.cli.parser import print_message
from fmchurn.training.inputs import TrainingConfig
from fmchurn.training.job import prepare_job
from support.commands import run_command

TWO_ROWS = "0 0:1\n1 1:1\n"


def write_churn_files(train_text, test_text=None):
    """Write the article's libsvm files in the working directory."""
    Path("churn_train.svm").write_text(train_text)
    if test_text is not None:
        Path("churn_test.svm").write_text(test_text)


def make_job(*arguments):
    """Return the `TrainingJob` of train.py's flags, without importing TensorFlow."""
    values = {}
    assert train.command.run(lambda flags: values.update(flags.flag_values_dict()), arguments) == 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fmchurn.training.job.import_in_background", lambda: None)
        job = prepare_job(TrainingConfig.from_mapping(values), print_message)
    return job.adapt_to_model(job.settings.formulas)


def format_tf_config(jobs, task):
    """Return a TF_CONFIG value. `task` is (job, index), or None."""
    return json.dumps({"cluster": jobs, "task": task and {"type": task[0], "index": task[1]}})


def get_step_lines(out):
    return [line for line in out.splitlines() if line.startswith("step:")]


def get_demo_flags(build_once, is_sorted=False):
    """Return the flags that select 100,000 demo rows, optionally sorted by label."""

    def write_files():
        run_command("demo", "--rows=100000")
        run_command("transform")
        lines = Path("churn_train.svm").read_text().splitlines(keepends=True)
        Path("sorted.svm").write_text("".join(sorted(lines)))

    directory = build_once("demo_libsvm", write_files)
    train_file = directory / ("sorted.svm" if is_sorted else "churn_train.svm")
    return [f"--train_file={train_file}", f"--test_file={directory}/churn_test.svm"]


@contextmanager
def record_gpu_counts():
    """Yield a list that gets the GPU limit of each new session, or None if it has no limit."""
    initialize, gpu_counts = tf.Session.__init__, []

    def initialize_and_record(self, target="", graph=None, config=None):
        gpu_counts.append(config and config.device_count.get("GPU"))
        initialize(self, target, graph, config)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tf.Session, "__init__", initialize_and_record)
        yield gpu_counts
