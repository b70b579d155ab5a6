"""`fit` against LightGBM and CatBoost on eight public tables.

usage: python benchmarks/tables.py DIRECTORY [fmchurn lightgbm catboost CHECKOUT]

CHECKOUT is another version's directory. Each version's results are means over three seeds.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from common import ROOT, SEEDS, run_fmchurn, run_python, use_temporary_directory
from sklearn.metrics import log_loss, roc_auc_score

BOOSTING_TOOLS = ("lightgbm", "catboost")
# file name -> the label, its positive values, the columns to drop, and options for `read_csv`
TABLES = {
    "telco.csv": ("Churn", ["Yes"], ["customerID"], {}),
    "iranian.csv": ("Churn", ["1"], [], {}),
    "orange.csv": ("Churn", ["True"], [], {}),
    "bank_marketing.csv.gz": ("y", ["yes"], ["duration"], {"sep": ";"}),
    "adult.data.gz": (14, [" >50K"], [], {"header": None}),
    "diabetes.csv.gz": ("readmitted", ["<30", ">30"], ["encounter_id", "patient_nbr"], {}),
    "shoppers.csv.gz": ("Revenue", ["1"], [], {}),
    "coupon.csv.gz": ("Y", ["1"], [], {"sep": ";"}),
}


def write_split(path: Path) -> None:
    """Write a random 80% of a table to train.csv, and the rest to test.csv."""
    label, positive_values, dropped_columns, options = TABLES[path.name]
    table = pd.read_csv(path, dtype=str, keep_default_na=False, **options)
    table["label"] = table.pop(label).isin(positive_values).astype(int)
    table = table.drop(columns=dropped_columns)
    is_test = np.random.RandomState(0).rand(len(table)) < 0.2
    table[~is_test].to_csv("train.csv", index=False)
    table[is_test].to_csv("test.csv", index=False)


def fit_and_predict(tool: str, seed: int) -> tuple[np.ndarray, float]:
    """Return the test scores, shape [row_count], and the seconds until the model is fitted."""
    if tool not in BOOSTING_TOOLS:
        checkout = ROOT if tool == "fmchurn" else Path(tool)
        flags = ["--label=label", f"--seed={seed}"]
        seconds = run_fmchurn("fit", "train.csv", *flags, checkout=checkout).seconds
        run_fmchurn("predict", "test.csv", "--output=scores.csv", checkout=checkout)
    else:
        baseline = ROOT / "benchmarks" / "baseline_boosting.py"
        run = run_python(baseline, tool, "train.csv", "test.csv", "scores.csv")
        seconds = next(time for time, line in run.lines if line.startswith("fitted"))
    return pd.read_csv("scores.csv")["score"], seconds


def main(directory: Path, tools: list[str]) -> None:
    results = []
    for name in TABLES:
        with use_temporary_directory():
            write_split(directory / name)
            labels = pd.read_csv("test.csv", usecols=["label"])["label"]
            for seed in SEEDS:
                for tool in (t for t in tools if seed == SEEDS[0] or t not in BOOSTING_TOOLS):
                    scores, seconds = fit_and_predict(tool, seed)
                    metrics = roc_auc_score(labels, scores), log_loss(labels, scores), seconds
                    results.append((name, tool, *metrics))
    runs = pd.DataFrame(results, columns=["table", "tool", "auc", "log loss", "seconds"])
    table = runs.pivot_table(index="table", columns="tool").loc[list(TABLES)]
    table.loc["mean"] = table.mean()
    print(table.round(4).to_string())
    ranges = runs[runs.tool == "fmchurn"].groupby("table")[["auc", "log loss"]].agg(np.ptp)
    print("Range over the seeds:", ranges.round(4), sep="\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2:] or ["fmchurn", "lightgbm", "catboost"])
