"""Turn a table of categories into libsvm rows, by a feature index.

usage: python libsvm_transform.py [IN.csv OUT.svm] [--flag=value ...]

With no file names, churn_train.csv and churn_test.csv become churn_train.svm and churn_test.svm.
"""

import sys
from pathlib import Path

from fmchurn.cli.parser import Command, Flags, format_flags, get_table_options
from fmchurn.preprocessing.feature_index import TransformConfig, transform_tables
from fmchurn.utils.filesystem import get_file_descriptor

command = Command(__doc__, file_counts=(0, 2))
command.add_flag("featindex", "churn_featindex.txt", "the feature index", Path)
command.add_flag("build_featindex", False, "first write the index, from the (first) table")
command.add_flag("label", None, "for --build_featindex: the label column, if not the last")
command.add_flag("positive_label", [], "labels to write as 1; the others become 0")
command.add_table_flags()


def main(flags: Flags, *files: str) -> None:
    """Convert the tables, and print the notes to a stream that does not carry the rows."""
    stems = ["churn_train", "churn_test"] if Path("churn_test.csv").exists() else ["churn_train"]
    jobs = [files] if files else [(f"{stem}.csv", f"{stem}.svm") for stem in stems]
    log = sys.stderr if files and get_file_descriptor(Path(files[1])) == 1 else sys.stdout
    config = TransformConfig(
        flags.featindex, flags.build_featindex, flags.label, flags.positive_label
    )
    for output, feature_count, notes in transform_tables(jobs, config, get_table_options(flags)):
        summary = f"wrote {output}; train on it with --feature_size={feature_count}"
        print(*map(format_flags, notes), summary, sep="\n", file=log)


if __name__ == "__main__":
    command.run_and_exit(main)
