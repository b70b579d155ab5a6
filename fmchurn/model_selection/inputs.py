"""The inputs that `fit_model` accepts, and how each becomes `TrainingData` with its test rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from fmchurn.data.column import Column
from fmchurn.data.dataset import Dataset, SparseBatch, find_feature_fields
from fmchurn.data.labels import LabelConfig, LabelMapping
from fmchurn.data.values import get_canonical_key
from fmchurn.exceptions import DataError, ParameterError
from fmchurn.io.files import InputFile
from fmchurn.io.readers import InMemoryTable
from fmchurn.io.table import TableOptions
from fmchurn.model_selection import duplicates, keys, row_weights, time_order, training_data
from fmchurn.model_selection.diagnostics import detect_target_outliers
from fmchurn.model_selection.groups import merge_groups
from fmchurn.model_selection.training_data import DataSummary, EncodedSplit, Targets, ValidationSet
from fmchurn.preprocessing import batches
from fmchurn.preprocessing.schema import ColumnOptions, Groups, Schema, TimeColumn
from fmchurn.preprocessing.targets import fit_column_labels, read_targets, read_weights
from fmchurn.settings import Hyperparameters, require_model_memory
from fmchurn.training.inputs import DatasetReader, format_source_name


@dataclass(frozen=True)
class FileInput:
    """The parts of one table, or libsvm files. `fit_model` frees their content before training."""

    files: Sequence[InputFile]
    name: str  # for messages and for the model's metadata
    options: TableOptions = TableOptions()
    test_files: Sequence[InputFile] = ()


@dataclass(frozen=True)
class TableInput:
    """A table in memory."""

    table: InMemoryTable
    name: str = "a DataFrame"
    labels: LabelMapping | None = None  # None: read the targets from the label column
    targets: np.ndarray | None = None  # [row_count]: class indices, with `labels`
    test_files: Sequence[InputFile] = ()


@dataclass(frozen=True)
class MatrixInput:
    """A dense or sparse matrix. The other arrays have shape [row_count]."""

    x: Any
    targets: np.ndarray
    labels: LabelMapping | None = None  # None for regression
    weights: np.ndarray | None = None
    groups: Any = None
    name: str = "an array"


@dataclass(frozen=True)
class TrainingData:
    """The encoded input, and what `build_split_plan` needs in order to split it."""

    source: str
    summary: DataSummary
    targets: Targets
    full_set: EncodedSplit
    groups: Groups | None
    time: TimeColumn | None = None
    test_set: ValidationSet | None = None


def get_label_config(
    options: ColumnOptions, hyperparameters: Hyperparameters
) -> LabelConfig | None:
    """Return what the user has stated about the classes, or None for regression."""
    class_count, positive_label = hyperparameters.values.get("num_classes"), options.positive_label
    return hyperparameters.to_settings(feature_size=1).get_label_config(positive_label, class_count)


def load_matrix(data: MatrixInput, hyperparameters: Hyperparameters) -> TrainingData:
    """Return a matrix as training data, with its duplicate rows grouped."""
    labels, name = data.labels, data.name
    targets = training_data.build_targets(data.targets, data.weights, labels, hyperparameters, name)
    x, groups = sparse.csr_array(data.x, dtype=np.float64, copy=True), None
    x.sum_duplicates()
    x.eliminate_zeros()
    if data.groups is not None:
        key = keys.factorize_column(Column.from_values("groups", np.ravel(data.groups)), "id")
        groups = Groups(keys.to_group_ids(key), "each group", "`groups` says")
    key, classes = map(keys.factorize_values, (duplicates.hash_rows(x), targets.values))
    copies = duplicates.group_copies(key, classes, [np.inf])
    groups, targets = merge_groups(groups, copies), row_weights.undo_oversampling(targets, copies)
    full_set = training_data.encode_matrix(x, targets)
    return TrainingData(name, DataSummary(x.shape[0], labels), targets, full_set, groups)


def load_libsvm(
    data: FileInput, options: ColumnOptions, hyperparameters: Hyperparameters
) -> TrainingData:
    """Return libsvm or libffm files as training data."""
    files, source = data.files, format_source_name(data.files)
    for option, value in vars(options).items():
        if value and option != "positive_label":
            message = f"{files[0]} is libsvm, which has no named columns; omit `{option}`"
            raise ParameterError(option, value, message)
    reader, config = DatasetReader(dtype=np.float64), get_label_config(options, hyperparameters)
    train = reader.read(files)
    labels = train.labels = reader.fit_labels(files, train.label_counts, config)
    test = reader.read(data.test_files, labels) if data.test_files else None
    feature_count = max(train.feature_count, test.feature_count if test else 0)
    settings = hyperparameters.add_class_count(labels).to_settings(feature_size=feature_count or 1)
    require_model_memory(settings, source)

    def to_matrix(dataset: Dataset) -> sparse.csr_array:
        return sparse.vstack([part.to_matrix(feature_count, np.float64) for part in dataset])

    fields = find_feature_fields(train, feature_count, source) if train.has_fields else None
    matrix = MatrixInput(to_matrix(train), train.get_targets(), labels, name=data.name)
    result, test_set = load_matrix(matrix, hyperparameters), None
    if test:
        batch = result.full_set.standardize_rows(to_matrix(test))
        batch = replace(batch, labels=test.get_targets(), weights=np.ones(len(batch)))
        split = replace(result.full_set, test=batch)
        test_set = _build_test_set(split, data.test_files[0], result.groups, None)
    warnings = detect_target_outliers(result.targets.values, lambda row: f"{source}, row {row + 1}")
    summary = replace(result.summary, warnings=warnings, libffm_fields=fields)
    return replace(result, summary=summary, test_set=test_set)


def read_table_targets(
    data: TableInput, schema: Schema, config: LabelConfig | None, hyperparameters: Hyperparameters
) -> Targets:
    """Return the targets in a table's label and weight columns. `config` is None for regression."""
    labels, values = data.labels, data.targets
    label_column, weight_column = schema.get_column("label"), schema.get_column("weight")
    assert label_column
    time, is_unlabeled = _find_unlabeled_periods(schema, label_column)
    if time:  # those rows get another row's label, and then a weight of 0
        rows = np.where(is_unlabeled, is_unlabeled.argmin(), np.arange(len(is_unlabeled)))
        label_column = label_column.take(rows)
    with data.table.add_error_location():
        if labels is None or values is None:
            file = data.table.parts[0].file
            labels = fit_column_labels(label_column, config, file) if config else None
            values = read_targets(label_column, labels)
        weights = read_weights(weight_column) if weight_column else None
    targets = training_data.build_targets(values, weights, labels, hyperparameters, data.name)
    return row_weights.exclude_periods(targets, time, is_unlabeled) if time else targets


