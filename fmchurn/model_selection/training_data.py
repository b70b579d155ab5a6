"""Encoding a table or a matrix as training rows. The encoding does not depend on the labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from fm_graph import FM, Weights
from fmchurn.data.column import CONTINUOUS_TYPES
from fmchurn.data.dataset import SparseBatch, subtract_offset
from fmchurn.data.labels import LabelMapping
from fmchurn.exceptions import DataError
from fmchurn.model.scoring import uncenter_weights
from fmchurn.model.tasks import Task, get_task
from fmchurn.model_selection.keys import factorize_values
from fmchurn.model_selection.time_features import select_time_features
from fmchurn.preprocessing.column_types import FEATURE_TYPES
from fmchurn.preprocessing.encoder import Encoder
from fmchurn.preprocessing.schema import Groups, Schema
from fmchurn.preprocessing.vocabulary import EncoderConfig, append_cycle_field, fit_fields
from fmchurn.settings import Hyperparameters

# In standard deviations. A larger mean loses the variation in float32, mainly in the pair term.
MAX_FLOAT32_MEAN = 1e4
MIN_FLOAT32_SCALE, MAX_FLOAT32_SCALE = 1e-30, 1e30  # of a standard deviation
SGD_ENCODER_CONFIG = EncoderConfig(bin_count=10, is_binned=False, pools_rare=True)
# For MCMC: the bins of one column, and of all the columns unless that leaves one too few.
MIN_BINS, MAX_BINS, MAX_TOTAL_BINS = 16, 256, 3000


@dataclass(frozen=True)
class Targets:
    """The label and the sample weight of every input row, and the task that they define."""

    values: np.ndarray  # [row_count]: the class index, or the number
    weights: np.ndarray  # [row_count]
    labels: LabelMapping | None  # None for regression
    task: Task
    hyperparameters: Hyperparameters  # the user's, with `num_classes`
    notes: Sequence[str] = ()  # on changes to the weights

    @cached_property
    def rows(self) -> np.ndarray:
        """The indices of the rows that are used: those whose weight is above 0."""
        return np.flatnonzero(self.weights > 0)


@dataclass(frozen=True)
class EncodedSplit:
    """Training rows, and test rows (possibly none) that are encoded in the same way."""

    train: SparseBatch
    test: SparseBatch
    encoder: Encoder | None = None  # None for a matrix
    # A matrix is standardized as (x - offset - shift) / scale, each of shape [feature_count].
    # The model stores the offset, and its weights absorb the other two.
    offset: np.ndarray | None = None
    shift: np.ndarray | None = None
    scale: np.ndarray | None = None
    rare_features: np.ndarray = field(default_factory=lambda: np.zeros(0, int))

    def standardize_rows(self, x: Any) -> SparseBatch:
        """Return the rows of a raw matrix, standardized as the training rows are."""
        if self.shift is None or self.scale is None:
            return SparseBatch.from_matrix(x)
        mean = self.shift if self.offset is None else self.shift + self.offset
        return SparseBatch.from_matrix(subtract_offset(x, mean).multiply(1 / self.scale))

    def restore_rows(self, batch: SparseBatch) -> SparseBatch:
        """Return standardized rows with the shift and the scale undone."""
        if self.shift is None:
            return batch
        x = subtract_offset(batch.to_matrix().multiply(self.scale), -self.shift)
        return SparseBatch.from_matrix(x, weights=batch.weights, dtype=np.float64)

    def restore_weights(self, weights: Weights, fm: FM) -> Weights:
        """Return the weights that give the same scores on the rows of `restore_rows`."""
        if self.shift is None or self.scale is None:
            return weights
        w, v = (weights.w.T / self.scale).T, (weights.v.T / self.scale).T  # axis 0 is the feature
        return uncenter_weights(fm, Weights(np.asarray(weights.b, np.float64), w, v), self.shift)


@dataclass(frozen=True)
class ValidationSet:
    """The rows that a model is evaluated on: `split.test`."""

    split: EncodedSplit
    description: str  # one sentence on how the rows were selected
    group_ids: np.ndarray  # [test_row_count], from 0
    is_by_time: bool = False
    warnings: Sequence[str] = ()
    times: np.ndarray | None = None  # [test_row_count], if the table has a time column


@dataclass(frozen=True)
class DataSummary:
    """What the input held. Unlike the input, it is small enough to keep during training."""

    row_count: int
    labels: LabelMapping | None
    warnings: Sequence[str] = ()
    notes: Sequence[str] = ()
    roles: Mapping[str, str] = field(default_factory=dict)  # by column name, as in `Schema`
    encoder: Encoder | None = None  # before vocabulary pruning
    libffm_fields: np.ndarray | None = None  # as in `Model`
    exclusions: Mapping[str, str] = field(default_factory=dict)  # `Schema.describe_exclusions`
    leak_columns: Sequence[str] = ()


def build_targets(
    values: np.ndarray,
    weights: np.ndarray | None,
    labels: LabelMapping | None,
    hyperparameters: Hyperparameters,
    source: str,
) -> Targets:
    """Return the targets, or raise `DataError` if the weights leave nothing to learn from."""
    hyperparameters, values = hyperparameters.add_class_count(labels), values.astype(np.float64)
    task = get_task(hyperparameters.to_settings(feature_size=1))
    weights = np.ones(len(values)) if weights is None else weights.astype(np.float64)
    if not task.get_strata(values[weights > 0]).sum(axis=0).min():
        raise DataError(f"{source}: the rows with a weight above zero must hold two classes")
    return Targets(values, weights, labels, task, hyperparameters)


def select_group_ids(groups: Groups | None, rows: np.ndarray) -> np.ndarray:
    """Return the group of each of `rows`, from 0. Without `groups`, each row is its own group."""
    return factorize_values(groups.ids[rows]) if groups else np.arange(len(rows))


def encode_table(schema: Schema, targets: Targets) -> EncodedSplit:
    """Fit an encoder, and return it with all the used rows as training rows."""
    indices, rows, time = schema.find_columns(*FEATURE_TYPES), targets.rows, schema.time
    if time and schema.roles[time.index] in ("time", time.column_type):  # use its date format
        all_columns = [time.column if i == time.index else c for i, c in enumerate(schema.columns)]
        schema = replace(schema, columns=all_columns)
    columns, types = [schema.columns[i] for i in indices], [schema.roles[i] for i in indices]
    for i, column in enumerate(columns):
        if types[i] == "category" and column.locale_format != schema.decimal:  # integer codes
            columns[i] = replace(column, locale_format=schema.decimal)
    features = select_time_features(schema, rows)

    config, weights = _choose_encoder_config(types, targets), targets.weights[rows]
    group_ids = select_group_ids(schema.groups, rows) if schema.groups else None
    ages = features.reference_times
    fields, rare = fit_fields(columns, types, rows, weights, config, group_ids, ages)
    for name, cycle in features.cycles:
        fields = append_cycle_field(fields, name, cycle)
    label, weight = schema.get_column("label"), schema.get_column("weight")
    encoder = Encoder(
        fields,
        schema.get_id_names(),
        label.name if label else None,
        is_fitted=True,
        reference_time=features.reference_time,
        reference_month=features.reference_month,
        is_time_shared=features.is_shared,
        group_column=schema.groups.column_name if schema.groups else None,
        time_column=time.column.name if time else None,
        weight_column=weight.name if weight else None,
    )
    by_name = {column.name: column for column in [*schema.columns[::-1], *columns]}
    inputs = [by_name[name] for name in encoder.input_names]
    train = _attach_targets(encoder.transform(inputs, rows).rows, targets)
    return EncodedSplit(train, train.take(rows[:0]), encoder, rare_features=rare)


def _choose_encoder_config(types: Sequence[str], targets: Targets) -> EncoderConfig:
    if targets.hyperparameters.uses_sgd:
        return SGD_ENCODER_CONFIG
    # More rows support finer bins, and every bin costs training time.
    continuous_count = max(sum(column_type in CONTINUOUS_TYPES for column_type in types), 1)
    bin_count = 4 * targets.task.bin_count_factor * len(targets.rows) ** (1 / 3)
    bin_count = np.clip(min(bin_count, MAX_TOTAL_BINS / continuous_count), MIN_BINS, MAX_BINS)
    return EncoderConfig(int(bin_count), is_binned=True, pools_rare=False)


def encode_matrix(x: sparse.csr_array, targets: Targets) -> EncodedSplit:
    """Return the used rows, standardized so that one step size and one penalty suit all columns."""
    empty, rows = SparseBatch.from_matrix(x[:0]), targets.rows
    split = EncodedSplit(empty, empty)
    if not (x.data == 1).all():
        split = EncodedSplit(empty, empty, None, *_fit_standardization(x[rows], targets))
    train = _attach_targets(split.standardize_rows(x[rows]), targets)
    return replace(split, train=train, test=train.take(rows[:0]))


def _fit_standardization(
    x: sparse.csr_array, targets: Targets
) -> tuple[np.ndarray | None, np.ndarray, np.ndarray]:
    """Return the offset, the shift and the scale of `EncodedSplit`."""
    weights = targets.weights[targets.rows] / targets.weights[targets.rows].sum()
    density = weights @ (x != 0)
    is_dense = density > 0.5  # only these columns are centered, so the others stay sparse
    # Averaging the differences from the maximum makes the mean of a constant column exact.
    maximum = np.where(is_dense, x.max(axis=0).toarray().ravel(), 0)
    mean = np.where(is_dense, maximum + weights @ subtract_offset(x, maximum), 0)
    variance = weights @ subtract_offset(x, mean) ** 2 / np.where(is_dense, 1, density + 1e-30)
    deviation = np.sqrt(variance)
    scale, is_offset = np.where(deviation > 0, deviation, 1), needs_float64(mean, deviation)
    return mean * is_offset if is_offset.any() else None, mean * ~is_offset, scale


def needs_float64(mean: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    """Return, elementwise, whether float32 cannot represent values with these statistics."""
    is_extreme = (deviation < MIN_FLOAT32_SCALE) | (deviation > MAX_FLOAT32_SCALE)
    return (deviation > 0) & (is_extreme | (np.abs(mean) > MAX_FLOAT32_MEAN * deviation))


def _attach_targets(batch: SparseBatch, targets: Targets) -> SparseBatch:
    rows = targets.rows
    return replace(batch, labels=targets.values[rows], weights=targets.weights[rows])
