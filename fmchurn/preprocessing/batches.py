"""Encoded batches from files, DataFrames and records: the input of every way of scoring."""

import warnings
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from fmchurn.data.column import Column
from fmchurn.data.dataset import SparseBatch
from fmchurn.exceptions import ModelError, RowError, SchemaError, format_names
from fmchurn.io import libsvm
from fmchurn.io.files import InputFile
from fmchurn.io.readers import make_no_rows_error, open_tables
from fmchurn.io.table import DataFrameReader, TableOptions, TableReader, find_column, find_columns
from fmchurn.preprocessing import validation
from fmchurn.preprocessing.encoder import EncodedRows, Encoder, Field
from fmchurn.preprocessing.locale import LocaleResolver
from fmchurn.preprocessing.targets import read_weights
from fmchurn.preprocessing.validation import MIN_MISMATCH_COUNT


class ColumnIndices(NamedTuple):
    """The indices of an encoder's columns in one table."""

    fields: list[int]  # in the order of `Encoder.inputs`
    ids: list[int]
    label: int | None


@dataclass(frozen=True)
class InputSpec:
    """The input that a model takes."""

    encoder: Encoder | None  # None: libsvm only
    has_numeric_label: bool = False
    libsvm_feature_count: int = 0  # 0: tables only
    libsvm_dtype: type = np.float32


@dataclass(frozen=True)
class FileSource:
    """The parts of one table, or libsvm files."""

    files: Sequence[InputFile]
    options: TableOptions = TableOptions()
    required_columns: Mapping[str, str] = field(default_factory=dict)  # name -> hint if absent
    reads_weights: bool = False  # from the encoder's `weight_column`, if the table has it


class InputReport:
    """Accumulates the notes and the unknown values of one call of `iter_encoded_batches`."""

    def __init__(self, encoder: Encoder | None) -> None:
        self.unknown_values = validation.UnknownValueCounter(encoder or Encoder([]))
        self.reader_notes: list[str] = []

    def get_notes(self) -> list[str]:
        """Return a line for each choice of the reader, and for each field with unknown values."""
        return self.reader_notes + self.unknown_values.get_notes()

    def require_known(self, source: object, hint: str, min_count: int = MIN_MISMATCH_COUNT) -> None:
        """Raise if most values of a low-cardinality field were unknown, and `min_count` or more."""
        self.unknown_values.require_mostly_known(source, min_count, hint)


class EncodedBatch(NamedTuple):
    """Consecutive encoded rows, with the columns that they came from. libsvm has no columns."""

    rows: SparseBatch
    input_columns: Sequence[Column] = ()
    unknown_masks: Mapping[str, np.ndarray] = {}  # as in `EncodedRows`
    # The rest is for files only.
    file: InputFile | None = None
    first_row: int = 0  # in `file`
    get_line_numbers: Callable[[np.ndarray], np.ndarray] | None = None  # from row indices in `file`
    add_error_location: Callable[[], AbstractContextManager] = nullcontext  # to a `RowError`
    id_columns: Sequence[Column] = ()
    label_column: Column | None = None
    columns: Sequence[Column] = ()  # all that the table has

    def get_column(self, name: str | None) -> Column | None:
        """Return the table's column of that name, or None."""
        index = find_column([column.name for column in self.columns], name) if name else None
        return None if index is None else self.columns[index]

    def parse_times(self, encoder: Encoder | None) -> np.ndarray:
        """Return each row's time, or NaN if the model or the table has none; shape [row_count]."""
        columns = [self.get_column(field.name) for field in encoder.time_inputs] if encoder else []
        if encoder and columns and all(columns):
            with suppress(RowError):  # an ambiguous date matters only if the features use it
                return encoder.parse_times(list(filter(None, columns)))
        return np.full(len(self.rows), np.nan)

    def require_label(self, encoder: Encoder) -> Column:
        """Return `label_column`, or raise if the table has none."""
        if self.label_column is None:
            name = encoder.label or "at the end"
            raise SchemaError(f"{self.file} has no label column {name}; add it")
        return self.label_column


