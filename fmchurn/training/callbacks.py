"""The work between training steps: progress, checkpoints, early stopping and logs."""

import json
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from fm_graph import Weights, tf
from fmchurn.exceptions import InputError, ModelError, ParameterError
from fmchurn.model.serialization import CORRUPTION_ERRORS, select_arrays
from fmchurn.utils import filesystem

CHECKPOINT_FORMAT = 1
CHECKPOINT_FILE_NAME = "checkpoint.npz"
CHECKSUM_DIFFERENCES = {
    "data": "other training data",
    "test_data": "other test data",
    "fields": "other fields",
}

type Fingerprint = dict[str, Any]  # the parameters and checksums that determine a run's weights


class ProgressBar(tqdm):
    """tqdm with a thread lock. Its default, interprocess lock starts a resource tracker process."""

    _lock = threading.RLock()


def write_checkpoint(state: Mapping[str, Any], directory: Path, fingerprint: Fingerprint) -> None:
    """Atomically write `state`, which is all that a run needs to continue bit for bit."""
    header = json.dumps({"format": CHECKPOINT_FORMAT, "identity": fingerprint})
    with filesystem.open_atomic(directory / CHECKPOINT_FILE_NAME) as file:
        np.savez(file, header=header, **state)


def restore_checkpoint(
    set_state: Callable[[Any], None], log_dir: Path, fingerprint: Fingerprint, defaults: Fingerprint
) -> Path | None:
    """Restore the latest run with `fingerprint`, and return its directory; None if none exists.

    `defaults` supplies the keys that an older checkpoint lacks. Raise if every checkpoint differs.
    """
    mismatch, defaults = None, {key: defaults[key] for key in fingerprint if key in defaults}
    for directory in reversed(filesystem.list_numbered_directories(log_dir)):
        if not (path := directory / CHECKPOINT_FILE_NAME).exists():
            continue
        try:
            with np.load(path) as arrays:
                header = json.loads(arrays["header"].item())
                if header["format"] > CHECKPOINT_FORMAT:
                    raise ValueError(f"it has format {header['format']}, so upgrade fmchurn")
                if (stored := defaults | header["identity"]) == fingerprint:
                    set_state(arrays)
                    return directory
        except CORRUPTION_ERRORS as error:
            raise ModelError(f"{path} cannot be read ({error}); omit `resume`") from None
        mismatch = mismatch or f"{directory} had {describe_difference(stored, fingerprint)}"
    if mismatch:
        raise ParameterError("resume", True, f"{mismatch}; use its parameters, or omit `resume`")
    return None


def describe_difference(actual: Fingerprint, expected: Fingerprint) -> str:
    """Return a phrase such as `seed 1, not 2 and other test data`."""
    return " and ".join(
        CHECKSUM_DIFFERENCES.get(key) or f"{key} {actual.get(key)}, not {value}"
        for key, value in expected.items()
        if actual.get(key) != value
    )


@dataclass
class EarlyStopping:
    """Tracks the evaluation with the lowest test loss."""

    max_stale_count: int  # 0 never stops
    stale_count: int = 0  # consecutive evaluations without improvement
    best_loss: float = np.inf
    best_step: int = 0
    best_weights: Weights | None = None
    best_variables: dict[str, np.ndarray] = field(default_factory=dict)  # of a subclass

    @property
    def should_stop(self) -> bool:
        return 0 < self.max_stale_count <= self.stale_count

    @property
    def state(self) -> dict[str, Any]:
        """The arrays for a checkpoint, under their stored keys."""
        if self.best_weights is None:
            return {}
        values = {"misses": self.stale_count, "loss": self.best_loss, "step": self.best_step}
        arrays = values | dict(zip("bwv", self.best_weights, strict=True))
        arrays |= {f"variables/{name}": array for name, array in self.best_variables.items()}
        return {f"best/{key}": array for key, array in arrays.items()}

    def restore_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Read the arrays that `state` wrote, if the checkpoint has them."""
        if "best/step" in state:
            self.stale_count, self.best_step = int(state["best/misses"]), int(state["best/step"])
            self.best_loss = float(state["best/loss"])
            self.best_weights = Weights(*(state[f"best/{key}"] for key in "bwv"))
            self.best_variables = select_arrays(state, "best/variables/")

    def record_loss(self, step: int, loss: float, weights: Weights, variables: dict) -> None:
        """Count an evaluation, and keep `weights` and `variables` if `loss` is the lowest yet."""
        self.stale_count += 1
        if loss < self.best_loss:
            self.stale_count, self.best_loss, self.best_step = 0, loss, step
            self.best_weights, self.best_variables = weights, variables


class RunLogger:
    """Writes a run's flags.json, TensorBoard events and checkpoint in a numbered directory.

    An I/O error, such as a full disk, gives one warning and must not cost the model.
    """

    def __init__(self, log_dir: Path, resumed_directory: Path | None) -> None:
        self._log_dir, self._directory = log_dir, resumed_directory
        self._writer: Any = None
        self._has_warned = False

    def open(self, parameters: Mapping[str, Any], graph: Any, step: int) -> None:
        """Create the directory unless the run is resumed, and open the event file."""
        is_resumed, text = bool(self._directory), json.dumps(parameters, indent=1)
        with self._ignore_io_errors():
            self._directory = self._directory or filesystem.create_numbered_directory(
                self._log_dir, lambda directory: (directory / "flags.json").write_text(text)
            )
            self._writer = tf.summary.FileWriter(str(self._directory), graph, flush_secs=5)
            if is_resumed:  # TensorBoard then discards the events after the checkpoint
                self._writer.add_session_log(tf.SessionLog(status=tf.SessionLog.START), step + 1)

    def add_summary(self, summary: Any, step: int) -> None:
        """Write a `tf.Summary`, or a serialized one."""
        if self._writer:
            with self._ignore_io_errors():
                self._writer.add_summary(summary, step)

    def save_checkpoint(self, state: Mapping[str, Any], fingerprint: Fingerprint) -> bool:
        """Return whether the checkpoint was written. If not, the previous one is intact."""
        if self._directory:
            with self._ignore_io_errors():
                write_checkpoint(state, self._directory, fingerprint)
                return True
        return False

    def close(self) -> None:
        if self._writer:
            with self._ignore_io_errors():
                self._writer.close()

    @contextmanager
    def _ignore_io_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, InputError, RuntimeError, tf.errors.OpError) as error:
            if not self._has_warned:
                cause = str(error).splitlines()[0]
                message = f"{self._log_dir} will lack some of this run's summaries and checkpoints"
                print(f"warning: {message}, but training continues ({cause})", file=sys.stderr)
            self._has_warned = True
