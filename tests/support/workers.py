"""Worker processes of train.py, inside a network namespace that has only a loopback interface.

Run as a script, this is a fork server. It imports TensorFlow once, and forks a worker for each
request on its standard input. It runs no op, so it has no thread pools for a fork to break.
"""

import fcntl
import json
import os
import signal
import socket
import struct
import sys
from pathlib import Path

WORKER_TIMEOUT_SECONDS = 180
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


class Worker:
    """A forked train.py. Its `stdout` is a small pipe, so it blocks until its lines are read."""

    def __init__(self, server, arguments, tf_config, name):
        self._server, self._result, self._stderr_path = server, None, Path(f"{name}.err")
        os.mkfifo(pipe_path := f"{name}.out")
        request = {"arguments": list(map(str, arguments)), "tf_config": tf_config, "name": name}
        self._pid = self._send_request(request | {"directory": os.getcwd()})
        self.stdout = open(pipe_path)  # noqa: SIM115 (`wait` closes it)
        fcntl.fcntl(self.stdout, fcntl.F_SETPIPE_SZ, 4096)

    def send_signal(self, number):
        if self._result is None:  # otherwise the process ID may have been reused
            os.kill(self._pid, number)

    def wait(self):
        """Return the exit status, the unread standard output and the standard error."""
        if self._result is None:
            with self.stdout:
                out = self.stdout.read()
            status = self._send_request({"wait": self._pid})
            self._result = status, out, self._stderr_path.read_text()
        return self._result

    def _send_request(self, request):
        print(json.dumps(request), file=self._server.stdin, flush=True)
        return int(self._server.stdout.readline())


def serve_requests():
    """Print `ready`, and then a process ID or an exit status for each request."""
    fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    import train
    from fmchurn.cli.runtime import configure_process

    configure_process(True, 1)
    assert train.tf.Graph  # imports TensorFlow
    print("ready", flush=True)
    for request in map(json.loads, sys.stdin):
        if "wait" in request:
            print(os.waitstatus_to_exitcode(os.waitpid(request["wait"], 0)[1]), flush=True)
        elif pid := os.fork():
            print(pid, flush=True)
        else:
            os.chdir(request["directory"])
            os.dup2(os.open(f"{request['name']}.out", os.O_WRONLY), 1)
            os.dup2(os.open(f"{request['name']}.err", os.O_WRONLY | os.O_CREAT, 0o600), 2)
            os.environ["TF_CONFIG"], sys.argv[1:] = request["tf_config"], request["arguments"]
            signal.alarm(WORKER_TIMEOUT_SECONDS)
            train.command.run_and_exit(train.main)


if __name__ == "__main__":
    serve_requests()
