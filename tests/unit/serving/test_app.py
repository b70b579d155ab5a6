"""The ASGI application, called directly."""

import asyncio
import gzip
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.paths import SHARED, needs_shared
from support.server import MODEL_URL
from support.serving import compute_expected_scores, make_dense_row, make_feature_model
from support.synthetic import write_model

from fm_graph import Weights
from fmchurn.serving import limits
from fmchurn.serving.app import App
from fmchurn.serving.servable import WORKER_COUNT
from fmchurn.serving.versions import VersionManager

MODEL, PREDICT_URL = make_feature_model(), f"{MODEL_URL}:predict"
ROW = make_dense_row(MODEL)
BODY = json.dumps({"instances": [ROW]}).encode()
LARGE_BODY = BODY + b" " * limits.SMALL_BODY_BYTES
EXPECTED = 200, {"predictions": compute_expected_scores(MODEL, [ROW])}


def build_app(model):
    write_model(model, "FM_churn.pb/2")
    versions = VersionManager(Path("FM_churn.pb"))
    versions.start()
    return App("FM", versions)


@pytest.fixture
def app():
    return build_app(MODEL)


async def send_request(app, url, *chunks, **headers):
    """Return the status, the headers and the body of the reply. Without `chunks`, it is a GET."""
    path, _, query = url.partition("?")
    scope = {"method": "POST" if chunks else "GET", "path": path, "query_string": query.encode()}
    scope["headers"] = [(k.replace("_", "-").encode(), v.encode()) for k, v in headers.items()]
    pending, sent = list(chunks or [b""]), []

    async def receive():
        return {"type": "http.request", "body": pending.pop(0), "more_body": bool(pending)}

    async def send(message):
        sent.append(message)

    await app(scope, receive, send)
    return sent[0]["status"], dict(sent[0]["headers"]), b"".join(m["body"] for m in sent[1:])


def call_app(app, url, *chunks, **headers):
    status, _, body = asyncio.run(send_request(app, url, *chunks, **headers))
    return status, json.loads(body)


@pytest.mark.parametrize("url", [PREDICT_URL, f"{MODEL_URL}/versions/2:predict"])
@pytest.mark.parametrize("body", [BODY, LARGE_BODY], ids=["small", "large"])
def test_predict_url_scores_body(app, url, body):
    assert call_app(app, url, body[:9], body[9:]) == EXPECTED


@pytest.mark.parametrize("encoding", ["gzip", "x-gzip"])
def test_gzip_is_accepted(app, encoding):
    assert call_app(app, PREDICT_URL, gzip.compress(BODY), content_encoding=encoding) == EXPECTED


@needs_shared
def test_article_request_is_accepted_as_form():
    body = (SHARED / "original/request.json").read_bytes()
    row, (b, w, v) = json.loads(body)["instances"][0]["input_x"], MODEL.weights
    indices = np.arange(len(row)) % len(w)
    weights = Weights(b, w[indices], v[indices] / 4)
    model = replace(MODEL, weights=weights, settings=replace(MODEL.settings, feature_size=len(row)))
    content_type = "application/x-www-form-urlencoded"
    reply = call_app(build_app(model), PREDICT_URL, body, content_type=content_type)
    assert reply == (200, {"predictions": compute_expected_scores(model, [row])})


@pytest.mark.parametrize(
    ("method", "url", "expected_status", "message"),
    [
        ("GET", "/", 404, "Not found"),
        ("GET", "/v1/models", 400, "Missing model name"),
        ("GET", PREDICT_URL, 400, f"Malformed request: GET {PREDICT_URL}"),
        ("POST", f"{PREDICT_URL}?a=1", 400, "Malformed request"),
        ("POST", f"{MODEL_URL}/versions/x:predict", 400, "Malformed request"),
        ("POST", f"{MODEL_URL}/labels/stable:predict", 400, "Unrecognized servable version label"),
        ("POST", f"{MODEL_URL}:classify", 400, "use :predict"),
        ("POST", "/v1/models/other:predict", 404, "Servable not found for request: Latest(other)"),
        ("GET", f"{MODEL_URL}/versions/9/metadata", 404, "Specific(FM, 9)"),
        ("GET", "/v1/models/other", 404, "Could not find any versions of model other"),
        ("GET", f"{MODEL_URL}/versions/9", 404, "Could not find version 9 of model FM"),
    ],
)
def test_invalid_url_gets_error(app, method, url, expected_status, message):
    status, reply = call_app(app, url, *[b"{}"] * (method == "POST"))
    assert status == expected_status and message in reply["error"]


def test_status_lists_versions_in_descending_order(app):
    app.versions.ended = {1: "", 3: "damaged"}
    ok = {"error_code": "OK", "error_message": ""}
    failed = {"error_code": "UNKNOWN", "error_message": "damaged"}
    expected = [
        {"version": "3", "state": "END", "status": failed},
        {"version": "2", "state": "AVAILABLE", "status": ok},
        {"version": "1", "state": "END", "status": ok},
    ]
    assert call_app(app, MODEL_URL) == (200, {"model_version_status": expected})


def test_metrics_count_requests(app):
    call_app(app, PREDICT_URL, BODY)
    metrics = asyncio.run(send_request(app, "/metrics"))[2].decode()
    assert "fmchurn_model_version 2.0" in metrics
    assert 'fmchurn_request_seconds_count{status="200"} 1.0' in metrics


def test_queue_timeout_gets_503(app, monkeypatch):
    monkeypatch.setattr(limits, "QUEUE_TIMEOUT_SECONDS", 0.01)
    answer = app.versions.current.answer_in_worker

    async def answer_slowly(*arguments):
        await asyncio.sleep(0.05)
        return await answer(*arguments)

    async def send_all():
        requests = [send_request(app, PREDICT_URL, LARGE_BODY) for _ in range(WORKER_COUNT + 1)]
        return await asyncio.gather(*requests)

    app.versions.current.answer_in_worker = answer_slowly
    replies = asyncio.run(send_all())
    assert [status for status, *_ in replies] == [200] * WORKER_COUNT + [503]
    assert replies[-1][1][b"retry-after"] == b"1"
