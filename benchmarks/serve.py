"""`fmchurn serve` against Flask on gunicorn, under wrk on loopback; then its memory over time.

usage: python benchmarks/serve.py [CHECKOUT]     to compare with another checkout's server instead
"""

import csv
import json
import re
import shutil
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from common import ENVIRONMENT, ROOT, run_fmchurn, use_temporary_directory
from sklearn.datasets import load_svmlight_file

PORT = 18501
MODEL_URL = "http://127.0.0.1:{}/v1/models/FM"
ROW_REQUESTS = ["1 row", "1000 rows"]
RECORD_REQUESTS = ["1 record", "1 record, reasons", "1000 records"]
GUNICORN = [
    "gunicorn",
    f"--bind=127.0.0.1:{PORT}",
    f"--pythonpath={ROOT}/benchmarks",
    "--workers=2",
]
FMCHURN = ["fmchurn", "serve", f"--port={PORT}"]
SERVERS = {
    "fmchurn": FMCHURN,
    "flask, 2 workers": [*GUNICORN, "baseline_flask:app"],
    "flask, 2 x 4 threads": [*GUNICORN, "--threads=4", "baseline_flask:app"],
}


def write_requests() -> None:
    """Write a wrk script for each request."""
    x = load_svmlight_file("churn_test.svm", n_features=186)[0].toarray().astype(int).tolist()
    with open("churn_test.csv") as file:
        records = list(csv.DictReader(file))
    for name, request in {
        "1 row": {"instances": x[:1]},
        "1000 rows": {"instances": x},
        "1 record": {"instances": records[:1], "signature_name": "records"},
        "1 record, reasons": {"instances": records[:1], "signature_name": "records", "reasons": 3},
        "1000 records": {"instances": records, "signature_name": "records"},
    }.items():
        Path(f"{name}.lua").write_text(
            f'wrk.method = "POST"\nwrk.body = [=[{json.dumps(request)}]=]'
        )


@contextmanager
def run_server(
    command: list[str], checkout: Path = ROOT, port: int = PORT
) -> Iterator[psutil.Process]:
    """Yield the process of `python -m COMMAND` once it responds and is warmed up."""
    output_options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    environment = ENVIRONMENT | {"PYTHONPATH": str(checkout)}
    process = subprocess.Popen([sys.executable, "-m", *command], env=environment, **output_options)
    try:
        for _ in range(300):
            time.sleep(0.1)
            with suppress(OSError):
                body = json.dumps({"instances": [[0] * 186]}).encode()
                urllib.request.urlopen(f"{MODEL_URL.format(port)}:predict", body)
                break
        run_load("1 row", 3, port=port)  # warms up every worker
        yield psutil.Process(process.pid)
    finally:
        process.terminate()
        process.wait()


def start_load(
    request: str, seconds: int, connections: int = 16, port: int = PORT
) -> subprocess.Popen:
    """Return a running wrk process that sends `request`."""
    options = ["-t1", f"-c{connections}", f"-d{seconds}s", "--latency", f"--script={request}.lua"]
    return subprocess.Popen(
        ["wrk", *options, f"{MODEL_URL.format(port)}:predict"], stdout=subprocess.PIPE, text=True
    )


def run_load(
    request: str, seconds: int = 6, connections: int = 16, port: int = PORT
) -> tuple[int, str]:
    """Return the count of completed requests, and a line with their rate and latency."""
    out = start_load(request, seconds, connections, port).communicate()[0]
    if "Non-2xx" in out or "Socket errors" in out:
        sys.exit(out)
    patterns = [r"(\d+) requests in", r"Requests/sec: +(\d+)", r" 50% +(\S+)", r" 99% +(\S+)"]
    count, rate, p50, p99 = (re.findall(pattern, out)[0] for pattern in patterns)
    return int(count), f"{request}: {rate} requests/s, p50 {p50}, p99 {p99}"


def measure_rss_mb(server: psutil.Process) -> int:
    """Return the resident memory of the server and its children."""
    return sum(process.memory_info().rss for process in [server, *server.children()]) // 10**6


def measure_memory() -> None:
    """Print the server's memory after each of 20 version swaps under load."""
    with run_server(FMCHURN) as server:
        request_count, sizes = 0, []
        for version in range(2, 22):
            copy = shutil.copytree("FM_churn.pb/1", Path("FM_churn.pb/new"))
            copy.rename(f"FM_churn.pb/{version}")
            request_count += run_load("1 row", 2)[0] + run_load("1000 rows", 1)[0]
            # This raises unless the new version is being served.
            urllib.request.urlopen(f"{MODEL_URL.format(PORT)}/versions/{version}/metadata")
            sizes.append(measure_rss_mb(server))
        print(f"MB after each of 20 swaps, over {request_count:,} requests: {sizes}")


def compare_with_flask() -> None:
    for name, command in SERVERS.items():
        with run_server(command):
            for request in ROW_REQUESTS + RECORD_REQUESTS * (command is FMCHURN):
                print(f"{name}, {run_load(request)[1]}", flush=True)
            background_load = start_load("1000 rows", 6, connections=4)
            _, summary = run_load("1 row", connections=1)
            print(f"{name}, concurrent with large requests, {summary}", flush=True)
            background_load.communicate()


def compare_with_checkout(checkout: Path) -> None:
    """Alternate between the two servers each second, as the machine's speed drifts."""
    with run_server(FMCHURN), run_server([*FMCHURN, f"--port={PORT + 1}"], checkout, PORT + 1):
        for request in ROW_REQUESTS + RECORD_REQUESTS:
            ratios = [
                run_load(request, 1)[0] / run_load(request, 1, port=PORT + 1)[0] for _ in range(15)
            ]
            low, median, high = statistics.quantiles(ratios)
            print(f"{request}: {median:.2f} times its rate (quartiles {low:.2f} and {high:.2f})")


other_checkout = Path(sys.argv[1]).resolve() if sys.argv[1:] else None
with use_temporary_directory():
    run_fmchurn("train", checkout=other_checkout or ROOT)  # both checkouts can load this model
    run_fmchurn("demo", "--rows=5000")
    run_fmchurn("transform")
    write_requests()
    if other_checkout:
        compare_with_checkout(other_checkout)
    else:
        compare_with_flask()
        measure_memory()
