"""A dictionary-encoded table column, so that each unique value is parsed once."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from fmchurn.data import datetimes
from fmchurn.data.calendar import MONTH_NUMBERS
from fmchurn.data.categories import TokenizedColumn, tokenize_values
from fmchurn.data.values import (
    Value,
    format_list,
    format_value,
    normalize_value,
    parse_number,
    to_value,
)
from fmchurn.exceptions import RowError, format_names

CONTINUOUS_TYPES = ("number", "date", "duration")
LOCALE_FORMATS = {"number": (".", ","), "date": ("dmy", "mdy")}
AMBIGUITY_HINTS = {
    "number": "pass `decimal=.` or `decimal=,`",
    "date": "write dates as 2024-12-31, or pass `date_order=dmy` or `date_order=mdy`",
}


@dataclass
class Column:
    """One column of a table, or of a block of its rows."""

    name: str
    unique_values: list[Value]  # [unique_count]; each occurs in some row
    value_indices: np.ndarray  # [row_count], into `unique_values`
    first_row: int = 0  # the block's offset in the table
    locale_format: str | None = None  # one of LOCALE_FORMATS, once it is inferred
    is_lenient: bool = False  # values that are invalid in `locale_format` may use the other one
    ticks_per_day: float | None = None  # the unit of an Arrow duration
    first_year: int = datetimes.DEFAULT_FIRST_YEAR  # of the 100 years that two-digit years map to
    period_ordinals: list[Value] | None = None  # [unique_count], for pandas Periods in Parquet
    array: pa.Array | None = None  # the original typed rows, under `TableOptions.keeps_types`
    _cache: dict[tuple, Any] = field(default_factory=dict, repr=False)  # parsed values and tokens

    @classmethod
    def from_converted_values(cls, name: str, values: Sequence[Any]) -> Column:
        """Return a column of objects that are already `Value`s, as JSON scalars are."""
        index: dict[Any, int] = {}  # the key includes the type, because 1 == True
        indices = [index.setdefault((type(value), value), len(index)) for value in values]
        return cls(name, [value for _, value in index], np.array(indices, np.intp))

    @classmethod
    def from_values(cls, name: str, values: Iterable[Any]) -> Column:
        """Return a column of Python, NumPy or pandas objects."""
        return cls.from_converted_values(name, list(map(to_value, values)))

    @classmethod
    def from_series(cls, name: str, series: Any) -> Column:
        """Return the column of a pandas Series."""
        if series.dtype == object:  # Arrow would cast all values to the type of the first
            return cls.from_values(name, series.where(series.notna(), None).tolist())
        if series.dtype.kind in "biufmM" or hasattr(series.dtype, "pyarrow_dtype"):
            with suppress(pa.ArrowException):  # raised for a sparse Series
                array = pa.table([series], [name])[0].combine_chunks()
                return cls.from_arrow(name, decode_dictionary(array))
        indices, uniques = series.factorize()  # the index of a missing value is -1
        values = [*map(to_value, uniques.tolist())] + [None] * int(indices.min() < 0)
        return cls(name, values, indices % len(values))

    @classmethod
    def from_arrow(cls, name: str, array: pa.Array) -> Column:
        """Return the column of an Arrow array, whose dictionary, if any, has no unused value."""
        if isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
            return cls.from_converted_values(name, _format_lists(array))
        if not pa.types.is_dictionary(array.type):
            try:
                array = array.dictionary_encode(null_encoding="encode")
            except pa.ArrowNotImplementedError:  # nested values
                return cls.from_values(name, array.to_pylist())
        column = cls(name, _convert_array(array.dictionary), array.indices.to_numpy())
        if pa.types.is_duration(data_type := array.dictionary.type):
            column.ticks_per_day = float(np.timedelta64(1, "D") / np.timedelta64(1, data_type.unit))
        return column

    @classmethod
    def concatenate(cls, blocks: Sequence[Column]) -> Column:
        """Return a column with the rows of all `blocks`, in order."""
        if len(blocks) == 1:
            return blocks[0]
        values = list(chain(*(block.unique_values for block in blocks)))
        if set(map(type, values)) == {str}:  # as in any CSV; Arrow is many times faster
            merged = cls.from_arrow(blocks[0].name, pa.array(values, pa.large_string()))
        else:
            merged = cls.from_converted_values(blocks[0].name, values)
        dtype = np.int16 if len(merged.unique_values) < 1 << 14 else np.int32
        ends = np.cumsum([len(block.unique_values) for block in blocks])
        pairs = zip(np.split(merged.value_indices.astype(dtype), ends[:-1]), blocks, strict=True)
        indices = np.concatenate([mapping[block.value_indices] for mapping, block in pairs])
        return replace(merged, value_indices=indices)

    @cached_property
    def counts(self) -> np.ndarray:
        """The row count of each unique value, shape [unique_count]."""
        return np.bincount(self.value_indices, minlength=len(self.unique_values))

    @cached_property
    def text(self) -> str:
        """All unique strings, one on each line, for fast substring searches."""
        try:
            return "\n".join(self.unique_values)  # type: ignore[arg-type]
        except TypeError:
            return "\n".join(value for value in self.unique_values if isinstance(value, str))

    def take(self, rows: np.ndarray) -> Column:
        """Return a column of the selected rows."""
        used, indices = np.unique(self.value_indices[rows], return_inverse=True)
        values = [self.unique_values[index] for index in used.tolist()]
        return replace(
            self,
            unique_values=values,
            value_indices=indices,
            period_ordinals=None,
            array=None,
            _cache={},
        )

    def get_value(self, row: int) -> Value:
        """Return the value in `row`, counted from the start of the block."""
        return self.unique_values[self.value_indices[row]]

    def parse(
        self, column_type: str, default_format: str | None = None, first_year: int | None = None
    ) -> np.ndarray:
        """Return `parse_with_format` in the column's locale format, or else in `default_format`."""
        locale_format = self.locale_format or default_format
        if locale_format is None and column_type == "date":
            self.require_unambiguous_format(column_type)
        values = self.parse_with_format(column_type, locale_format, first_year)
        if self.is_lenient and (is_invalid := np.isnan(values)).any():
            fallback = self.parse_with_format(column_type, None, first_year)
            return np.where(is_invalid, fallback, values)
        return values

    def parse_with_format(
        self, column_type: str, locale_format: str | None, first_year: int | None = None
    ) -> np.ndarray:
        """Return numbers or days, shape [unique_count], with NaN for invalid values.

        With no `locale_format`, each value uses the first format in which it is valid.
        """
        first_year = first_year or self.first_year
        if (key := (column_type, locale_format, first_year)) not in self._cache:
            if column_type == "number":
                self._cache[key] = self._parse_numbers(locale_format)
            elif column_type == "month":
                texts = map(normalize_value, self.unique_values)
                self._cache[key] = np.array([MONTH_NUMBERS.get(text, np.nan) for text in texts])
            elif column_type == "duration":
                self._cache[key] = np.array([*map(datetimes.parse_duration, self.unique_values)])
            else:
                dmy, mdy = datetimes.parse_dates(self.unique_values, first_year).T
                days = {"dmy": dmy, "mdy": mdy, None: np.where(np.isnan(dmy), mdy, dmy)}
                self._cache |= {(column_type, order, first_year): days[order] for order in days}
        return self._cache[key]

    def tokenize(self, column_type: str, keeps_na: bool = True) -> TokenizedColumn:
        """Return the tokens of the unique values, for one of MULTI_VALUED_TYPES."""
        if (key := (column_type, keeps_na)) not in self._cache:
            self._cache[key] = tokenize_values(self.unique_values, column_type, keeps_na)
        return self._cache[key]

    def require_unambiguous_format(self, column_type: str) -> None:
        """Raise `RowError` if a value is valid in both locale formats, with different results."""
        formats = LOCALE_FORMATS[column_type]
        first, second = (self.parse_with_format(column_type, name) for name in formats)
        if (is_ambiguous := (first < second) | (first > second)).any():
            message = f"can be read as a {column_type} in two ways; {AMBIGUITY_HINTS[column_type]}"
            raise self.make_error(is_ambiguous, "{} " + message)

    def require_unambiguous_zones(self) -> None:
        """Raise `RowError` if a time has an ambiguous zone name, such as CST."""
        text = self.text.upper()
        if "ST" not in text and "DT" not in text:  # much faster than a search of each value
            return
        if any(is_ambiguous := list(map(datetimes.has_ambiguous_zone, self.unique_values))):
            message = "the time zone of {} is ambiguous; write an offset such as +08:00 or -06:00"
            raise self.make_error(is_ambiguous, message)

    def make_error(self, mask: Sequence[bool] | np.ndarray, message: str) -> RowError:
        """Return an error for the first row whose value is set in `mask`, shape [unique_count]."""
        return self.make_row_error(int(np.asarray(mask)[self.value_indices].argmax()), message)

    def make_row_error(self, row: int, message: str) -> RowError:
        """Return an error for `row`, with its quoted value in place of `{}` in `message`."""
        message = message.replace("{}", format_names([format_value(self.get_value(row))]))
        return RowError(self.first_row + row, f"column {self.name!r}: {message}")

    def _parse_numbers(self, decimal: str | None) -> np.ndarray:
        values = self.unique_values
        if decimal == "," and "," in self.text:
            values = [v.replace(",", ".") if isinstance(v, str) else v for v in values]
        if "_" not in self.text and not (decimal == "," and "." in self.text):
            with suppress(ValueError, TypeError, OverflowError):  # fast path: no formatted number
                return np.array([None if value == "" else value for value in values], np.float64)
        return np.array([parse_number(value, decimal) for value in self.unique_values])


