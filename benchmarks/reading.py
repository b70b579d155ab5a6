"""Scoring synthetic tables of each shape and format, against another checkout of fmchurn.

usage: python benchmarks/reading.py CHECKOUT

Each checkout fits its own model to the first 2,000 rows. Times are medians of alternating runs.
"""

import sys
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
from common import ROOT, run_fmchurn, run_python, use_temporary_directory

ROW_COUNT, REPETITION_COUNT = 400_000, 7
FIT_FLAGS = ["--fm_v_size=8", "--reg_param_w=0.01", "--reg_param_v=0.01", "--epoches=5"]
CHECKOUTS = [str(ROOT), str(Path(sys.argv[1]).resolve())]
# Runs in each checkout, and prints the seconds per call for each type of input. The request
# handler is not public API, so its module depends on the checkout's layout.
API_SCRIPT = """
import sys, timeit, pandas, fmchurn
try:
    from fmchurn.serving.predictor import Predictor
except ImportError:
    from fmchurn.serving.protocol import Predictor
model, frame = fmchurn.load(sys.argv[1]), pandas.read_parquet("mixed.parquet")
server = Predictor(model)
def make_body(row_count):
    records = frame[:row_count].to_json(orient="records", date_format="iso")
    return ('{"signature_name": "records", "instances": %s}' % records).encode()
calls = [(model.predict, frame, 1), (model.predict, frame[:1], 300)]
calls += [(server.answer, make_body(1000), 30), (server.answer, make_body(1), 3000)]
print(*(timeit.timeit(lambda: call(data), number=n) / n for call, data, n in calls))
"""


def make_mixed_table() -> pd.DataFrame:
    """Return a labeled table of floats, integers, categories, dates and timestamps."""
    rng = np.random.default_rng(0)
    start = pd.Timestamp("2020-01-01")
    table = pd.DataFrame({"customer_id": [f"C{row}" for row in range(ROW_COUNT)]})
    for i in range(4):
        table[f"amount{i}"] = rng.lognormal(4, 1.5, ROW_COUNT).round(2)
        table[f"count{i}"] = rng.poisson(5, ROW_COUNT)
        table[f"kind{i}"] = rng.choice([f"Kind {n}" for n in range(3 * 4**i)], ROW_COUNT)
    table["joined"] = start + pd.to_timedelta(rng.integers(0, 1500, ROW_COUNT), "D")
    table["seen"] = start + pd.to_timedelta(rng.integers(0, 10**8, ROW_COUNT), "s")
    return table.assign(label=(rng.random(ROW_COUNT) < table.count0 / 20).astype(int))


def fit_models(table: pd.DataFrame, name: str) -> None:
    """Fit a model with each checkout, in the directories `name`0 and `name`1."""
    table[:2000].to_csv("first.csv", index=False)
    for checkout_index, checkout in enumerate(CHECKOUTS):
        flags = [*FIT_FLAGS, f"--export_dir={name}{checkout_index}"]
        run_python("-m", "fmchurn", "fit", "first.csv", *flags, PYTHONPATH=checkout)


def print_comparison(name: str, seconds: list[list[float]]) -> None:
    current, other = map(median, zip(*seconds, strict=True))
    print(f"{name}: {current:.3g} s against {other:.3g} s, {other / current:.2f} times as fast")


def measure_command(line: str) -> None:
    """Time a command in both checkouts. `{}` in `line` stands for the checkout's index."""

    def measure_seconds(checkout_index: int) -> float:
        arguments = line.format(checkout_index).split()
        return run_python("-m", "fmchurn", *arguments, PYTHONPATH=CHECKOUTS[checkout_index]).seconds

    timings = [[measure_seconds(0), measure_seconds(1)] for _ in range(REPETITION_COUNT)]
    print_comparison(line, timings)


def measure_python_api() -> None:
    def measure_seconds(checkout_index: int) -> list[float]:
        model, checkout = f"mixed{checkout_index}", CHECKOUTS[checkout_index]
        run = run_python("-Wignore", "-c", API_SCRIPT, model, PYTHONPATH=checkout)
        return list(map(float, run.lines[-1][1].split()))

    timings = np.array([[measure_seconds(0), measure_seconds(1)] for _ in range(REPETITION_COUNT)])
    names = ["load().predict, all rows", "one row", "serve without HTTP, 1,000 records", "one"]
    for index, name in enumerate(names):
        print_comparison(name, timings[:, :, index].tolist())


with use_temporary_directory():
    run_fmchurn("demo", f"--rows={ROW_COUNT * 5 // 4}")
    run_fmchurn("transform")
    fit_models(pd.read_csv("churn_train.csv", nrows=2000), "demo")
    table = make_mixed_table()
    fit_models(table, "mixed")
    table.to_csv("mixed.csv", index=False)
    table[:1000].to_csv("small.csv", index=False)
    table.to_csv("european.csv", index=False, sep=";", decimal=",", date_format="%d/%m/%Y %H:%M:%S")
    table.to_parquet("mixed.parquet")
    table[:50_000].to_excel("mixed.xlsx", index=False)

    measure_command("transform churn_train.csv again.svm")
    for data in ("churn_train.svm", "churn_train.csv", "churn_train.csv --reasons=3"):
        measure_command(f"predict {data} --model=demo{{}} --output=scores.csv")
    for data in ("small.csv", "mixed.csv", "european.csv", "mixed.parquet", "mixed.xlsx"):
        measure_command(f"predict {data} --model=mixed{{}} --output=scores.csv")
    measure_python_api()
