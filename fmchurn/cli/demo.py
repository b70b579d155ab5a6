"""Write synthetic demo data: churn_train.csv, churn_test.csv and churn_featindex.txt.

usage: fmchurn demo [--rows=N] [--monthly]

With --monthly it writes monthly subscriber tables instead: ten months in history/, the next in
november.csv, and the same rows with their labels in november_outcomes.csv.
"""

from fmchurn.cli.parser import Command, Flags
from fmchurn.datasets import DEMO_ROW_COUNT, write_demo_split, write_monthly_tables

command = Command(__doc__)
command.add_flag("rows", DEMO_ROW_COUNT, "the total row count of all tables", lower_bound=5)
command.add_flag("monthly", False, "a row for each customer and month, for the tutorial")


def main(flags: Flags) -> None:
    print(write_monthly_tables(flags.rows) if flags.monthly else write_demo_split(flags.rows))


if __name__ == "__main__":
    command.run_and_exit(main)
