"""The ASGI application: TensorFlow Serving's URLs, and Prometheus metrics."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any

import numpy as np
import prometheus_client as prometheus

from fmchurn.model.saved_model import Signature, TensorSpec
from fmchurn.serving import limits
from fmchurn.serving.limits import HTTPError
from fmchurn.serving.predictor import Reply, make_error_reply, make_reply
from fmchurn.serving.servable import WORKER_COUNT, Servable
from fmchurn.serving.versions import VersionManager

METRICS_PATHS = ("/metrics", "/monitoring/prometheus/metrics")
URL_PATTERN = re.compile(
    r"/v1/models/(?P<name>[^/:]+)(?:/versions/(?P<version>[0-9]{1,19})|/labels/(?P<label>[^/:]+))?"
    r"(?P<action>|/metadata|:predict|:classify|:regress)"
)
LATENCY_BUCKETS = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3)  # in seconds
REPLY_CHUNK_BYTES = 256 << 10  # written at once
DTYPES: dict = {np.float32: "FLOAT", np.float64: "DOUBLE", np.int64: "INT64", np.str_: "STRING"}

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]


class App:
    """Serves `versions` as the model `name`. `format_reason` formats why a version was rejected."""

    def __init__(
        self, name: str, versions: VersionManager, format_reason: Callable[[str], str] = str
    ) -> None:
        self.name, self.versions, self._format_reason = name, versions, format_reason
        self._buffered_bytes: dict[int, int] = {}  # request ID -> size of its large body or reply
        self._free_workers = asyncio.Semaphore(WORKER_COUNT)  # across versions
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        version = prometheus.Gauge("fmchurn_model_version", "The version served", registry=registry)
        version.set_function(lambda: versions.current.version)
        metric = "fmchurn_request_seconds", "Time to answer", ["status"]
        latency = prometheus.Histogram(*metric, registry=registry, buckets=LATENCY_BUCKETS)
        self._get_latency_histogram = cache(latency.labels)

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["path"] in METRICS_PATHS:
            metrics = Reply(200, prometheus.generate_latest(self._registry))
            return await _send_reply(metrics, send, prometheus.CONTENT_TYPE_LATEST.encode())
        start = time.perf_counter()
        try:
            try:
                reply = await self._dispatch_request(scope, receive)
                self._record_buffer(scope, len(reply.body), limits.MAX_BUFFERED_REPLY_BYTES)
            except HTTPError as error:
                self._buffered_bytes.pop(id(scope), None)
                reply = make_error_reply(error.status, str(error))
            self._get_latency_histogram(reply.status).observe(time.perf_counter() - start)
            await _send_reply(reply, send)
        finally:
            self._buffered_bytes.pop(id(scope), None)

    async def _dispatch_request(self, scope: Message, receive: Receive) -> Reply:
        method, path = scope["method"], scope["path"]
        if not path.startswith("/v1/"):
            raise HTTPError(404, f"Not found; the model is at /v1/models/{self.name}")
        if (method, path) == ("GET", "/v1/models"):
            raise HTTPError(400, "Missing model name in request.")
        url = None if scope["query_string"] else URL_PATTERN.fullmatch(path)
        if not url or method != ("POST" if ":" in url["action"] else "GET"):
            raise HTTPError(400, f"Malformed request: {method} {path}")
        name, action = url["name"], url["action"]
        version = int(url["version"]) if url["version"] else None
        if not action:
            return self._get_status(name, version)
        if url["label"]:
            raise HTTPError(400, f"Unrecognized servable version label: {url['label']}")
        headers = dict(scope["headers"])
        body = await self._read_body(scope, int(headers.get(b"content-length", 0)), receive)
        servable = self._get_servable(name, version)
        if action == "/metadata":
            return build_metadata_reply(name, servable)
        if action != ":predict":
            raise HTTPError(400, f"the model has no signature for {action}; use :predict")
        is_gzipped = headers.get(b"content-encoding", b"").lower() in (b"gzip", b"x-gzip")
        if len(body) <= limits.SMALL_BODY_BYTES and not is_gzipped:
            return servable.answer(body)
        del servable  # so that it can be freed, if it is replaced during the wait
        try:
            await asyncio.wait_for(self._free_workers.acquire(), limits.QUEUE_TIMEOUT_SECONDS)
        except TimeoutError:
            raise limits.make_overload_error() from None
        try:
            return await self._get_servable(name, version).answer_in_worker(body, is_gzipped)
        finally:
            self._free_workers.release()

    def _get_servable(self, name: str, version: int | None) -> Servable:
        servable = self.versions.current
        if name != self.name or version not in (None, servable.version):
            requested = f"Latest({name})" if version is None else f"Specific({name}, {version})"
            raise HTTPError(404, f"Servable not found for request: {requested}")
        return servable

    async def _read_body(self, scope: Message, content_length: int, receive: Receive) -> bytes:
        limits.check_body_size(content_length)
        chunks, size = [], 0
        while True:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise HTTPError(400, "the client disconnected before the end of the request")
            chunks.append(message["body"])
            size += len(chunks[-1])
            limits.check_body_size(size)  # a chunked body has no Content-Length
            self._record_buffer(scope, size, limits.MAX_BUFFERED_BODY_BYTES)
            if not message.get("more_body"):
                return b"".join(chunks)

    def _record_buffer(self, scope: Message, size: int, capacity: int) -> None:
        """Set the request's memory use, or raise if all large requests would exceed `capacity`."""
        self._buffered_bytes.pop(id(scope), None)
        if size > limits.SMALL_BODY_BYTES:
            if sum(self._buffered_bytes.values()) + size > capacity:
                raise limits.make_overload_error()
            self._buffered_bytes[id(scope)] = size

    def _get_status(self, name: str, version: int | None) -> Reply:
        if name != self.name:
            raise HTTPError(404, f"Could not find any versions of model {name}")
        current, statuses = self.versions.current.version, []
        for number, reason in sorted((self.versions.ended | {current: ""}).items(), reverse=True):
            code, message = "UNKNOWN" if reason else "OK", self._format_reason(reason)
            state = {"version": str(number), "state": "AVAILABLE" if number == current else "END"}
            if version in (None, number):
                statuses.append(state | {"status": {"error_code": code, "error_message": message}})
        if not statuses:
            raise HTTPError(404, f"Could not find version {version} of model {name}")
        return make_reply({"model_version_status": statuses})


