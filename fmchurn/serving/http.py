"""uvicorn's server and connection, extended with limits, timeouts and half-close."""

import asyncio
from collections.abc import Callable, Sized
from http import HTTPStatus
from typing import Any

import httptools
import psutil
import uvicorn
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from fmchurn.serving import limits
from fmchurn.serving.app import App
from fmchurn.serving.predictor import make_error_reply
from fmchurn.serving.versions import POLL_SECONDS

RESERVED_FILE_COUNT = 200  # descriptors that connections leave for model files and workers
LINGER_SECONDS = 2  # closing with unread bytes resets the connection, which can lose the reply
DRAIN_TIMEOUT_SECONDS = 30  # for the requests in flight at shutdown


class Server(uvicorn.Server):
    """Runs `app`, polls its versions and times out connections. `on_ready` is called once."""

    def __init__(self, app: App, on_ready: Callable[[], None]) -> None:
        config = uvicorn.Config(
            app,
            http=Connection,
            lifespan="off",
            ws="none",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=DRAIN_TIMEOUT_SECONDS,
        )
        super().__init__(config)
        self._versions, self._on_ready = app.versions, on_ready

    async def main_loop(self) -> None:
        poll_task = asyncio.create_task(self._poll_versions())
        # Never canceled, so that a stalled client cannot delay the shutdown either.
        self._timeout_task = asyncio.create_task(self._check_timeouts())
        self._on_ready()
        await super().main_loop()
        poll_task.cancel()

    async def _poll_versions(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            await self._versions.poll()

    async def _check_timeouts(self) -> None:
        connections: set[Any] = self.server_state.connections
        while True:
            await asyncio.sleep(1)
            for connection in list(connections):
                connection.check_timeouts()


class Connection(HttpToolsProtocol):
    """One client's connection. asyncio, httptools and uvicorn name the callbacks."""

    parser: httptools.HttpRequestParser
    max_count = limits.MAX_CONNECTIONS
    _is_receiving = _is_rejected = False
    _wait_seconds = 0.0  # spent waiting for the client
    _header_bytes = _unsent_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _PipelineFlowControl(transport, self.pipeline)
        if len(self.connections) > (limit := self.max_count):
            self._reject(503, f"the server has its limit of {limit:,} connections; try again")

    def data_received(self, data: Any) -> None:
        if self._is_rejected:
            return
        self._wait_seconds = max(self._wait_seconds - len(data) / limits.MIN_BYTES_PER_SECOND, 0)
        self._header_bytes += len(data)  # reset if the parser finds a body, or a request's end
        self._parse(data)
        header_count = len(self.headers or ())
        if header_count > limits.MAX_HEADERS or self._header_bytes > limits.MAX_HEADER_BYTES:
            self._reject(431, "the request's headers are too large")

    def on_message_begin(self) -> None:
        self._is_receiving, self._wait_seconds = True, 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._is_receiving, self._wait_seconds, self._header_bytes = False, 0, 0
            super().on_message_complete()

    def on_response_complete(self) -> None:
        if self.pipeline:
            super().on_response_complete()
        else:  # uvicorn would also set a timer per request, which `check_timeouts` replaces
            self.flow.resume_reading()

    def eof_received(self) -> bool:  # type: ignore[override]
        """Return True, which keeps a half-closed connection open, if a reply is pending."""
        if self._is_reply_pending:
            self.cycle.keep_alive = False
        return self._is_reply_pending

    def check_timeouts(self) -> None:
        """Count one second, and close if the client has neither sent nor read for too long."""
        unsent = self.transport.get_write_buffer_size()
        is_active = unsent != self._unsent_bytes or (self._is_reply_pending and not unsent)
        self._unsent_bytes, self._wait_seconds = unsent, 0 if is_active else self._wait_seconds + 1
        is_stalled = self._wait_seconds > limits.STALL_TIMEOUT_SECONDS
        if self._is_rejected:
            if self._wait_seconds > LINGER_SECONDS:
                self.transport.abort()
        elif is_stalled and unsent:
            self.transport.abort()
        elif is_stalled and self._is_receiving:
            self._reject(408, f"the request stalled for {limits.STALL_TIMEOUT_SECONDS} seconds")
        elif self._wait_seconds > limits.IDLE_TIMEOUT_SECONDS:
            self.transport.close()

    @property
    def _is_reply_pending(self) -> bool:
        is_due = self.cycle and not self.cycle.more_body and not self.cycle.response_complete
        return bool(self.pipeline or is_due) and not self._is_rejected

    def _parse(self, data: Any) -> None:
        """Feed the parser. An offer such as `Upgrade: h2c` is declined by parsing the request's
        head again without it, because httptools would otherwise skip the body."""
        while data and not self.transport.is_closing():
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserError:
                return self.send_400_response("Invalid HTTP request received.")
            except httptools.HttpParserUpgrade as upgrade:
                method, version = self.parser.get_method(), self.parser.get_http_version()
                if method == b"CONNECT":  # an upgrade without that header
                    return self._reject(400, "Malformed request: CONNECT")
                lines = [b"%s %s HTTP/%s" % (method, self.url, version.encode())]
                lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
                data = b"\r\n".join([*lines, b"", data[upgrade.args[0] :]])
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's

    def _reject(self, status: int, message: str) -> None:
        if self.transport.is_closing():
            return
        if self.cycle and not self.cycle.response_complete:  # the application must not also reply
            self.cycle.disconnected = True
            self.cycle.message_event.set()
        self._is_rejected, self._wait_seconds = True, 0
        body = make_error_reply(status, message).body
        head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nconnection: close\r\n"
        head += f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        self.transport.write(head.encode() + body)
        self.transport.write_eof()


class _PipelineFlowControl(FlowControl):
    """Keeps reading paused until all pipelined requests have been answered."""

    def __init__(self, transport: asyncio.Transport, pipeline: Sized) -> None:
        super().__init__(transport)
        self._pipeline = pipeline

    def resume_reading(self) -> None:
        if self.read_paused and not self._pipeline:
            super().resume_reading()


def raise_open_file_limit() -> None:
    """Raise the soft limit, usually 1,024, to the hard one, and fit the connection limit to it."""
    if hasattr(psutil, "RLIMIT_NOFILE"):
        _, hard_limit = psutil.Process().rlimit(psutil.RLIMIT_NOFILE)
        psutil.Process().rlimit(psutil.RLIMIT_NOFILE, (hard_limit, hard_limit))
        Connection.max_count = min(limits.MAX_CONNECTIONS, max(hard_limit - RESERVED_FILE_COUNT, 1))
