"""The table reader interface, column lookup by name, and the Parquet and DataFrame readers."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fmchurn.data.column import Column, decode_dictionary
from fmchurn.data.values import Value, format_value, get_canonical_key, normalize_text, to_value
from fmchurn.exceptions import DataError, RowError, SchemaError, format_count, format_names
from fmchurn.io.files import InputFile, translate_read_errors
from fmchurn.utils.resources import prefetch

BLOCK_ROW_COUNT = 50_000  # maximum rows in a block read from Parquet
# Between a letter and a letter or digit, so that `x1_1` is not `x11` and `_id` is not `id`.
NAME_SEPARATORS = re.compile(r"(?<=[^\W\d_])[-_. ]+(?=[^\W_])|(?<=\d)[-_. ]+(?=[^\W\d_])")
WEEKDAYS = ["SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT"]
# pandas frequency -> the NumPy unit that a Period's ordinal counts from 1970.
PERIOD_UNITS = {unit: unit for unit in ("Y", "M", "D", "h", "s", "ms", "us", "ns")} | {"min": "m"}
# The names in pandas 1.
PERIOD_UNITS |= {"A": "Y", "H": "h", "T": "m", "S": "s", "L": "ms", "U": "us", "N": "ns"}


@dataclass(frozen=True)
class TableOptions:
    """The user's settings for reading a table. A value of None is inferred from the data."""

    encoding: str = "utf-8"
    sep: str | None = None
    sheet: str | None = None
    header: bool = True
    decimal: str | None = None
    date_order: str | None = None
    keeps_types: bool = False  # whether a Parquet column keeps its typed `array`, for exact output

    @property
    def locale_formats(self) -> dict[str, str | None]:
        return {"number": self.decimal, "date": self.date_order}


def normalize_name(name: str) -> str:
    """Return a column name without letter case, padding or the separators between its words."""
    return NAME_SEPARATORS.sub("", normalize_text(name))


def find_column(names: Sequence[str], name: str) -> int | None:
    """Return the index of `name` under the strictest normalization that matches it, or None."""
    for normalize in (str, normalize_text, get_canonical_key, normalize_name):
        key = normalize(name)
        indices = [i for i, candidate in enumerate(names) if normalize(candidate) == key != ""]
        if len(indices) > 1:
            raise SchemaError(f"{len(indices)} columns are named {name!r}; rename all but one")
        if indices:
            return indices[0]
    return None


def find_columns(names: Sequence[str], required: Sequence[str]) -> list[int | None]:
    """Return the index of each of `required`, or None. A column that matches several of them is
    assigned only to one that it equals apart from letter case and padding."""
    indices = {name: find_column(names, name) for name in required}
    match_counts = Counter(indices.values())
    for name, i in indices.items():
        if i is not None and match_counts[i] > 1:
            indices[name] = i if normalize_text(names[i]) == normalize_text(name) else None
    return [indices[name] for name in required]


class RowLocator:
    """A source of rows that can be traced to a file and a line."""

    def locate_row(self, row: int) -> str:
        """Return the location of a zero-based data row, such as `a.csv, line 7`."""
        raise NotImplementedError

    @contextmanager
    def add_error_location(self) -> Iterator[None]:
        """Convert a `RowError` into a `DataError` whose message starts with the row's location."""
        try:
            yield
        except RowError as error:
            raise DataError(f"{self.locate_row(error.row)}: {error}") from None


class TableReader(RowLocator):
    """The named columns of one file. Each subclass reads one format."""

    location_unit = "row"

    def __init__(self, file: InputFile, options: TableOptions, expected: Sequence[str]) -> None:
        """`expected` are column names that help to identify the header row and the sheet."""
        self.file, self.options = file, options
        self.index_columns: list[int] = []  # pandas' index, or R's row names
        self.categorical_columns: list[int] = []  # those of pandas' dtype `category`
        self.decimal_hint: str | None = None  # the decimal separator that the delimiter suggests
        self._notes: list[str] = []
        self._empty_row_count = 0
        self._header = self._read_header(expected)
        self._partition = {n: value for n, value in file.partition.items() if n not in self._header}
        self.names = [*self._header, *self._partition]

    def require_column(self, name: str, hint: str) -> int:
        """Return the index of the column `name`, or raise a `SchemaError` that ends with `hint`."""
        if (index := find_column(self.names, name)) is None:
            names = format_names(self.names, 8)
            raise SchemaError(f"{self.file} has no column {name!r} (it has {names}); {hint}")
        return index

    def require_values(self, indices: Iterable[int]) -> None:
        """Raise if these columns display values that cannot be read from the file."""

    def align_columns(self, first: TableReader) -> Sequence[int]:
        """Return this part's index of each column of `first`, the table's first part."""
        if self.names == first.names:
            return range(len(self.names))
        hint = "the parts of a table must have the same columns"
        for name in self.names:
            first.require_column(name, hint)
        return [self.require_column(name, hint) for name in first.names]

    def iter_blocks(self) -> Iterator[list[Column]]:
        """Yield all the columns, for one non-empty block of consecutive rows at a time."""
        first_row = 0
        with translate_read_errors(self.file):
            for columns in self._read_blocks():
                if row_count := len(columns[0].value_indices):
                    zeros = np.zeros(row_count, np.int32)
                    columns += [Column(n, [value], zeros) for n, value in self._partition.items()]
                    for column in columns:
                        column.first_row = first_row
                    yield columns
                    first_row += row_count

    def estimate_block_count(self) -> float:
        """Return the approximate number of blocks, without reading them."""
        return 1

    def get_notes(self) -> list[str]:
        """Return a line for each thing that the reader chose or skipped. Call it after reading."""
        count = self._empty_row_count
        skipped = [f"skipped {format_count(count, 'empty row')}"] if count else []
        return [f"{self.file}: {note}" for note in self._notes + skipped]

    def get_line_numbers(self, rows: np.ndarray) -> np.ndarray:
        """Return the one-based line of each of `rows`, which must have been read already."""
        return rows + 1

    def locate_row(self, row: int) -> str:
        return self._format_location(row + 1)

    def _format_location(self, line: int) -> str:
        return f"{self.file}, {self.location_unit} {line}"

    def _read_header(self, expected: Sequence[str]) -> list[str]:
        """Return the column names that the file itself contains."""
        raise NotImplementedError

    def _read_blocks(self) -> Iterator[list[Column]]:
        raise NotImplementedError


