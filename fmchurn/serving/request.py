"""Parsing and validating a predict request: its JSON, and then its tensors or its records."""

import base64
import codecs
import json
import re
import struct
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import orjson

from fmchurn.data.categories import MULTI_VALUED_TYPES
from fmchurn.data.column import Column
from fmchurn.data.dataset import SparseBatch
from fmchurn.data.values import format_list
from fmchurn.exceptions import DataError, InputError, RowError, SchemaError
from fmchurn.io.table import find_columns
from fmchurn.model.saved_model import TensorSpec, get_input_keys
from fmchurn.preprocessing.encoder import Encoder, Field
from fmchurn.serving import limits

STRUCT_CODES: dict[type, str] = {np.float32: "f", np.float64: "d", np.int64: "q"}
JSON_CONSTANTS = {"NaN": None, "Infinity": np.inf, "-Infinity": -np.inf}
CONSTANT_ALIASES = {b"Inf": b"Infinity", b"-NaN": b"NaN"}  # `json` accepts only the values
STRING_OR_ALIAS = re.compile(rb'"(?:[^"\\]++|\\.)*+"|Inf\b|-NaN')
NOT_A_MATRIX = " must be a list of rows, each a list of numbers"
CONTAINER_TYPES = {list, dict}


class Request(NamedTuple):
    signature: str  # "" if the request names none
    is_row_format: bool  # "instances"; otherwise "inputs", the columnar format
    content: Any  # the value of that key
    reason_count: int | None
    body: bytes

    @property
    def first_item(self) -> Any:
        """The object whose keys name the inputs, if they are named."""
        return self.content[0] if self.is_row_format else self.content


def parse_request(body: bytes) -> Request:
    """Return the request in a JSON body. Errors have TensorFlow Serving's messages."""
    if len(body) > limits.MAX_BRACKETS:
        limits.check_count(limits.MAX_BRACKETS, body.count(b"[") + body.count(b"{"), "brackets")
    request = _parse_json(body)
    if not isinstance(request, dict):
        raise DataError("JSON Value: Is not object")
    signature, reason_count = request.get("signature_name", ""), request.get("reasons")
    if not isinstance(signature, str):
        raise DataError("'signature_name' key must be a string value")
    if "reasons" in request and (type(reason_count) is not int or reason_count < 0):
        raise DataError("'reasons' must be a whole number, 0 or more")
    if "instances" not in request:
        if "inputs" not in request:
            raise DataError("Missing 'inputs' or 'instances' key")
        return Request(signature, False, request["inputs"], reason_count, body)
    if "inputs" in request:
        raise DataError("Not formatted correctly, expecting only one of 'inputs' or 'instances'")
    if not isinstance(rows := request["instances"], list):
        raise DataError("Expecting 'instances' to be an list/array")
    if not rows:
        raise DataError("No values in 'instances' array")
    limits.check_count(limits.MAX_ROWS, len(rows), "rows")
    return Request(signature, True, rows, reason_count, body)


def _parse_json(body: bytes) -> Any:
    """Parse with orjson, or with the slower `json` for TensorFlow Serving's NaN and Infinity."""
    body = body.removeprefix(codecs.BOM_UTF8)
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError as error:
        cause = f"{error.msg}, near {error.doc[max(error.pos - 10, 0) : error.pos + 20]!r}"
    try:
        orjson.loads(re.sub(rb"NaN|Inf(inity)?", b"0.0", body))  # it validates more strictly
        if re.search(rb"Inf(?!inity)|-NaN", body):
            body = STRING_OR_ALIAS.sub(lambda match: CONSTANT_ALIASES.get(match[0], match[0]), body)
        return json.loads(body, parse_constant=JSON_CONSTANTS.get)
    except ValueError:
        raise DataError(f"JSON Parse error: {cause}") from None


def read_features(
    request: Request, specs: dict[str, TensorSpec], feature_count: int
) -> np.ndarray | SparseBatch:
    """Return the dense rows of `input_x`, shape [rows, feature_count]; or of `ids` and `values`."""
    inputs, body = _get_named_inputs(request, list(specs)), request.body
    # `struct` accepts booleans and Infinity. Searching for one byte is much faster than a word.
    has_literals = b"true" in body or b"false" in body or b"I" in body
    x, *values = [_pack_matrix(key, inputs[key], specs[key].dtype, has_literals) for key in specs]
    if values:
        return _build_sparse_batch(x, values[0], feature_count)
    if x.shape[1] != feature_count:
        raise DataError(f"input_x needs {feature_count} values in a row, not {x.shape[1]}")
    return x.astype(np.float64)