def iter_encoded_batches(
    source: FileSource | DataFrameReader | Sequence[Column], spec: InputSpec, report: InputReport
) -> Iterator[EncodedBatch]:
    """Yield the rows of `source`, validated and encoded. Every way of scoring reads through this.

    A sequence of columns holds a request's records, in the order of the encoder's inputs.
    """
    if isinstance(source, FileSource):
        row_count = 0
        for batch in _open_batches(source, spec, report):
            row_count += len(batch.rows)
            yield batch
        if not row_count:
            raise make_no_rows_error(source.files)
        return
    assert spec.encoder
    if not isinstance(source, DataFrameReader):
        yield _encode_columns(spec.encoder, source, report)[0]
        return
    indices = match_columns(spec.encoder, source.names, source.file)
    if source.row_count:
        columns = list(map(source.read_column, indices.fields))
        resolver = LocaleResolver(spec.encoder.inputs, lambda: [columns])
        with source.add_error_location():
            resolver.apply(columns)
            batch, _ = _encode_columns(spec.encoder, columns, report)
        report.reader_notes += resolver.get_notes()
        yield batch


def encode_frame(encoder: Encoder, frame: Any) -> SparseBatch:
    """Return the rows of a pandas DataFrame, with a Python warning for each note on them."""
    report = InputReport(encoder)
    batch = next(iter_encoded_batches(DataFrameReader(frame), InputSpec(encoder), report), None)
    for note in report.get_notes():
        warnings.warn(note, stacklevel=3)
    return batch.rows if batch else SparseBatch.from_matrix(np.zeros((0, encoder.feature_count)))


def match_columns(encoder: Encoder, names: Sequence[str], source: object) -> ColumnIndices:
    """Return the indices of the encoder's columns in `names`. IDs and the label may be absent."""
    if encoder.is_positional:
        field_count = len(encoder.fields)
        if len(names) not in (field_count + 1, field_count + 2):
            raise SchemaError(
                f"{source} has {len(names)} columns, but the feature index, which has no column "
                f"names, expects an ID, {field_count} fields and a label; check the feature index"
            )
        label = field_count + 1 if len(names) > field_count + 1 else None
        return ColumnIndices(list(range(1, field_count + 1)), [0], label)
    expected = [*encoder.input_names, *encoder.id_columns, *filter(None, [encoder.label])]
    matches = zip(expected, find_columns(names, expected), strict=True)
    indices = {name: index for name, index in matches if index is not None}
    if missing := [name for name in encoder.input_names if name not in indices]:
        raise SchemaError(
            f"{source} has no column {format_names(missing, 5)}; add it, or check the header, "
            "`sep` and the model or feature index"
        )
    fields = [indices[name] for name in encoder.input_names]
    ids = [indices[name] for name in encoder.id_columns if name in indices]
    return ColumnIndices(fields, ids, indices.get(encoder.label) if encoder.label else None)


def resolve_name_collision(output_names: Container[str], name: str) -> str:
    """Return the name of the input column `name` in an output that also has `output_names`."""
    return f"input_{name}" if name in output_names else name


def _encode_columns(
    encoder: Encoder, columns: Sequence[Column], report: InputReport
) -> tuple[EncodedBatch, EncodedRows]:
    encoded = encoder.transform(columns)
    report.unknown_values.add(columns, encoded)
    return EncodedBatch(encoded.rows, columns, encoded.unknown_masks), encoded


def _open_batches(
    source: FileSource, spec: InputSpec, report: InputReport
) -> Iterator[EncodedBatch]:
    first_file = source.files[0]
    if spec.libsvm_feature_count and libsvm.is_libsvm_file(first_file):
        for hint in source.required_columns.values():
            raise SchemaError(f"{first_file} is libsvm, which has no named columns; {hint}")
        return chain.from_iterable(_iter_libsvm_batches(f, spec, report) for f in source.files)
    if not spec.encoder:
        raise ModelError(
            "the model has no feature index, so it scores libsvm files only; "
            f"transform {first_file} first, or train with `featindex`"
        )
    return _iter_table_batches(source, spec.encoder, spec.has_numeric_label, report)


