"""Two workers on a core each against one worker on one core, and the cost of one all-reduce.

The script re-executes itself in a network namespace that has only loopback.
"""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import numpy as np
from common import (
    ROOT,
    RunResult,
    run_python,
    use_temporary_directory,
    write_article_layout,
    write_wide,
)


def run_workers(count: int, *command: object) -> RunResult:
    """Run `command` on `count` workers with one core each, and return the chief's result."""

    def run_worker(index: int) -> RunResult:
        cluster = {"worker": [f"127.0.0.1:{2222 + i}" for i in range(count)]}
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        return run_python(*command, prefix=["taskset", "-c", str(index)], TF_CONFIG=config)

    with ThreadPoolExecutor() as pool:
        return list(pool.map(run_worker, range(count)))[0]


def measure_all_reduce() -> None:
    """Print the median time of an all-reduce. Each worker runs this."""
    from fmchurn.training.cluster import Cluster

    cluster = Cluster(os.environ["TF_CONFIG"], timeout=60)
    for float_count in (5_000, 18_000_000):
        array, times = np.ones(float_count, np.float32), []
        for _ in range(15):
            start = time.perf_counter()
            cluster.sum(array)
            times.append(time.perf_counter() - start)
        print(f"all-reduce of {float_count:,} floats: {1000 * median(times):.1f} ms")
    cluster.wait_for_peers()


def measure_scaling(workload: str, flags: str) -> None:
    """Print the median training throughput of one worker and of two."""
    rates: dict[int, list[float]] = {1: [], 2: []}
    for count in [1, 2] * 3:
        run = run_workers(count, ROOT / "train.py", "--distributed", *flags.split())
        rates[count].append(count * 2048 * run.steps_per_second / 1e6)
    one_worker, two_workers = map(median, rates.values())
    summary = f"{one_worker:.2f} and {two_workers:.2f} M rows/s"
    print(f"{workload}: {summary}; ratio {two_workers / one_worker:.2f}", flush=True)


def run_benchmarks() -> None:
    """Measure narrow rows, wide rows and the all-reduce."""
    write_article_layout()
    write_wide("wide.svm", 1_000_000, seed=1)
    measure_scaling("narrow", "--train_file=churn_train.svm --epoches=40")
    wide = "--train_file=wide.svm --feature_size=1000000 --train_optimizer=Adagrad --epoches=10"
    for interval in (100, 1000):
        measure_scaling(f"wide, --sync_every={interval}", f"{wide} --sync_every={interval}")
    lines = run_workers(2, __file__, "all-reduce").lines
    print(*(line for _, line in lines if line.startswith("all-reduce")), sep="", end="")


if sys.argv[1:] == ["all-reduce"]:
    measure_all_reduce()
elif sys.argv[1:] == ["isolated"]:
    with use_temporary_directory():
        run_benchmarks()
else:
    script = 'ip link set lo up && exec "$@"'
    command = ["sh", "-c", script, "-", sys.executable, __file__, "isolated"]
    os.execvp("unshare", ["unshare", "--map-root-user", "--net", *command])
