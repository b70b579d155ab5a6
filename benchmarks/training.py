"""Against the article's loop, xLearn and a Python loop for the transform, on synthetic data.

usage: python benchmarks/training.py [narrow ragged wide growth]
"""

import re
import shutil
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import numpy as np
from common import (
    ARTICLE_ROW_COUNT,
    ROOT,
    RunResult,
    run_fmchurn,
    run_python,
    use_temporary_directory,
    write_article_layout,
    write_ragged,
    write_wide,
)
from sklearn.metrics import roc_auc_score

REPETITION_COUNT = 3  # the variants run in alternation, and medians are reported
XLEARN_RATES = (0.2, 0.1, 0.05, 0.02, 0.01)
ADAGRAD_FLAGS = "--train_optimizer=Adagrad --decaylearning_rate=1 --learning_rate=1"
WIDE_FLAGS = f"--feature_size=1000000 {ADAGRAD_FLAGS}"


def run_baseline(name: str, *arguments: object) -> RunResult:
    return run_python(ROOT / "benchmarks" / f"baseline_{name}.py", *arguments)


def run_alternating(**variants: Callable[[], RunResult]) -> dict[str, list[RunResult]]:
    """Return the results of REPETITION_COUNT runs of each variant."""
    repetitions = [[run() for run in variants.values()] for _ in range(REPETITION_COUNT)]
    return dict(zip(variants, map(list, zip(*repetitions, strict=True)), strict=True))


def print_comparison(workload: str, unit: str, measurements: dict[str, list[float]]) -> None:
    """Print medians, and ratios to xLearn's best variant or else to the last variant."""
    print(f"{workload}, in {unit}:")
    names = list(measurements)
    reference_names = [name for name in names if name.startswith("xlearn")] or names[-1:]
    is_rate = unit.endswith("/s")
    reference = (max if is_rate else min)(median(measurements[name]) for name in reference_names)
    for name, values in measurements.items():
        ratio = median(values) / reference if is_rate else reference / median(values)
        spread = f"{min(values):.3g} to {max(values):.3g}"
        print(f"  {name}: {median(values):.3g} ({spread}); ratio {ratio:.2f}", flush=True)


def print_time_and_memory(workload: str, runs: dict[str, list[RunResult]]) -> None:
    print_comparison(workload, "s", {name: [run.seconds for run in runs[name]] for name in runs})
    print_comparison(workload, "GB", {name: [run.peak_gb for run in runs[name]] for name in runs})


def run_training(flags: str) -> RunResult:
    return run_fmchurn("train", "--train_file=churn_train.svm", *flags.split())


def run_xlearn(threads: int, k: int, epochs: int, rate: float, *test_file: str) -> RunResult:
    return run_baseline("xlearn", "train", "churn_train.svm", threads, k, epochs, rate, *test_file)


def make_xlearn_variants(k: int, epochs: int, rate: float) -> dict[str, Callable[[], RunResult]]:
    return {f"xlearn, {n} thread(s)": partial(run_xlearn, n, k, epochs, rate) for n in (1, 2)}


def parse_epoch_lines(run: RunResult) -> list[list[str]]:
    """Return the rows of xLearn's progress table. Each ends with any test AUC and the seconds."""
    return [line.split() for _, line in run.lines if re.search(r"%.* \d+\.\d+$", line)]


def search_xlearn_settings(k: int) -> tuple[int, float]:
    """Return the epoch count and the learning rate that give xLearn's highest test AUC."""
    aucs = {}
    for rate in XLEARN_RATES:
        lines = parse_epoch_lines(run_xlearn(2, k, 6, rate, "churn_test.svm"))
        aucs |= {(epochs, rate): float(line[-2]) for epochs, line in enumerate(lines, 1)}
    epochs, rate = max(aucs, key=aucs.__getitem__)
    run_xlearn(2, k, epochs, rate)
    run_baseline("xlearn", "predict", "churn_test.svm", 2)
    with open("churn_test.svm") as file:
        auc = roc_auc_score([int(line[0]) for line in file], np.loadtxt("xlearn.scores"))
    print(f"xLearn's best test AUC: {auc:.4f}, after {epochs} epoch(s) at learning rate {rate}")
    return epochs, rate


def print_test_auc(name: str, flags: str) -> None:
    auc = run_training(f"{flags} --test_file=churn_test.svm").parse_metric(r"\[test\].* auc: (\S+)")
    print(f"test AUC of {name}: {auc:.4f}", flush=True)


