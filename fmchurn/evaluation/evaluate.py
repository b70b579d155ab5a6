"""Evaluating a model on labeled rows: metrics, cumulative gains, profit and drift."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import sparse

from fmchurn.data.column import Column
from fmchurn.data.dataset import SAMPLE_ROW_COUNT, SparseBatch, subtract_offset
from fmchurn.data.labels import format_number
from fmchurn.data.values import format_value, normalize_value
from fmchurn.evaluation.drift import DriftMonitor, FieldDrift
from fmchurn.exceptions import DataError, format_count, format_names
from fmchurn.io.files import InputFile
from fmchurn.model import metrics
from fmchurn.model.metrics import Metrics
from fmchurn.model.model import Model
from fmchurn.preprocessing import batches
from fmchurn.preprocessing.batches import EncodedBatch, FileSource
from fmchurn.preprocessing.targets import encode_label_values
from fmchurn.preprocessing.vocabulary import round_midpoint
from fmchurn.utils.resources import map_in_threads

MAX_REPORTED_CLASSES = 6  # only this many of the most frequent classes get gains and curves
MAX_UNKNOWN_LABELS = 100  # distinct unknown labels that are counted by name


class Costs(NamedTuple):
    contact_cost: float  # per contacted row
    save_value: float  # per contacted positive row


class Decile(NamedTuple):
    row_count: float
    min_score: float
    predicted_mean: float
    actual_mean: float
    recall: float  # the fraction of all positives in this decile and those above it


class Gains(NamedTuple):
    """Weighted totals of the rows at or above each of T scores: shape [T + 1], starting at 0."""

    thresholds: np.ndarray  # [T]: the distinct scores, in descending order
    row_totals: np.ndarray
    label_totals: np.ndarray
    prediction_totals: np.ndarray

    @property
    def actual_mean(self) -> float:
        return self.label_totals[-1] / self.row_totals[-1]

    @property
    def predicted_mean(self) -> float:
        return self.prediction_totals[-1] / self.row_totals[-1]

    def compute_recall(self, fractions: np.ndarray) -> np.ndarray:
        """Return the recall in each top fraction of the rows. Tied scores are interpolated."""
        return self._interpolate(fractions, self.label_totals) / (self.label_totals[-1] or np.inf)

    def compute_deciles(self) -> list[Decile]:
        """Return the ten deciles, highest scores first."""
        fractions, size = np.linspace(0, 1, 11), self.row_totals[-1] / 10
        ends = self.row_totals[1:].searchsorted(fractions[1:] * self.row_totals[-1] * (1 - 1e-12))
        predicted = np.diff(self._interpolate(fractions, self.prediction_totals)) / size
        actual = np.diff(self._interpolate(fractions, self.label_totals)) / size
        columns = self.thresholds[ends], predicted, actual, self.compute_recall(fractions[1:])
        return [Decile(size, *row) for row in zip(*columns, strict=True)]

    def compute_profits(self, costs: Costs) -> np.ndarray:
        """Return the profit of contacting the rows in each total, shape [T + 1]."""
        return costs.save_value * self.label_totals - costs.contact_cost * self.row_totals

    def round_threshold(self, index: int) -> float:
        """Return a round score that selects the rows of total `index`, which is at least 1."""
        scores = np.append(self.thresholds, np.float32(0))[index - 1 : index + 1]
        included, excluded = (float(str(score)) for score in scores)  # as `predict` prints them
        return round_midpoint(excluded, included, False) if excluded < included else included

    def _interpolate(self, fractions: np.ndarray, totals: np.ndarray) -> np.ndarray:
        return np.interp(fractions * self.row_totals[-1], self.row_totals, totals)


@dataclass(frozen=True)
class EvaluationResult:
    """A model's predictions for labeled rows, and the statistics that derive from them."""

    model: Model
    labels: np.ndarray  # [rows]
    predictions: np.ndarray  # [rows], or [rows, classes]
    weights: np.ndarray  # [rows]
    ci_half_width: float | None  # of the 95% interval of the task's primary metric
    output_index: int | None = None  # the only class to report, of a multiclass model
    times: np.ndarray | None = None  # [rows]: days or period numbers, or NaN

    @cached_property
    def metrics(self) -> Metrics:
        return self.model.task.compute_metrics(self.labels, self.predictions, self.weights)

    @cached_property
    def output_indices(self) -> list[int]:
        """The outputs to report: `output_index`, or else the most frequent classes."""
        if self.output_index is not None or not self.model.classes:
            return [self.output_index or 0]
        rates = self.model.task.compute_base_rate(self.labels, self.weights)
        count = min(MAX_REPORTED_CLASSES, (rates > 0).sum())
        return sorted(np.argsort(-rates, stable=True)[:count])

    @cached_property
    def gains(self) -> dict[str, Gains]:
        """The gains of each reported output, by class name; or by "" if there is one output."""
        task, names, gains = self.model.task, self.model.classes or [""], {}
        scores: np.ndarray = self.predictions.astype(self.model.output_dtype)  # as in `predict`
        for index in self.output_indices:
            actual, predicted = task.to_one_vs_rest(self.labels, scores, index)
            terms = self.weights, self.weights * actual, self.weights * predicted
            thresholds, *totals = metrics.compute_ranked_totals(predicted, *terms)
            gains[names[index]] = Gains(thresholds, *(np.append(0, total) for total in totals))
        return gains

    def compute_base_rate_metrics(self) -> Metrics:
        """Return the metrics of the best constant prediction for these rows."""
        base_rate = self.model.task.compute_base_rate(self.labels, self.weights)
        predictions = np.broadcast_to(base_rate, self.predictions.shape)
        return self.model.task.compute_metrics(self.labels, predictions, self.weights)

    def compute_bias(self) -> float:
        """Return the mean prediction minus the mean label; or 0 if that is within three standard
        errors, or within 10% of the predicted rate (of the MAE, for regression)."""
        task, (index, *other_indices) = self.model.task, self.output_indices
        if other_indices:
            return 0
        actual, predicted = task.to_one_vs_rest(self.labels, self.predictions, index)
        errors, weights = predicted - actual, self.weights / self.weights.sum()
        # The Bernoulli variance is a floor, because a small sample may have no positives.
        variances = np.maximum(errors**2, predicted * (1 - predicted) * bool(self.model.labels))
        bias, noise_level = weights @ errors, 3 * (weights**2 @ variances) ** 0.5
        scale = weights @ (predicted if self.model.labels else np.abs(errors))
        return bias if abs(bias) > max(noise_level, scale / 10) else 0

    def compute_class_metrics(self) -> dict[str, Metrics]:
        """Return the one-vs-rest metrics of each class of a multiclass model, by class name."""
        task, weights, class_metrics = self.model.task, self.weights, {}
        predicted_classes = task.get_predicted_class(self.predictions)
        for index, name in enumerate(self.model.classes):
            actual, probabilities = task.to_one_vs_rest(self.labels, self.predictions, index)
            rates = metrics.compute_threshold_metrics(actual, predicted_classes == index, weights)
            class_metrics[name] = {
                "actual share": metrics.compute_mean(actual, weights),
                "predicted share": metrics.compute_mean(probabilities, weights),
                "auc": metrics.compute_auc(actual, probabilities, weights),
            } | {key: rates[key] for key in ("precision", "recall")}
        return class_metrics


