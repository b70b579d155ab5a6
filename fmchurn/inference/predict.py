"""Scoring files in batches, in input order or ranked, with the top attributions of each row."""

import math
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fmchurn.data.dataset import DiskBackedList
from fmchurn.data.values import format_value
from fmchurn.evaluation.drift import DriftMonitor
from fmchurn.evaluation.evaluate import LabeledRowCollector
from fmchurn.exceptions import ParameterError, format_count
from fmchurn.inference.output import IdColumns, ScoringJob, cast_like, join_columns, to_string_array
from fmchurn.model.metrics import format_metrics
from fmchurn.model.model import Model
from fmchurn.preprocessing.batches import EncodedBatch, InputReport, iter_encoded_batches
from fmchurn.preprocessing.targets import read_weights
from fmchurn.preprocessing.validation import OOV_SUFFIX
from fmchurn.utils.resources import map_in_threads

DRIFT_SAMPLE_SIZE = 2000  # rows of each batch, which is enough to detect a large drift


def predict_files(
    model: Model, job: ScoringJob, reasons: int, top: str | None, rank_by: str | None
) -> list[str]:
    """Write the scores of all rows, or of the `top` ones in rank order. Return notes to print."""
    predictor = BatchPredictor(model, job)
    if top is not None:
        limit, output_index = TopKLimit.parse(top), model.get_output_index(rank_by)
        tables = predictor.iter_top_rows(limit, output_index, reasons)
    elif rank_by:
        raise ParameterError("rank_by", rank_by, "`rank_by` applies to a ranked list; set `top`")
    else:
        tables = predictor.iter_all_rows(reasons)
    return job.write_output(tables, predictor.report) + predictor.get_notes()


class TopKLimit(NamedTuple):
    """The length of a ranked list, as a row count or as a fraction of all rows."""

    amount: Fraction
    is_fraction: bool

    @classmethod
    def parse(cls, text: str) -> TopKLimit:
        """Return the limit for text such as `300` or `5%`."""
        if re.fullmatch(r"\d+", text) and int(text):
            return cls(Fraction(int(text)), False)
        if re.fullmatch(r"\d*\.?\d+%", text) and 0 < Fraction(text[:-1]) <= 100:
            return cls(Fraction(text[:-1]) / 100, True)
        message = f"`top` must be a count such as 300, or a percentage such as 5%, not {text!r}"
        raise ParameterError("top", text, message)

    def get_count(self, total: int) -> int:
        """Return how many of `total` rows to list, rounded up."""
        return min(math.ceil(self.amount * total if self.is_fraction else self.amount), total)


class AttributionFormatter:
    """Builds the `reason_N`, `value_N` and `effect_N` columns of each row's top `count` fields."""

    def __init__(self, model: Model, count: int, positive_only: bool = False) -> None:
        self._explainer, self._field_names = model.explainer, to_string_array(model.field_names)
        self._count, self._positive_only = count, positive_only

    def build_columns(self, batch: EncodedBatch, output_indices: np.ndarray) -> dict[str, pa.Array]:
        """Return the columns that explain the outputs in `output_indices`, shape [row_count]."""
        fields, effects = self._explainer.select_top_attributions(
            batch.rows, output_indices, self._count, self._positive_only
        )
        columns = {}
        for rank, (field, effect) in enumerate(zip(fields.T, effects.T, strict=True), 1):
            is_null = effect <= 0 if self._positive_only else None
            columns[f"reason_{rank}"] = self._field_names.take(pa.array(field, mask=is_null))
            if batch.input_columns:
                columns[f"value_{rank}"] = _gather_values(batch, field, is_null)
            columns[f"effect_{rank}"] = pa.array(effect.astype(np.float32), mask=is_null)
        return columns