def compare_with_xlearn(
    row_count: int,
    k: int,
    steady_flags: str,
    fastest_flags: str,
    **other_variants: Callable[[], RunResult],
) -> None:
    """`steady_flags` are for a long run, and `fastest_flags` for reaching xLearn's best AUC."""
    epochs, rate = search_xlearn_settings(k)
    flags = {"one replica": steady_flags, "two replicas": f"{steady_flags} --replicas=2"}
    for name, variant_flags in (flags | {"the fastest": fastest_flags}).items():
        print_test_auc(name, variant_flags)

    runs = run_alternating(
        **{name: partial(run_training, variant_flags) for name, variant_flags in flags.items()},
        **other_variants,
        **make_xlearn_variants(k, 5, rate),
    )

    def compute_throughput(name: str, run: RunResult) -> float:
        if name.startswith("xlearn"):
            return row_count / median(float(line[-1]) for line in parse_epoch_lines(run)) / 1e6
        return (2 if "two replicas" in name else 1) * 2048 * run.steps_per_second / 1e6

    rates = {name: [compute_throughput(name, run) for run in runs[name]] for name in runs}
    print_comparison("steady training", "M rows/s", rates)
    runs = run_alternating(
        fmchurn=partial(run_training, fastest_flags), **make_xlearn_variants(k, epochs, rate)
    )
    print_time_and_memory("from text to a model", runs)
    scoring = run_alternating(
        fmchurn=lambda: run_fmchurn("predict", "churn_train.svm", "--output=scores.csv"),
        xlearn=lambda: run_baseline("xlearn", "predict", "churn_train.svm", 2),
    )
    print_time_and_memory("predict", scoring)


def measure_narrow() -> None:
    write_article_layout()
    article = partial(run_baseline, "article", "churn_train.svm")
    compare_with_xlearn(ARTICLE_ROW_COUNT, 8, "--epoches=20", "--epoches=5", article=article)
    runs = run_alternating(
        fmchurn=lambda: run_fmchurn("transform", "churn_train.csv", "actual.svm"),
        python_loop=lambda: run_baseline("transform", "churn_train.csv", "expected.svm"),
    )
    assert Path("actual.svm").read_bytes() == Path("expected.svm").read_bytes()
    print_time_and_memory("transform", runs)


def measure_ragged() -> None:
    # In another process, as each measured child inherits this process's peak memory.
    with ProcessPoolExecutor(1, get_context("fork")) as pool:
        pool.submit(write_ragged, "churn_train.svm", 500_000, seed=1).result()
        pool.submit(write_ragged, "churn_test.svm", 100_000, seed=2).result()
    flags = f"--feature_size=5000 --fm_v_size=16 {ADAGRAD_FLAGS}"
    fastest_flags = f"{flags} --epoches=2 --batch_size=1024 --learning_rate=1.5"
    compare_with_xlearn(500_000, 16, f"{flags} --epoches=10", fastest_flags)


def measure_wide() -> None:
    write_wide("churn_train.svm", 1_000_000, seed=1)
    write_wide("churn_test.svm", 200_000, seed=2)
    shutil.copy("churn_train.svm", "long.svm")
    with open("long.svm", "a") as file:
        print(1, *(f"{feature}:1" for feature in range(0, 1_000_000, 200)), file=file)
    steady_flags = f"{WIDE_FLAGS} --epoches=6"
    other_variants = {
        "two replicas, --sync_every=500": "--replicas=2 --sync_every=500",
        "with a long row": "--train_file=long.svm",
        "LazyAdam": "--train_optimizer=LazyAdam --learning_rate=0.001",
        "Ftrl": "--train_optimizer=Ftrl",
    }
    print_test_auc("--sync_every=500", f"{steady_flags} --replicas=2 --sync_every=500")
    fastest_flags = f"{WIDE_FLAGS} --epoches=1 --batch_size=1024 --learning_rate=2"
    variants = {
        name: partial(run_training, f"{steady_flags} {variant_flags}")
        for name, variant_flags in other_variants.items()
    }
    compare_with_xlearn(1_000_000, 8, steady_flags, fastest_flags, **variants)


def measure_growth() -> None:
    """Compare training on one file with training on ten symbolic links to it."""
    write_article_layout()
    write_wide("wide.svm", 1_000_000, seed=1)
    for name, flags in [
        ("churn_train", ["--epoches=10"]),
        ("wide", ["--epoches=2", *WIDE_FLAGS.split()]),
    ]:
        for copy in range(10):
            Path(f"{name}-{copy}.svm").symlink_to(f"{name}.svm")
        runs = [run_fmchurn("train", f"--train_file={name}-{n}.svm", *flags) for n in ("0", "*")]
        print(name, *(f"{run.seconds:.1f} s in {run.peak_gb:.2f} GB;" for run in runs), end=" ")
        print(f"{runs[1].seconds / runs[0].seconds:.1f} times the time")


BENCHMARKS = {
    "narrow": measure_narrow,
    "ragged": measure_ragged,
    "wide": measure_wide,
    "growth": measure_growth,
}
if __name__ == "__main__":
    for name in sys.argv[1:] or BENCHMARKS:
        print(f"# {name}")
        with use_temporary_directory():
            BENCHMARKS[name]()