class EvaluationReport(NamedTuple):
    """Everything that `evaluate` measures on a data set."""

    source: str
    row_count: int
    result: EvaluationResult | None  # None if no row has a known label
    drifts: list[FieldDrift]
    sample: SparseBatch  # for model inspection
    notes: list[str]
    costs: Costs | None
    has_training_rows: bool


class LabeledRowCollector:
    """Accumulates the labels and the predictions of the rows whose label the model knows."""

    def __init__(self, model: Model) -> None:
        self._model, self.row_count = model, 0
        self._batches: list[list[np.ndarray]] = []
        self._unknown_counts: Counter[str] = Counter()

    def add(self, batch: EncodedBatch, predictions: np.ndarray, *row_values: np.ndarray) -> None:
        """Keep the labeled rows of `batch`, of `predictions` and of each array in `row_values`."""
        labels = self._model.labels
        if column := batch.label_column:
            encoded = self._encode_unique_labels(column)
            for i in np.flatnonzero(np.isnan(encoded)):
                self._count_unknown(format_value(column.unique_values[i]), int(column.counts[i]))
            targets = encoded[column.value_indices]
        elif (numbers := batch.rows.labels) is not None:
            targets = labels.encode_numeric_labels(numbers, strict=False) if labels else numbers
            for number, count in zip(*np.unique_counts(numbers[np.isnan(targets)]), strict=True):
                self._count_unknown(format_number(number), int(count))
        else:
            return
        is_known = np.isfinite(targets)
        self.row_count += int(is_known.sum())
        self._batches.append([array[is_known] for array in (targets, predictions, *row_values)])

    def get_arrays(self) -> list[np.ndarray]:
        """Return the labels, the predictions and the `row_values`, each of length `row_count`."""
        return [np.concatenate(arrays) for arrays in zip(*self._batches, strict=True)]

    def get_notes(self) -> list[str]:
        """Return a line on the rows with unknown labels, if there are any."""
        rows = format_count(self._unknown_counts.total(), "row")
        note = f"excluded from the metrics: {rows} with labels that training never saw, such as "
        return [note + format_names([*self._unknown_counts][:6])] if self._unknown_counts else []

    def _count_unknown(self, label: str, row_count: int) -> None:
        if normalize_value(label):  # a blank label is missing, not unknown
            has_capacity = len(self._unknown_counts) < MAX_UNKNOWN_LABELS
            self._unknown_counts[label if has_capacity else ""] += row_count

    def _encode_unique_labels(self, column: Column) -> np.ndarray:
        """Return the target of each of `column.unique_values`, or NaN if it is unknown."""
        encoder, labels = self._model.encoder, self._model.labels
        indices = np.arange(len(column.unique_values))
        if encoder and encoder.transform_labels:  # train.py saw the labels that the transform wrote
            transformed = encode_label_values(column, encoder.transform_labels, strict=False)
            column = Column.from_values(column.name, transformed)
            indices = column.value_indices
        if labels:
            return encode_label_values(column, labels, strict=False)[indices]
        return column.parse("number")[indices]