def build_metadata_reply(name: str, servable: Servable) -> Reply:
    """Return the servable's signatures, as TensorFlow Serving serializes them."""

    def serialize_tensor(spec: TensorSpec) -> dict[str, Any]:
        dimensions = [{"size": str(size or -1), "name": ""} for size in spec.shape]
        dtype, shape = f"DT_{DTYPES[spec.dtype]}", {"dim": dimensions, "unknown_rank": False}
        return {"dtype": dtype, "tensor_shape": shape, "name": f"{spec.name}:0"}

    def serialize_signature(signature: Signature) -> dict[str, Any]:
        inputs = {key: serialize_tensor(spec) for key, spec in signature.inputs.items()}
        tensors = {"inputs": inputs, "outputs": {"output": serialize_tensor(signature.output)}}
        return tensors | {"method_name": "tensorflow/serving/predict", "defaults": {}}

    signatures = {key: serialize_signature(s) for key, s in servable.predictor.signatures.items()}
    model_spec = {"name": name, "signature_name": "", "version": str(servable.version)}
    metadata = {"signature_def": {"signature_def": signatures}}
    return make_reply({"model_spec": model_spec, "metadata": metadata})


async def _send_reply(reply: Reply, send: Send, content_type: bytes = b"application/json") -> None:
    """Send in chunks, so that this returns only when the client has read nearly all of them."""
    size = len(reply.body)
    headers = [(b"content-type", content_type), (b"content-length", b"%d" % size)]
    if reply.status == 503:
        headers.append((b"retry-after", b"1"))
    await send({"type": "http.response.start", "status": reply.status, "headers": headers})
    for start in range(0, size, REPLY_CHUNK_BYTES):
        end = start + REPLY_CHUNK_BYTES
        chunk = reply.body[start:end]
        await send({"type": "http.response.body", "body": chunk, "more_body": end < size})
