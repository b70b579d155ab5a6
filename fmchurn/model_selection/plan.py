"""The train/validation split. Validation rows must be as new to a model as future rows are."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fmchurn.data.dataset import SparseBatch
from fmchurn.exceptions import format_count
from fmchurn.model.tasks import Task
from fmchurn.model_selection import weights
from fmchurn.model_selection.inputs import TrainingData
from fmchurn.model_selection.keys import factorize_values
from fmchurn.model_selection.leakage import detect_leaks
from fmchurn.model_selection.training_data import (
    DataSummary,
    EncodedSplit,
    ValidationSet,
    select_group_ids,
)
from fmchurn.settings import Hyperparameters, require_model_memory

FOLD_COUNT = 5  # a random split holds out one fold
TIME_TEST_FRACTION = 0.3  # of the rows. It exceeds a fold because groups repeat across periods
LATEST_FRACTION, MIN_LATEST_ROWS = 0.05, 1000  # the least that the latest periods hold
MIN_ROWS = 50  # with fewer, the model is not validated
MIN_CLASS_ROWS = 10  # for validation, and on each side of a split by time


class RowSplit(NamedTuple):
    """Indices into the input's rows."""

    train: np.ndarray
    test: np.ndarray


@dataclass(frozen=True)
class SplitPlan:
    """A solver's input.

    The final model is trained on `full_set`. A validation model is trained on
    `inner_split.train`, and is calibrated and evaluated on `inner_split.test`.
    """

    source: str
    summary: DataSummary
    task: Task
    hyperparameters: Hyperparameters
    full_set: EncodedSplit
    inner_split: EncodedSplit | None  # None if there are too few rows
    validation_set: ValidationSet | None  # from `inner_split` or from a test file
    has_count_weights: bool
    inverse_design_effect: float
    is_latest: np.ndarray | None  # marks the rows of `full_set` that drift is measured against

    @property
    def validates_inner_split(self) -> bool:
        """Whether the metrics are the validation model's, as opposed to the final model's."""
        return self.validation_set is not None and self.validation_set.split is self.inner_split

    @property
    def has_time_feature(self) -> bool:
        """Whether the validation model must extrapolate a feature, unlike the final model."""
        if not (encoder := self.full_set.encoder):
            return False
        return any(f.name == encoder.time_column and not f.cycle for f in encoder.fields)

    @property
    def training_sets(self) -> list[SparseBatch]:
        """The training rows of the final model, and then those of any validation model."""
        is_used = self.validates_inner_split or not self.hyperparameters.uses_sgd
        return [split.train for split in (self.full_set, is_used and self.inner_split) if split]

    def get_effective_sample_size(self, batch: SparseBatch) -> float:
        """Return the number of independent rows that a subset of the rows is equivalent to."""
        return self.inverse_design_effect * batch.total_weight


def build_split_plan(data: TrainingData, validates: bool = True) -> SplitPlan:
    """Return the plan. Unless it `validates`, only a test file gives it a validation set."""
    targets, feature_count = data.targets, data.full_set.train.feature_count
    task, hyperparameters, rows = targets.task, targets.hyperparameters, targets.rows
    require_model_memory(hyperparameters.to_settings(feature_size=feature_count), data.source)
    data, has_counts = _prepare_weights(data)
    inverse_design_effect = 1.0
    if not has_counts:
        groups = data.groups if data.groups and data.groups.is_certain else None
        train, group_ids = data.full_set.train, select_group_ids(groups, rows)
        inverse_design_effect = weights.estimate_inverse_design_effect(train, group_ids, task)

    splits_counts = has_counts and not (data.groups or data.time)
    inner_set = _split_count_weights(data) if splits_counts else _build_validation_set(data)
    class_rows = task.get_strata(targets.values[rows]).sum(axis=0).min()
    validates = validates and len(rows) >= MIN_ROWS and class_rows >= MIN_CLASS_ROWS
    validation_set, leaks, warnings = data.test_set or (inner_set if validates else None), {}, []
    if validation_set:
        leaks = detect_leaks(validation_set.split, task, inverse_design_effect)
        warnings = [*leaks.values(), *validation_set.warnings]
    warnings = [*warnings, *data.summary.warnings]
    notes = [*data.summary.notes, *data.targets.notes]
    return SplitPlan(
        source=data.source,
        summary=replace(data.summary, warnings=warnings, notes=notes, leak_columns=[*leaks]),
        task=task,
        hyperparameters=hyperparameters,
        full_set=data.full_set,
        inner_split=inner_set.split if inner_set else None,
        validation_set=validation_set,
        has_count_weights=has_counts,
        inverse_design_effect=inverse_design_effect,
        is_latest=_find_latest_rows(data.time.times[rows]) if data.time else None,
    )


