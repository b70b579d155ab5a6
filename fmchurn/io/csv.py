"""The reader of delimited text, and the header detection that it shares with workbooks."""

import codecs
import csv
import io
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property
from importlib.util import find_spec, module_from_spec
from itertools import islice, takewhile
from statistics import median, mode
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from fmchurn.data.column import Column
from fmchurn.data.values import format_value, normalize_text, to_value
from fmchurn.exceptions import DataError, ParameterError, format_count
from fmchurn.io.table import TableReader, normalize_name
from fmchurn.utils.resources import prefetch

BLOCK_BYTES = 4 << 20  # text that Arrow parses at a time
MAX_VALUE_LENGTH = 1 << 27  # characters; a longer value is reported as an unclosed quote
SAMPLE_ROW_COUNT = 500  # leading rows from which the separator and the header are inferred
MAX_HEADER_ROW = 100  # the header must be among this many leading non-empty rows
Record = tuple[int, Sequence[Any]]  # a row's first line, counted from 1, and its values


@cache
def load_csv_parser() -> Any:
    """Return a private instance of the C module behind `csv`, which accepts long values.

    `field_size_limit` is module state, so setting it on `csv` would affect the whole process.
    """
    spec: Any = find_spec(csv.reader.__module__)
    spec.loader.exec_module(parser := module_from_spec(spec))
    parser.field_size_limit(MAX_VALUE_LENGTH)
    return parser


def format_values(values: Sequence[Any]) -> list[str]:
    """Return a record's values as text."""
    return [value if isinstance(value, str) else format_value(to_value(value)) for value in values]


class HeaderDetectingReader(TableReader):
    """A table that may have a title above its header, and empty rows."""

    _first_line: int  # of the data

    def get_line_numbers(self, rows: np.ndarray) -> np.ndarray:
        return self._line_numbers[rows]

    def locate_row(self, row: int) -> str:
        return self._format_location(next(islice(self._iter_data_records(), row, None))[0])

    @cached_property
    def _line_numbers(self) -> np.ndarray:
        return np.fromiter((line for line, _ in self._iter_data_records()), int)

    def _make_error(self, line: int, message: str) -> DataError:
        return DataError(f"{self._format_location(line)}: {message}")

    def _iter_records(self) -> Iterator[Record]:
        """Yield each non-empty row. This is slower than `iter_blocks`, but gives line numbers."""
        raise NotImplementedError

    def _iter_data_records(self) -> Iterator[Record]:
        return (record for record in self._iter_records() if record[0] >= self._first_line)

    def _find_header(self, expected: Sequence[str]) -> tuple[list[str], int]:
        """Return the header's values, which are blank with `header=False`, and its line."""
        if not (records := list(islice(self._iter_records(), SAMPLE_ROW_COUNT))):
            raise DataError(f"{self.file} is empty; check that it is the right file")
        lines, rows = [line for line, _ in records], [format_values(row) for _, row in records]
        non_blank = [[value for value in row if value.strip()] for row in rows]
        # A title that is merged across the table repeats in every column. It counts as one value.
        sizes = [1 if len(set(values)) == 1 else len(values) for values in non_blank]
        if not self.options.header:  # skip short titles and comments
            column_count = mode(map(len, rows))
            is_comment = [sizes[i] == 1 or row[0].startswith("#") for i, row in enumerate(rows)]
            i = next(
                i for i, row in enumerate(rows) if len(row) >= column_count or not is_comment[i]
            )
            if i:
                self._notes = [f"skipped {format_count(i, self.location_unit)} above the table"]
            return [""] * max(column_count, len(rows[i])), lines[i] - 1
        candidates, median_size = range(min(len(rows), MAX_HEADER_ROW)), median(sizes)
        full = [
            i for i in candidates if sizes[i] >= min(2, median_size) and sizes[i] > median_size / 2
        ]
        names = set(map(normalize_name, expected))
        matches = [len(names.intersection(map(normalize_name, non_blank[i]))) for i in candidates]
        ranked = sorted(candidates, key=lambda i: (-matches[i], i not in full))
        # Below the first full row, a row that matches an expected name may be data with that value.
        first_full = full[0] if full else len(rows)
        best = next(i for i in ranked if i <= first_full or not _is_data(rows[i], rows[i + 1 :]))
        for i in full:
            if i < best and _is_data(rows[i], rows[best + 1 :]):
                message = f"a data row is above the header in {self.location_unit} {lines[best]}"
                raise self._make_error(lines[i], f"{message}; move the header to the top")
        return rows[best], lines[best]

    def _parse_header(self, values: Sequence[str]) -> list[str]:
        """Return the column names, with `cN` for a blank one, and set `index_columns`."""
        names = [value.strip().strip('"') for value in values]
        if self.options.header:
            leading = list(takewhile(lambda i: not names[i], range(len(names))))
            resaved = [i for i, name in enumerate(names) if re.match(r"Unnamed: 0\b", name)]
            self.index_columns = leading + resaved
        return [name or f"c{i}" for i, name in enumerate(names)]