def _iter_table_batches(
    source: FileSource, encoder: Encoder, has_numeric_label: bool, report: InputReport
) -> Iterator[EncodedBatch]:
    # A numeric label has a locale format too: that of the other numbers in the training file.
    decimal = next((f.locale_format for f in encoder.fields if f.column_type == "number"), None)
    label_type = "number" if has_numeric_label else "category"
    fields = [*encoder.inputs, Field(str(encoder.label), 0, {}, label_type, locale_format=decimal)]
    open_parts = partial(open_tables, source.files, source.options, encoder.input_names)

    def iter_parsed_columns(tables: Iterable[TableReader]) -> Iterator[list[Column]]:
        for table in tables:
            indices = match_columns(encoder, table.names, table.file)
            yield from (_select_parsed_columns(block, indices) for block in table.iter_blocks())

    all_parts = None  # the fallback for a part whose own values show no locale format
    if len(source.files) > 1:
        all_parts = LocaleResolver(fields, lambda: iter_parsed_columns(open_parts()))
    for table in open_parts():
        read_part, formats = partial(iter_parsed_columns, [table]), source.options.locale_formats
        resolver = LocaleResolver(fields, read_part, formats, table.decimal_hint, all_parts)
        with table.add_error_location():
            yield from _iter_part_batches(table, source, encoder, resolver, report)
        notes = table.get_notes() + resolver.get_notes()
        report.reader_notes += [note for note in notes if note not in report.reader_notes]


def _iter_part_batches(
    table: TableReader,
    source: FileSource,
    encoder: Encoder,
    resolver: LocaleResolver,
    report: InputReport,
) -> Iterator[EncodedBatch]:
    indices = match_columns(encoder, table.names, table.file)
    required = [table.require_column(*item) for item in source.required_columns.items()]
    table.require_values(indices.fields + required)
    used = indices.fields if indices.label is None else [*indices.fields, indices.label]
    summary_rows = validation.SummaryRowDetector()
    for columns in table.iter_blocks():
        resolver.apply(_select_parsed_columns(columns, indices))
        batch, encoded = _encode_columns(encoder, [columns[i] for i in indices.fields], report)
        values = validation.get_field_values(encoder, batch.input_columns, encoded)
        summary_rows.add(values, validation.select_id_columns(columns, used, indices.ids))
        validation.reject_description_rows(values)
        batch = batch._replace(
            file=table.file,
            first_row=columns[0].first_row,
            get_line_numbers=table.get_line_numbers,
            add_error_location=table.add_error_location,
            id_columns=[columns[i] for i in indices.ids],
            label_column=None if indices.label is None else columns[indices.label],
            columns=columns,
        )
        if source.reads_weights and (weights := batch.get_column(encoder.weight_column)):
            batch = batch._replace(rows=replace(batch.rows, weights=read_weights(weights)))
        yield batch
    summary_rows.check_ends()


def _select_parsed_columns(columns: Sequence[Column], indices: ColumnIndices) -> list[Column]:
    """Return the encoder's inputs, and then the label or a blank column."""
    blank = Column.from_converted_values("", [None])
    label = blank if indices.label is None else columns[indices.label]
    return [*(columns[i] for i in indices.fields), label]


def _iter_libsvm_batches(
    file: InputFile, spec: InputSpec, report: InputReport
) -> Iterator[EncodedBatch]:
    is_labeled, first_row = libsvm.has_libsvm_labels(file), 0
    if not is_labeled:
        report.reader_notes.append(
            f"{file}: read as unlabeled, with a row for each line and its first token as a "
            "feature. If that token is XGBoost's label:weight, remove the weights"
        )
    hint = "check that this is the right model"
    validate = libsvm.make_index_validator(spec.libsvm_feature_count, hint)
    read_lines = cache(partial(libsvm.read_line_numbers, file))  # a second pass, so on demand
    blocks = libsvm.read_libsvm([file], validate, is_labeled=is_labeled, dtype=spec.libsvm_dtype)
    for rows in filter(len, blocks):
        rows = rows if is_labeled else replace(rows, labels=None)
        yield EncodedBatch(rows, (), {}, file, first_row, lambda indices: read_lines()[indices])
        first_row += len(rows)