class ParquetReader(TableReader):
    """A Parquet file. pandas Periods are decoded without importing pandas."""

    def estimate_block_count(self) -> float:
        return self._open_file().metadata.num_rows / BLOCK_ROW_COUNT

    def _open_file(self) -> Any:
        import pyarrow.parquet

        # By default Spark's timestamps are read in nanoseconds, which overflow after the year 2262.
        return pyarrow.parquet.ParquetFile(self.file.content, coerce_int96_timestamp_unit="us")

    def _read_header(self, expected: Sequence[str]) -> list[str]:
        schema = self._open_file().schema_arrow
        index_names = (schema.pandas_metadata or {}).get("index_columns", [])
        self.index_columns = [i for i, name in enumerate(schema.names) if name in index_names]
        columns = (schema.pandas_metadata or {}).get("columns", [])
        names = {c.get("field_name") for c in columns if c.get("pandas_type") == "categorical"}
        self.categorical_columns = [i for i, name in enumerate(schema.names) if name in names]
        return schema.names

    def _read_blocks(self) -> Iterator[list[Column]]:
        for batch in prefetch(self._open_file().iter_batches(BLOCK_ROW_COUNT)):
            yield list(map(self._read_column, batch.schema, batch, strict=True))

    def _read_column(self, field: pa.Field, array: pa.Array) -> Column:
        array = decode_dictionary(array)
        if not (frequency := _get_period_frequency(field)):
            column = Column.from_arrow(field.name, array)
            return replace(column, array=array) if self.options.keeps_types else column
        column = Column.from_arrow(field.name, getattr(array, "storage", array))
        texts = [_format_period(ordinal, frequency) for ordinal in column.unique_values]
        return replace(column, unique_values=texts, period_ordinals=column.unique_values)


def _get_period_frequency(field: pa.Field) -> str | None:
    """Return a frequency such as `Q-DEC`, or None if the field does not contain Periods."""
    if getattr(field.type, "extension_name", None) == "pandas.period":  # pandas is imported
        return field.type.freq
    if (field.metadata or {}).get(b"ARROW:extension:name") == b"pandas.period":
        return json.loads(field.metadata[b"ARROW:extension:metadata"])["freq"]
    return None


def _format_period(ordinal: Value, frequency: str) -> Value:
    """Return text that parses to the same value as pandas' CSV output, or None for a null."""
    if not isinstance(ordinal, int):
        return None
    unit, _, anchor = frequency.lstrip("0123456789").partition("-")
    if unit == "Q":
        return f"{1970 + ordinal // 4}Q{ordinal % 4 + 1}"
    if unit == "W":
        last_day = date(1969, 12, 28) + timedelta(7 * ordinal + WEEKDAYS.index(anchor))
        return f"{last_day - timedelta(6)}/{last_day}"
    if not (numpy_unit := PERIOD_UNITS.get(unit)):
        raise DataError(f"Periods of frequency {frequency!r} are not supported; convert to dates")
    text = str(np.datetime64(ordinal, numpy_unit)).replace("T", " ")  # type: ignore[call-overload]
    return f"{text}:00" if numpy_unit == "h" else text


def is_data_frame(data: Any) -> bool:
    """Return whether `data` is a pandas DataFrame, without importing pandas."""
    return hasattr(data, "iloc") and hasattr(data, "columns")


def format_column_name(label: Any) -> str:
    """Return the text of a pandas column label, which may have any type."""
    return format_value(to_value(label))


class DataFrameReader(TableReader):
    """A pandas DataFrame, which is never modified. `name` identifies it in messages."""

    def __init__(self, frame: Any, name: str = "the DataFrame") -> None:
        if not is_data_frame(frame):
            raise DataError(f"expected a pandas DataFrame, not a {type(frame).__name__}")
        self._frame, self._added_series, self.row_count = frame, list[Any](), len(frame)
        super().__init__(InputFile(name, Path()), TableOptions(), ())

    def get_series(self, index: int) -> Any:
        """Return the column at `index` as a pandas Series."""
        added_index = index - self._frame.shape[1]
        return self._frame.iloc[:, index] if added_index < 0 else self._added_series[added_index]

    def read_column(self, index: int) -> Column:
        """Return the column at `index`, with all its rows."""
        return Column.from_series(self.names[index], self.get_series(index))

    def add_column(self, name: str, series: Any) -> str:
        """Append a column, and return its name, which is made unique with trailing underscores."""
        while find_column(self.names, name) is not None:
            name += "_"
        self.names.append(name)
        self._added_series.append(series)
        return name

    def locate_row(self, row: int) -> str:
        return self._format_location(self._frame.index[row])

    def _read_header(self, expected: Sequence[str]) -> list[str]:
        dtypes = enumerate(self._frame.dtypes)
        self.categorical_columns = [i for i, dtype in dtypes if dtype.name == "category"]
        return list(map(format_column_name, self._frame.columns))

    def _read_blocks(self) -> Iterator[list[Column]]:
        if self.row_count:
            yield list(map(self.read_column, range(len(self.names))))