def _is_data(row: Sequence[str], rows_below: Sequence[Sequence[str]]) -> bool:
    """Return whether half of the row's values recur in their columns, apart from their digits."""

    def mask_digits(text: str) -> str:
        return re.sub(r"[-+]?\d[\d.,]*", "0", normalize_text(text))

    other_rows = [other for other in rows_below if other != row]  # a header may be repeated
    recurs = [
        any(mask_digits(other[index]) == pattern for other in other_rows if index < len(other))
        for index, pattern in enumerate(map(mask_digits, row))
        if pattern
    ]
    return 2 * sum(recurs) >= len(recurs)


class CsvReader(HeaderDetectingReader):
    """Delimited text. Arrow reads the rows; the csv module reads the header and locates errors."""

    location_unit = "line"
    _contiguous_row_count = math.inf  # leading rows that are known to be on consecutive lines

    def estimate_block_count(self) -> float:
        return self.file.estimate_uncompressed_size() / BLOCK_BYTES

    def get_line_numbers(self, rows: np.ndarray) -> np.ndarray:
        are_contiguous = (rows < self._contiguous_row_count).all()
        return rows + self._first_line if are_contiguous else super().get_line_numbers(rows)

    def _read_header(self, expected: Sequence[str]) -> list[str]:
        encoding, sep = self.options.encoding, self.options.sep
        try:
            self._is_utf8 = codecs.lookup(encoding).name.startswith("utf-8")
        except LookupError:
            message = f"`encoding={encoding}` is not an encoding; try cp1252"
            raise ParameterError("encoding", encoding, message) from None
        sep = "\t" if sep in ("\\t", "tab") else sep
        if sep and (len(sep) != 1 or not sep.isascii()):
            raise ParameterError("sep", sep, f"`sep` must be one character, or tab, not {sep!r}")
        self._sep = sep or self._infer_separator()
        self.decimal_hint = {",": ".", ";": ","}.get(self._sep)
        values, line = self._find_header(expected)
        self._first_line = line + 1 + len(re.findall("\r\n?|\n", " ".join(values)))
        has_row_names = self.options.header and self._has_row_names(len(values))
        return self._parse_header(["", *values] if has_row_names else values)

    def _infer_separator(self) -> str:
        """Return the separator that splits the most leading rows into equally many values."""
        scores = {}
        for sep in "\t;,|":  # in order of preference
            row_counts = Counter[int]()
            with suppress(DataError):
                for _, values in islice(self._iter_records(sep), SAMPLE_ROW_COUNT):
                    row_counts[len(values)] += len(values) > 1
            scores[sep] = max(row_counts.values(), default=0)
        return max(scores, key=scores.__getitem__) if any(scores.values()) else ","

    def _has_row_names(self, header_length: int) -> bool:
        """Detect R's row names, which have no header and are either quoted or count from 1."""
        rows = []
        for _, values in islice(self._iter_data_records(), SAMPLE_ROW_COUNT):
            if len(values) != header_length + 1:
                return False
            rows.append(values)
        if not any(row[-1] for row in rows):  # no rows, or a trailing separator on each
            return False
        raw_records = self._iter_records(quoting=csv.QUOTE_NONE)
        first_value = next(row[0] for line, row in raw_records if line >= self._first_line)
        is_numbered = all(row[0] == str(number) for number, row in enumerate(rows, 1))
        return first_value.startswith('"') or (is_numbered and len(rows) > 2)

    def _iter_records(self, sep: str | None = None, **dialect: Any) -> Iterator[Record]:
        parser, encoding = load_csv_parser(), self.options.encoding
        with self.file.open() as stream:
            codec = "utf-8-sig" if self._is_utf8 else encoding
            lines = io.TextIOWrapper(stream, codec, "surrogateescape", newline="")
            reader, line = parser.reader(lines, delimiter=sep or self._sep, **dialect), 1
            try:
                for values in reader:
                    if re.search("[\0\udc80-\udcff]", text := "".join(values)):
                        raise UnicodeError
                    if text.strip():
                        yield line, values
                    line = reader.line_num + 1
            except parser.Error:
                raise self._make_error(line, "a quote is not closed; close or remove it") from None
            except UnicodeError:
                hint = "specify the file's encoding with `encoding` (such as cp1252, gbk or utf-16)"
                raise self._make_error(line, f"this is not {encoding} text; {hint}") from None

    def _validate_records(self) -> int:
        """Raise for the first malformed line. Otherwise, return the largest row size in bytes."""
        max_size = self._contiguous_row_count = 0
        for line, values in self._iter_records(strict=True):
            if line >= self._first_line and len(values) != len(self._header):
                message = f"{len(values)} values where the table has {len(self._header)} columns"
                hint = "correct the row (quote values that contain the separator), or pass `sep`"
                raise self._make_error(line, f"{message}; {hint}")
            max_size = max(max_size, len("".join(values).encode()))
        return max_size

    def _read_blocks(self) -> Iterator[list[Column]]:
        skipped_counts: list[int] = []  # a list, because the prefetch thread appends to it too
        first_row = 0
        for batch in prefetch(self._iter_valid_batches(skipped_counts)):
            columns = list(map(Column.from_arrow, self._header, batch.columns, strict=True))
            if (is_empty := _find_empty_rows(columns)).any():
                skipped_counts.append(int(is_empty.sum()))
                columns = [column.take(~is_empty) for column in columns]
                first_empty_row = first_row + int(is_empty.argmax())
                self._contiguous_row_count = min(self._contiguous_row_count, first_empty_row)
            first_row += len(batch)
            yield columns
        self._empty_row_count = sum(skipped_counts)

    def _iter_valid_batches(self, skipped_counts: list[int]) -> Iterator[pa.RecordBatch]:
        if next(self._iter_data_records(), None) is None:
            return
        yielded_count, max_row_size = 0, None
        try:
            for batch in self._open_batches(BLOCK_BYTES, skipped_counts):
                # Arrow accepts an unclosed quote, and reads the following lines into its value.
                if max_row_size is None and any(map(_has_line_break, batch.columns)):
                    max_row_size = self._validate_records()
                yield batch
                yielded_count += len(batch)
        except pa.ArrowInvalid, UnicodeError:
            # If every line is valid, a row exceeds the block size. Resume with larger blocks.
            block_size = 2 * self._validate_records() + BLOCK_BYTES
            for batch in self._open_batches(block_size, skipped_counts):
                remainder = batch.slice(min(yielded_count, len(batch)))
                yielded_count = max(yielded_count - len(batch), 0)
                arrays = [array.dictionary_decode() for array in remainder.columns]
                yield pa.record_batch(arrays, names=batch.schema.names)

    def _open_batches(self, block_size: int, skipped_counts: list[int]) -> Iterator[pa.RecordBatch]:
        def handle_invalid_row(row: Any) -> str:
            if row.text.replace(self._sep, "").replace('""', "").strip():
                return "error"
            skipped_counts.append(1)
            self._contiguous_row_count = 0
            return "skip"

        types = {str(i): pa.dictionary(pa.int32(), pa.string()) for i in range(len(self._header))}
        read_options = pyarrow.csv.ReadOptions(
            column_names=list(types),
            skip_rows=self._first_line - 1,
            block_size=block_size,
            encoding="utf8" if self._is_utf8 else self.options.encoding,
            use_threads=False,
        )
        parse_options = pyarrow.csv.ParseOptions(
            delimiter=self._sep,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=handle_invalid_row,
        )
        convert_options = pyarrow.csv.ConvertOptions(column_types=types)
        stream = pa.input_stream(self.file.content, "gzip" if self.file.is_gzipped else None)
        return pyarrow.csv.open_csv(stream, read_options, parse_options, convert_options)


def _has_line_break(array: pa.DictionaryArray) -> bool:
    text = (array.dictionary.buffers()[2] or pa.py_buffer(b"")).to_pybytes()
    return b"\n" in text or b"\r" in text


def _find_empty_rows(columns: list[Column]) -> np.ndarray:
    """Return a mask, shape [row_count], of the rows whose values are all blank."""
    is_empty = np.ones(len(columns[0].value_indices), bool)
    for column in sorted(columns, key=lambda column: len(column.unique_values)):
        is_blank = np.array([not str(value).strip() for value in column.unique_values], bool)
        is_empty &= is_blank[column.value_indices]
        if not is_empty.any():
            break
    return is_empty
