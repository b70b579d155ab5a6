"""Process-wide configuration, which a command may change and a library must not."""

import ctypes
import gc
import io
import logging
import os
import signal
import sys
import threading
from contextlib import suppress
from typing import Any

from fmchurn.exceptions import InputError
from fmchurn.utils.filesystem import DISK_FULL_ERRNOS, remove_partial_files
from fmchurn.utils.resources import get_address_space_limit
from fmchurn.utils.tf_runtime import KERAS_MODULE, build_xla_environment

# Each terminates a process by default. Job schedulers send the last three as a warning.
FATAL_SIGNALS = ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU")
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8  # from malloc.h
EVENT_THREAD = "EventLoggerThread"  # writes TensorBoard's events; `RunLogger` reports its errors


def configure_process(is_training: bool, thread_count: int) -> None:
    """Tune this process for a command. Each TensorFlow session gets `thread_count` threads."""
    _configure_tensorflow(thread_count)
    if get_address_space_limit() is not None:  # it counts the 64 MB of each thread's malloc arena
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)
    gc.set_threshold(100_000, 50, 100)  # collection takes a tenth of TensorFlow's import time
    sys.setswitchinterval(0.0005)  # reader threads wait this long for the GIL during an import
    if is_training and sys.platform == "linux":  # reuse freed blocks, to avoid page faults
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 32 << 20)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 64 << 20)
    if is_training:  # a failure to print must not cost the model
        sys.stdout, sys.stderr = _open_lossy_stream(sys.stdout), _open_lossy_stream(sys.stderr)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    for number in signal.Signals:  # an ignored signal, as under nohup, stays ignored
        if number.name in FATAL_SIGNALS and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _handle_fatal_signal)


def _handle_fatal_signal(number: int, _: object) -> None:
    remove_partial_files()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # PID 1 of a container ignores a signal that has no handler


def _configure_tensorflow(thread_count: int) -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # or TensorFlow would reserve an unused GPU
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # it prints a notice at any log level
    # A step's arrays are small, so splitting an op between cores costs more than it saves.
    os.environ.setdefault("TF_NUM_INTRAOP_THREADS", str(thread_count))
    os.environ.setdefault("TF_OVERRIDE_GLOBAL_THREADPOOL", "1")  # one thread pool per session
    with suppress(InputError):  # XLA reports an unreadable file, and most commands never run XLA
        os.environ.update(build_xla_environment())
    sys.meta_path.insert(0, _PandasBlocker())
    sys.modules.setdefault(KERAS_MODULE, None)  # type: ignore[arg-type]  # skips Keras: 2 s

    def should_log(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR and record.threadName != EVENT_THREAD

    def report_thread_error(arguments: Any) -> None:
        if arguments.thread.name != EVENT_THREAD:
            threading.__excepthook__(arguments)

    logging.getLogger("tensorflow").addFilter(should_log)
    threading.excepthook = report_thread_error


class _PandasBlocker:
    """An import hook. Arrow and TensorFlow import pandas if they can, but no command needs it."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name, name=name)


class _LossyFile(io.FileIO):
    """A file that discards a write if the disk is full."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in DISK_FULL_ERRNOS:
                raise
            return len(data)


def _open_lossy_stream(stream: Any) -> Any:
    file = io.BufferedWriter(_LossyFile(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(file, stream.encoding, stream.errors, line_buffering=True)
