"""A loaded model version, with the worker processes that answer its large requests.

Each worker has its own pipe and no lock in common with others, so a killed worker blocks nothing.
"""

import asyncio
import gc
import multiprocessing
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import orjson
import pyarrow as pa

from fmchurn.exceptions import ModelError
from fmchurn.model.model import Model
from fmchurn.model.serialization import compute_file_checksum
from fmchurn.serving.predictor import Predictor, Reply, make_error_reply
from fmchurn.utils.resources import THREAD_COUNT, get_total_memory

WORKER_BYTES = 550_000_000  # a worker's peak memory, for the largest request
WORKER_COUNT = max(min(THREAD_COUNT, get_total_memory() // WORKER_BYTES - 1), 1)
SLOW_REQUEST_SECONDS = 0.2  # after a slower request, a worker returns its free memory to the system


def get_version(directory: Path) -> int:
    """Return a version directory's number, or 1 if its name is not a number."""
    return int(directory.name) if directory.name.isdecimal() else 1


class Servable:
    """One version of a model, which answers requests in this process or in a worker."""

    def __init__(self, model: Model) -> None:
        assert model.directory
        self.model, self.directory = model, model.directory
        self.version, self.predictor = get_version(model.directory), Predictor(model)
        self.has_feature_clients = False  # whether a request has used feature indices
        # model.json holds the checksums of the other files.
        self._checksum = compute_file_checksum(self.directory / "model.json")
        self._workers = WorkerPool(self.predictor)

    def is_still_stored(self) -> bool:
        """Return whether `directory` still holds this model."""
        path = self.directory / "model.json"
        return path.is_file() and compute_file_checksum(path) == self._checksum

    def start(self) -> None:
        """Warm up with a request for each type of input, and start the workers."""
        bodies = [b'{"signature_name": "sparse", "inputs": {"ids": [[0]], "values": [[1]]}}']
        if encoder := self.model.encoder:
            record = {field.name: next(iter(field.vocabulary), "") for field in encoder.inputs}
            request: dict[str, Any] = {"signature_name": "records", "instances": [record]}
            if self.model.has_article_equation:
                request["reasons"] = 1
            bodies.append(orjson.dumps(request))
        for body in bodies:
            if (reply := self.predictor.answer(body)).status != 200:
                raise ModelError(f"it cannot score: {reply.body.decode()}")
        self._workers.start(bodies[0])

    def answer(self, body: bytes) -> Reply:
        """Return the reply to a small request, computed in this thread."""
        reply = self.predictor.answer(body)
        self.has_feature_clients |= reply.uses_feature_indices
        return reply

    async def answer_in_worker(self, body: bytes, is_gzipped: bool) -> Reply:
        """Return the reply to a large or compressed request, computed in a worker."""
        reply = await self._workers.answer(body, is_gzipped)
        self.has_feature_clients |= reply.uses_feature_indices
        return reply

    def close(self, wait: bool) -> None:
        """Stop the workers. With `wait`, their requests finish first."""
        self._workers.close(wait)


class WorkerPool:
    """WORKER_COUNT processes, each with a copy of `predictor`."""

    def __init__(self, predictor: Predictor) -> None:
        self._threads = ThreadPoolExecutor(WORKER_COUNT)  # each blocks on one worker's pipe
        self._workers = [_Worker(predictor) for _ in range(WORKER_COUNT)]
        self._idle: SimpleQueue[_Worker] = SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def start(self, body: bytes) -> None:
        """Start every worker, and wait until each has answered `body`."""
        list(self._threads.map(lambda worker: worker.call(body, False), self._workers))

    async def answer(self, body: bytes, is_gzipped: bool) -> Reply:
        """Return an idle worker's reply, or status 503 if that worker has died."""
        return await asyncio.wrap_future(self._threads.submit(self._call_worker, body, is_gzipped))

    def close(self, wait: bool) -> None:
        """Stop the workers. With `wait`, their requests finish first."""
        self._threads.shutdown(wait)
        for worker in self._workers:
            worker.kill()

    def _call_worker(self, body: bytes, is_gzipped: bool) -> Reply:
        worker = self._idle.get()
        try:
            return worker.call(body, is_gzipped)
        except EOFError, OSError:
            worker.kill()
            for other in self._workers:  # so that the next request does not fail too
                other.discard_if_dead()
            return make_error_reply(503, "a worker process was killed; send the request again")
        finally:
            self._idle.put(worker)


class _Worker:
    """A process that starts with its first request, and again with the first one after `kill`."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor, self._lock = predictor, threading.Lock()  # held during a request
        self._process: Any = None

    def call(self, body: bytes, is_gzipped: bool) -> Reply:
        with self._lock:
            if self._process is None:
                self._start()
            self._connection.send((body, is_gzipped))
            reply = self._connection.recv()
        if isinstance(reply, Exception):
            raise RuntimeError("the worker process raised an exception") from reply
        return reply

    def kill(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            process.join()

    def discard_if_dead(self) -> None:
        if self._lock.acquire(blocking=False):
            if self._process and not self._process.is_alive():
                self.kill()
            self._lock.release()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, child_connection = context.Pipe()
        with child_connection:  # closed here, so that the worker's death ends the pipe
            process = context.Process(target=_run_worker, args=(child_connection,))
            process.start()
        self._process = process
        self._connection.send(self._predictor)


def _run_worker(connection: Any) -> None:
    """Answer requests until the server closes `connection`, or dies."""
    gc.set_threshold(100_000)  # a parsed request has many lists, and none of them is garbage
    for number in (signal.SIGINT, signal.SIGTERM):  # sent to the group; the server drains first
        signal.signal(number, signal.SIG_IGN)
    with suppress(EOFError, OSError):
        predictor = connection.recv()
        while True:
            connection.send(_answer_request(predictor, *connection.recv()))


def _answer_request(predictor: Predictor, body: bytes, is_gzipped: bool) -> Reply | Exception:
    start = time.perf_counter()
    try:
        return predictor.answer(body, is_gzipped)
    except Exception as error:
        return error
    finally:
        if time.perf_counter() - start > SLOW_REQUEST_SECONDS:
            pa.default_memory_pool().release_unused()
