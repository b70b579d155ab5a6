"""Serve a model over TensorFlow Serving's REST protocol, loading new versions as they appear.

usage: fmchurn serve [--flag=value ...]
"""

import logging
import os
import signal
import socket
from pathlib import Path

from fmchurn.cli.parser import Command, Flags, format_flags
from fmchurn.exceptions import ParameterError, ResourceError

command = Command(__doc__)
add_flag = command.add_flag
add_flag("model", "FM_churn.pb", "a version directory, or their parent for the newest valid", Path)
add_flag("model_name", "FM", "the NAME in /v1/models/NAME")
add_flag("host", "127.0.0.1", "the address to listen on; there is no authentication")
add_flag("port", 8501, "0 selects a free port", lower_bound=0, upper_bound=65535)
add_flag("accept_version", None, "serve this version even if incompatible", int, lower_bound=0)


class FlagFormatter(logging.Formatter):
    """Writes the parameters in library messages as flags."""

    def format(self, record: logging.LogRecord) -> str:
        return format_flags(super().format(record))


def main(flags: Flags) -> None:
    try:
        from fmchurn.serving import app, http, versions
    except ModuleNotFoundError as error:
        message = f'serve needs {error.name}; in a clone, pip install ".[serve]"'
        raise ResourceError(message) from None
    host, name = flags.host, flags.model_name
    if not name or {"/", ":"} & set(name):
        raise ParameterError("model_name", name, "--model_name cannot be empty or contain / or :")
    if not host:
        raise ParameterError("host", host, "--host cannot be empty")
    handler = logging.StreamHandler()
    handler.setFormatter(FlagFormatter("%(asctime)s %(message)s"))
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("fmchurn").setLevel(logging.INFO)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # each worker uses one core
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # and one heap, which it can trim
    family, url_host = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    listener = socket.create_server((host, flags.port), family=family)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    http.raise_open_file_limit()
    manager = versions.VersionManager(Path(flags.model))
    manager.start(flags.accept_version)
    line = f"listening on http://{url_host}:{listener.getsockname()[1]}/v1/models/{name}"
    server = http.Server(app.App(name, manager, format_flags), lambda: print(line, flush=True))
    signal.signal(signal.SIGTERM, server.handle_exit)  # so that a graceful stop has status 0
    try:
        server.run([listener])
    finally:
        manager.current.close(wait=False)  # uvicorn has drained the requests


if __name__ == "__main__":
    command.run_and_exit(main)
