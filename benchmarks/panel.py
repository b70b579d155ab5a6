"""The AUC that `fit` prints for ten months of a synthetic panel, against the next four months'.

usage: python benchmarks/panel.py [FIRST_SEED]
"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from common import ROOT, run_fmchurn, use_temporary_directory
from sklearn.metrics import roc_auc_score

sys.path[:0] = [str(ROOT), str(ROOT / "tests")]

SEED_COUNT = 10


def main(first_seed: int) -> None:
    from support import cases

    results = []
    for seed in range(first_seed, first_seed + SEED_COUNT):
        with use_temporary_directory():
            cases.write_panel_cases(np.random.default_rng(seed))
            run_fmchurn("fit", "panel.csv", "--label=churn")
            run_fmchurn("predict", "panel_next.csv", "--output=scores.csv")
            model = json.loads(Path("FM_churn.pb/1/model.json").read_text())
            labels, scores = pd.read_csv("panel_next.csv").churn, pd.read_csv("scores.csv").score
        auc, ci_half_width = model["metrics"]["FM"]["auc"], model["held_out"]["auc_margin"]
        results.append((seed, auc, ci_half_width, roc_auc_score(labels, scores)))
    columns = ["seed", "validation_auc", "ci_half_width", "future_auc"]
    table = pd.DataFrame(results, columns=columns).set_index("seed")
    table["error"] = (table.validation_auc - table.future_auc).abs()
    covered_count = (table.error <= table.ci_half_width).sum()
    table.loc["mean"] = table.mean()
    print(table.round(4).to_string())
    print(f"the interval covered the future AUC for {covered_count} of {SEED_COUNT} seeds")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 0)
