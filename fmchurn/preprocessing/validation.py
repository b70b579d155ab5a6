"""Checks of encoded rows: description rows, summary rows, and counts of unknown values."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from fmchurn.data.column import Column
from fmchurn.data.values import format_value, normalize_text, normalize_value
from fmchurn.exceptions import SchemaError, format_names
from fmchurn.preprocessing.encoder import EncodedRows, Encoder, Field

SUMMARY_WORDS = ["total", "totaal", "sum", "gesamt", "average", "mean", "итого"]
SUMMARY_WORDS += ["合计", "总计", "小计", "合計"]
SUMMARY_LABEL = re.compile(
    rf"(grand |sub[- ]?|ins)?({'|'.join(SUMMARY_WORDS)})(s|e|a|me)?( g[eé]n[eé]ral)? ?:?"
    r"|.* total"  # Excel's subtotals
)
MAX_CHECKED_ROWS = 100  # with a summary word, in each column of a block
MIN_ADDENDS = 10  # nonzero values that a row without a summary word must sum, to be a total
MIN_ADDENDS_WITHOUT_CATEGORIES = 4  # the same over all columns, if its categories or IDs are blank
MIN_MISMATCH_COUNT = 10  # unknown values in one column, before a file can be rejected
OOV_SUFFIX = " (rare or unseen)"  # follows an out-of-vocabulary value in an attribution


class FieldValues(NamedTuple):
    """One field's values in a block of rows."""

    field: Field
    column: Column
    is_unknown: np.ndarray  # [row_count]

    def is_blank(self, rows: np.ndarray) -> np.ndarray:
        """Return whether each of `rows` has a missing value."""
        subset = self.column.take(rows)
        is_missing = [not normalize_value(value) for value in subset.unique_values]
        return np.array(is_missing, bool)[subset.value_indices]

    def is_known(self, rows: np.ndarray) -> np.ndarray:
        """Return whether each of `rows` has a value that is neither missing nor unknown."""
        return ~self.is_blank(rows) & ~self.is_unknown[rows]


def get_field_values(
    encoder: Encoder, columns: Sequence[Column], encoded: EncodedRows
) -> list[FieldValues]:
    """Return the `FieldValues` of each of the encoder's inputs."""
    default = np.zeros(len(encoded.rows), bool)
    masks = [encoded.unknown_masks.get(name, default) for name in encoder.input_names]
    return list(map(FieldValues, encoder.inputs, columns, masks, strict=True))


def select_id_columns(
    columns: Sequence[Column], field_indices: Collection[int], id_indices: Sequence[int]
) -> list[Column]:
    """Return the non-field columns that may hold a summary word: the IDs and the first column."""
    first = [] if 0 in field_indices or 0 in id_indices else [0]
    return [columns[index] for index in [*id_indices, *first]]


def reject_description_rows(fields: Sequence[FieldValues]) -> None:
    """Raise `RowError` for a row of units, descriptions or column names: it has no known value."""
    suspects = [values for values in fields if values.is_unknown.any()]
    if not suspects or len(fields) == 1:
        return
    row_count = len(fields[0].column.value_indices)
    rows = np.flatnonzero(np.any([values.is_unknown for values in suspects], axis=0))
    for values in sorted(fields, key=lambda values: len(values.column.unique_values)):
        rows = rows[~values.is_known(rows)]
    if len(rows) == row_count or len(rows) > max(row_count / 5, 3):  # a different data set
        return
    for row in rows.tolist():
        unknown = [values for values in suspects if values.is_unknown[row]]
        unexpected_count = sum(not values.field.is_high_cardinality for values in unknown)
        is_second_header = fields[0].column.first_row + row == 0 and unexpected_count >= 3
        for field, column, _ in unknown:
            parsed = column.parse_with_format(field.column_type, None) if field.knots else None
            is_text = parsed is not None and np.isnan(parsed[column.value_indices[row]])
            is_name = normalize_value(column.get_value(row)) == normalize_text(column.name)
            if is_text or is_name or is_second_header:
                message = "{} is in a row of units, descriptions or column names; remove the row"
                raise column.make_row_error(row, message)


