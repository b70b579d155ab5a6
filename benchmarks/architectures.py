"""FFM against xLearn's FFM, and FFM and DeepFM against the FM, on synthetic data.

usage: python benchmarks/architectures.py [10 39 accuracy]
"""

import sys
from functools import partial
from statistics import median

import numpy as np
from common import (
    RunResult,
    append_libsvm,
    run_fmchurn,
    use_temporary_directory,
    write_field_aware,
)
from training import parse_epoch_lines, print_comparison, run_alternating, run_baseline

FILE_FLAGS = "--train_file=train.ffm --test_file=test.ffm --feature_size=0"
SPEED_FLAGS = "--architecture=ffm --fm_v_size=4 --train_optimizer=Adagrad --decaylearning_rate=1"
XLEARN_RATES = (0.2, 0.1, 0.05, 0.02)
AUC_PATTERN = r"\[test\].* auc: (\S+)"


def run_training(flags: str) -> RunResult:
    return run_fmchurn("train", *FILE_FLAGS.split(), *flags.split())


def run_xlearn(threads: int, epochs: int, rate: float, *test_file: str) -> RunResult:
    return run_baseline("xlearn", "train", "train.ffm", threads, 4, epochs, rate, *test_file)


def measure_speed(field_count: int, row_count: int, batch_size: int, flags: str) -> None:
    """Print xLearn's best test AUC, then train.py's, and the steady rates of both."""
    write_field_aware("train.ffm", row_count, field_count, seed=1)
    write_field_aware("test.ffm", 100_000, field_count, seed=2)
    auc, epochs, rate = max(
        (float(line[-2]), epochs, rate)
        for rate in XLEARN_RATES
        for epochs, line in enumerate(parse_epoch_lines(run_xlearn(2, 6, rate, "test.ffm")), 1)
    )
    print(f"xLearn's best test AUC: {auc:.4f}, after {epochs} epoch(s) at learning rate {rate}")
    flags = f"{SPEED_FLAGS} --replicas=2 --batch_size={batch_size} --eval_every=0 {flags}"
    runs = run_alternating(
        fmchurn=partial(run_training, flags),
        **{f"xlearn, {n} thread(s)": partial(run_xlearn, n, 3, rate) for n in (1, 2)},
    )
    print(f"test AUC of train.py: {runs['fmchurn'][0].parse_metric(AUC_PATTERN):.4f}")

    def compute_throughput(name: str, run: RunResult) -> float:
        if name == "fmchurn":
            return 2 * batch_size * run.steps_per_second / 1e6
        return row_count / median(float(line[-1]) for line in parse_epoch_lines(run)) / 1e6

    rates = {name: [compute_throughput(name, run) for run in runs[name]] for name in runs}
    print_comparison("steady training", "M rows/s", rates)


def write_third_order(name: str, row_count: int, seed: int) -> None:
    """Write 10 uniform fields of 20 features, whose labels follow five products of three fields."""
    rng, factors = np.random.default_rng(seed), np.random.default_rng(0).normal(size=200)
    ids = rng.integers(20, size=(row_count, 10)) + np.arange(0, 200, 20)
    terms = factors[ids]
    logit = sum(terms[:, i] * terms[:, i + 1] * terms[:, i + 2] for i in range(5))
    logit += 0.2 * terms.sum(axis=1)
    append_libsvm(name, rng.random(row_count) < 1 / (1 + np.exp(-logit)), ids)


def measure_accuracy() -> None:
    """Print the test AUC of each architecture, with the same flags and `fm_v_size`."""

    def print_aucs(data: str, architecture: str, flags: str) -> None:
        for name in ("fm", architecture):
            auc = run_training(f"{flags} --architecture={name}").parse_metric(AUC_PATTERN)
            print(f"{data}, {name}: test AUC {auc:.4f}", flush=True)

    write_field_aware("train.ffm", 1_000_000, 10, seed=1)
    write_field_aware("test.ffm", 100_000, 10, seed=2)
    flags = "--fm_v_size=4 --train_optimizer=Adagrad --learning_rate=10 --decaylearning_rate=1"
    print_aucs("field-specific interactions", "ffm", f"{flags} --epoches=10 --early_stopping=2")

    write_third_order("train.svm", 200_000, seed=1)
    write_third_order("test.svm", 50_000, seed=2)
    with open("index.txt", "w") as file:
        file.writelines(f"{i // 20}:{i % 20 or 'other'} {i}\n" for i in range(200))
    flags = "--train_file=train.svm --test_file=test.svm --featindex=index.txt"
    print_aucs("third-order interactions", "deepfm", flags)


BENCHMARKS = {
    "10": partial(
        measure_speed, 10, 1_000_000, 2048, "--learning_rate=11 --epoches=7 --sync_every=250"
    ),
    "39": partial(measure_speed, 39, 500_000, 8192, "--learning_rate=6 --epoches=5 --log_every=10"),
    "accuracy": measure_accuracy,
}
for name in sys.argv[1:] or BENCHMARKS:
    print(f"# {name}")
    with use_temporary_directory():
        BENCHMARKS[name]()