class ReservoirSample:
    """A uniform sample of a stream of rows: those with the lowest random keys."""

    def __init__(self, feature_count: int) -> None:
        self._rng, self._x = np.random.default_rng(0), sparse.csr_array((0, feature_count))
        self._keys = self._weights = np.zeros(0)

    def add(self, rows: SparseBatch) -> None:
        """Offer the rows that have a positive weight to the sample."""
        keys = self._rng.random(len(rows))
        max_key = self._keys[-1] if len(self._keys) == SAMPLE_ROW_COUNT else 1
        indices = np.flatnonzero((keys < max_key) & (rows.weights_or_ones > 0))
        rows, keys = rows.take(indices), np.append(self._keys, keys[indices])
        weights = np.append(self._weights, rows.weights_or_ones)
        x = sparse.vstack([self._x, rows.to_matrix(self._x.shape[1], np.float64)], format="csr")
        indices = np.argsort(keys)[:SAMPLE_ROW_COUNT]
        self._x, self._keys, self._weights = x[indices], keys[indices], weights[indices]

    def get_rows(self, offset: np.ndarray | None) -> SparseBatch:
        """Return the sampled rows, minus the model's `offset`."""
        x = subtract_offset(self._x, offset)
        return SparseBatch.from_matrix(x, weights=self._weights, dtype=np.float64)


def evaluate_model(
    model: Model,
    source: FileSource,
    source_name: str,
    label: str | None = None,
    output_index: int | None = None,
    costs: Costs | None = None,
) -> EvaluationReport:
    """Score `source` in one pass. `label` names its label column, if that differs from training."""
    if label and model.encoder:
        model = replace(model, encoder=replace(model.encoder, label=label))
    required_columns = {label: "check `label`"} if label else {}
    source = replace(source, required_columns=required_columns, reads_weights=True)
    group_column = model.encoder.group_column if model.encoder else None
    input_report, monitor = batches.InputReport(model.encoder), DriftMonitor(model)
    collector, reservoir = LabeledRowCollector(model), ReservoirSample(model.settings.feature_size)
    encoded, row_count = batches.iter_encoded_batches(source, model.input_spec, input_report), 0
    scorer = model.scorer
    for batch, predictions in map_in_threads(lambda b: (b, scorer.predict(b.rows)), encoded):
        row_indices = row_count + np.arange(len(batch.rows))
        group_ids = _hash_group_ids(batch.get_column(group_column), row_indices)
        times = batch.parse_times(model.encoder)
        collector.add(batch, predictions, batch.rows.weights_or_ones, group_ids, times)
        monitor.add(batch.rows, batch.input_columns)
        reservoir.add(batch.rows)
        row_count += len(batch.rows)

    file, sample = source.files[0], reservoir.get_rows(model.offset)
    if not len(sample):
        raise DataError(f"{file} has no row with a weight above zero")
    notes, result = input_report.get_notes() + collector.get_notes(), None
    if collector.row_count:
        result = _build_result(model, collector.get_arrays(), output_index, file)
        if count := row_count - collector.row_count:
            notes.append(f"{format_count(count, 'row')} without a known label: used for drift only")
    elif not model.encoder:
        raise DataError(f"{file} has no labels, and the model has no columns to check for drift")
    elif costs:
        raise DataError(f"{source_name} has no labels to compute the profit from; check `label`")
    name, drifts = Path(source_name).name or source_name, monitor.compute_drifts()
    return EvaluationReport(
        name, row_count, result, drifts, sample, notes, costs, monitor.has_training_rows()
    )


def _build_result(
    model: Model, arrays: Sequence[np.ndarray], output_index: int | None, file: InputFile
) -> EvaluationResult:
    labels, predictions, weights, group_ids, times = arrays
    if not (has_weight := weights > 0).all():
        if not has_weight.any():
            raise DataError(f"{file} has no labeled row with a weight above zero")
        labels, predictions, weights, group_ids, times = (array[has_weight] for array in arrays)
    groups = np.unique(group_ids, return_inverse=True)[1]
    half_width = model.task.compute_ci_half_width(labels, predictions, weights, groups)
    return EvaluationResult(model, labels, predictions, weights, half_width, output_index, times)


def _hash_group_ids(ids: Column | None, row_indices: np.ndarray) -> np.ndarray:
    """Return integers that are equal within a group. A row without an ID is its own group."""
    if ids is None:
        return row_indices
    hashes = np.fromiter(map(hash, ids.unique_values), int)
    repeated = np.flatnonzero(ids.counts > 1)
    blank = [index for index in repeated if not normalize_value(ids.unique_values[index])]
    return np.where(np.isin(ids.value_indices, blank), row_indices, hashes[ids.value_indices])
