"""The article's feature index (`FIELD:VALUE INDEX` lines), and the table-to-libsvm transform."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa

from fmchurn.data.categories import CategoryLookup, assign_categories, count_categories
from fmchurn.data.column import Column
from fmchurn.data.dataset import SparseBatch
from fmchurn.data.labels import Labels, format_number
from fmchurn.data.values import format_value, get_canonical_key
from fmchurn.exceptions import DataError, InputError, LabelError, ParameterError, SchemaError
from fmchurn.io.csv import load_csv_parser
from fmchurn.io.files import resolve_input_files
from fmchurn.io.readers import make_no_rows_error, open_tables
from fmchurn.io.table import TableOptions
from fmchurn.preprocessing.batches import FileSource, InputReport, InputSpec, iter_encoded_batches
from fmchurn.preprocessing.column_types import is_identifier
from fmchurn.preprocessing.encoder import Encoder, Field
from fmchurn.preprocessing.targets import encode_label_values, fit_binary_labels, require_labels
from fmchurn.utils.filesystem import create_backup, open_atomic

COLUMNS_PREFIX = "# columns: "  # followed by the ID, field and label names, as a CSV row
LABELS_PREFIX = "# labels: "  # followed by the labels that are written as 1 and as 0, as JSON
MISMATCH_HINT = "check that indices count from 0, and that `featindex` produced this file"
MIN_UNKNOWN_COUNT = 5  # unknown values that a column needs before the transform rejects it


@dataclass(frozen=True)
class TransformConfig:
    """The parameters of `transform_tables`, named as the flags of libsvm_transform.py."""

    featindex: str
    build_featindex: bool = False
    label: str | None = None
    positive_label: Sequence[str] = ()


class TransformResult(NamedTuple):
    output: Path
    feature_count: int
    notes: list[str]


def build_feature_index(
    values: Mapping[str, Iterable[str]], id_column: str | None, label: str
) -> Encoder:
    """Return the index of each named column's values. A field's first feature is `other`."""
    fields, oov_index = [], 0
    for name, column_values in values.items():
        texts = [" ".join(value.split()) for value in sorted(column_values, reverse=True)]
        by_key = dict(zip(assign_categories(texts, splits_missing=True), texts, strict=True))
        categories = sorted((text if key else "" for key, text in by_key.items()), key=_to_sort_key)
        vocabulary = {text: oov_index for text in categories if get_canonical_key(text) == "other"}
        categories = [text for text in categories if text not in vocabulary]
        vocabulary |= {text: i for i, text in enumerate(categories, oov_index + 1)}
        fields.append(Field(name, oov_index, vocabulary))
        oov_index += 1 + len(categories)
    return Encoder(fields, [id_column] if id_column else [], label)


def _to_sort_key(text: str) -> list:
    """Return a key for natural order, in which `5-10` precedes `20-50`."""
    parts = re.split(r"(\d+)", text.casefold())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)]


def format_feature_index(index: Encoder) -> str:
    """Return the text of the feature index file."""
    header = io.StringIO()
    names = [*(index.id_columns or [""]), *index.field_names, index.label or ""]
    csv.writer(header, lineterminator="").writerow(" ".join(name.split()) for name in names)
    lines = [COLUMNS_PREFIX + header.getvalue()]
    for number, field in enumerate(index.fields):
        lines.append(f"{number}:other {field.oov_index}")
        lines += [f"{number}:{v} {i}" for v, i in field.vocabulary.items() if i != field.oov_index]
    return "\n".join(lines) + "\n" + _format_labels_line(index.transform_labels)


def _format_labels_line(labels: Labels | None) -> str:
    stored = labels and {"positive": labels.positive, "negative": labels.negative}
    return f"{LABELS_PREFIX}{json.dumps(stored, ensure_ascii=False)}\n" if labels else ""


def read_feature_index(path: Path) -> Encoder:
    """Return the encoder that a feature index file describes."""
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except FileNotFoundError:
        raise DataError(f"{path}: no such file; write one with `build_featindex`") from None
    except UnicodeError:
        raise DataError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    vocabularies: dict[int, dict[str, int]] = {}
    names, labels, used_indices = None, None, set()
    for number, line in enumerate(map(str.strip, lines), 1):
        location = f"{path}, line {number}"
        if line.startswith(COLUMNS_PREFIX):
            names = next(load_csv_parser().reader([line.removeprefix(COLUMNS_PREFIX)]))
        elif line.startswith(LABELS_PREFIX + "{"):
            try:
                stored = json.loads(line.removeprefix(LABELS_PREFIX))
                labels = Labels(stored["positive"], stored["negative"])
            except ValueError, KeyError:
                raise DataError(f"{location}: the labels are malformed; remove the line") from None
        elif line and not line.startswith("#"):
            if not (match := re.fullmatch(r"(\d+):(.*)\s(\d{1,9})", line)):
                raise DataError(f"{location}: expected FIELD:VALUE INDEX; correct the line")
            vocabulary = vocabularies.setdefault(int(match[1]), {})
            value, feature_index = match[2].strip(), int(match[3])
            if feature_index in used_indices or value in vocabulary:
                raise DataError(f"{location}: an index or a value is repeated; remove the line")
            used_indices.add(feature_index)
            vocabulary[value] = feature_index
    count = len(vocabularies)
    for number in range(max(count, 1)):
        if "other" not in vocabularies.get(number, {}):
            raise DataError(f"{path}: field {number} has no `{number}:other INDEX` line; add it")
    if names is not None and len(names) != count + 2:
        message = f"has {len(names)} names, expected an ID, {count} fields and a label"
        raise DataError(f"{path}: the `{COLUMNS_PREFIX.strip()}` line {message}")
    id_column, *field_names, label = names or ["", *(f"field {i}" for i in range(count)), ""]
    fields = [
        Field(n, vocabularies[i]["other"], vocabularies[i]) for i, n in enumerate(field_names)
    ]
    ids = [id_column] if id_column else []
    return Encoder(fields, ids, label or None, is_positional=names is None, transform_labels=labels)


def require_one_hot_fields(index: Encoder, rows: SparseBatch) -> None:
    """Raise unless each row has exactly one feature of each field of `index`, with the value 1."""
    count = len(index.fields)
    if rows.values is None and (rows.lengths == count).all():
        feature_fields = index.feature_fields.astype(np.min_scalar_type(count))
        fields = feature_fields[rows.feature_indices].reshape(-1, count)
        if (fields == np.arange(count)).all() or (np.sort(fields) == np.arange(count)).all():
            return
    message = "the row is not one feature of each field of the feature index"
    raise DataError(f"{message}; {MISMATCH_HINT}")


def is_one_based(index: Encoder, is_used: np.ndarray) -> bool:
    """Return whether the mask `is_used` [feature_count] suggests indices that are 1 too high.

    Such rows pass `require_one_hot_fields` if each field's `other` feature is its last.
    """
    oov_indices, used = [field.oov_index for field in index.fields], np.flatnonzero(is_used)
    keeps_fields = (index.feature_fields[used] == index.feature_fields[used - 1]).all()
    is_shifted = not is_used[0] and keeps_fields and not np.isin(used - 1, oov_indices).any()
    return bool(is_shifted and is_used[oov_indices].any())


def transform_tables(
    jobs: Sequence[Sequence[str]], config: TransformConfig, options: TableOptions
) -> Iterator[TransformResult]:
    """Convert each (table, output) pair of paths to libsvm, and yield its result.

    A new index or label mapping is fitted on the first table, and saved once that is converted.
    """
    sources = [FileSource(resolve_input_files(pattern), options) for pattern, _ in jobs]
    path, is_new = Path(config.featindex), config.build_featindex
    index = _fit_feature_index(sources[0], config.label) if is_new else read_feature_index(path)
    if has_new_labels := bool(config.positive_label) and not index.transform_labels:
        labels = _fit_labels(index, sources[0], config.positive_label)
        index = replace(index, transform_labels=labels)
    elif config.positive_label and index.transform_labels:
        _require_stored_labels(index.transform_labels, config)
    for source, (_, output) in zip(sources, jobs, strict=True):
        inputs = [file.path for file in source.files]
        with open_atomic(Path(output), sources=[*inputs, path]) as stream:
            notes = _write_libsvm(index, source, stream)
            if source is sources[0] and (is_new or has_new_labels):
                notes.append(_write_feature_index(index, path, is_new, inputs))
        yield TransformResult(Path(output), index.feature_count, notes)


def _fit_feature_index(source: FileSource, label: str | None) -> Encoder:
    """Make a field of every column except the label, a row index and a leading ID."""
    tables = open_tables(source.files, source.options, [label or "label"])
    first = next(tables)
    names, row_count = first.names, 0
    label_index = first.require_column(label, "check `label`") if label else len(names) - 1
    values: list[set[str]] = [set() for _ in names]
    for table in chain([first], tables):
        indices = table.align_columns(first)
        for columns in table.iter_blocks():
            row_count += len(columns[0].value_indices)
            for unique_values, i in zip(values, indices, strict=True):
                unique_values.update(map(format_value, columns[i].unique_values))
    if not row_count:
        raise make_no_rows_error(source.files)
    inputs = [i for i in range(len(names)) if i != label_index and i not in first.index_columns]
    id_column, i = None, min(inputs, default=label_index)
    if i < label_index and is_identifier(names[i], len(values[i]), row_count):
        id_column = names[inputs.pop(0)]
    if not inputs:
        raise SchemaError(f"{first.file} has no column besides an ID and a label; check `sep`")
    # `require_column` rejects duplicate names.
    fields = {names[i]: values[first.require_column(names[i], "")] for i in inputs}
    return build_feature_index(fields, id_column, names[label_index])


def _fit_labels(index: Encoder, source: FileSource, positive_label: Sequence[str]) -> Labels:
    counts: Counter[str] = Counter()
    for batch in iter_encoded_batches(source, InputSpec(index), InputReport(index)):
        with batch.add_error_location():
            require_labels(column := batch.require_label(index))
        for value, count in zip(column.unique_values, column.counts.tolist(), strict=True):
            counts[format_value(value)] += count
    try:
        return fit_binary_labels(count_categories(list(counts), counts.values()), positive_label)
    except LabelError as error:  # read the table again, to report the line
        for batch in iter_encoded_batches(source, InputSpec(index), InputReport(index)):
            column = batch.require_label(index)
            if any(mask := [c == error.label for c in assign_categories(column.unique_values)]):
                with batch.add_error_location():
                    raise column.make_error(mask, str(error)) from None
        raise
    except InputError as error:
        raise error.add_context(source.files[0]) from None


def _require_stored_labels(stored: Labels, config: TransformConfig) -> None:
    if set(map(CategoryLookup(stored.classes).find, config.positive_label)) != set(stored.positive):
        message = f"{config.featindex} is for `positive_label={','.join(stored.positive)}`"
        hint = f"to change that, remove its `{LABELS_PREFIX.strip()}` line"
        raise ParameterError("positive_label", config.positive_label, f"{message}; {hint}")


def _write_feature_index(index: Encoder, path: Path, is_new: bool, inputs: list[Path]) -> str:
    """Write a new index, or append the labels line to the existing file. Return a note."""
    if is_new:
        text = format_feature_index(index).encode()
        note = f"{len(index.fields)} fields, {index.feature_count} features"
        if path.is_file() and path.read_bytes() != text:
            note += f"; the previous index is kept as {create_backup(path)}"
    else:
        labels_line = _format_labels_line(index.transform_labels).encode()
        text, note = path.read_bytes().rstrip() + b"\n" + labels_line, "added the label mapping"
    with open_atomic(path, sources=inputs) as stream:
        stream.write(text)
    return f"wrote {path}: {note}"


def _write_libsvm(index: Encoder, source: FileSource, stream: IO[bytes]) -> list[str]:
    """Write the table as `LABEL INDEX:1 ...` lines, and return the notes on its input."""
    # Arrow gathers each line from a table of tokens. Those of the last field end the line.
    tokens = [f" {i}:1" for i in range(index.feature_count)]
    for i in set(index.fields[-1].feature_indices):
        tokens[i] += "\n"
    feature_tokens = pa.array(tokens, pa.large_string())
    spec, report = InputSpec(index, not index.transform_labels), InputReport(index)
    for batch in iter_encoded_batches(source, spec, report):
        column = batch.require_label(index)
        with batch.add_error_location():
            labels = _encode_labels(column, index.transform_labels)
        label_tokens = pa.array(map(format_number, labels), pa.large_string())
        features = batch.rows.feature_indices.reshape(len(batch.rows), -1)
        order = np.column_stack([index.feature_count + column.value_indices, features]).ravel()
        _, offsets, text = pa.concat_arrays([feature_tokens, label_tokens]).take(order).buffers()
        stream.write(text[: np.frombuffer(offsets, np.int64)[len(order)]])
    file, hint = source.files[0], "the feature index is for other data, so check `featindex`"
    report.require_known(file, hint, MIN_UNKNOWN_COUNT)
    return report.reader_notes + [f"{file}: {note}" for note in report.unknown_values.get_notes()]


def _encode_labels(column: Column, labels: Labels | None) -> np.ndarray:
    """Return each unique value's label. Without `labels`, numbers are kept, and yes/no is 1/0."""
    if labels:
        return encode_label_values(column, labels)
    require_labels(column)
    numbers = column.parse("number").copy()
    if (is_word := np.isnan(numbers)).any():
        numbers[is_word] = encode_label_values(column, Labels(["1"], ["0"]), strict=False)[is_word]
    if (is_invalid := ~np.isfinite(numbers)).any():
        message = "the label {} is not a number; correct the row, or pass `positive_label`"
        raise column.make_error(is_invalid, message)
    return numbers
