"""TensorFlow's runtime: its import, sessions, XLA, private APIs, and use after a fork."""

import ctypes
import logging
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fm_graph import tf
from fmchurn.exceptions import ParameterError
from fmchurn.utils.resources import require_address_space

type Session = Any

# An unrolled loop over a row's factors is not vectorized, and takes three times as long.
XLA_FLAGS = "--xla_backend_extra_options=xla_cpu_disable_loop_unrolling"
DEFAULT_GRAPH_SEED = 87654321  # TensorFlow's, which it uses for ops that have their own seed
KERAS_MODULE = "keras.src.optimizers"  # TensorFlow imports it, unless a command has blocked it

_tensorflow_pid = os.getpid()  # the process that imported TensorFlow, or that will


def import_in_background() -> None:
    """Start importing TensorFlow in a thread, so that the import overlaps reading the data."""
    require_address_space(0, "TensorFlow's libraries", "raise it")
    threading.Thread(target=_import_tensorflow, daemon=True).start()


def _import_tensorflow() -> Any:
    if sys.platform == "linux" and (package := find_spec("tensorflow")):
        # Loading this takes half a second. Unlike `import`, a ctypes call releases the GIL.
        library = Path(str(package.origin)).with_name("libtensorflow_cc.so.2")
        ctypes.CDLL(None).dlopen(bytes(library), os.RTLD_LAZY)
    return tf.Graph


def make_model_graph() -> Any:
    """Return a graph for a user's model, in which a random op needs no seed to be repeatable."""
    graph = tf.Graph()
    graph.seed = DEFAULT_GRAPH_SEED
    if sys.modules.get(KERAS_MODULE) is None:  # TensorFlow is imported, so let the model use Keras
        sys.modules.pop(KERAS_MODULE, None)
    return graph


def make_session_config(**options: Any) -> Any:
    """Return a CPU-only `tf.ConfigProto` with `options`."""
    config = tf.ConfigProto(device_count={"GPU": 0}, **options)
    # XLA does the graph's work, so rewriting it for each new set of fetches only costs time.
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    return config


def assign_variables(session: Session, variables: Any, values: Any) -> None:
    """Set `variables` to `values` by feeding their initializers, which adds no op to the graph."""
    initializers = [variable.initializer for variable in variables]
    feed = {op.inputs[1]: value for op, value in zip(initializers, values, strict=True)}
    session.run(initializers, feed)


def lock_graph(graph: Any) -> AbstractContextManager[None]:
    """Return a lock that keeps sessions from loading `graph` while ops are added to it."""
    return graph._mutation_lock()


@contextmanager
def use_eager_mode() -> Iterator[None]:
    """Run ops eagerly and on the CPU, even after `tf.disable_v2_behavior()`."""
    device = tf.device  # waits for a background import, which the next line would break
    from tensorflow.python.eager.context import eager_mode

    with eager_mode(), device("CPU:0"):
        yield


@contextmanager
def suppress_deprecation_warnings() -> Iterator[None]:
    """Hide TensorFlow's warnings about retracing and about its v1 API, which is used on purpose."""

    def should_log(record: logging.LogRecord) -> bool:
        return not any(word in record.getMessage() for word in ("deprecated", "retracing"))

    logger = logging.getLogger("tensorflow")
    logger.addFilter(should_log)
    try:
        yield
    finally:
        logger.removeFilter(should_log)


def compile_with_xla(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` as a `tf.function` that XLA compiles."""
    return tf.function(function, jit_compile=True, autograph=False)


def insert_optimization_barrier(tensor: Any) -> Any:
    """Return `tensor` through an op that XLA does not fuse across. The op has no gradient."""
    from tensorflow.compiler.tf2xla.python import xla

    return xla.optimization_barrier(tensor)[0]


def build_xla_environment(cache_directory: str | None = None) -> dict[str, str]:
    """Return XLA's environment variables: this package's flags, followed by the user's."""
    flags = {"XLA_FLAGS": XLA_FLAGS}
    if cache_directory:
        escaped = cache_directory.replace("\\", "\\\\").replace('"', '\\"')
        option = "--tf_xla_persistent_cache"
        flags["TF_XLA_FLAGS"] = f'{option}_directory="{escaped}" {option}_device_types=CPU'
    return {name: f"{value} {_read_xla_flags(name)}" for name, value in flags.items()}


def _read_xla_flags(variable: str) -> str:
    """Return the flags in `variable`. To XLA, a value that does not start with `-` is a path."""
    value = os.environ.get(variable, "")
    try:
        return value if value.lstrip()[:1] in ("", "-") else Path(value).read_text()
    except OSError as error:
        message = f"{variable}={value} is neither flags nor a file ({error.strerror})"
        raise ParameterError(variable, value, message) from None


@cache
def enable_compilation_cache() -> tempfile.TemporaryDirectory:
    """Make XLA cache its compiled code until this process exits, and return the directory.

    XLA reads its variables at first use, so this sets them only during one trivial compilation.
    """
    directory = tempfile.TemporaryDirectory(prefix="fmchurn-xla-", ignore_cleanup_errors=True)
    original_environment = dict(os.environ)
    os.environ.update(build_xla_environment(directory.name))
    try:
        with use_eager_mode():
            compile_with_xla(tf.negative)(tf.ones([]))
    finally:
        for name in os.environ.keys() - original_environment.keys():
            del os.environ[name]
        os.environ.update(original_environment)
    return directory


def call_fork_safe[T](function: Callable[[], T]) -> T:
    """Return `function()`, from a new interpreter if this process may have inherited TensorFlow.

    A fork copies its thread pools without their threads, so ops would hang. `function` must pickle.
    """
    global _tensorflow_pid
    if "tensorflow" not in sys.modules:
        _tensorflow_pid = os.getpid()
    if _tensorflow_pid == os.getpid():
        return function()
    # Not multiprocessing, which forbids the workers of a pool to start processes.
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "call")
        path.write_bytes(pickle.dumps(function))
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        subprocess.run([sys.executable, "-m", __name__, path], env=environment, check=True)
        result = pickle.loads(path.read_bytes())
    if isinstance(result, Exception):
        raise result
    return result


def _run_pickled_call(path: Path) -> None:
    try:
        result = pickle.loads(path.read_bytes())()
    except Exception as error:
        result = error
    path.write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    _run_pickled_call(Path(sys.argv[1]))
