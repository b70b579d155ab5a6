"""Evaluate a model on new data: its metrics, its gains by decile, and each column's drift.

usage: fmchurn evaluate DATA [--flag=value ...]

DATA is a file, a directory or glob of parts, or - for standard input.
Without labels, only drift is measured.
"""

import math
import sys
from pathlib import Path

from fmchurn.cli.parser import (
    Command,
    Flags,
    format_flags,
    get_table_options,
    load_and_describe_model,
)
from fmchurn.evaluation import text_report
from fmchurn.evaluation.evaluate import Costs, evaluate_model
from fmchurn.exceptions import ParameterError
from fmchurn.io.files import resolve_input_files
from fmchurn.model.metrics import format_metrics
from fmchurn.model.model import Model
from fmchurn.preprocessing.batches import FileSource
from fmchurn.utils.filesystem import open_atomic

command = Command(__doc__, file_counts=(1,))
command.add_model_flags()
command.add_flag("label", None, "the label column, if its name differs from training")
command.add_flag("contact_cost", None, "the cost of contacting one row", float, lower_bound=0)
command.add_flag("save_value", None, "the gain per contacted positive row", float, lower_bound=0)
command.add_flag("report", None, "an HTML file to write", Path)
command.add_table_flags()


def main(flags: Flags, data: str) -> None:
    model, files = load_and_describe_model(flags.model), resolve_input_files(data)
    costs = parse_costs(flags, model)
    output_index = model.get_output_index(flags.rank_by) if costs or flags.rank_by else None
    source = FileSource(files, get_table_options(flags))
    name = files[0].name if data == "-" else data
    report = evaluate_model(model, source, name, flags.label, output_index, costs)
    if flags.report:
        from fmchurn.evaluation.html_report import render_html_report  # Jinja2 is slow to import

        with open_atomic(Path(flags.report), sources=[file.path for file in files]) as page:
            page.write(render_html_report(model, report.sample, report.result, report).encode())

    for note in report.notes:
        print(format_flags(note), file=sys.stderr)
    print(*text_report.summarize_evaluation(model, report), sep="\n")
    if report.result:
        print()
        for period, metrics in text_report.compare_metrics(report.result).items():
            print(f"[{period}] {format_metrics(metrics)}")
        for class_name, gains in report.result.gains.items():
            print("\ngains by decile" + (f", for {class_name}" if class_name else ""))
            print(text_report.format_table(text_report.build_gains_table(gains, model)))
        if periods := text_report.build_period_table(report.result):
            print("\nby period", text_report.format_table(periods), sep="\n")
    if report.drifts:
        print("\ndrift from training")
        print(text_report.format_table(text_report.build_drift_table(report.drifts)))
    if flags.report:
        print(f"\nwrote {flags.report}")


def parse_costs(flags: Flags, model: Model) -> Costs | None:
    """Return --contact_cost and --save_value, or None if neither is set."""
    costs = Costs(flags.contact_cost, flags.save_value)
    if costs == (None, None):
        return None
    for name, value in costs._asdict().items():
        if value is None or not math.isfinite(value):
            message = "--contact_cost and --save_value must both be set, to finite numbers"
            raise ParameterError(name, value, message)
    if not model.labels:
        message = "--contact_cost needs a classifier, but this is a regression model"
        raise ParameterError("contact_cost", costs.contact_cost, message)
    return costs


if __name__ == "__main__":
    command.run_and_exit(main)
