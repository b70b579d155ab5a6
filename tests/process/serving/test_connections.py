"""The connections, memory and workers of one real server, which has reduced limits."""

import gzip
import json
import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection

import numpy as np
import psutil
import pytest
from support.server import MODEL_URL, run_server
from support.serving import compute_expected_scores, make_record, make_record_model
from support.synthetic import write_model

from fmchurn.serving import limits

RECORD = make_record()
LIMITS = {
    "STALL_TIMEOUT_SECONDS": 1,
    "IDLE_TIMEOUT_SECONDS": 7,
    "MAX_CONNECTIONS": 80,
    "MAX_BUFFERED_BODY_BYTES": 40 << 20,
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = write_model(make_record_model(), tmp_path_factory.mktemp("model") / "1")
    with run_server(directory, **LIMITS) as server:
        yield server
    assert "Traceback" not in server.result.err


def make_body(row_count, **options):
    return json.dumps({"inputs": {k: [value] * row_count for k, value in RECORD.items()}} | options)


def make_request(body):
    head = f"POST {MODEL_URL}:predict HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n"
    return (head + body).encode()


def open_socket(server, data=b""):
    client = socket.create_connection(("127.0.0.1", server.port), timeout=30)
    client.sendall(data)
    return client


def read_until_closed(client):
    with client, client.makefile("rb") as stream:
        return stream.read()


@contextmanager
def suspend_workers(server):
    with ExitStack() as stack:
        for worker in server.get_workers():
            worker.suspend()
            stack.callback(worker.resume)
        yield


@pytest.mark.parametrize("is_gzipped", [False, True])
def test_worker_scores_large_request(server, is_gzipped):
    model = make_record_model()
    rows = np.random.default_rng(0).choice([0, 0, 0, 1], (300, model.settings.feature_size))
    body = json.dumps({"instances": rows.tolist()}).encode()
    assert len(body) > limits.SMALL_BODY_BYTES
    headers = {"content_encoding": "gzip"} if is_gzipped else {}
    reply = server.call(gzip.compress(body) if is_gzipped else body, **headers)
    assert reply == (200, {"predictions": compute_expected_scores(model, rows)})


def test_metadata_lists_signatures(server):
    metadata = server.call(path=f"{MODEL_URL}/metadata")[1]["metadata"]
    assert {"records", "sparse"} <= metadata["signature_def"]["signature_def"].keys()


def test_excessive_content_length_gets_413_before_body(server):
    assert server.call("", content_length=str(17 << 20))[0] == 413


def test_excessive_chunked_body_gets_413(server):
    assert server.call(iter([b" " * (1 << 20)] * 17))[0] == 413


def test_small_requests_bypass_blocked_workers(server):
    with ThreadPoolExecutor() as pool:
        with suspend_workers(server):
            large = pool.submit(server.call, make_body(5000))
            assert all(server.call({"instances": [RECORD]})[0] == 200 for _ in range(300))
            assert not large.done()
        assert len(large.result()[1]["outputs"]) == 5000


def test_bodies_beyond_buffer_limit_get_503(server):
    large, process = make_body(1) + " " * (15 << 20), psutil.Process(server.process.pid)
    initial_bytes = process.memory_info().rss
    with ThreadPoolExecutor(60) as pool:
        with suspend_workers(server):
            calls = [pool.submit(server.call, large) for _ in range(60)]
            while sum(call.done() for call in calls) < 58:  # two bodies fit
                assert process.memory_info().rss < initial_bytes + 200e6
                time.sleep(0.02)
            assert server.call(make_body(1))[0] == 200
        statuses = [call.result()[0] for call in calls]
    assert set(statuses) == {200, 503} and statuses.count(200) <= 2
    assert server.call(large)[0] == 200


@pytest.mark.parametrize(("row_count", "request_count"), [(1, 1), (2000, 1), (1, 200), (2000, 3)])
def test_half_closed_client_gets_every_reply(server, row_count, request_count):
    with open_socket(server) as client, ThreadPoolExecutor() as pool:
        replies = pool.submit(read_until_closed, client.dup())
        body = make_body(row_count).ljust(4000)  # so that 200 requests take several reads
        client.sendall(make_request(body) * request_count)
        client.shutdown(socket.SHUT_WR)
        assert replies.result().count(b"HTTP/1.1 200 OK") == request_count
    assert np.shape(json.loads(replies.result().rsplit(b"\r\n", 1)[1])["outputs"]) == (row_count,)


@pytest.mark.parametrize("is_chunked", [False, True])
def test_upgrade_offer_keeps_body_and_connection(server, is_chunked):
    body = make_body(1).encode()
    headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMA"}
    with closing(HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
        for _ in range(2):
            content = iter([body]) if is_chunked else body
            connection.request("POST", f"{MODEL_URL}:predict", content, headers)
            response = connection.getresponse()
            assert (200, json.load(response)) == server.call(body) and not response.will_close


@pytest.mark.parametrize(
    "headers",
    [b"a: " + b"b" * 300_000, b"host: x\r\n" + b"a: b\r\n" * 500 + b"\r\n"],
    ids=["too_long", "too_many"],
)
def test_excessive_headers_get_431(server, headers):
    reply = read_until_closed(open_socket(server, b"GET / HTTP/1.1\r\n" + headers))
    assert reply.startswith(b"HTTP/1.1 431")


def test_connection_beyond_limit_gets_503(server):
    with ExitStack() as stack:
        for _ in range(LIMITS["MAX_CONNECTIONS"]):
            stack.enter_context(open_socket(server))
        status, reply = server.call(path=MODEL_URL)
    assert status == 503 and "80 connections" in reply["error"]
    time.sleep(0.2)
    assert server.call(path=MODEL_URL)[0] == 200


@pytest.fixture(scope="module")
def slow_clients(server):
    """What each slow client receives. They run concurrently, as each mostly waits."""
    request = make_request(make_body(1))

    def send_slowly():
        client = open_socket(server)
        for byte in request[:25]:
            client.send(bytes([byte]))
            time.sleep(0.1)
        return read_until_closed(client)

    def read_late():
        client = open_socket(server, make_request(make_body(40_000, reasons=5)))
        select.select([client], [], [], 30)
        time.sleep(5)
        return read_until_closed(client)

    def reuse_idle_connection():
        with closing(HTTPConnection("127.0.0.1", server.port, timeout=30)) as connection:
            connection.request("GET", MODEL_URL)
            connection.getresponse().read()
            time.sleep(5.5)  # uvicorn's own keep-alive timeout is 5 seconds
            connection.request("GET", MODEL_URL)
            return connection.getresponse().status

    with ThreadPoolExecutor(6) as pool:
        return {
            "silent": pool.submit(read_until_closed, open_socket(server)),
            "stalled_head": pool.submit(read_until_closed, open_socket(server, request[:20])),
            "stalled_body": pool.submit(read_until_closed, open_socket(server, request[:-5])),
            "slow_sender": pool.submit(send_slowly),
            "late_reader": pool.submit(read_late),
            "idle": pool.submit(reuse_idle_connection),
        }


@pytest.mark.parametrize("client", ["stalled_head", "stalled_body", "slow_sender"])
def test_stalled_request_gets_408(slow_clients, client):
    assert slow_clients[client].result().startswith(b"HTTP/1.1 408")


def test_unread_reply_is_aborted(slow_clients):
    head, _, body = slow_clients["late_reader"].result().partition(b"\r\n\r\n")
    assert 0 < len(body) < int(head.rsplit(b" ", 1)[1])


def test_idle_connection_outlasts_stall_timeout(slow_clients):
    assert slow_clients["idle"].result() == 200 and limits.IDLE_TIMEOUT_SECONDS > 60


def test_idle_timeout_closes_without_reply(slow_clients):
    assert slow_clients["silent"].result() == b""


def test_killed_workers_give_one_503_and_are_replaced(server):
    workers = server.get_workers()
    for worker in workers:
        worker.kill()
    while any(w.status() != psutil.STATUS_ZOMBIE or w.num_threads() > 1 for w in workers):
        time.sleep(0.01)
    status, reply = server.call(make_body(1000))
    assert status == 503 and "send the request again" in reply["error"]
    assert len(server.call(make_body(1000))[1]["outputs"]) == 1000
