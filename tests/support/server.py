"""A `serve` subprocess on a free loopback port, and its client."""

import contextlib
import dataclasses
import http.client
import json
import re
import shutil
import time
from pathlib import Path

import psutil
import pytest

import fmchurn
from support.commands import start_command, wait_for_process

MODEL_URL = "/v1/models/FM"


class Server:
    def __init__(self, model, flags, limits):
        setup = f"from fmchurn.serving import limits; vars(limits).update({limits})"
        arguments = [f"--model={model}", "--port=0", *flags]
        self.process = start_command("serve", *arguments, first=setup if limits else "")
        line = self.process.stdout.readline()
        assert line.startswith("listening on http://127.0.0.1:"), wait_for_process(self.process)
        self.port = int(re.search(r":(\d+)/", line)[1])

    def call(self, body=None, path=f"{MODEL_URL}:predict", **headers):
        """Return the status and the parsed reply of a POST of `body`, or without it of a GET."""
        body = json.dumps(body) if isinstance(body, dict | list) else body
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        with contextlib.closing(connection):
            connection.request("GET" if body is None else "POST", path, body, headers)
            response = connection.getresponse()
            is_json = response.headers["content-type"] == "application/json"
            return response.status, (json.loads if is_json else bytes.decode)(response.read())

    def wait_for(self, version, state=None):
        """Return the status of `version`, once the server lists it, in `state` if that is set."""
        for _ in range(600):
            status, reply = self.call(path=f"{MODEL_URL}/versions/{version}")
            if status == 200 and state in (None, reply["model_version_status"][0]["state"]):
                return reply["model_version_status"][0]
            time.sleep(0.05)
        pytest.fail(f"version {version} was not listed, or not in state {state}")

    def get_workers(self):
        """Return the worker processes, without multiprocessing's resource tracker."""
        children = psutil.Process(self.process.pid).children()
        return [child for child in children if "spawn_main" in " ".join(child.cmdline())]


@contextlib.contextmanager
def run_server(model, *flags, **limits):
    """Yield a `Server`, whose `result` is set when it has stopped. `limits` override constants of
    `fmchurn.serving.limits` in its main process."""
    server = Server(model, flags, limits)
    try:
        yield server
    finally:
        server.process.terminate()
        server.result = wait_for_process(server.process)


def publish_version(source, version, **changes):
    """Atomically copy `source` into FM_churn.pb, with `changes` to its model's attributes."""
    copy = Path(shutil.copytree(source, "FM_churn.pb/copying"))
    if changes:
        model = dataclasses.replace(fmchurn.load(copy), **changes)
        (copy / "model.json").unlink()
        model.write(copy)
    copy.rename(f"FM_churn.pb/{version}")
