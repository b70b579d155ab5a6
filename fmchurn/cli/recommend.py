"""For each row of a table, find the values of one field that would score highest. Writes CSV.

usage: fmchurn recommend DATA --field=COLUMN [--flag=value ...]

The scores are predictions from similar training rows with each value, not causal effects.
"""

import sys
from pathlib import Path

from fmchurn.cli.parser import (
    Command,
    Flags,
    format_flags,
    get_table_options,
    load_and_describe_model,
)
from fmchurn.exceptions import ParameterError
from fmchurn.inference.output import ScoringJob
from fmchurn.inference.recommend import recommend_files
from fmchurn.io.files import resolve_input_files

command = Command(__doc__, file_counts=(1,))
command.add_model_flags()
command.add_flag("field", None, "the categorical or multi-valued column whose values to rank")
command.add_flag("top", 3, "the number of values for each row", lower_bound=1)
command.add_flag("lowest", False, "select the lowest scores, as for churn")
command.add_flag("exclude", None, "a table of the (ID, value) pairs not to recommend", Path)
command.add_output_flags()
command.add_table_flags()


def main(flags: Flags, data: str) -> None:
    if not flags.field:
        raise ParameterError("field", flags.field, "--field is required: the column to recommend")
    model, files = load_and_describe_model(flags.model), resolve_input_files(data)
    exclude = resolve_input_files(flags.exclude) if flags.exclude else []
    recommender = model.build_recommender(flags.field, flags.lowest, flags.rank_by)
    job = ScoringJob(files, get_table_options(flags), flags.output, flags.keep, flags.allow_unknown)
    notes = recommend_files(recommender, job, flags.top, exclude, model.output_dtype)
    print(*map(format_flags, notes), sep="\n", file=sys.stderr)


if __name__ == "__main__":
    command.run_and_exit(main)
