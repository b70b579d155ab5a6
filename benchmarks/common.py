"""Synthetic data and process timing, for all benchmarks."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

ROOT = Path(__file__).resolve().parent.parent
ARTICLE_ROW_COUNT = 1_580_000
SEEDS = (23, 1, 2)  # the default, and two more
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1", "USER": "benchmark"}
ENVIRONMENT.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode


class RunResult(NamedTuple):
    """The measurements and the output of one process."""

    seconds: float
    peak_gb: float  # at least the parent's peak, which a child inherits on Linux
    lines: list[tuple[float, str]]  # each output line, with its time in seconds since the start

    @property
    def steps_per_second(self) -> float:
        """The rate from the second `step:` line to the last, which excludes compilation."""
        steps = [(t, int(line.split()[1])) for t, line in self.lines if line.startswith("step:")]
        return (steps[-1][1] - steps[1][1]) / (steps[-1][0] - steps[1][0])

    def parse_metric(self, pattern: str) -> float:
        """Return the number in the last match of `pattern` in the output."""
        return float(re.findall(pattern, "".join(line for _, line in self.lines))[-1])


def run_python(*arguments: object, prefix: Sequence[str] = (), **environment: str) -> RunResult:
    """Run `python ARGUMENTS...` and return its measurements. Exit if it fails."""
    start = time.perf_counter()
    process = subprocess.Popen(
        [*prefix, sys.executable, *map(str, arguments)],
        env=ENVIRONMENT | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert process.stdout
    lines = [(time.perf_counter() - start, line) for line in process.stdout]
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments} failed:\n" + "".join(line for _, line in lines[-20:]))
    return RunResult(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9, lines)


def run_fmchurn(*arguments: object, checkout: Path = ROOT) -> RunResult:
    """Run a command of the fmchurn in `checkout`, and return its measurements."""
    return run_python("-m", "fmchurn", *arguments, PYTHONPATH=str(checkout))


@contextmanager
def use_temporary_directory() -> Iterator[None]:
    """Make a new temporary directory the working directory."""
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        yield


def write_article_layout(training_row_count: int = ARTICLE_ROW_COUNT) -> None:
    """Write churn_train and churn_test, as .csv and .svm, in the working directory."""
    run_fmchurn("demo", f"--rows={training_row_count * 5 // 4}")
    run_fmchurn("transform")


def append_libsvm(
    name: str, labels: np.ndarray, ids: np.ndarray, values: np.ndarray | None = None
) -> None:
    """Append rows to a file. `ids` has shape [row_count, max_length], and -1 is padding."""
    join, is_entry = pc.binary_join_element_wise, ids >= 0
    suffixes = ":1" if values is None else join(":", pc.cast(values[is_entry], "string"), "")
    entries = join(" ", pc.cast(ids[is_entry], "string"), suffixes, "")
    rows = pa.ListArray.from_arrays(np.append(0, is_entry.sum(axis=1).cumsum()), entries)
    lines = join(pc.cast(labels.astype(int), "string"), pc.binary_join(rows, ""), "\n", "")
    with open(name, "a") as file:
        file.writelines(lines.to_pylist())


def write_wide(name: str, row_count: int, seed: int) -> None:
    """Write 39 Zipf-distributed fields of 10 to 240,000 features each, and 1 M in total."""
    sizes = np.geomspace(10, 240_000, 39)
    sizes = (sizes * 1_000_000 / sizes.sum()).astype(int)
    model_rng, rng = np.random.default_rng(0), np.random.default_rng(seed)
    w, v = model_rng.normal(0, 0.2, 1_000_000), model_rng.normal(0, 0.12, (1_000_000, 2))
    features_by_rank = np.concatenate(
        [model_rng.permutation(size) + sizes[:i].sum() for i, size in enumerate(sizes)]
    )
    for _ in range(row_count // 100_000):
        ranks = ((sizes + 1) ** rng.random((100_000, 39))).astype(int) - 1
        ids = features_by_rank[ranks + sizes.cumsum() - sizes]
        interactions = (v[ids].sum(axis=1) ** 2 - (v[ids] ** 2).sum(axis=1)).sum(axis=1) / 2
        logit = w[ids].sum(axis=1) + interactions - 1
        append_libsvm(name, rng.random(100_000) < 1 / (1 + np.exp(-logit)), ids)


def write_real_valued(name: str, row_count: int, ragged: bool) -> None:
    """Write 2,000 real-valued features: 20 per row, or if `ragged` 0 to 100 with a mean of 14."""
    rng, length = np.random.default_rng(0), 100 if ragged else 20
    field_size = 2000 // length
    ids = rng.integers(field_size, size=(row_count, length)) + np.arange(0, 2000, field_size)
    values = rng.normal(size=ids.shape).round(3)
    if ragged:
        ids[rng.random(ids.shape) > rng.random((row_count, 1)) ** 6] = -1
    append_libsvm(name, (values * (ids % 2)).sum(axis=1) > 0, ids, values)


def write_ragged(name: str, row_count: int, seed: int) -> None:
    """Write 5 to 60 real values per row, from 5,000 Zipf-distributed features, as in text."""
    model_rng, rng = np.random.default_rng(0), np.random.default_rng(seed)
    w, v = model_rng.normal(0, 0.3, 5000), model_rng.normal(0, 0.15, (5000, 4))
    features_by_rank = model_rng.permutation(5000)
    for _ in range(row_count // 10_000):
        # The smallest exponential keys at Zipf's rates are a weighted sample without replacement.
        keys = rng.standard_exponential((10_000, 5000), np.float32) * np.arange(1, 5001)
        ranks = np.argpartition(keys, 60, axis=1)[:, :60]
        ranks = np.take_along_axis(ranks, np.take_along_axis(keys, ranks, 1).argsort(), 1)
        is_kept = np.arange(60) < rng.integers(5, 61, (10_000, 1))
        ids = np.sort(np.where(is_kept, features_by_rank[ranks], -1))
        values = rng.lognormal(-0.5, 0.5, ids.shape).round(3)
        x = values * (ids >= 0)
        terms = v[ids] * x[:, :, None]
        interactions = (terms.sum(axis=1) ** 2 - (terms**2).sum(axis=1)).sum(axis=1) / 2
        logit = (w[ids] * x).sum(axis=1) + interactions
        append_libsvm(name, rng.random(10_000) < 1 / (1 + np.exp(-logit)), ids, values)


def write_field_aware(name: str, row_count: int, field_count: int, seed: int) -> None:
    """Write libffm rows of Zipf-distributed fields, which have 100,000 features in total. Each
    feature has its own factor for each other field, and the labels follow those interactions."""
    sizes = np.geomspace(1, 2000, field_count)
    sizes = (sizes * 100_000 / sizes.sum()).astype(int)
    model_rng, rng = np.random.default_rng(0), np.random.default_rng(seed)
    w = model_rng.normal(0, field_count**-0.5, 100_000)
    v = model_rng.normal(0, (2 / field_count) ** 0.5, (100_000, field_count))
    fields, starts = np.repeat(np.arange(field_count), sizes), sizes.cumsum() - sizes
    features_by_rank = np.lexsort([model_rng.random(len(fields)), fields])
    entries = np.array([f"{field}:{feature}:1" for feature, field in enumerate(fields)], object)
    with open(name, "w") as file:
        for _ in range(row_count // 10_000):
            ranks = ((sizes + 1) ** rng.random((10_000, field_count))).astype(int) - 1
            ids = features_by_rank[ranks + starts]
            logit = w[ids].sum(axis=1) + np.triu(v[ids] * v[ids].mT, 1).sum(axis=(1, 2))
            labels = rng.random(10_000) < 1 / (1 + np.exp(-logit))
            for label, row in zip(labels, entries[ids], strict=True):
                file.write(f"{int(label)} {' '.join(row)}\n")