class BatchPredictor:
    """Makes one pass over a job's files, and accumulates their drift, metrics and notes."""

    def __init__(self, model: Model, job: ScoringJob) -> None:
        self._model, self._job, self.report = model, job, InputReport(model.encoder)
        self._drift, self._labeled = DriftMonitor(model), LabeledRowCollector(model)
        self._row_count, self._is_table = 0, False

    def iter_all_rows(self, reason_count: int) -> Iterator[pa.Table]:
        """Yield the output for each batch, in input order."""
        formatter = AttributionFormatter(self._model, reason_count) if reason_count else None
        for _, ids, predictions, reasons in self._iter_predictions(IdColumns(self._job), formatter):
            yield join_columns(ids, self._build_score_columns(predictions) | reasons)

    def iter_top_rows(
        self, limit: TopKLimit, output_index: int, reason_count: int
    ) -> Iterator[pa.Table]:
        """Yield one table of the rows whose output `output_index` is highest. The sort is stable.

        Batches spill to disk until the cutoff is known. Only listed rows get attributions.
        """
        model, encoder = self._model, self._model.encoder
        id_columns = IdColumns(self._job, True, (), encoder.time_names if encoder else ())
        formatter = AttributionFormatter(model, reason_count, True) if reason_count else None
        score_batches, spilled = DiskBackedList[np.ndarray](), DiskBackedList[tuple]()
        for batch, ids, predictions, _ in self._iter_predictions(id_columns):
            score_batches.append(predictions.reshape(len(predictions), -1)[:, output_index])
            inputs = EncodedBatch(batch.rows, batch.input_columns, batch.unknown_masks)
            spilled.append((ids, predictions, inputs if formatter else None))

        tables, top_scores = list[pa.Table](), []
        for index, rows, scores in _select_top_k(score_batches, limit.get_count(self._row_count)):
            ids, predictions, inputs = spilled[index]
            # `rank` is a placeholder until the rows are sorted.
            columns = {"rank": rows} | self._build_score_columns(predictions[rows])
            if formatter:
                output_indices = np.full(len(rows), output_index)
                columns |= formatter.build_columns(_take_rows(inputs, rows), output_indices)
            table = join_columns({name: ids[name].take(rows) for name in ids}, columns)
            tables.append(cast_like(table, tables[0]) if tables else table)
            top_scores.append(scores)
        table = pa.concat_tables(tables).take(np.argsort(-np.concatenate(top_scores), stable=True))
        ranks = pa.array(np.arange(len(table)) + 1)
        yield table.set_column(table.column_names.index("rank"), "rank", ranks)

    def get_notes(self) -> list[str]:
        """Return the notes on the rows read so far, and the metrics of the labeled ones."""
        notes = self.report.get_notes() + (self._drift.get_notes() if self._is_table else [])
        notes += [f"scored {format_count(self._row_count, 'row')}", *self._labeled.get_notes()]
        if not self._labeled.row_count:
            return notes
        task, (labels, predictions, weights) = self._model.task, self._labeled.get_arrays()
        if invalid_count := int(np.isnan(weights).sum()):
            invalid_rows = format_count(invalid_count, "row")
            notes.append(f"excluded from the metrics: {invalid_rows} without a valid weight")
        if (mask := weights > 0).any():
            metrics = task.compute_metrics(labels[mask], predictions[mask], weights[mask])
            summary = format_metrics(task.select_summary_metrics(metrics))
            notes.append(f"[{mask.sum():,} labeled rows] {summary}")
        return notes

    def _iter_predictions(
        self, id_columns: IdColumns, formatter: AttributionFormatter | None = None
    ) -> Iterator[tuple[EncodedBatch, dict[str, Any], np.ndarray, dict[str, Any]]]:
        """Yield each batch, its ID columns, its predictions in the output dtype and its reasons."""
        model, scorer = self._model, self._model.scorer

        def predict_batch(batch: EncodedBatch) -> tuple:
            predictions, reasons = scorer.predict(batch.rows), {}
            if formatter:
                output_indices = model.task.get_predicted_class(predictions)
                reasons = formatter.build_columns(batch, output_indices)
            return batch, id_columns.extract(batch), predictions, reasons

        batches = iter_encoded_batches(self._job.make_source(), model.input_spec, self.report)
        for batch, ids, predictions, reasons in map_in_threads(predict_batch, batches):
            self._row_count += len(predictions)
            self._labeled.add(batch, predictions, self._read_weights(batch))
            if batch.input_columns:
                self._is_table = True
                self._drift.add(batch.rows.sample(DRIFT_SAMPLE_SIZE), batch.input_columns)
            yield batch, ids, predictions.astype(model.output_dtype), reasons

    def _build_score_columns(self, predictions: np.ndarray) -> dict[str, Any]:
        classes = self._model.classes
        columns: dict[str, Any] = self._model.task.get_output_columns(predictions, classes)
        if "prediction" in columns:
            columns["prediction"] = to_string_array(classes).take(columns["prediction"])
        return columns

    def _read_weights(self, batch: EncodedBatch) -> np.ndarray:
        """Return each row's weight. An invalid one is NaN, as its row can still be scored."""
        encoder = self._model.encoder
        if encoder and batch.label_column and (column := batch.get_column(encoder.weight_column)):
            return read_weights(column, strict=False)
        return np.ones(len(batch.rows), np.float32)


def _select_top_k(
    score_batches: DiskBackedList[np.ndarray], k: int
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yield the index, row indices and scores of each batch that has any of the `k` highest."""
    candidates: list[np.ndarray] = []
    for index in range(len(score_batches)):
        candidates.append(score_batches[index])
        if sum(map(len, candidates)) > 2 * k:
            candidates = [np.sort(np.concatenate(candidates))[-k:]]
    highest = np.sort(np.concatenate(candidates))[-k:]
    cutoff, tie_count = highest[0], int((highest == highest[0]).sum())
    for index in range(len(score_batches)):
        scores = score_batches[index]
        tied_rows = np.flatnonzero(scores == cutoff)[:tie_count]
        tie_count -= len(tied_rows)
        if len(rows := np.union1d(np.flatnonzero(scores > cutoff), tied_rows)):
            yield index, rows, scores[rows]


def _take_rows(batch: EncodedBatch, rows: np.ndarray) -> EncodedBatch:
    masks = {name: mask[rows] for name, mask in batch.unknown_masks.items()}
    return EncodedBatch(batch.rows.take(rows), [c.take(rows) for c in batch.input_columns], masks)


def _gather_values(batch: EncodedBatch, fields: np.ndarray, is_null: np.ndarray | None) -> pa.Array:
    """Return as text each row's value of its field in `fields`, shape [row_count]."""
    texts, text_indices = list[str](), np.empty(len(fields), int)
    for field in np.unique(fields):
        rows = np.flatnonzero(fields == field)
        column = batch.input_columns[field].take(rows)
        text_indices[rows] = len(texts) + column.value_indices
        texts += [format_value(value).strip() for value in column.unique_values]
        if (is_unknown := batch.unknown_masks.get(column.name)) is not None:
            for index in np.unique(text_indices[rows[is_unknown[rows]]]):
                texts[index] += OOV_SUFFIX
    return to_string_array(texts).take(pa.array(text_indices, mask=is_null))
