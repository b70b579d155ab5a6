"""Default fits of synthetic tables whose columns are easy to misjudge, and of generated ones.

usage: python benchmarks/roles.py [GENERATED_TABLE_COUNT]
"""

import sys

import pandas as pd
from common import ROOT, use_temporary_directory

sys.path[:0] = [str(ROOT), str(ROOT / "tests")]


def main(table_count: int) -> None:
    from support.generated_tables import generate_table
    from support.role_cases import VARIANTS
    from support.role_checks import CHECKS, check_generated_table, run_check

    for check in CHECKS:
        values = [run_check(check, variant) for variant in VARIANTS]
        texts = (f"{v} {x:.4g}" for v, x in zip(VARIANTS, values, strict=True))
        verdict = "ok" if check.low <= min(values) <= max(values) <= check.high else "MISSED"
        print(
            check.generator.__name__, check.measure.__name__, *texts, verdict, sep=", ", flush=True
        )
    results = []
    for table in map(generate_table, range(table_count)):
        excluded, is_covered = check_generated_table(table)
        results.append((table.structure, len(excluded), is_covered))
    runs = pd.DataFrame(
        results, columns=["structure", "excluded columns", "interval has fresh AUC"]
    )
    print(runs.groupby("structure").sum().to_string(), f"of {table_count} tables", sep="\n")


if __name__ == "__main__":
    with use_temporary_directory():
        main(int(sys.argv[1]) if sys.argv[1:] else 60)
