"""Traces: a run's parameters with each step's loss and metric, recorded or checked as JSON."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from fmchurn.exceptions import ParameterError, TraceError
from fmchurn.training.callbacks import describe_difference
from fmchurn.training.evaluator import Evaluation
from fmchurn.training.inputs import select_files
from fmchurn.training.job import LOOP_KEY_DEFAULTS, SETTING_KEYS, TrainingJob
from fmchurn.training.trainer import Trainer
from fmchurn.utils.filesystem import find_writable_parent, open_atomic

# The tolerances, as (relative, absolute), of a loss, of a metric and of a test row's prediction.
LOSS_TOLERANCE, METRIC_TOLERANCE, SCORE_TOLERANCE = (1e-4, 1e-7), (1e-4, 2e-4), (1e-4, 1e-3)
MAX_TEST_SCORES = 1000  # a trace has the predictions of the first test rows
# Stored key -> parameter. These paths are relative to the trace.
PATH_KEYS = {"train": "train_file", "test": "test_file", "init": "warm_start", "index": "featindex"}
FLAG_KEYS = {*SETTING_KEYS, *LOOP_KEY_DEFAULTS, "sync_every", "eval_every"}
FLAG_KEYS -= {"sparse", "warm_start"}
METRIC_KEYS = ("auc", "accuracy", "rmse")

type Trace = dict[str, Any]


def read_trace(path: Path) -> Trace:
    """Return the trace in `path`, with its series as arrays."""
    try:
        trace = json.loads(path.read_bytes())
        if unknown := trace["flags"].keys() - FLAG_KEYS:
            raise ValueError(f"it has the unknown flag {min(unknown)}")
        for key in ("loss", *METRIC_KEYS, "test_scores"):
            if key == "loss" or trace.get(key) is not None:
                trace[key] = np.array(list(trace[key]), float)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise TraceError(f"{path} is not a trace ({type(error).__name__}: {error})") from None
    return trace


def read_trace_parameters(path: Path) -> dict[str, Any]:
    """Return the parameters of a trace's run. Unless it has `shuffle`, rows are in file order."""
    trace = read_trace(path)
    paths = {
        name: str(path.parent / trace[key]) for key, name in PATH_KEYS.items() if trace.get(key)
    }
    return {"shuffle": False} | trace["flags"] | paths


class Tracer:
    """Follows a run for its `record_trace` and `check_trace`. Without either, it does nothing."""

    def __init__(self, job: TrainingJob, trainer: Trainer) -> None:
        self._job, self._trainer, config = job, trainer, job.config
        self._is_active = bool(config.record_trace or config.check_trace)
        self._expected = read_trace(Path(config.check_trace)) if config.check_trace else None
        self._series: dict[str, list[np.float32]] = {"loss": [], trainer.fm.metric_name: []}
        if self._is_active and config.resume:
            raise ParameterError("resume", True, "a trace starts at step 1; omit `resume`")
        if config.record_trace and job.cluster.is_chief:
            path = Path(config.record_trace)
            find_writable_parent(path.parent, "choose another `record_trace`")
            if path.is_dir() or (path.is_file() and path.stat().st_size):
                read_trace(path)  # only a trace is overwritten

    def add_step(self, step: int) -> None:
        """Record the trainer's loss and metric. Raise `TraceError` if the trace has others."""
        if not self._is_active:
            return
        if self._expected and step > len(self._expected["loss"]):
            raise self._make_error(f"the run goes on after step {step - 1}, where the trace ends")
        loss, metric = self._trainer.loss, self._trainer.get_metric()
        for name, value in zip(self._series, (loss, metric), strict=True):
            self._series[name].append(value)
            if self._expected and (series := self._expected.get(name)) is not None:
                tolerance = LOSS_TOLERANCE if name == "loss" else METRIC_TOLERANCE
                expected = series[step - 1 : step]
                self._check_values(f"step {step}: {name}", value, expected, tolerance)

    def finish_trace(self, test: Evaluation | None) -> None:
        """Check the run's length and its final evaluation, and write the recorded trace."""
        config, step_count = self._job.config, len(self._series["loss"])
        if expected := self._expected:
            if step_count < (count := len(expected["loss"])):
                mismatch = f"the run ends at step {step_count}, and the trace at {count}"
                raise self._make_error(mismatch)
            values = _get_test_values(test)
            tolerances = [LOSS_TOLERANCE, METRIC_TOLERANCE, SCORE_TOLERANCE]
            for (key, value), tolerance in zip(values.items(), tolerances, strict=False):
                if expected.get(key) is not None:
                    self._check_values(key, value, expected[key], tolerance)
            self._job.show_message(f"all {step_count:,} steps match {config.check_trace}")
        if config.record_trace:
            self._write_trace(Path(config.record_trace), test)
            self._job.show_message(f"recorded {step_count:,} steps in {config.record_trace}")

    def _write_trace(self, path: Path, test: Evaluation | None) -> None:
        config, fingerprint = self._job.config, self._job.fingerprint
        files = select_files(config.train_file, config.test_file)
        paths = zip(PATH_KEYS, [*files, config.warm_start, config.featindex], strict=True)
        trace: Trace = {key: file and _to_relative_path(file, path.parent) for key, file in paths}
        trace["flags"] = {key: value for key, value in fingerprint.items() if key in FLAG_KEYS}
        trace["checksums"] = {key: fingerprint[key] for key in ("data", "test_data")}
        series = {"loss": None, "auc": None} | self._series | _get_test_values(test)
        trace |= {key: _to_short_floats(values) for key, values in series.items()}
        path.parent.mkdir(parents=True, exist_ok=True)
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in trace.items())
        with open_atomic(path) as file:
            file.write(("{\n" + ",\n".join(lines) + "\n}\n").encode())

    def _check_values(self, name: str, actual: Any, expected: Any, tolerance: tuple) -> None:
        actual, expected = np.array(actual, float, ndmin=1), np.array(expected, float, ndmin=1)
        if actual.shape != expected.shape:
            raise self._make_error(
                f"{name} has shape {actual.shape}, and the trace's {expected.shape}"
            )
        limits = np.maximum(tolerance[0] * np.abs(expected), tolerance[1])
        for index in map(tuple, np.argwhere(~(np.abs(actual - expected) <= limits))):
            name += f" of row {index[0] + 1}" if actual.size > 1 else ""
            values = f"is {actual[index]:.7g}, but the trace has {expected[index]:.7g}"
            raise self._make_error(f"{name} {values} (tolerance {limits[index]:.2g})")

    def _make_error(self, mismatch: str) -> TraceError:
        """Return the error for `mismatch`, with any change of the inputs that may explain it."""
        assert self._expected
        fingerprint = self._job.fingerprint
        stored = self._expected["flags"] | self._expected.get("checksums", {})
        difference = describe_difference(fingerprint | stored, fingerprint)
        cause = f"; the trace was recorded with {difference}" if difference else ""
        return TraceError(f"{self._job.config.check_trace}: {mismatch}{cause}")


def _get_test_values(test: Evaluation | None) -> dict[str, Any]:
    if test is None:
        return {}
    metric = {f"test_{test.metric_name}": test.metrics[test.metric_name]}
    return {"test_loss": test.loss, **metric, "test_scores": test.predictions[:MAX_TEST_SCORES]}


def _to_relative_path(file: str, directory: Path) -> str:
    return Path(os.path.relpath(Path(file).resolve(), directory.resolve())).as_posix()


def _to_short_floats(values: Any) -> Any:
    """Return a number, a list or None, with only the digits that identify each float32."""
    if values is None:
        return None
    return np.array(values, np.float32).astype(str).astype(float).tolist()
