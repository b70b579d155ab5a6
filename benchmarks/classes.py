"""`fit` against LightGBM on public tables, for multiclass labels.

usage: python benchmarks/classes.py DIRECTORY
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from common import run_fmchurn, use_temporary_directory
from lightgbm import LGBMClassifier
from sklearn.metrics import log_loss

# file name -> the label, the columns to drop, and the separator
TABLES = {
    "diabetes.csv.gz": ("readmitted", ["encounter_id", "patient_nbr"], ","),
    "telco.csv": ("Contract", ["customerID"], ","),
    "bank_marketing.csv.gz": ("marital", [], ";"),
    "shoppers.csv.gz": ("VisitorType", [], ","),
    "coupon.csv.gz": ("coupon", [], ";"),
}


def compare_models(path: Path) -> None:
    """Print the test log loss of `fit`, of LightGBM and of the base rates on one table."""
    label, dropped_columns, sep = TABLES[path.name]
    table = pd.read_csv(path, sep=sep, keep_default_na=False, low_memory=False)
    table = table.drop(columns=dropped_columns)
    is_test = np.random.RandomState(0).rand(len(table)) < 0.2
    table[~is_test].to_csv("train.csv", index=False)
    table[is_test].to_csv("test.csv", index=False)
    seconds = run_fmchurn("fit", "train.csv", f"--label={label}").seconds
    run_fmchurn("predict", "test.csv", "--output=scores.csv")

    y = table.pop(label)
    x = table.astype(dict.fromkeys(table.select_dtypes(exclude=["number", "bool"]), "category"))
    lightgbm = LGBMClassifier(verbose=-1).fit(x[~is_test], y[~is_test])
    classes = lightgbm.classes_
    fm_scores = pd.read_csv("scores.csv")[[f"score_{name}" for name in classes]]
    base_rates = np.tile(y[~is_test].value_counts(normalize=True)[classes], (is_test.sum(), 1))
    probabilities = {
        "fit": fm_scores.astype("float32"),
        "LightGBM": lightgbm.predict_proba(x[is_test]),
        "base": base_rates,
    }
    losses = (f"{name} {log_loss(y[is_test], p):.4f}" for name, p in probabilities.items())
    print(f"{path.name}, {len(classes)} classes:", *losses, f"{seconds:.0f} s", flush=True)


directory = Path(sys.argv[1]).resolve()
for name in TABLES:
    with use_temporary_directory():
        compare_models(directory / name)