def _prepare_weights(data: TrainingData) -> tuple[TrainingData, bool]:
    """Return `data` with counts or with capped weights, and whether they are counts."""
    targets, train = data.targets, data.full_set.train
    adjusted = counts = weights.find_counts(train)
    if counts is None and not targets.hyperparameters.uses_sgd:
        adjusted = weights.limit_weights(train, targets.task)
        if row_count := int(np.count_nonzero(adjusted != train.weights)):
            note = f"limited the extreme weight of {format_count(row_count, 'row')}"
            targets = replace(targets, notes=[*targets.notes, note])
    train = train if adjusted is None else replace(train, weights=adjusted)
    data = replace(data, targets=targets, full_set=replace(data.full_set, train=train))
    if test_set := data.test_set:
        data = replace(data, test_set=replace(test_set, split=replace(test_set.split, train=train)))
    return data, counts is not None


def _find_latest_rows(times: np.ndarray) -> np.ndarray:
    count = min(max(int(LATEST_FRACTION * len(times)), MIN_LATEST_ROWS), len(times))
    return times >= np.partition(times, -count)[-count]


def split_rows(data: TrainingData) -> RowSplit | None:
    """Return a split by time if possible, or else by group; None if a side would lack a class."""
    strata = data.targets.task.get_strata(data.targets.values)

    def count_rarest_class(split: RowSplit) -> int:
        return min(strata[rows].sum(axis=0).min() for rows in split)

    by_group = _split_by_group(data)
    by_time = _split_by_time(data.targets.rows, data.time.times, strata) if data.time else None
    if by_time and data.groups and data.groups.is_always_disjoint:
        by_time = RowSplit(*map(np.intersect1d, by_time, by_group, strict=True))
    if by_time and count_rarest_class(by_time) >= MIN_CLASS_ROWS:
        return by_time
    return by_group if count_rarest_class(by_group) else None


def _split_by_group(data: TrainingData) -> RowSplit:
    """Stratify by assigning the groups to the folds in turn, in order of their mean label."""
    targets, rows = data.targets, data.targets.rows
    group_ids = select_group_ids(data.groups, rows)
    means = np.bincount(group_ids, targets.values[rows]) / np.bincount(group_ids)
    shuffled = np.random.default_rng(targets.hyperparameters.seed).permutation(len(means))
    folds = np.empty(len(means), int)
    folds[shuffled[np.argsort(means[shuffled], kind="stable")]] = np.arange(len(means)) % FOLD_COUNT
    return RowSplit(rows[folds[group_ids] > 0], rows[folds[group_ids] == 0])


def _split_by_time(rows: np.ndarray, times: np.ndarray, strata: np.ndarray) -> RowSplit | None:
    """Hold out the latest periods, at the best boundary that leaves enough rows of each class."""
    periods = factorize_values(times[rows])
    counts = np.column_stack([np.bincount(periods, stratum) for stratum in strata[rows].T])
    cumulative = counts.cumsum(axis=0)  # [period_count, stratum_count]
    is_valid = np.minimum(cumulative, cumulative[-1] - cumulative).min(axis=1) >= MIN_CLASS_ROWS
    if not is_valid.any():
        return None
    distances = np.abs(cumulative.sum(axis=1) / len(rows) - (1 - TIME_TEST_FRACTION))
    is_train = periods <= np.where(is_valid, distances, np.inf).argmin()
    return RowSplit(rows[is_train], rows[~is_train])


def _split_count_weights(data: TrainingData) -> ValidationSet | None:
    seed = data.targets.hyperparameters.seed
    train, test = weights.split_counts(data.full_set.train, 1 / FOLD_COUNT, seed)
    if not (train and test):
        return None
    split = replace(data.full_set, train=train, test=test)
    description = f"Held out {test.total_weight:,.0f} of the counted customers at random."
    return ValidationSet(split, description, np.arange(len(test)))


def _build_validation_set(data: TrainingData) -> ValidationSet | None:
    if not (indices := split_rows(data)):
        return None
    groups, time, full_set = data.groups, data.time, data.full_set
    is_by_time = bool(time and time.times[indices.train].max() < time.times[indices.test].min())
    grouping = groups and f"with {groups.description} on one side only, as {groups.reason}"
    if time and is_by_time:
        start = time.format_time(time.times[indices.test].min())
        method = f"of the latest periods, from {time.name} {start} on"
        reason = grouping if groups and groups.is_always_disjoint else f"as {time.reason}"
    else:
        method, reason = "at random", grouping or "as nothing ties one row's label to another's"
        reason += "; the latest periods have too few rows of a class" if time else ""
    train, test = (full_set.train.filter_rows(np.isin(data.targets.rows, rows)) for rows in indices)
    split = replace(full_set, train=train, test=test)
    description = f"Held out {len(test):,} rows {method}, {reason}."
    group_ids = select_group_ids(groups, indices.test)
    times = time.times[indices.test] if time else None
    return ValidationSet(split, description, group_ids, is_by_time, times=times)