def _get_named_inputs(request: Request, names: list[str]) -> dict[str, Any]:
    content, expected = request.content, set(names)
    if not isinstance(request.first_item, dict):
        if len(names) == 1:
            return {names[0]: content}
        cause = "inputs is a plain value/list"
        cause = "instances is a plain list" if request.is_row_format else cause
        raise SchemaError(f"{cause}, but the signature has the inputs {names}")
    if not request.is_row_format:
        if missing := expected - content.keys():
            raise SchemaError(f"Missing named input: {min(missing)} in 'inputs' object")
        return content
    for index, row in enumerate(content):
        if not isinstance(row, dict) or row.keys() != expected:
            if isinstance(row, dict) and (unknown := row.keys() - expected):
                name = min(unknown)[:60]
                raise RowError(index, f"the signature does not have named input: {name}")
            raise RowError(index, f"an instance is an object whose keys must be equal to {names}")
    return {name: [row[name] for row in content] for name in names}


def _pack_matrix(name: str, rows: Any, dtype: type, has_literals: bool) -> np.ndarray:
    if not isinstance(rows, list) or not rows:
        raise DataError(name + NOT_A_MATRIX)
    limits.check_count(limits.MAX_ROWS, len(rows), "rows")
    if set(map(type, rows)) != {list}:
        raise _make_row_error(rows, lambda row: not isinstance(row, list), name + NOT_A_MATRIX)
    size, code = len(rows[0]), STRUCT_CODES[dtype]
    if len(set(map(len, rows))) > 1:
        message = f"{name} has an unexpected size. Expecting tensor size: {size}, as in record 0"
        raise _make_row_error(rows, lambda row: len(row) != size, message)
    pack = struct.Struct(f"={size}{code}").pack  # unlike NumPy, it rejects "1" and null

    def try_pack(block: list) -> np.ndarray | None:
        if has_literals and bool in set(map(type, chain.from_iterable(block))):
            return None
        try:
            numbers = np.frombuffer(b"".join([pack(*row) for row in block]), code)
        except struct.error, OverflowError:
            return None
        return None if has_literals and not np.isfinite(numbers).all() else numbers

    if (numbers := try_pack(rows)) is None:
        expected = "int64" if code == "q" else "float (a number within float32, and not NaN)"
        message = f"a value of {name} is not of expected type: {expected}"
        raise _make_row_error(rows, lambda row: try_pack([row]) is None, message)
    return numbers.reshape(len(rows), size)


def _build_sparse_batch(ids: np.ndarray, values: np.ndarray, feature_count: int) -> SparseBatch:
    if ids.shape != values.shape:
        raise DataError(f"ids has shape {ids.shape}, but values has {values.shape}")
    if (is_invalid := (ids < 0) | (ids >= feature_count)).any():
        message = f"id {ids[is_invalid][0]} is out of range; ids run from 0 to {feature_count - 1}"
        raise _make_row_error(is_invalid, np.any, message)
    ordered = np.sort(np.where(values != 0, ids, -1), axis=1)  # a padding id may repeat
    if (is_repeat := (ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)).any():
        raise _make_row_error(is_repeat, np.any, f"id {ordered[:, 1:][is_repeat][0]} is repeated")
    row_offsets = np.arange(len(ids) + 1) * ids.shape[1]
    return SparseBatch(row_offsets, ids.ravel(), values.ravel(), feature_count)


def _make_row_error(rows: Iterable[Any], is_invalid: Callable, message: str) -> RowError:
    return RowError(next(index for index, row in enumerate(rows) if is_invalid(row)), message)


