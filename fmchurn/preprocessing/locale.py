"""Inference of decimal separators, date orders and the century of two-digit years."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from datetime import date
from functools import cached_property

import numpy as np

from fmchurn.data.column import LOCALE_FORMATS, Column
from fmchurn.data.datetimes import DEFAULT_FIRST_YEAR
from fmchurn.data.values import Value
from fmchurn.exceptions import format_names
from fmchurn.preprocessing.encoder import Field

SAMPLE_SIZE = 300  # unique values of each block that are parsed in both formats, at most
MIN_SUPPORT = 3  # rows that establish a format; fewer may be typos
FORMAT_DESCRIPTIONS = {".": "a decimal point", ",": "a decimal comma"}
FORMAT_DESCRIPTIONS |= {"dmy": "the day first", "mdy": "the month first"}
MARGIN_YEARS = 10  # covered on each side of the training years, for later files
# Two-digit years that would end further in the future than this are a century earlier.
MAX_YEARS_AHEAD = 15
MAX_YEARS_AHEAD_FROM_PRESENT = 41  # if they start near the current year, as loan maturities do
MAX_PLAUSIBLE_YEARS_AHEAD = 60  # a later year, like 1900, is a placeholder such as 9999


class FormatCounts:
    """Counts the rows of one column that support each locale format."""

    def __init__(self, field: Field) -> None:
        self._field = field
        self._row_count = 0
        self._locale_free_count = 0  # typed values and ISO 8601 dates
        self._in_range_counts: Counter[str] = Counter()  # in the training range in this format only
        self.exclusive_counts: Counter[str] = Counter()  # valid in this format only
        self.ambiguous_count = 0  # valid in both formats, with different results

    @property
    def is_locale_dependent(self) -> bool:
        return bool(self.ambiguous_count or self.exclusive_counts.total())

    @property
    def is_mixed(self) -> bool:
        return len(+self.exclusive_counts) > 1

    def add(self, column: Column) -> FormatCounts:
        """Count the rows of one block, and return self."""
        field, exclusive_counts = self._field, self.exclusive_counts
        self._row_count += len(column.value_indices)
        sample, counts = _sample_locale_dependent_values(column, field.column_type)
        if not sample.unique_values:
            return self
        formats = LOCALE_FORMATS[field.column_type]
        parsed = [sample.parse_with_format(field.column_type, name) for name in formats]
        for name, values, other_values in zip(formats, parsed, parsed[::-1], strict=True):
            exclusive_counts[name] += counts[~np.isnan(values) & np.isnan(other_values)].sum()
            self.ambiguous_count += counts[values < other_values].sum()
            if field.column_type == "number" and field.knots:
                low, high = field.knots[0], field.knots[-1]
                is_inside = (low <= values) & (values <= high)
                is_other_outside = (other_values < low) | (high < other_values)
                self._in_range_counts[name] += counts[is_inside & is_other_outside].sum()
        if field.locale_format and exclusive_counts.total() > exclusive_counts[field.locale_format]:
            is_locale_free = list(map(_is_locale_free, column.unique_values))
            self._locale_free_count += column.counts[is_locale_free].sum()
        return self

    def infer_format(self, decimal_hint: str | None) -> str | None:
        """Return the format that the rows clearly support, or None."""
        training_format, support = self._field.locale_format, self.exclusive_counts.copy()
        for name, count in self._in_range_counts.items():
            # An out-of-range number may simply be large, so a change of format needs more support.
            is_supported = name == decimal_hint or self.exclusive_counts[name] >= MIN_SUPPORT
            is_majority = count >= max(self._row_count / 2, MIN_SUPPORT)
            if name == training_format or (is_supported and is_majority):
                support[name] += count
        if not support.total():
            return None
        [(name, count)] = support.most_common(1)
        other_count = support.total() - count
        if name == training_format:
            return name if count > 10 * other_count else None
        if count <= 10 * (other_count + self._locale_free_count):
            return None
        is_date = self._field.column_type == "date"
        is_expected = not training_format if is_date else name == decimal_hint
        if count < MIN_SUPPORT:
            return name if is_expected and count >= self._row_count / 5 else None
        is_minority = count < (self._row_count if is_date else self.ambiguous_count) / 5
        return name if is_expected or not is_minority else None

    def is_ambiguous(self, decimal_hint: str | None) -> bool:
        """Return whether the default format is unsafe, given that `infer_format` returned None."""
        training_format = self._field.locale_format
        if self._field.column_type == "date":
            return not training_format
        if not training_format:
            return decimal_hint == "," or self.is_mixed or self.exclusive_counts[","] >= MIN_SUPPORT
        other_format = "," if training_format == "." else "."
        min_count = 1 if decimal_hint == other_format == "," else 10
        return self._in_range_counts[other_format] >= max(self._row_count / 2, min_count)


def _is_locale_free(value: Value) -> bool:
    return value[4:5] == "-" if isinstance(value, str) else value is not None


def _sample_locale_dependent_values(column: Column, column_type: str) -> tuple[Column, np.ndarray]:
    """Return a sample of the values whose format matters, and the rows that each represents."""
    indices, values = [], enumerate(column.unique_values)
    if column_type == "date" and column.text:
        indices = [i for i, value in values if value and not _is_locale_free(value)]
    elif "." in column.text or "," in column.text:
        indices = [i for i, v in values if isinstance(v, str) and ("." in v or "," in v)]
    step = len(indices) // SAMPLE_SIZE + 1
    sample = [column.unique_values[i] for i in indices[::step]]
    return Column("", sample, np.arange(len(sample))), step * column.counts[indices[::step]]


class LocaleResolver:
    """Decides how one file's columns write `1,234` and `01/02/2024`, across all of its blocks.

    A column keeps its training format, unless an option or the whole file indicates the other one.
    """

    def __init__(
        self,
        fields: Sequence[Field],
        iter_blocks: Callable[[], Iterable[Sequence[Column]]],  # reads the whole file again
        stated_formats: dict[str, str | None] | None = None,  # the user's, by column type
        decimal_hint: str | None = None,  # the usual decimal separator for the file's delimiter
        table_resolver: LocaleResolver | None = None,  # of all parts, if the table has several
    ) -> None:
        self._iter_blocks, self._hint, self._table = iter_blocks, decimal_hint, table_resolver
        self._fields = {i: f for i, f in enumerate(fields) if f.column_type in LOCALE_FORMATS}
        stated = {i: (stated_formats or {}).get(f.column_type) for i, f in self._fields.items()}
        self._formats = {i: stated[i] or field.locale_format for i, field in self._fields.items()}
        self._unstated = [index for index, name in stated.items() if not name]
        self._unconfirmed = set(self._unstated)
        self._ambiguous: set[int] = set()
        self._changed: dict[str, list[str]] = {}  # format -> the fields that changed to it

    def apply(self, columns: Sequence[Column]) -> None:
        """Set the formats of a block's columns. The whole file is read only if necessary."""
        for index in sorted(self._unconfirmed):
            counts = FormatCounts(self._fields[index]).add(columns[index])
            if counts.is_locale_dependent:
                if counts.infer_format(self._hint) != (self._fields[index].locale_format or "."):
                    self.infer_formats()
                    break
                self._unconfirmed.remove(index)
        for index, name in self._formats.items():
            column, field = columns[index], self._fields[index]
            if index in self._ambiguous:
                column.require_unambiguous_format(field.column_type)
            column.locale_format = name
            # A value that would get the other format in a one-row file gets it here too.
            contradicts_hint = field.column_type == "number" and self._hint not in (None, name)
            column.is_lenient = contradicts_hint or name != field.locale_format

    def infer_formats(self) -> None:
        """Infer the format of every column from all rows of the file."""
        inferred = {index: self._counts[index].infer_format(self._hint) for index in self._unstated}
        changes = {name for i, name in inferred.items() if name != self._fields[i].locale_format}
        for index, name in inferred.items():
            field, counts = self._fields[index], self._counts[index]
            # An undecided column follows the file's other columns, and then the other parts.
            candidates = changes.intersection(LOCALE_FORMATS[field.column_type])
            if not name and len(candidates) == 1 and not counts.is_mixed:
                [name] = candidates
            if not name and counts.is_locale_dependent and self._table:
                name = self._table._counts[index].infer_format(self._hint)
            if not name and counts.is_ambiguous(self._hint):
                self._ambiguous.add(index)
            elif not name and counts.ambiguous_count:
                name = field.locale_format or "."
            self._formats[index] = name or field.locale_format
            if name and counts.is_locale_dependent and name != (field.locale_format or "."):
                self._changed.setdefault(name, []).append(field.name)
        self._unconfirmed.clear()

    def get_notes(self) -> list[str]:
        """Return a line for each format that differs from the training file's."""
        return [
            f"read {format_names(names)} with {FORMAT_DESCRIPTIONS[locale_format]}, "
            "differently from the training file"
            for locale_format, names in self._changed.items()
        ]

    @cached_property
    def _counts(self) -> dict[int, FormatCounts]:
        counts = {index: FormatCounts(self._fields[index]) for index in self._unstated}
        for columns in self._iter_blocks():
            for index in counts:
                counts[index].add(columns[index])
        return counts