def decode_dictionary(array: pa.Array) -> pa.Array:
    """Return `array` without dictionary encoding, since a dictionary may have unused values."""
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def _format_lists(array: pa.Array) -> list[Value]:
    """Return each list as text. Its items are converted as a column of their type would be."""
    column = Column.from_arrow("", decode_dictionary(array.flatten()))
    items = [column.unique_values[index] for index in column.value_indices.tolist()]
    offsets = np.append(0, array.value_lengths().fill_null(0).to_numpy().cumsum()).tolist()
    rows = zip(pairwise(offsets), array.is_valid().to_pylist(), strict=True)
    return [format_list(items[slice(*bounds)]) if is_valid else None for bounds, is_valid in rows]


def _convert_array(array: pa.Array) -> list[Value]:
    data_type = array.type
    if data_type in (pa.string(), pa.large_string(), pa.bool_()) or pa.types.is_integer(data_type):
        return array.to_pylist()
    if pa.types.is_floating(data_type):
        if data_type != pa.float64():  # through text, so that float32 2.1 gives 2.1
            array = array.cast(pa.string()).cast(pa.float64())
        numbers = array.to_numpy(zero_copy_only=False)
        values = numbers.astype(object)
        values[np.isnan(numbers)] = None
        return values.tolist()
    if pa.types.is_duration(data_type):
        return array.to_numpy(zero_copy_only=False).astype("m8[us]").tolist()
    if pa.types.is_timestamp(data_type) or pa.types.is_date(data_type):
        times = array.to_numpy(zero_copy_only=False)  # in UTC
        if times.dtype != "M8[ns]":  # clip first, or a day number such as 2³¹ - 1 overflows
            times = times.clip(*np.array(["0000-01-01", "10001-01-01"], times.dtype))
        limits = np.datetime64(datetime.min), np.datetime64(datetime.max)
        return times.astype("M8[us]").clip(*limits).tolist()
    if not pa.types.is_decimal(data_type):
        with suppress(pa.ArrowException):  # other string types, bytes and times of day
            array = array.cast(pa.string())
    return list(map(to_value, array.to_pylist()))
