"""The output of `predict` and `recommend`: ID columns, Parquet, and CSV with formulas escaped."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from fmchurn.data.column import Column
from fmchurn.data.values import CURRENCY_SYMBOLS, Value, format_value, normalize_value
from fmchurn.exceptions import SchemaError, format_count
from fmchurn.io.files import PARQUET_SUFFIXES, InputFile
from fmchurn.io.table import TableOptions
from fmchurn.preprocessing import batches
from fmchurn.utils.filesystem import open_output

FORMULA_PREFIXES = "=+-@＝＋－＠"
# In a locale whose list separator is not a comma, a spreadsheet ignores CSV's quotes and splits a
# value at any of these, so each segment can be a formula.
SEGMENT_SEPARATORS = ";\t\r\n"
_SEGMENT = re.compile(f"[^{SEGMENT_SEPARATORS}]+")
_FORMULA = re.compile(rf"[\s\"]*[{re.escape(FORMULA_PREFIXES)}]")
_NUMBER = re.compile(rf"(?i)\s*[-+][{CURRENCY_SYMBOLS}]?([.,]?\d[\d.,]*(e[-+]?\d+)?%?|inf)\s*")
# By first UTF-8 byte, whether text can match `_FORMULA`. Some spaces are not ASCII.
_CAN_START_FORMULA = np.isin(np.arange(256), [*range(0x21), *b'"=+-@', *b"\xc2\xe1\xe2\xe3\xef"])


@dataclass(frozen=True)
class ScoringJob:
    """The input and the output of `predict_files` or `recommend_files`."""

    files: Sequence[InputFile]
    table_options: TableOptions = TableOptions()
    output: str | None = None  # None: standard output
    keep: Sequence[str] = ()  # input columns to copy to the output
    allow_unknown: bool = False

    @property
    def is_parquet(self) -> bool:
        return Path(self.output or "").suffix.lower() in PARQUET_SUFFIXES

    def make_source(self, required_columns: Mapping[str, str] = {}) -> batches.FileSource:
        """Return the input, which must have the columns in `keep` and in `required_columns`."""
        options = replace(self.table_options, keeps_types=self.is_parquet)
        required = dict.fromkeys(self.keep, "check `keep`") | dict(required_columns)
        return batches.FileSource(self.files, options, required)

    def write_output(
        self, tables: Iterable[pa.Table], report: batches.InputReport, *other_inputs: InputFile
    ) -> list[str]:
        """Write all of `tables`, or nothing if there is an error. Return the writer's notes."""
        with open_output(self.output, [file.path for file in (*self.files, *other_inputs)]) as file:
            notes = (write_parquet if self.is_parquet else write_csv)(tables, file)
            if not self.allow_unknown:
                hint = "check that the model is for this data, or set `allow_unknown`"
                report.require_known(self.files[0], hint)
        return notes


@dataclass(frozen=True)
class IdColumns:
    """Selects the columns that precede the scores: the IDs, and those in `job.keep`."""

    job: ScoringJob
    adds_location: bool = False  # if the table has no ID: `line`, and `file` if there are several
    user_columns: Sequence[str] = ()  # also added if the table has no ID
    time_columns: Sequence[str] = ()  # are copied like IDs, but do not count as ones

    def extract(self, batch: batches.EncodedBatch) -> dict[str, pa.Array]:
        """Return each of those columns by name, with shape [row_count]."""
        names, location = list(self.job.keep), {}
        time_names = {c.name for c in map(batch.get_column, self.time_columns) if c}
        if self.adds_location and all(column.name in time_names for column in batch.id_columns):
            assert batch.file and batch.get_line_numbers
            row_indices = batch.first_row + np.arange(len(batch.rows))
            if len(self.job.files) > 1:
                location["file"] = pa.repeat(batch.file.name, len(row_indices))
            location["line"] = pa.array(batch.get_line_numbers(row_indices))
            names = [*self.user_columns, *names]
        columns = [*batch.id_columns, *filter(None, map(batch.get_column, names))]
        return location | _rename_inputs({c.name: _to_arrow(c) for c in columns}, location)


def join_columns(input_columns: Mapping[str, Any], output_columns: Mapping[str, Any]) -> pa.Table:
    """Return a table of both. An input column with an output column's name is renamed."""
    return pa.table(_rename_inputs(input_columns, output_columns) | dict(output_columns))