class _CandidateRow(NamedTuple):
    """A possible summary row. `totals` are as `_aggregate_rows` returns them."""

    fields: Sequence[FieldValues]
    id_columns: Sequence[Column]
    row: int
    word_column: Column | None  # the column that holds its summary word

    def get_values(self) -> np.ndarray:
        """Return the value of each numeric field, with 0 for one that is not finite."""
        return _aggregate_rows(self.fields, self.row, self.row + 1)[0]

    def is_sum(self, totals: np.ndarray) -> np.ndarray:
        """Return whether each numeric field holds the sum of at least two nonzero values."""
        values = self.get_values()
        return (values != 0) & np.isclose(values, totals[0], rtol=1e-3, atol=0) & (totals[2] > 1)

    def is_mean(self, totals: np.ndarray) -> np.ndarray:
        """Return the same for the mean, to the number of decimals that the row has."""
        values, means = self.get_values(), totals[0] / np.maximum(totals[1], 1)
        decimals = np.array([len(format_value(float(v)).partition(".")[2]) for v in values])
        tolerances = 0.5 * 10.0**-decimals + 1e-6 * np.abs(values)
        return (values != 0) & (np.abs(values - means) <= tolerances) & (totals[2] > 1)

    def is_half_matched(self, is_match: np.ndarray) -> bool:
        """Return whether `is_match` is set for at least half of the row's nonzero numbers."""
        return 2 * is_match.sum() >= max(np.count_nonzero(self.get_values()), 1)

    def has_only_numbers(self) -> bool:
        """Return whether the table has categories or IDs, and the row's are all blank."""
        columns = [f.column for f in self.fields if f.field.column_type != "number"]
        texts = [normalize_value(c.get_value(self.row)) for c in columns or self.id_columns]
        return bool(texts) and not any(texts)

    def is_missing_categories(self, column: Column, word_row_count: int) -> bool:
        """Return whether the row, with a summary word in `column`, lacks what data rows have."""
        fields, rows = self.fields, np.array([self.row])
        all_rows = np.arange(len(column.value_indices))
        others = [f for f in fields if f.field.column_type != "number" and f.column is not column]
        if any(values.is_known(rows)[0] for values in others):
            return False
        blank = [values for values in others if values.is_blank(rows)[0]]
        if len(blank) > 1 or any(f.is_blank(all_rows).sum() <= word_row_count for f in blank):
            return True
        is_category = any(f.column is column and not f.field.knots for f in fields)
        may_be_company_name = normalize_value(column.get_value(self.row)).endswith(" total")
        is_unique = column.counts[column.value_indices[self.row]] == 1
        return is_unique and not is_category and not may_be_company_name


class SummaryRowDetector:
    """Rejects totals and averages in one file: `add` each block in order, then `check_ends`.

    A word such as "Total" may be a category, so it never suffices. The row must also hold the
    aggregates of other rows, or lack the values that data rows have.
    """

    _MESSAGE = "{} marks a row of totals; remove the row"

    def __init__(self) -> None:
        # `_aggregate_rows` of all rows without a summary word, and of those before the last word.
        self._totals = self._previous_totals = np.zeros((3, 1))
        self._ends: list[_CandidateRow] = []

    def add(
        self, fields: Sequence[FieldValues], id_columns: Sequence[Column], rows: range | None = None
    ) -> None:
        """Raise `RowError` if one of `rows` has a summary word and is a total or a subtotal."""
        rows = rows or range(len(fields[0].column.value_indices))
        word_columns, start = _find_summary_words(fields, id_columns, rows), rows.start
        for row, column in word_columns.items():
            self._totals = self._totals + _aggregate_rows(fields, start, row)
            candidate = _CandidateRow(fields, id_columns, row, column)
            if candidate.is_missing_categories(column, len(word_columns)) or any(
                candidate.is_half_matched(candidate.is_sum(totals))
                for totals in (self._totals, self._totals - self._previous_totals)
            ):
                raise column.make_row_error(row, self._MESSAGE)
            self._previous_totals, start = self._totals, row + 1
        self._totals = self._totals + _aggregate_rows(fields, start, rows.stop)
        first = _CandidateRow(fields, id_columns, rows[0], word_columns.get(rows[0]))
        last = _CandidateRow(fields, id_columns, rows[-1], word_columns.get(rows[-1]))
        self._ends = [self._ends[0] if self._ends else first, last]

    def check_ends(self) -> None:
        """Raise `RowError` if the first or the last row aggregates all the others."""
        for candidate in self._ends:
            fields, _, row, word_column = candidate
            totals = self._totals - (0 if word_column else _aggregate_rows(fields, row, row + 1))
            is_sum, addend_counts = candidate.is_sum(totals), totals[2]
            if word_column:
                if candidate.is_half_matched(is_sum | candidate.is_mean(totals)):
                    raise word_column.make_row_error(row, self._MESSAGE)
                continue
            if is_sum.any() and candidate.has_only_numbers():
                is_total = addend_counts[is_sum].sum() >= MIN_ADDENDS_WITHOUT_CATEGORIES
            else:
                is_sum &= addend_counts >= MIN_ADDENDS
                is_total = candidate.is_half_matched(is_sum)
            if is_total:
                column = _select_numeric_fields(fields)[is_sum.argmax()].column
                raise column.make_row_error(row, "{} is the column's total; remove the row")


