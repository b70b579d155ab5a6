"""The server's peak memory under the largest requests that it allows, sent all at once.

usage: python benchmarks/serve_memory.py

The model is of a synthetic table of 30 columns, which has free text, dates and 20 classes.
"""

import gzip
import http.client
import json
import re
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import cycle, islice

import numpy as np
import pandas as pd
import psutil
from common import ENVIRONMENT, run_fmchurn, use_temporary_directory

MAX_BODY_BYTES, CLIENT_COUNT, DURATION_SECONDS = 16 << 20, 60, 60
WORDS = [chr(0x4E00 + i) for i in range(500)]
rng = np.random.default_rng(0)


def make_table(row_count: int, word_count: int = 5) -> pd.DataFrame:
    columns = {f"n{i}": rng.integers(0, 100, row_count) for i in range(14)}
    columns |= {f"c{i}": rng.choice(list("abcd"), row_count) for i in range(14)}
    columns["day"] = (np.datetime64("2020-01-01") + rng.integers(0, 999, row_count)).astype(str)
    columns["remark"] = ["".join(rng.choice(WORDS, word_count)) for _ in range(row_count)]
    return pd.DataFrame(columns)


def make_largest_requests(feature_count: int) -> dict[str, bytes]:
    """Return request bodies by name, each close to one of the server's limits."""

    def make_body(content: dict, **options: object) -> bytes:
        return json.dumps(content | options, separators=(",", ":"), ensure_ascii=False).encode()

    def make_columnar_body(frame: pd.DataFrame, **options: object) -> bytes:
        return make_body({"inputs": frame.to_dict("list")}, signature_name="records", **options)

    def make_dense_body(value: float) -> bytes:
        row_count = (MAX_BODY_BYTES - 100) // (feature_count * len(f"{value},") + 2)
        return make_body({"instances": [[value] * feature_count] * row_count})

    entries = {"ids": [list(range(27))] * 100_000, "values": [[1] * 27] * 100_000}
    records = make_table(45_000).assign(n0=np.nan).to_dict("records")
    new_words = (" ".join(f"{i:x}" for i in range(row, 600_000, 100)) for row in range(100))
    long_values = ["\ufdfa" * 999_999 + c for c in "abcde"]  # NFKC expands it to 18 characters
    requests = {
        "dense integers": make_dense_body(0),
        "dense fractions": make_dense_body(0.5),
        "100,000 sparse rows": make_body({"inputs": entries}, signature_name="sparse"),
        "records with NaN": make_body({"instances": records}, signature_name="records", reasons=3),
        "2 M values and 460,000 reasons": make_columnar_body(make_table(66_000), reasons=7),
        "4 M Chinese words": make_columnar_body(make_table(4000, word_count=1000), reasons=3),
        "600,000 new words": make_columnar_body(make_table(100).assign(remark=list(new_words))),
        "values of 1 M characters": make_columnar_body(make_table(5).assign(c0=long_values)),
        "1 M ignored objects": make_body(
            {"instances": [[0] * feature_count]}, extra=[{"a": 0.5}] * 999_000
        ),
    }
    assert all(len(body) <= MAX_BODY_BYTES for body in requests.values())
    return requests


def send_request(port: int, body: bytes) -> int:
    headers = {"content-encoding": "gzip"} if body.startswith(b"\x1f\x8b") else {}
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/models/FM:predict", body, headers)
        response = connection.getresponse()
        response.read()
        return response.status


def send_repeatedly(port: int, body: bytes, seconds: float) -> Counter[int]:
    """Return the count of each HTTP status. Wait a second after a rejected request."""
    end, statuses = time.monotonic() + seconds, Counter([status := send_request(port, body)])
    while time.monotonic() < end:
        time.sleep(status != 200)
        statuses[status := send_request(port, body)] += 1
    return statuses


def measure_rss_mb(server: psutil.Process) -> int:
    total = 0
    for process in [server, *server.children()]:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total // 10**6


def measure_under_load(bodies: list[bytes], seconds: float) -> str:
    """Return a line with a new server's idle and peak memory, with a client for each body."""
    command = [sys.executable, "-m", "fmchurn", "serve", "--port=0"]
    options = {"env": ENVIRONMENT, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        port = int(re.search(r":(\d+)/", process.stdout.readline())[1])
        server, start = psutil.Process(process.pid), time.monotonic()
        idle = peak = measure_rss_mb(server)
        with ThreadPoolExecutor(len(bodies)) as pool:
            clients = [pool.submit(send_repeatedly, port, body, seconds) for body in bodies]
            while not all(client.done() for client in clients):
                peak = max(peak, measure_rss_mb(server))
                time.sleep(0.01)
        process.terminate()
    statuses = dict(sum((client.result() for client in clients), Counter()))
    return f"{idle} MB idle, {peak} MB peak; {statuses} in {time.monotonic() - start:.1f} s"


with use_temporary_directory():
    make_table(4000).assign(label=rng.integers(20, size=4000)).to_csv("table.csv", index=False)
    flags = ["--num_classes=20", "--multi_valued=remark", "--fm_v_size=32", "--reg_type=l2_reg"]
    run_fmchurn("fit", "table.csv", *flags, "--epoches=1")
    requests = make_largest_requests(len(np.load("FM_churn.pb/1/weights.npz")["w"]))
    for name, body in requests.items():
        print(f"{name}, {len(body) / 1e6:.1f} MB: {measure_under_load([body], 0)}", flush=True)
    mixed = [*requests.values(), *(gzip.compress(body, 1) for body in requests.values())]
    result = measure_under_load(list(islice(cycle(mixed), CLIENT_COUNT)), DURATION_SECONDS)
    print(f"all of them, uncompressed and gzipped, from {CLIENT_COUNT} clients: {result}")
