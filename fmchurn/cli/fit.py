"""Train an FM on a table (CSV, a workbook, Parquet) or a libsvm file, and export it.

usage: fmchurn fit DATA --label=COLUMN [--flag=value ...]

DATA is a file, a directory or glob of parts, or - for standard input.
It needs no hyperparameters. A penalty, an optimizer or a learning rate selects the SGD solver.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from fmchurn.cli.parser import Command, Flags, format_flags, get_table_options, select_flags
from fmchurn.exceptions import ParameterError, format_count
from fmchurn.io.files import InputFile, exclude_test_files, resolve_input_files
from fmchurn.model.metrics import format_metrics
from fmchurn.model.model import Model
from fmchurn.model.saved_model import export_model
from fmchurn.preprocessing.schema import STATED_ROLES, ColumnOptions
from fmchurn.settings import SOLVER_NAMES, Hyperparameters
from fmchurn.utils.filesystem import find_writable_parent
from fmchurn.utils.tf_runtime import import_in_background

if TYPE_CHECKING:  # the training modules are imported late, so that --help is fast
    from fmchurn.model_selection.plan import SplitPlan
    from fmchurn.model_selection.training_data import DataSummary
    from fmchurn.pipeline import FitResult

NO_VALIDATION = "Too few groups, or rows of a class, for a validation set: nothing was measured."

# One thread trains the final model, and the other the validation model.
command = Command(__doc__, file_counts=(1,), is_training=True, thread_count=2)
flag = command.add_flag
flag("label", None, "the column to predict, unless it is called label")
flag("positive_label", [], "labels that count as 1, unless they are like yes/no or 0/1")
flag("drop", [], "columns to exclude")
flag("categorical", [], "columns whose numbers are category codes")
flag("numeric", [], "columns whose numbers or dates are quantities")
flag("multi_valued", [], "columns of lists such as tv|fibre, or of text to split into words")
flag("id_column", None, "a column to exclude, and to copy beside the scores")
flag("group_column", None, "the customer or group of each row, if it is not detected")
flag("time_column", None, "the time of each row; the latest periods are held out")
flag("test_file", None, "rows to validate on, instead of held-out rows", Path)
flag("weight_column", None, "the sample weight of each row")
flag("export_dir", "FM_churn.pb", "gets a numbered directory for each model", Path)
flag("solver", "auto", "mcmc, sgd, or auto: mcmc where it applies", enum_values=SOLVER_NAMES)
command.add_table_flags()
command.add_hyperparameter_flags(with_defaults=False)


def main(flags: Flags, data: str) -> None:
    """Fit a model to the files that `data` names, print its metrics, and export it."""
    from fmchurn.evaluation.html_report import try_render_pages
    from fmchurn.pipeline import FileInput, FitConfig, fit_model

    hyperparameters = Hyperparameters.from_mapping(flags.flag_values_dict())
    config = FitConfig(hyperparameters, ColumnOptions(**select_flags(ColumnOptions, flags)))
    find_writable_parent(Path(flags.export_dir), "choose another --export_dir")
    import_in_background()
    files, test_files = _resolve_files(data, flags.test_file)
    name = files[0].name if data == "-" else data
    source = FileInput(files, Path(name).name, get_table_options(flags), test_files)

    result = fit_model(source, config, partial(_report_training, name))
    _print_training(result)
    _print_metrics(result.model, is_refitted=not test_files)
    pages = try_render_pages(partial(_render_report, result))
    directory = export_model(result.model, Path(flags.export_dir), pages)
    print(f"exported to {directory}" + "".join(f"; open {directory / page}" for page in pages))


def _resolve_files(data: str, test_data: str | None) -> tuple[list[InputFile], list[InputFile]]:
    all_files = resolve_input_files(data)
    test_files = resolve_input_files(test_data) if test_data else []
    if not (files := exclude_test_files(all_files, test_files)):
        message = f"--test_file={test_data} is the training data; name other rows, or omit it"
        raise ParameterError("test_file", test_data, message)
    for file in all_files:
        if file not in files:
            print(f"{file} is test data, so it is excluded from training")
    return files, test_files


@contextmanager
def _report_training(name: str, plan: SplitPlan) -> Iterator[Callable[[float], object]]:
    """Print the data's warnings, its columns and the split; then show progress in a terminal."""
    from fmchurn.training.callbacks import ProgressBar

    summary, validation_set = plan.summary, plan.validation_set
    _print_warnings(summary.warnings)
    print(f"read {summary.row_count:,} rows of {name}", *summary.notes, sep="\n")
    width = min(max(map(len, summary.roles), default=0), 32)
    for column in summary.roles:
        print(f"  {column:<{width}}  {format_flags(_describe_column(summary, column))}")
    if note := plan.hyperparameters.describe_solver_selection():
        print(format_flags(note))
    print(format_flags(validation_set.description) if validation_set else NO_VALIDATION, flush=True)

    bar_format = "fitting {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    with ProgressBar(total=1, bar_format=bar_format, disable=None, leave=False) as bar:
        yield lambda fraction: bar.update(fraction - bar.n)


