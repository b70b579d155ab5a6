"""Answering a predict request, from the bytes of its body to those of its reply."""

import zlib
from typing import Any, NamedTuple

import numpy as np
import orjson

from fmchurn.data.dataset import SparseBatch
from fmchurn.data.values import format_value
from fmchurn.exceptions import DataError, InputError, RowError
from fmchurn.model.model import Model
from fmchurn.model.saved_model import RECORDS_SIGNATURE, build_signatures
from fmchurn.model.scoring import MAX_BLOCK_ELEMENTS, to_score_matrix
from fmchurn.preprocessing.batches import EncodedBatch, InputReport, iter_encoded_batches
from fmchurn.preprocessing.validation import OOV_SUFFIX
from fmchurn.serving import limits
from fmchurn.serving.request import RecordReader, Request, parse_request, read_features

MAX_ABSOLUTE_SCORE = 3e38  # just within the range of float32


class Reply(NamedTuple):
    status: int
    body: bytes
    uses_feature_indices: bool = False  # the client depends on this model's feature layout


def make_reply(content: Any, status: int = 200, uses_feature_indices: bool = False) -> Reply:
    """Return a reply whose body is `content` as JSON."""
    body = orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)
    return Reply(status, body, uses_feature_indices)


def make_error_reply(status: int, message: str) -> Reply:
    """Return a reply in TensorFlow Serving's error format."""
    return make_reply({"error": message}, status)


class Predictor:
    """Scores requests with one model. It keeps no state between requests."""

    def __init__(self, model: Model) -> None:
        self.model, self.signatures = model, build_signatures(model)
        self._reader = RecordReader(model.encoder) if model.encoder else None
        self._input_spec, self._feature_count = model.input_spec, len(model.weights.w)
        self._block_size = max(MAX_BLOCK_ELEMENTS // model.weights.v[0].size, 1)  # in rows

    def answer(self, body: bytes, is_gzipped: bool = False) -> Reply:
        """Return the predictions; or an error reply, if the request is invalid or too large."""
        try:
            if is_gzipped:
                body = zlib.decompressobj(wbits=31).decompress(body, limits.MAX_BODY_BYTES + 1)
                limits.check_body_size(len(body))
            return self._predict(parse_request(body))
        except limits.HTTPError as error:
            return make_error_reply(error.status, str(error))
        except RowError as error:
            return make_error_reply(400, f"record {error.row}: {error}")
        except (InputError, zlib.error) as error:
            return make_error_reply(400, str(error))

    def _predict(self, request: Request) -> Reply:
        name, key = request.signature, "predictions" if request.is_row_format else "outputs"
        reader = self._reader
        if reader and (name == RECORDS_SIGNATURE or (not name and reader.has_records(request))):
            return make_reply(self._predict_records(reader, request, key))
        if not (signature := self.signatures.get(name or "serving_default")):
            raise DataError(f'Serving signature name: "{name[:60]}" not found in signature def')
        if request.reason_count is not None:
            raise DataError("reasons are given for the signature 'records' only")
        x = read_features(request, signature.inputs, self._feature_count)
        scores: np.ndarray = self._score_rows(x).astype(self.model.output_dtype)
        return make_reply({key: scores}, uses_feature_indices=True)

    def _predict_records(self, reader: RecordReader, request: Request, key: str) -> dict[str, Any]:
        model, columns = self.model, reader.read_columns(request)
        assert model.encoder
        count = min(request.reason_count or 0, len(model.encoder.fields))
        limits.check_count(limits.MAX_REASONS, count * len(columns[0].value_indices), "reasons")
        report = InputReport(model.encoder)
        [batch] = iter_encoded_batches(columns, self._input_spec, report)
        scores = self._score_rows(batch.rows)
        results: Any = scores.astype(model.output_dtype)
        if count and request.is_row_format:
            pairs = zip(results, self._explain_rows(batch, scores, count), strict=True)
            results = [{"output": output, "reasons": reasons} for output, reasons in pairs]
        elif count:
            results = {"output": results, "reasons": self._explain_rows(batch, scores, count)}
        unseen, missing = report.unknown_values.unknown_counts, report.unknown_values.blank_counts
        optional = {"unseen": unseen, "missing": missing, "classes": model.classes}
        return {key: results} | {name: value for name, value in optional.items() if value}

    def _score_rows(self, x: np.ndarray | SparseBatch) -> np.ndarray:
        scorer, row_count = self.model.scorer, len(x)
        limits.check_count(limits.MAX_SCORES, row_count * self.model.weights.b.size, "scores")
        if row_count <= (size := self._block_size):
            scores = scorer.predict(x)
        else:
            matrix = to_score_matrix(x, self._feature_count)
            blocks = (matrix[start : start + size] for start in range(0, row_count, size))
            scores = np.concatenate(list(map(scorer.predict, blocks)))
        if not np.abs(scores).max() < MAX_ABSOLUTE_SCORE:  # NaN fails the comparison too
            row = int(np.argwhere(~(np.abs(scores) < MAX_ABSOLUTE_SCORE))[0, 0])
            raise RowError(row, "the values are too large to give a finite score")
        return scores

    def _explain_rows(self, batch: EncodedBatch, scores: np.ndarray, count: int) -> list[list]:
        outputs = self.model.task.get_predicted_class(scores)
        fields, effects = self.model.explainer.select_top_attributions(batch.rows, outputs, count)

        def build_reason(row: int, field_index: int, effect: np.float32) -> dict[str, Any]:
            column = batch.input_columns[field_index]
            value = format_value(column.get_value(row))
            if (is_unknown := batch.unknown_masks.get(column.name)) is not None and is_unknown[row]:
                value += OOV_SUFFIX
            return {"field": column.name, "value": value, "effect": effect}

        return [
            [build_reason(row, *attribution) for attribution in zip(*top, strict=True)]
            for row, top in enumerate(zip(fields, effects.astype(np.float32), strict=True))
        ]
