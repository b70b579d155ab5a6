"""`fit` on sparse, wide and long data. All of it is synthetic except a9a.

usage: python benchmarks/shapes.py DIRECTORY CHECKOUT

DIRECTORY has a9a, and CHECKOUT is another version to compare with on wide data. Results are means
over three seeds, except that CHECKOUT and the largest tables use one seed.
"""

import sys
from functools import partial
from multiprocessing import Process
from pathlib import Path

import numpy as np
import pandas as pd
from common import ROOT, SEEDS, run_fmchurn, use_temporary_directory

sys.path[:0] = [str(ROOT), str(ROOT / "tests")]


def write_tables() -> None:
    """Write the synthetic tables, and print the best possible AUC on the demo data."""
    from support import cases

    from fmchurn.datasets import generate_demo_split
    from fmchurn.model.metrics import compute_auc

    cases.write()
    rng = np.random.default_rng(0)

    def add_label(table: pd.DataFrame, logit: np.ndarray) -> pd.DataFrame:
        return table.assign(label=(rng.logistic(size=len(table)) < logit).astype(int))

    def make_categories(indices: np.ndarray) -> pd.DataFrame:
        return "v" + pd.DataFrame(indices).add_prefix("c").astype(str)

    x = rng.normal(size=(10_000, 200)).round(4)
    logit = x[:, 0] - x[:, 1] + x[:, 2] * x[:, 3] + abs(x[:, 4]) + 0.15 * x[:, 5:25].sum(axis=1)
    wide = add_label(pd.DataFrame(x).add_prefix("x"), logit - 0.8)
    wide[:5000].to_csv("wide.csv", index=False)
    wide[5000:].to_csv("wide_next.csv", index=False)

    for name, row_count in [("long.csv", 1_000_000), ("longer.csv", 10_000_000)]:
        x = rng.normal(size=(row_count, 10))
        indices = rng.integers([2, 3, 4, 5, 8, 12, 20, 50, 200, 1000], size=x.shape)
        logit = x[:, 0] + x[:, 1] * x[:, 2] + rng.normal(0, 0.5, 1000)[indices[:, -1]] - 1.5
        long = pd.DataFrame((100 * x).round(2)).add_prefix("x").join(make_categories(indices))
        add_label(long, logit).to_csv(name, index=False)

    indices = rng.integers([700_000, 300_000], size=(3_200_000, 2))
    logit = rng.normal(0, 0.8, (700_000, 2))[indices, [0, 1]].sum(axis=1)
    high_cardinality = add_label(make_categories(indices), logit - 1)
    high_cardinality[:3_000_000].to_csv("ids.csv", index=False)
    high_cardinality[3_000_000:].to_csv("ids_next.csv", index=False)

    run_fmchurn("demo", "--rows=1250000")
    batches = generate_demo_split(1_250_000)["test"]
    _, labels, probabilities = map(np.concatenate, zip(*batches, strict=True))
    auc = compute_auc(labels > 0, probabilities, None)
    print(f"the demo's best possible auc: {auc:.4f}", flush=True)


def measure_fit(
    train: object, test: object, *flags: str, checkout: Path = ROOT, seeds: tuple = SEEDS
) -> None:
    """Print the mean metric, time and peak memory. Without `test`, use the validation metric."""
    name, results = "rmse" if "--loss_fuc=Squared_error" in flags else "auc", []
    for seed in seeds:
        run = run_fmchurn("fit", train, *flags, f"--seed={seed}", checkout=checkout)
        scoring_run = run
        if test:
            scoring_run = run_fmchurn("predict", test, "--output=scores.csv", checkout=checkout)
        pattern = rf"{name}: ([\d.]+)" if test else rf"\[FM\].*{name}: ([\d.]+)"
        results.append((scoring_run.parse_metric(pattern), run.seconds, run.peak_gb))
    metric, seconds, peak = np.mean(results, axis=0)
    summary = f"{name} {metric:.4f}, {seconds:.1f} s, {peak:.2f} GB"
    print(f"{Path(str(train)).name}, {checkout.name}: {summary}", flush=True)


if __name__ == "__main__":
    directory, other_checkout = (Path(argument).resolve() for argument in sys.argv[1:])
    measure_one_seed = partial(measure_fit, seeds=SEEDS[:1])
    with use_temporary_directory():
        # In another process, as each measured child inherits this process's peak memory.
        writer = Process(target=write_tables)
        writer.start()
        writer.join()
        measure_fit(directory / "a9a.svm.gz", directory / "a9a_test.svm.gz")
        measure_fit("clicks.csv", "clicks_next.csv", "--label=click")
        measure_fit("ratings.csv", "ratings_next.csv", "--label=rating", "--loss_fuc=Squared_error")
        measure_fit("wide.csv", "wide_next.csv")
        measure_one_seed("wide.csv", "wide_next.csv", "--label=label", checkout=other_checkout)
        measure_fit("long.csv", None)
        measure_one_seed("longer.csv", None)
        for checkout in (ROOT, other_checkout):
            measure_one_seed("ids.csv", "ids_next.csv", "--label=label", checkout=checkout)
        measure_fit("churn_train.csv", "churn_test.csv")