class RecordReader:
    """Reads requests for the signature `records`. Keys match fields as a table's columns do."""

    def __init__(self, encoder: Encoder) -> None:
        self._fields, self._names = encoder.inputs, encoder.input_names
        self._graph_keys = get_input_keys(self._names)  # the SavedModel's input for each name
        self._name_set = set(self._names)

    def has_records(self, request: Request) -> bool:
        """Return whether a request that names no signature holds records."""
        if not isinstance(item := request.first_item, dict):
            return False
        if self._name_set <= item.keys():
            return True
        return "input_x" not in item and any(self._match_keys(list(item)))

    def read_columns(self, request: Request) -> list[Column]:
        """Return a column for each of the encoder's inputs."""
        lists = self._get_value_lists(request)
        row_count = len(lists[0]) if isinstance(lists[0], (list, tuple)) else 0
        for name, values in zip(self._names, lists, strict=True):
            if not isinstance(values, (list, tuple)) or not 0 < len(values) == row_count:
                raise DataError(f"field {name!r} has an unexpected size; give one value a row")
        limits.check_count(limits.MAX_ROWS, row_count, "rows")
        limits.check_count(limits.MAX_VALUES, row_count * len(lists), "values")
        columns = list(map(_build_column, self._fields, lists, strict=True))
        if len(request.body) > limits.SMALL_BODY_BYTES:
            self._require_short_text(columns)
        return columns

    def _get_value_lists(self, request: Request) -> Sequence[Any]:
        is_unnamed = not isinstance(request.first_item, dict) or _is_base64(request.first_item)
        if len(self._names) == 1 and is_unnamed and self._names != ["b64"]:
            return [request.content]
        get_exact, make_getter = _make_getter(self._names), cache(self._make_matching_getter)

        def get_values(record: Any) -> tuple:
            if not isinstance(record, dict):
                raise SchemaError("the signature 'records' takes objects of named fields")
            try:
                return get_exact(record)
            except KeyError:
                return make_getter(tuple(record))(record)

        if not request.is_row_format:
            return get_values(request.content)
        rows: list[tuple] = []
        try:
            for record in request.content:
                rows.append(get_values(record))
        except InputError as error:
            raise RowError(len(rows), str(error)) from None
        return list(zip(*rows, strict=True))

    def _make_matching_getter(self, keys: Sequence[str]) -> Callable[[dict], tuple]:
        if "" in (matched := self._match_keys(keys)):
            name = self._names[matched.index("")]
            raise SchemaError(f"Missing named input: {name!r}; send null for a missing value")
        return _make_getter(matched)

    def _match_keys(self, keys: Sequence[str]) -> list[str]:
        """Return the element of `keys` that matches each field, or "" if none does."""
        names = [self._graph_keys[n] if self._graph_keys[n] in keys else n for n in self._names]
        return ["" if index is None else keys[index] for index in find_columns(keys, names)]

    def _require_short_text(self, columns: Sequence[Column]) -> None:
        total, max_length = 0, limits.MAX_VALUE_CHARACTERS
        for field, column in zip(self._fields, columns, strict=True):
            if field.column_type in MULTI_VALUED_TYPES:  # a repeated list takes memory in each row
                total += np.dot(column.counts, [len(str(value)) for value in column.unique_values])
            if len(column.text) > max_length:
                is_long = [len(str(value)) > max_length for value in column.unique_values]
                if any(is_long):
                    error = column.make_error(is_long, f"over {max_length:,} characters")
                    raise limits.HTTPError(413, f"record {error.row}: {error}")
        unit = "characters in lists and free text"
        limits.check_count(limits.MAX_MULTI_VALUED_CHARACTERS, total, unit)


def _make_getter(keys: Sequence[str]) -> Callable[[dict], tuple]:
    return itemgetter(*keys) if len(keys) > 1 else lambda record: (record[keys[0]],)


def _build_column(field: Field, values: Sequence[Any]) -> Column:
    if not CONTAINER_TYPES.isdisjoint(map(type, values)):
        values = [_flatten_value(field, value, row) for row, value in enumerate(values)]
    return Column.from_converted_values(field.name, values)


def _flatten_value(field: Field, value: Any, row: int, is_token: bool = False) -> Any:
    """Return a list of tokens, or a `{"b64": ...}` object, as text; and a scalar unchanged."""
    if _is_base64(value):
        try:
            return base64.b64decode(value["b64"], validate=True).decode()
        except ValueError, TypeError:
            message = f"field {field.name!r}: b64 must hold UTF-8 text in base64"
            raise RowError(row, message) from None
    if isinstance(value, list) and field.column_type in MULTI_VALUED_TYPES and not is_token:
        return format_list(_flatten_value(field, token, row, is_token=True) for token in value)
    if type(value) in CONTAINER_TYPES:
        raise RowError(row, f"field {field.name!r} must be text, a number, a boolean or null")
    return value


def _is_base64(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"b64"}