def _describe_column(summary: DataSummary, name: str) -> str:
    role, encoder = summary.roles[name], summary.encoder
    assert encoder
    fields = [field for field in encoder.fields if field.name == name]
    texts = [field.describe() for field in fields if not field.cycle]
    texts += filter(None, [summary.exclusions.get(name), STATED_ROLES.get(role)])
    if cycles := [field.cycle for field in fields if field.cycle]:
        texts.append(f"cyclic features: {', '.join(cycles)}")
    texts = texts or ["excluded"]
    if name in encoder.id_columns:
        texts.append("copied beside the scores")
    if role == "label" and summary.labels:
        texts.append(summary.labels.describe())
    return "; ".join(texts)


def _print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"warning: {format_flags(warning)}")


def _print_training(result: FitResult) -> None:
    model, summary, settings = result.model, result.summary, result.model.settings
    if summary.encoder and model.encoder:
        for field, pruned in zip(summary.encoder.fields, model.encoder.fields, strict=True):
            if count := len(field.vocabulary) - len(pruned.vocabulary):
                print(f"{field.name}: pruned {format_count(count, 'rare value')} with no effect")
    _print_warnings(warning for warning in model.warnings if warning not in summary.warnings)
    text = f"sampled the weights and their penalties: fm_v_size {settings.fm_v_size}"
    if model.training.solver == "sgd":
        text = f"trained with {settings.train_optimizer}: fm_v_size {settings.fm_v_size}, "
        text += f"reg_param_w {settings.reg_param_w:.3g}, reg_param_v {settings.reg_param_v:.3g}"
    print(f"{text}, {model.training.step_count:,} steps of {model.training.batch_size:,} rows")


def _print_metrics(model: Model, is_refitted: bool) -> None:
    if not (split := model.validation and model.validation.split):
        return
    print(f"on {split.row_count:,} held-out rows{', before refitting on all' * is_refitted}:")
    for name, metrics in model.metrics.items():
        print(f"[{name}] {format_metrics(model.task.select_summary_metrics(metrics))}")
    if model.task.primary_metric == "auc" and (half_width := split.ci_half_width) is not None:
        auc, scope = model.metrics["FM"]["auc"] or 0, " for as many later rows" * split.is_by_time
        unit = "rows" if split.group_count == split.row_count else "distinct customers"
        print(
            f"With {split.group_count:,} {unit}, the AUC is good to about ±{half_width:.3f}: its "
            f"95% interval{scope} is {max(auc - half_width, 0):.3f} to "
            f"{min(auc + half_width, 1):.3f}."
        )


def _render_report(result: FitResult) -> str:
    from fmchurn.evaluation.evaluate import EvaluationResult
    from fmchurn.evaluation.html_report import render_html_report

    evaluation = None
    if result.validation and (split := result.validation.info.split):
        arrays, times = result.validation.arrays, result.validation.times
        evaluation = EvaluationResult(result.model, *arrays, split.ci_half_width, times=times)
    return render_html_report(result.model, result.sample, evaluation)


if __name__ == "__main__":
    command.run_and_exit(main)
