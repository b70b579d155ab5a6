"""The encoder from columns to sparse features: a pure function of one row and the stored fields."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from fmchurn.data import calendar
from fmchurn.data.categories import MULTI_VALUED_TYPES, CategoryLookup
from fmchurn.data.column import Column
from fmchurn.data.dataset import SparseBatch
from fmchurn.data.datetimes import DEFAULT_FIRST_YEAR
from fmchurn.data.labels import Labels
from fmchurn.data.values import Value, normalize_value
from fmchurn.exceptions import ParameterError, format_count, format_names
from fmchurn.io.table import find_column

type Rows = np.ndarray | slice

UNKNOWN, BLANK = -1, -2  # lookup results for values with no feature; both encode as `oov_index`
HIGH_CARDINALITY_THRESHOLD = 20  # vocabulary size from which unseen categories are expected


@dataclasses.dataclass(frozen=True)
class Field:
    """The features of one column: the out-of-vocabulary (OOV) one, the knots, then the vocabulary.

    A continuous value activates one bin, or is interpolated between its two neighboring knots.
    """

    name: str
    oov_index: int  # the feature of rare and unseen values
    vocabulary: dict[str, int]  # category -> feature index; "" is the missing value
    column_type: str = "category"  # or "number", "date", "duration", "month", "set" or "words"
    knots: list[float] = dataclasses.field(default_factory=list)
    oov_fraction: float | None = None  # of the training rows, or tokens, that map to `oov_index`
    locale_format: str | None = None  # the training file's decimal separator or date order
    counts_ticks: bool = False  # model format 1 read a duration as a count of its stored unit
    is_age: bool = False  # a date whose knots are in days before the row's reference time
    is_binned: bool = False  # `knots` are the lower edges of bins
    is_integer: bool = False  # all training values were integers
    display_names: dict[str, str] = dataclasses.field(default_factory=dict)  # by category
    first_year: int = DEFAULT_FIRST_YEAR  # of the 100 years that two-digit years map to
    # Formats 1 and 2 read CST as the US zone and a Period as its ordinal, and dropped `NA` tokens.
    is_before_format_3: bool = False
    cycle: str | None = None  # a key of `CYCLES`: the bins are the positions of the column's time
    max_value: float | None = None  # of a number's training values; `knots[0]` is the minimum

    @property
    def display_name(self) -> str:
        return f"{self.name} ({self.cycle})" if self.cycle else self.name

    @property
    def is_interpolated(self) -> bool:
        return bool(self.knots) and not self.is_binned

    @property
    def is_purely_numeric(self) -> bool:
        """Whether the field is a number with no categories, unlike `21`, `26` and `50plus`."""
        return self.column_type == "number" and not any(self.vocabulary)

    @property
    def is_high_cardinality(self) -> bool:
        """Whether unseen values are expected, as they are for users or items."""
        is_large = len(self.vocabulary) >= HIGH_CARDINALITY_THRESHOLD
        if self.column_type == "category":
            return is_large or (self.oov_fraction or 0) > 0.05
        return self.column_type in MULTI_VALUED_TYPES

    @property
    def knot_indices(self) -> np.ndarray:
        return np.arange(len(self.knots)) + self.oov_index + 1

    @property
    def feature_indices(self) -> list[int]:
        stop = self.oov_index + 1 + len(self.knots)
        return [*range(self.oov_index, stop), *self.vocabulary.values()]

    @cached_property
    def category_lookup(self) -> CategoryLookup:
        return CategoryLookup(self.vocabulary, self.locale_format)

    def describe(self) -> str:
        """Return a one-line summary of the field's type and features."""
        names = [name for name in self.vocabulary if name]
        text = "date, as its age at the snapshot time" if self.is_age else self.column_type
        if self.knots:
            text += f": {format_count(len(self.knots), 'bin' if self.is_binned else 'knot')}"
            text += ", and " + ", ".join(map(repr, names)) if names else ""
        else:
            text += f": {format_count(len(names), 'value')}"
        text += ", and missing" if "" in self.vocabulary else ""
        if self.first_year != DEFAULT_FIRST_YEAR:
            text += f"; a two-digit year means {self.first_year} to {self.first_year + 99}"
        if self.oov_fraction and not self.knots:
            unit = "tokens" if self.column_type in MULTI_VALUED_TYPES else "rows"
            text += f"; rarer ones, {100 * self.oov_fraction:.3g}% of {unit}, share one feature"
        return text

    def get_categories(self) -> dict[str, int]:
        """Return the feature index by display name, without the missing and the OOV values."""
        items = [(name, i) for name, i in self.vocabulary.items() if name and i != self.oov_index]
        return {self.display_names.get(name, name): index for name, index in items}

    def require_categories(self) -> dict[str, int]:
        """Return `get_categories`, or raise `ParameterError` if the field has none."""
        if not self.knots and (categories := self.get_categories()):
            return categories
        message = f"the model stores no value of {self.name!r}, as all were rare or uninformative"
        if self.knots:
            message = f"{self.name!r} is a {self.column_type}, so it has no list of values; "
            message += "fit again with this column in `categorical`"
        raise ParameterError("field", self.name, message)

    def parse_column(self, column: Column) -> np.ndarray:
        """Return the numbers or days of a continuous column, shape [unique_count], or NaN."""
        return column.parse(self.column_type, self.locale_format, self.first_year)

    def lookup_indices(self, column: Column) -> np.ndarray:
        """Return each unique value's feature index, UNKNOWN or BLANK, shape [unique_count].

        An interpolated index is fractional: 7.25 has weight 0.75 on feature 7 and 0.25 on 8.
        """
        if self.is_before_format_3 and column.period_ordinals and self._has_ordinals():
            column = Column(column.name, column.period_ordinals, column.value_indices)
        if self.column_type == "date" and not self.is_before_format_3:
            column.require_unambiguous_zones()
        if self.column_type == "category":
            return np.array(list(map(self._lookup_category, column.unique_values)))
        if self.counts_ticks and column.ticks_per_day:
            values = column.parse("duration") * column.ticks_per_day
        else:
            values = self.parse_column(column)
        indices = self._digitize_values(values)
        for position in (~np.isfinite(values)).nonzero()[0].tolist():
            index = self._lookup_category(column.unique_values[position])
            if index >= 0 or np.isnan(values[position]):  # infinity stays at the outermost knot
                indices[position] = index
        return indices

    def lookup_age_indices(self, column: Column, rows: Rows, times: np.ndarray) -> np.ndarray:
        """Return `lookup_indices` by row, for the dates' ages at `times`, shape [row_count]."""
        value_indices = column.value_indices[rows]
        indices = self.lookup_indices(column)[value_indices]
        is_date = (self.oov_index < indices) & (indices <= self.oov_index + len(self.knots))
        with np.errstate(invalid="ignore"):  # both operands may be infinite
            ages = times - self.parse_column(column)[value_indices]
        age_indices = np.where(np.isnan(ages), self.oov_index, self._digitize_values(ages))
        return np.where(is_date, age_indices, indices)

    def lookup_cycle_indices(self, days: np.ndarray) -> np.ndarray:
        """Return the feature of each time's position in `cycle`, or the OOV one for no time."""
        positions = calendar.count_units(days, str(self.cycle)) % len(self.knots)
        return np.nan_to_num(positions, nan=-1).astype(int) + self.oov_index + 1

    def lookup_token_indices(
        self, column: Column, feature_count: int
    ) -> tuple[sparse.csr_array, np.ndarray]:
        """Return a [unique_count, feature_count] matrix, and each value's 0, UNKNOWN or BLANK."""
        tokenized = column.tokenize(self.column_type, keeps_na=not self.is_before_format_3)
        indices = np.array(list(map(self._lookup_category, tokenized.tokens)))
        statuses = np.zeros(len(column.unique_values), int)
        np.minimum.at(statuses, tokenized.value_indices, indices[tokenized.token_indices])
        indices[indices < 0] = self.oov_index
        return tokenized.to_matrix(indices, feature_count), statuses

    def _has_ordinals(self) -> bool:
        """Return whether the field was fitted on the ordinals of Periods, and not on their text."""
        are_integers = all(name.lstrip("-").isdecimal() for name in self.vocabulary if name)
        return self.column_type == "number" or (self.column_type == "category" and are_integers)

    def _digitize_values(self, values: np.ndarray) -> np.ndarray:
        if self.is_binned:
            return np.searchsorted(self.knots[1:], values, "right") + self.oov_index + 1
        return np.interp(values, self.knots, range(len(self.knots))) + self.oov_index + 1

    def _lookup_category(self, value: Value) -> int:
        if value in self.vocabulary:
            return self.vocabulary[value]  # type: ignore[index]
        if (name := self.category_lookup.find(value)) is not None:
            return self.vocabulary[name]
        return UNKNOWN if normalize_value(value) else BLANK


