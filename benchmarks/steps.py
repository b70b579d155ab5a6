"""train.py's speed against another version's, on synthetic data.

usage: python benchmarks/steps.py CHECKOUT [article others]
"""

import sys
from pathlib import Path
from statistics import median

from common import (
    ROOT,
    run_fmchurn,
    use_temporary_directory,
    write_article_layout,
    write_real_valued,
    write_wide,
)

CHECKOUTS = [ROOT, Path(sys.argv[1]).resolve()]
WIDE_FLAGS = "--train_file=wide.svm --feature_size=1000000 --epoches=6 --learning_rate=0.001"


def compare_checkouts(workload: str, flags: str, repetition_count: int) -> None:
    """Print the median speedup over pairs of runs, alternating which checkout runs first."""
    step_ratios, process_ratios = [], []
    for repetition in range(repetition_count):
        order = CHECKOUTS[:: 1 if repetition % 2 else -1]
        runs = {path: run_fmchurn("train", *flags.split(), checkout=path) for path in order}
        current, other = map(runs.get, CHECKOUTS)
        step_ratios.append(current.steps_per_second / other.steps_per_second)
        process_ratios.append(other.seconds / current.seconds)
    print(
        f"{workload}: steady {median(step_ratios):.2f} times as fast "
        f"({min(step_ratios):.2f} to {max(step_ratios):.2f}); "
        f"whole process {median(process_ratios):.2f}",
        flush=True,
    )


def measure_article_layout() -> None:
    write_article_layout()
    compare_checkouts("the article's layout", "--train_file=churn_train.svm --epoches=30", 9)
    compare_checkouts("the same, with evaluations", "--epoches=30", 9)


def measure_other_shapes() -> None:
    write_wide("wide.svm", 500_000, seed=1)
    write_real_valued("ragged.svm", 300_000, ragged=True)
    flags = "--train_file=ragged.svm --feature_size=0 --epoches=20 --learning_rate=0.01"
    compare_checkouts("wide, Adagrad", f"{WIDE_FLAGS} --train_optimizer=Adagrad", 5)
    lazy_adam_flags = f"{WIDE_FLAGS} --train_optimizer=LazyAdam --reg_param_v=0.001"
    compare_checkouts("wide, LazyAdam", lazy_adam_flags, 5)
    compare_checkouts("ragged real values", flags, 5)
    flags += " --reg_type=l2_activation --reg_param_v=1e-6"
    compare_checkouts("the same, l2_activation", flags, 3)


BENCHMARKS = {"article": measure_article_layout, "others": measure_other_shapes}
for name in sys.argv[2:] or BENCHMARKS:
    with use_temporary_directory():
        BENCHMARKS[name]()