def infer_first_year(column: Column, current_year: int | None = None) -> int:
    """Return the first of 100 years that cover the column's dates, with a margin.

    The model stores the result, so that scoring does not depend on the current year.
    """
    current_year = current_year or date.today().year
    years = _parse_years(column, DEFAULT_FIRST_YEAR)
    if ((years >= DEFAULT_FIRST_YEAR + MARGIN_YEARS) & (years <= current_year)).all():
        return DEFAULT_FIRST_YEAR  # without parsing the column again
    if np.array_equal(years, _parse_years(column, DEFAULT_FIRST_YEAR + 100)):  # all have 4 digits
        years = years[(years > 1901) & (years < current_year + MAX_PLAUSIBLE_YEARS_AHEAD)]
        first, last = years.min(initial=current_year), years.max(initial=1901)
    else:
        first, last = _infer_year_range(years, current_year)
    margin = int(np.clip((99 - (last - first)) // 2, 0, MARGIN_YEARS))
    return int(max(min(DEFAULT_FIRST_YEAR, first - margin), last + margin - 99))


def _infer_year_range(years: np.ndarray, current_year: int) -> tuple[int, int]:
    """Return the first and the last year, which bound the largest gap between years modulo 100."""
    offsets = np.unique((years - current_year - 1) % 100)  # 0 is next year, and 99 is this year
    gaps = np.diff(offsets, prepend=offsets[-1] - 100)
    # Among equal gaps, as in a full century of birth dates, argmax takes the one after this year.
    first = current_year + 1 + int(offsets[gaps.argmax()])
    last = first + 100 - int(gaps.max())
    while True:
        starts_now = current_year - 5 <= first <= current_year + 1
        if last <= current_year + (MAX_YEARS_AHEAD_FROM_PRESENT if starts_now else MAX_YEARS_AHEAD):
            return first, last
        first, last = first - 100, last - 100


def _parse_years(column: Column, first_year: int) -> np.ndarray:
    """Return the year of each unique value that is a date."""
    days = column.parse_with_format("date", column.locale_format, first_year)
    return days[np.isfinite(days)].astype(int).astype("M8[D]").astype("M8[Y]").astype(int) + 1970