def _find_summary_words(
    fields: Sequence[FieldValues], id_columns: Sequence[Column], rows: range
) -> dict[int, Column]:
    """Return the column of each row that has a summary word as an ID or as an unknown value."""
    candidates = [(f.column, f.is_unknown) for f in fields if f.is_unknown.any()]
    candidates += [(column, np.ones(len(column.value_indices), bool)) for column in id_columns]
    word_columns: dict[int, Column] = {}
    for column, is_candidate in candidates:
        text = column.text.lower()
        if any(word[0] in text and word in text for word in SUMMARY_WORDS):  # one letter is faster
            texts = map(normalize_value, column.unique_values)
            is_word = np.array([bool(SUMMARY_LABEL.fullmatch(text)) for text in texts])
            matches = np.flatnonzero(is_word[column.value_indices] & is_candidate)
            matches = matches[(rows.start <= matches) & (matches < rows.stop)]
            word_columns |= dict.fromkeys(matches[:MAX_CHECKED_ROWS].tolist(), column)
    return dict(sorted(word_columns.items()))


def _select_numeric_fields(fields: Sequence[FieldValues]) -> list[FieldValues]:
    return [values for values in fields if values.field.column_type == "number"]


def _aggregate_rows(fields: Sequence[FieldValues], start: int, stop: int) -> np.ndarray:
    """Return each numeric field's sum, finite count and nonzero count, shape [3, field_count]."""
    totals = []
    for field, column, _ in _select_numeric_fields(fields):
        values = field.parse_column(column)[column.value_indices[start:stop]]
        values = values[np.abs(values) < 1e300]
        totals.append((values.sum(), len(values), np.count_nonzero(values)))
    return np.array(totals, float).reshape(-1, 3).T


class UnknownValueCounter:
    """Counts, by field name, the rows whose value has no feature."""

    def __init__(self, encoder: Encoder) -> None:
        self._fields = encoder.inputs
        self.row_count = 0
        self.unknown_counts: Counter[str] = Counter()
        self.blank_counts: Counter[str] = Counter()  # for fields with no missing value in training
        self._examples: dict[str, str] = {}

    def add(self, columns: Sequence[Column], encoded: EncodedRows) -> UnknownValueCounter:
        """Count one block, and return self. A server calls this for each request."""
        self.row_count += len(encoded.rows)
        if encoded.unknown_masks:
            for field, column in zip(self._fields, columns, strict=True):
                if (mask := encoded.unknown_masks.get(field.name)) is not None:
                    self.unknown_counts[field.name] += int(mask.sum())
                    example = format_value(column.get_value(int(mask.argmax())))
                    self._examples.setdefault(field.name, format_names([example]))
        for name, mask in encoded.blank_masks.items():
            self.blank_counts[name] += int(mask.sum())
        return self

    def get_notes(self) -> list[str]:
        """Return a line for each field with unknown values, and for each with new blanks."""
        return [self._format_note(f) for f in self._fields if self.unknown_counts[f.name]] + [
            f"{name}: {count:,} of {self.row_count:,} blank, counted as missing; training had none"
            for name, count in (+self.blank_counts).items()
        ]

    def get_unparsed_notes(self) -> list[str]:
        """Return a line for each continuous field with unknown values."""
        return [
            self._format_note(f) for f in self._fields if f.knots and self.unknown_counts[f.name]
        ]

    def require_mostly_known(self, source: object, min_count: int, hint: str) -> None:
        """Raise `SchemaError` if a field is unknown in most rows, and in at least `min_count`."""
        threshold = max(self.row_count / 2, min_count - 1)
        mismatched = [f for f in self._fields if self.unknown_counts[f.name] > threshold]
        # High-cardinality fields are exempt, unless each of several fields is mismatched.
        if len(self._fields) == 1 or len(mismatched) < len(self._fields):
            mismatched = [field for field in mismatched if not field.is_high_cardinality]
        for field in mismatched:
            expected = f", where a {field.column_type} is expected" if field.knots else ""
            count, example = self.unknown_counts[field.name], self._examples[field.name]
            raise SchemaError(
                f"{source}: {count:,} of {self.row_count:,} values in column {field.name!r} are "
                f"unknown, such as {example}{expected}; {hint}"
            )

    def _format_note(self, field: Field) -> str:
        status = f"unknown, not read as a {field.column_type}" if field.knots else "unseen or rare"
        count, example = self.unknown_counts[field.name], self._examples[field.name]
        return f"{field.name}: {count:,} {status}, counted as other, such as {example}"
