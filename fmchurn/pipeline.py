"""`fit_model`: the training pipeline behind `fmchurn fit` and the estimators.

Each stage is a function that returns a frozen result, and none modifies an earlier stage's.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from fmchurn.data.dataset import SparseBatch
from fmchurn.exceptions import ParameterError
from fmchurn.io.libsvm import is_libsvm_file
from fmchurn.io.readers import InMemoryTable
from fmchurn.model.metadata import FeatureMeans, TrainingInfo
from fmchurn.model.model import Model, build_model
from fmchurn.model.scoring import Scorer
from fmchurn.model_selection import diagnostics, inputs, row_weights
from fmchurn.model_selection.inputs import FileInput, MatrixInput, TableInput, TrainingData
from fmchurn.model_selection.plan import SplitPlan, build_split_plan
from fmchurn.model_selection.roles import infer_final_roles
from fmchurn.model_selection.structure import infer_structure
from fmchurn.model_selection.training_data import DataSummary, encode_table, needs_float64
from fmchurn.preprocessing.schema import ColumnOptions, infer_schema, require_features
from fmchurn.settings import Hyperparameters
from fmchurn.solvers.base import MIN_VALIDATION_ROWS, SolverResult, build_quality_check
from fmchurn.solvers.mcmc import fit_mcmc, supports_mcmc
from fmchurn.solvers.pruning import find_prunable_features, prune_vocabulary
from fmchurn.solvers.sgd import fit_sgd

type FitInput = FileInput | TableInput | MatrixInput
# A context around the solver. It yields a callback that receives the completed fraction.
type Monitor = Callable[[SplitPlan], AbstractContextManager[Callable[[float], object]]]

# Each returns the final model, and then any validation model.
SOLVERS: dict[str, Callable[..., list[SolverResult]]] = {
    "mcmc": fit_mcmc,
    "sgd": lambda plan, report_progress, _: fit_sgd(plan, report_progress),
}


@dataclass(frozen=True)
class FitConfig:
    """The user's choices. Without `validates`, no rows are held out for metrics."""

    hyperparameters: Hyperparameters = Hyperparameters()
    columns: ColumnOptions = ColumnOptions()
    validates: bool = True


@dataclass(frozen=True)
class FitResult:
    """The model, and what a report on it needs."""

    model: Model
    summary: DataSummary
    sample: SparseBatch  # of the training rows, minus `model.offset`
    validation: diagnostics.ValidationResult | None


def fit_model(data: FitInput, config: FitConfig, monitor: Monitor | None = None) -> FitResult:
    """Train a model on all the rows of `data`, and validate it on rows that training excluded."""
    plan = build_split_plan(load_training_data(data, config), config.validates)
    solver = select_solver(plan)

    with monitor(plan) if monitor else nullcontext(lambda _: None) as report_progress:
        inner_baseline, validation_baseline = _start_linear_baselines(plan)
        get_check = cache(partial(build_quality_check, plan, inner_baseline))
        results = SOLVERS[solver](plan, report_progress, get_check)
    warnings = get_check().get_warnings(results)
    prunable = find_prunable_features(plan, results[0])

    validation = None
    if plan.validation_set and validation_baseline:
        result = results[-1 if plan.validates_inner_split else 0]
        split, result = prune_vocabulary(plan.validation_set.split, result, prunable)
        validation = diagnostics.validate_model(
            Scorer(result.weights, result.settings.formulas),
            replace(plan.validation_set, split=split),
            validation_baseline.result(),
            plan.task,
        )
        warnings = [*warnings, *validation.warnings]

    full_set, result = prune_vocabulary(plan.full_set, results[0], prunable)
    weights, settings, step_count, batch_size = result
    targets, latest_means = np.asarray(full_set.train.labels), None
    if plan.is_latest is not None:
        latest = full_set.train.filter_rows(plan.is_latest)
        latest_means = FeatureMeans(latest.compute_feature_means(), len(latest))
    model = build_model(
        full_set.restore_weights(weights, settings.formulas),
        settings,
        TrainingInfo(plan.source, len(targets), step_count, batch_size, solver=solver),
        map(full_set.restore_rows, full_set.train.iter_blocks()),
        labels=plan.summary.labels,
        encoder=full_set.encoder,
        validation=validation.info if validation else None,
        offset=full_set.offset,
        has_float64_output=bool(needs_float64(targets.mean(), targets.std())),
        libffm_fields=plan.summary.libffm_fields,
        warnings=(*warnings, *plan.summary.warnings),
        leak_columns=tuple(plan.summary.leak_columns),
        latest_means=latest_means,
    )
    sample = full_set.restore_rows(full_set.train.sample())
    return FitResult(model, plan.summary, sample, validation)


def load_training_data(data: FitInput, config: FitConfig) -> TrainingData:
    """Read and encode `data`. A table that is read here is freed on return, before training."""
    if isinstance(data, MatrixInput):
        return inputs.load_matrix(data, config.hyperparameters)
    if isinstance(data, FileInput):
        if is_libsvm_file(data.files[0]):
            return inputs.load_libsvm(data, config.columns, config.hyperparameters)
        table = InMemoryTable.read(data.files, data.options, [config.columns.label or "label"])
        data = TableInput(table, data.name, test_files=data.test_files)

    label_config = inputs.get_label_config(config.columns, config.hyperparameters)
    schema = infer_schema(data.table, config.columns, is_regression=label_config is None)
    targets = inputs.read_table_targets(data, schema, label_config, config.hyperparameters)
    schema = infer_structure(schema, targets)
    targets = row_weights.exclude_unrecorded_periods(targets, schema.time)
    targets = row_weights.undo_oversampling(targets, schema.copies)
    schema = infer_final_roles(schema, targets)
    require_features(data.table, schema)
    full_set = encode_table(schema, targets)
    test_set = inputs.read_test_table(data, schema, targets.labels, full_set)
    summary = inputs.summarize_table(data.table, schema, targets, full_set)
    return TrainingData(data.name, summary, targets, full_set, schema.groups, schema.time, test_set)


def select_solver(plan: SplitPlan) -> str:
    """Return a key of `SOLVERS`: MCMC, unless the user selected SGD or the data is too wide."""
    if not plan.hyperparameters.uses_sgd and supports_mcmc(plan.full_set):
        return "mcmc"
    if plan.hyperparameters.solver == "mcmc":
        message = f"{plan.source} has too many features for `solver=mcmc`; use `solver=auto`"
        raise ParameterError("solver", "mcmc", message)
    return "sgd"


def _start_linear_baselines(plan: SplitPlan) -> tuple[Future | None, Future | None]:
    """Return the baseline's future predictions for the quality check and for validation.

    They are fitted in a thread, on the core that is idle while TensorFlow loads and compiles.
    """
    pool, predict = ThreadPoolExecutor(1), diagnostics.predict_linear_baseline
    split, inner_baseline = plan.inner_split, None
    if split and (plan.validates_inner_split or len(split.test) >= MIN_VALIDATION_ROWS):
        inner_baseline = pool.submit(predict, split, plan.task)
    if plan.validation_set and not plan.validates_inner_split:
        return inner_baseline, pool.submit(predict, plan.validation_set.split, plan.task)
    return inner_baseline, inner_baseline
