"""Score a table or a libsvm file. Writes CSV with a `score` column, in input order or ranked.

usage: fmchurn predict DATA [--top=5%] [--flag=value ...]

DATA is a file, a directory or glob of parts, or - for standard input.
"""

import sys

from fmchurn.cli.parser import (
    Command,
    Flags,
    format_flags,
    get_table_options,
    load_and_describe_model,
)
from fmchurn.inference.output import ScoringJob
from fmchurn.inference.predict import predict_files
from fmchurn.io.files import resolve_input_files

command = Command(__doc__, file_counts=(1,))
command.add_model_flags()
command.add_flag("top", None, "list only the highest scores: a count, or a percentage such as 5%")
command.add_flag("reasons", 0, "fields to list for each score, largest effect first", lower_bound=0)
command.add_output_flags()
command.add_table_flags()


def main(flags: Flags, data: str) -> None:
    model, files = load_and_describe_model(flags.model), resolve_input_files(data)
    job = ScoringJob(files, get_table_options(flags), flags.output, flags.keep, flags.allow_unknown)
    notes = predict_files(model, job, flags.reasons, flags.top, flags.rank_by)
    print(*map(format_flags, notes), sep="\n", file=sys.stderr)


if __name__ == "__main__":
    command.run_and_exit(main)