def to_string_array(values: Sequence[Value]) -> pa.Array:
    """Return `values` as an Arrow array of strings."""
    return pa.array([v if isinstance(v, str) else format_value(v) for v in values], pa.string())


def write_csv(tables: Iterable[pa.Table], file: IO[bytes]) -> list[str]:
    """Write the tables as one file, and return a note if any values were escaped."""
    header, escaped_count = None, 0
    options = pyarrow.csv.WriteOptions(include_header=False)
    for table in tables:
        if header is None:
            header = table.column_names
            file.write(",".join(map(_format_header_name, header)).encode() + b"\n")
        _require_same_columns(table.column_names, header)
        columns, counts = zip(*map(escape_column, table.columns), strict=True)
        escaped_count += sum(counts)
        pyarrow.csv.write_csv(pa.table(list(columns), header), file, options)
    note = (
        f"escaped {format_count(escaped_count, 'value')} with an apostrophe, as a spreadsheet "
        "would run such text as a formula; `output=NAME.parquet` keeps every value exact"
    )
    return [note] if escaped_count else []


def write_parquet(tables: Iterable[pa.Table], file: IO[bytes]) -> list[str]:
    """Write the tables as one file. Return no notes, as nothing is escaped."""
    from pyarrow import parquet

    first = next(tables := iter(tables), pa.table({}))
    with parquet.ParquetWriter(file, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(cast_like(table, first))
    return []


def cast_like(table: pa.Table, first: pa.Table) -> pa.Table:
    """Return `table` with the column names and types of `first`, which is from an earlier part."""
    _require_same_columns(table.column_names, first.column_names)
    try:
        return table.rename_columns(first.column_names).cast(first.schema)
    except pa.ArrowException as error:
        raise SchemaError(f"the parts of the table differ in a column's type ({error})") from None


def escape_formula(text: str) -> str:
    """Return `text` with an apostrophe before each segment that a spreadsheet would evaluate."""

    def escape_segment(match: re.Match[str]) -> str:
        is_formula = _FORMULA.match(match[0]) and not _NUMBER.fullmatch(match[0])
        return f"'{match[0]}" if is_formula else match[0]

    escaped = _SEGMENT.sub(escape_segment, text)
    return f"'{escaped}" if text.startswith(("\t", "\r")) else escaped


def escape_column(column: pa.ChunkedArray) -> tuple[pa.ChunkedArray | pa.Array, int]:
    """Return the column with its text escaped, and the count of rows that changed."""
    if column.type != pa.string() or not any(map(_can_have_formula, column.chunks)):
        return column, 0
    encoded = column.combine_chunks().dictionary_encode()
    texts = encoded.dictionary.to_pylist()
    escaped = list(map(escape_formula, texts))
    is_changed = np.array([new != old for new, old in zip(escaped, texts, strict=True)], bool)
    changed_count = int(is_changed[encoded.indices.drop_null().to_numpy()].sum())
    return pa.array(escaped, pa.string()).take(encoded.indices), changed_count


def _can_have_formula(array: pa.Array) -> bool:
    """A fast test of the array's buffers. It is false for most columns."""
    _, offsets, data = array.buffers()
    text = data.to_pybytes() if data else b""
    starts = np.frombuffer(offsets, np.int32)[array.offset :][: len(array)]
    first_bytes = np.frombuffer(text, np.uint8)[starts[starts < len(text)]]
    has_separator = any(byte in text for byte in SEGMENT_SEPARATORS.encode())
    return has_separator or bool(_CAN_START_FORMULA[first_bytes].any())


def _format_header_name(name: str) -> str:
    return name if name.isidentifier() else '"' + escape_formula(name).replace('"', '""') + '"'


def _require_same_columns(names: Sequence[str], expected: Sequence[str]) -> None:
    if list(map(normalize_value, names)) != list(map(normalize_value, expected)):
        raise SchemaError("the parts of the table differ in their ID columns")


def _rename_inputs(inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> dict[str, Any]:
    return {batches.resolve_name_collision(outputs, name): inputs[name] for name in inputs}


def _to_arrow(column: Column) -> pa.Array:
    if column.array is not None:
        return column.array
    return to_string_array(column.unique_values).take(column.value_indices)
