"""All-reduce between the workers of TF_CONFIG, through TensorFlow's server and collective ops."""

import json
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import numpy as np

from fm_graph import Tensor, tf
from fmchurn.exceptions import ParameterError, ResourceError
from fmchurn.utils.tf_runtime import Session, make_session_config

TRAINING_JOBS = ("chief", "master", "worker")  # `master` is an older name for the chief
EVALUATOR_INDEX = -1
EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'


class Cluster:
    """The workers of `tf_config`. Every worker must make the same calls in the same order.

    The first reduction starts a server. A single worker starts none, and reduces nothing.
    """

    def __init__(self, tf_config: str, timeout: float) -> None:
        try:
            self._addresses, self.index = _parse_tf_config(tf_config)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            message = f"TF_CONFIG is not valid ({error}); expected a value such as {EXAMPLE}"
            raise ParameterError("TF_CONFIG", tf_config, message) from None
        self.size, self.is_chief = max(len(self._addresses), 1), self.index == 0
        self.is_evaluator = self.index == EVALUATOR_INDEX
        self._timeout, self._device = timeout, f"/job:worker/task:{self.index}"
        self._session: Session | None = None
        self._reductions: dict[tuple, tuple[Tensor, Tensor]] = {}  # by dtype and shape

    def sum(self, array: np.ndarray) -> np.ndarray:
        """Return the sum of `array` over the workers. The result is bit-identical on all."""
        if self.size == 1:
            return array
        session, key = self._session or self._start_server(), (array.dtype, array.shape)
        if key not in self._reductions:
            with session.graph.as_default(), tf.device(self._device):
                addend = tf.placeholder(*key)
                total = tf.raw_ops.CollectiveReduceV2(
                    input=addend,
                    group_size=self.size,
                    group_key=1,
                    instance_key=len(self._reductions) + 1,
                    ordering_token=[],
                    merge_op="Add",
                    final_op="Id",
                )
            self._reductions[key] = addend, total
        addend, total = self._reductions[key]
        return self._call_with_timeout(lambda: session.run(total, {addend: array}))

    def sum_arrays(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        """Return the float32 `sum` of each array, using one message for all of them."""
        if self.size == 1:
            return arrays
        total = self.sum(np.concatenate([np.ravel(array) for array in arrays], dtype=np.float32))
        parts = np.split(total, np.cumsum([array.size for array in arrays[:-1]]))
        return [part.reshape(array.shape) for part, array in zip(parts, arrays, strict=True)]

    def reduce_any(self, mask: np.ndarray) -> np.ndarray:
        """Return the elementwise OR of `mask` over the workers."""
        return mask if self.size == 1 else self.sum(mask.astype(np.float32)) > 0

    def gather(self, value: Any) -> list[Any]:
        """Return every worker's JSON-serializable `value`, in worker order."""
        if self.size == 1:
            return [value]
        payload = np.frombuffer(json.dumps(value).encode(), np.uint8)
        sizes = self.sum(np.eye(self.size, dtype=np.int64)[self.index] * len(payload))
        table = np.zeros((self.size, sizes.max()), np.int64)
        table[self.index, : len(payload)] = payload
        rows = self.sum(table).astype(np.uint8)
        return [json.loads(row[:size].tobytes()) for row, size in zip(rows, sizes, strict=True)]

    def wait_for_peers(self) -> None:
        """Wait until no peer needs this worker's server for an earlier reduction."""
        if self.size > 1:
            with suppress(ResourceError):  # a peer that has exited has finished its reductions
                self.sum(np.zeros(self.size, np.float32))
                time.sleep(0.2)

    def _start_server(self) -> Session:
        config = make_session_config(device_filters=[self._device])
        config.experimental.collective_group_leader = "/job:worker/replica:0/task:0"
        jobs = {"worker": self._addresses}
        try:
            self._server = tf.distribute.Server(jobs, "worker", self.index, "grpc", config)
        except tf.errors.OpError:
            message = f"cannot listen at {self._addresses[self.index]}"
            raise ResourceError(f"{message}; choose a free port in TF_CONFIG") from None
        self._session = tf.Session(self._server.target, tf.Graph(), config)
        return self._session

    def _call_with_timeout(self, function: Callable[[], np.ndarray]) -> np.ndarray:
        """Use a thread, as the op's own `timeout_seconds` can crash the process on expiry."""
        future: Future[np.ndarray] = Future()

        def run_function() -> None:
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=run_function, daemon=True).start()
        try:
            return future.result(self._timeout)
        except TimeoutError, tf.errors.OpError:
            peers = ", ".join(self._addresses[: self.index] + self._addresses[self.index + 1 :])
            raise ResourceError(
                f"a peer ({peers}) failed, or did not respond in {self._timeout:g} s; see its "
                "output, then restart every worker with `resume`, or raise `peer_timeout`"
            ) from None


def _parse_tf_config(text: str) -> tuple[list[str], int]:
    """Return the workers' addresses, the chief's first, and the index of this worker."""
    config = json.loads(text or "{}")
    addresses, task = _parse_jobs(config.get("cluster", {})), config.get("task")
    if task and task["type"] == "evaluator":
        return [], EVALUATOR_INDEX
    if not task and len(addresses) < 2:
        return [], 0
    if not task:
        raise ValueError("it does not say which task this is")
    key = task["type"], int(task.get("index", 0) if len(addresses) < 2 else task["index"])
    if key not in (addresses or [(job, 0) for job in TRAINING_JOBS]):
        raise ValueError("the cluster has no task {} {}".format(*key))
    return list(addresses.values()), list(addresses).index(key) if addresses else 0


def _parse_jobs(jobs: dict[str, Any]) -> dict[tuple[str, int], str]:
    """Return the address of each training task by (job, index), the chief's first."""
    for job, addresses in jobs.items():
        if not isinstance(addresses, list):
            raise ValueError(f"the job {job!r} is not a list of addresses")
        if addresses and job not in (*TRAINING_JOBS, "evaluator"):
            raise ValueError(f"the job {job!r} is not supported")
    tasks = {(job, i): host for job in TRAINING_JOBS for i, host in enumerate(jobs.get(job, []))}
    if sum(job != "worker" for job, _ in tasks) > 1:
        raise ValueError("it has more than one chief or master")
    if not all(re.fullmatch(r".+:\d+", address) for address in tasks.values()):
        raise ValueError("an address is not HOST:PORT")
    if len(set(tasks.values())) < len(tasks):
        raise ValueError("two tasks have the same address")
    return tasks