class EncodedRows(NamedTuple):
    """Encoded rows, and [row_count] masks by input name. Masks with no row set are omitted."""

    rows: SparseBatch
    unknown_masks: dict[str, np.ndarray]
    blank_masks: dict[str, np.ndarray]  # only for fields that had no missing value in training


@dataclasses.dataclass(frozen=True)
class Encoder:
    """The fields of a model, and the names of the table's other columns.

    The cyclic fields are last. Each has the name of the column that it derives from.
    """

    fields: list[Field]
    id_columns: list[str] = dataclasses.field(default_factory=list)
    label: str | None = None
    is_positional: bool = False  # the columns are an ID, the fields in order, and a label
    is_fitted: bool = False  # by `fit`, rather than read from a feature index
    transform_labels: Labels | None = None  # the labels that the transform writes as 1 and 0
    # How to parse a row's time. These two fields have no features.
    reference_time: Field | None = None  # a date, a period number, or the year of `reference_month`
    reference_month: Field | None = None
    is_time_shared: bool = False  # the rows of one scored file have the same time
    group_column: str | None = None
    time_column: str | None = None
    weight_column: str | None = None

    @cached_property
    def feature_count(self) -> int:
        return 1 + max(max(field.feature_indices) for field in self.fields)

    @cached_property
    def field_names(self) -> list[str]:
        """The columns that have features. They are the first of `input_names`."""
        return list(dict.fromkeys(field.name for field in self.fields))

    @cached_property
    def time_inputs(self) -> list[Field]:
        return list(filter(None, [self.reference_month, self.reference_time]))

    @cached_property
    def time_names(self) -> list[str]:
        """The columns that hold a row's time: none, one, or a month and a year."""
        names = [field.name for field in self.time_inputs]
        return names or ([self.time_column] if self.time_column else [])

    @cached_property
    def uses_time(self) -> bool:
        """Whether a feature derives from the row's time, as an age or a season does."""
        return any(f.is_age or (f.cycle and f.name in self.time_names) for f in self.fields)

    @cached_property
    def inputs(self) -> list[Field]:
        """How to parse each required column."""
        inputs = [field for field in self.fields if not field.cycle]
        names, time_inputs = {f.name for f in inputs}, self.time_inputs if self.uses_time else []
        return inputs + [field for field in time_inputs if field.name not in names]

    @cached_property
    def input_names(self) -> list[str]:
        return [field.name for field in self.inputs]

    @property
    def entity_columns(self) -> list[str]:
        """The ID columns except the time columns, with the group column first."""
        names = [name for name in self.id_columns if name not in self.time_names]
        return sorted(names, key=lambda name: name != self.group_column)

    @cached_property
    def feature_fields(self) -> np.ndarray:
        """The field index of each feature, shape [feature_count]."""
        field_indices = np.zeros(self.feature_count, int)
        for index, field in enumerate(self.fields):
            field_indices[field.feature_indices] = index
        return field_indices

    @cached_property
    def feature_columns(self) -> np.ndarray:
        """Each feature's index into `field_names`, shape [feature_count]."""
        indices = {name: index for index, name in enumerate(self.field_names)}
        return np.array([indices[field.name] for field in self.fields])[self.feature_fields]

    @cached_property
    def _entry_count(self) -> int:
        """The entries of a row's single-valued fields. An interpolated field always has two."""
        single_valued = [f for f in self.fields if f.column_type not in MULTI_VALUED_TYPES]
        return sum(1 + field.is_interpolated for field in single_valued)

    @cached_property
    def _has_interpolation(self) -> bool:
        return any(field.is_interpolated for field in self.fields)

    def get_feature_layout(self) -> list[tuple]:
        """Return a value that is equal for two encoders whose features have the same meanings."""
        return [(field.oov_index, field.vocabulary, field.knots) for field in self.fields]

    def get_field(self, name: str) -> Field:
        """Return the field that matches `name`, or raise `ParameterError`."""
        if (index := find_column(self.field_names, name)) is None:
            names = format_names(self.field_names, 12)
            raise ParameterError("field", name, f"the model has no field {name!r}; it has {names}")
        return self.fields[index]

    def parse_times(self, columns: Sequence[Column], rows: Rows = slice(None)) -> np.ndarray:
        """Return the days or period number of `rows`, from the columns of `time_inputs`."""
        pairs = zip(self.time_inputs, columns, strict=True)
        *months, times = (field.parse_column(c)[c.value_indices[rows]] for field, c in pairs)
        return calendar.compute_month_starts(times, *months) if months else times

    def transform(self, columns: Sequence[Column], rows: Rows = slice(None)) -> EncodedRows:
        """Return the encoded `rows` of `columns`, which correspond to `inputs`."""
        row_count, entry_count = len(columns[0].value_indices[rows]), self._entry_count
        ids = np.empty((entry_count, row_count), np.min_scalar_type(self.feature_count))
        values = np.ones(ids.shape, np.float32) if self._has_interpolation else None
        masks: dict[int, dict[str, np.ndarray]] = {UNKNOWN: {}, BLANK: {}}

        def replace_unmatched(field: Field, indices: np.ndarray, value_indices: np.ndarray) -> None:
            """Record the rows that are UNKNOWN or BLANK, and set their `indices` to OOV."""
            if indices.min() < 0:
                for status, field_masks in masks.items():
                    if (has_status := indices == status).any():
                        field_masks[field.name] = has_status.take(value_indices)
                indices[indices < 0] = field.oov_index

        by_name = dict(zip(self.input_names, columns, strict=False))
        if self.uses_time:
            times = self.parse_times([by_name[field.name] for field in self.time_inputs], rows)
            for field in filter(self.time_inputs.__contains__, self.inputs):
                column = by_name[field.name]
                replace_unmatched(field, field.lookup_indices(column), column.value_indices[rows])
        entry, token_matrices = 0, []
        for index, field in enumerate(self.fields):
            column = by_name[field.name] if field.cycle else columns[index]
            value_indices = column.value_indices[rows]
            if field.column_type in MULTI_VALUED_TYPES:
                matrix, statuses = field.lookup_token_indices(column, self.feature_count)
                replace_unmatched(field, statuses, value_indices)
                token_matrices.append(matrix[value_indices])
                continue
            if field.is_age and row_count:
                indices = field.lookup_age_indices(column, rows, times)
                value_indices = np.arange(row_count)
            elif field.cycle and field.name in self.time_names and row_count:
                indices, value_indices = field.lookup_cycle_indices(times), np.arange(row_count)
            elif field.cycle:
                days = self.inputs[self.input_names.index(field.name)].parse_column(column)
                indices = field.lookup_cycle_indices(days)
            else:
                indices = field.lookup_indices(column)
            replace_unmatched(field, indices, value_indices)
            ids[entry] = indices.astype(ids.dtype).take(value_indices)
            if values is not None and field.is_interpolated:
                fraction = values[entry + 1] = (indices % 1).astype(np.float32).take(value_indices)
                values[entry], ids[entry + 1] = 1 - fraction, ids[entry] + (fraction > 0)
            entry += 2 if field.is_interpolated else 1
        offsets = np.arange(row_count + 1) * entry_count
        flat_values = None if values is None else values.T.ravel()
        batch = SparseBatch(offsets, ids.T.ravel(), flat_values, self.feature_count)
        if token_matrices:
            batch = SparseBatch.from_matrix(sum(token_matrices, batch.to_matrix()))
        return EncodedRows(batch, masks[UNKNOWN], masks[BLANK])