def _find_unlabeled_periods(schema: Schema, label: Column) -> tuple[TimeColumn | None, np.ndarray]:
    """Return a time in which the rows with a blank label are the latest, if any, and their mask."""
    is_blank = np.array([value in (None, "") for value in label.unique_values])[label.value_indices]
    if is_blank.any() and not is_blank.all():
        for time in time_order.find_time_candidates(schema):
            if time.times[is_blank].min() > time.times[~is_blank].max():
                return time, is_blank
    return None, is_blank


def summarize_table(
    table: InMemoryTable, schema: Schema, targets: Targets, full_set: EncodedSplit
) -> DataSummary:
    """Return the summary of an encoded table."""
    roles = {column.name: role for column, role in zip(schema.columns, schema.roles, strict=True)}
    warnings, encoder = detect_target_outliers(targets.values, table.locate_row), full_set.encoder
    row_count = len(targets.values)
    summary = DataSummary(row_count, targets.labels, warnings, schema.notes, roles, encoder)
    return replace(summary, exclusions=schema.describe_exclusions())


def read_test_table(
    data: TableInput, schema: Schema, labels: LabelMapping | None, full_set: EncodedSplit
) -> ValidationSet | None:
    """Return the rows of any `test_files`, read as by `predict` so that its metrics match."""
    if not data.test_files:
        return None
    encoder, file = full_set.encoder, data.test_files[0]
    assert encoder
    source = batches.FileSource(data.test_files, data.table.parts[0].options, reads_weights=True)
    spec, report = batches.InputSpec(encoder, not labels), batches.InputReport(encoder)
    matrices, targets, weights, id_hashes, times = [], [], [], [], []
    for batch in batches.iter_encoded_batches(source, spec, report):
        with batch.add_error_location():
            targets.append(read_targets(batch.require_label(encoder), labels))
        weights.append(batch.rows.weights_or_ones)
        matrices.append(batch.rows.to_matrix())
        times.append(batch.parse_times(encoder))
        if id_column := batch.get_column(encoder.group_column):
            id_hashes.append(_hash_ids(id_column))
    report.require_known(file, "check `test_file`")

    if not (is_used := np.concatenate(weights) > 0).any():
        raise DataError(f"{file} has no row with a weight above zero")
    test = replace(
        SparseBatch.from_matrix(sparse.vstack(matrices, format="csr")[is_used]),
        labels=np.concatenate(targets)[is_used],
        weights=np.concatenate(weights)[is_used],
    )
    hashes = None
    if id_hashes:
        id_column = next(column for column in schema.columns if column.name == encoder.group_column)
        hashes = [_hash_ids(id_column), np.concatenate(id_hashes)[is_used]]
    test_set = _build_test_set(replace(full_set, test=test), file, schema.groups, hashes)
    return replace(test_set, times=np.concatenate(times)[is_used])


def _hash_ids(column: Column) -> np.ndarray:
    """Return a hash of each row's ID. A blank is NaN, which equals no other."""
    ids = map(get_canonical_key, column.unique_values)
    return np.array([hash(key) % 2**53 if key else np.nan for key in ids])[column.value_indices]


def _build_test_set(
    split: EncodedSplit, file: InputFile, groups: Groups | None, id_hashes: list[np.ndarray] | None
) -> ValidationSet:
    """`id_hashes` are the training rows' and the test rows'. Without them, rows are compared."""
    row_count, warnings = len(split.test), []
    description = f"Held out the {row_count:,} rows of {file.name}, as `test_file` says."
    if not groups:
        return ValidationSet(split, description, np.arange(row_count))
    matrices = (batch.to_matrix() for batch in (split.train, split.test))
    train, test = id_hashes or map(duplicates.hash_rows, matrices)
    must_be_disjoint = groups.is_always_disjoint or not groups.column_name
    if must_be_disjoint and (overlap := np.isin(test, train).sum()):
        warnings.append(
            f"{overlap:,} of the {row_count:,} rows of {file.name} repeat a training row or its "
            "group, which biases the metrics upward; split by group, or omit `test_file`"
        )
    group_ids = np.unique(test, return_inverse=True, equal_nan=False)[1]
    return ValidationSet(split, description, group_ids, warnings=warnings)
