"""A training table's schema: the role, the type and the locale format of each column."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from fmchurn.data.column import LOCALE_FORMATS, Column
from fmchurn.data.values import format_value, normalize_text
from fmchurn.exceptions import ParameterError, SchemaError
from fmchurn.io.readers import InMemoryTable
from fmchurn.preprocessing import column_types, validation
from fmchurn.preprocessing.column_types import FEATURE_TYPES
from fmchurn.preprocessing.encoder import Encoder, Field
from fmchurn.preprocessing.locale import LocaleResolver, infer_first_year
from fmchurn.preprocessing.vocabulary import PROVISIONAL_CONFIG, fit_fields

# A feature column's role is its type, one of FEATURE_TYPES. Inference excludes a column by giving
# it one of these roles, each with its reason and the option that keeps the column.
EXCLUSIONS = {
    "id": ("an ID, whose values will be new", "`categorical` or `numeric` keeps it"),
    "group": ("an ID that repeats, which predicts nothing for a new one", "`categorical` keeps it"),
    "time": ("the snapshot time, whose values will be new", "`numeric` keeps its trend"),
    "index": ("the table's index", "`numeric` or `categorical` keeps it"),
    "constant": ("constant", "`categorical` keeps it"),
    "empty": ("empty", "`categorical` keeps it"),
    "text": ("free text", "`multi_valued` uses its words"),
    "unread date": ("dates that cannot be parsed", "write them as 2024-12-31 23:59"),
    "unread number": ("numbers mixed with text", "remove units and notes from the values"),
}
STATED_ROLES = {"drop": "excluded", "weight": "the sample weights", "label": "the label"}
ID_ROLES = ("id", "group", "time", "index")
# The role that each option assigns. If two options name one column, the later one applies.
OPTION_ROLES = {"categorical": "category", "numeric": "number", "multi_valued": "set"}
OPTION_ROLES |= {"drop": "drop", "id_column": "id", "group_column": "group"}
OPTION_ROLES |= {"time_column": "time", "weight_column": "weight", "label": "label"}
MIN_TIME_FRACTION = 0.95  # of a time column's rows, which must hold a valid time


@dataclass(frozen=True)
class ColumnOptions:
    """What the user has stated about the columns. It overrides inference."""

    label: str | None = None  # None stands for "label"
    positive_label: Sequence[str] = ()
    drop: Sequence[str] = ()
    categorical: Sequence[str] = ()
    numeric: Sequence[str] = ()
    multi_valued: Sequence[str] = ()
    id_column: str | None = None
    group_column: str | None = None
    time_column: str | None = None
    weight_column: str | None = None


@dataclass(frozen=True)
class Groups:
    """Sets of rows that are not independent, such as one customer's rows or duplicates."""

    ids: np.ndarray  # [row_count], from 0
    description: str  # such as "each 'customer_id'"
    reason: str  # why the rows are grouped: a clause that follows "as"
    is_always_disjoint: bool = False  # whether even a split by time keeps each group on one side
    column_name: str | None = None
    is_certain: bool = True  # otherwise they affect the split, but not the effective sample size


@dataclass(frozen=True)
class TimeColumn:
    """A column that orders the rows in time."""

    index: int
    column: Column  # with the locale format of its times
    column_type: str  # "date", or "number" for numbered periods
    times: np.ndarray  # [row_count]; -inf where missing
    reason: str = "`time_column` says"  # why it was selected: a clause that follows "as"
    is_snapshot: bool = False  # rows describe the state at this time, so later ones will be scored
    key_index: int | None = None  # of the column that, with the time, identifies a row
    month: tuple[int, str] | None = None  # a second column's index and name, if this has the year

    @property
    def name(self) -> str:
        return repr(self.column.name) + (f" and {self.month[1]!r}" if self.month else "")

    @property
    def indices(self) -> list[int]:
        return [self.index, self.month[0]] if self.month else [self.index]

    @cached_property
    def periods(self) -> np.ndarray:
        """The rank of each row's time among the distinct ones, shape [row_count]."""
        return np.unique(self.times, return_inverse=True)[1]

    def format_time(self, time: float) -> str:
        """Return one of `times` as text."""
        if self.month:
            return str(np.datetime64(int(time), "D"))[:7]
        return format_value(self.column.get_value(int((self.times == time).argmax())))


@dataclass(frozen=True)
class Schema:
    """How a table is interpreted. `infer_structure` returns one with the last 4 fields."""

    columns: Sequence[Column]  # copies of the table's, with their locale formats
    roles: Sequence[str]  # of each column: one of FEATURE_TYPES, EXCLUSIONS or STATED_ROLES
    stated_roles: Mapping[int, str]  # by column index, from `ColumnOptions`
    categorical_indices: Sequence[int] = ()  # of the columns whose declared dtype is categorical
    decimal: str | None = None  # the decimal separator of categorical values
    notes: Sequence[str] = ()  # on the reader's choices, and on values that could not be parsed
    copies: Groups | None = None
    groups: Groups | None = None  # they include `copies`
    time: TimeColumn | None = None
    entity_indices: Sequence[int] = ()  # of the columns whose values identify groups

    def find_columns(self, *roles: str) -> list[int]:
        """Return the indices of the columns that have one of `roles`."""
        return [i for i, role in enumerate(self.roles) if role in roles]

    def find_stated_columns(self, *roles: str) -> list[int]:
        """Return the indices of the columns to which the user has assigned one of `roles`."""
        return [i for i, role in self.stated_roles.items() if role in roles]

    def get_column(self, role: str) -> Column | None:
        """Return the first column that has `role`, or None."""
        return next((self.columns[i] for i in self.find_columns(role)), None)

    def get_id_names(self) -> list[str]:
        """Return the names of the columns that scoring copies to its output."""
        indices: set[int | None] = {*self.find_columns(*ID_ROLES)}
        if self.time and self.time.is_snapshot:
            indices |= {self.time.key_index, *self.time.indices}
        indices -= {*self.find_columns("drop")}
        return [column.name for i, column in enumerate(self.columns) if i in indices]

    def describe_exclusions(self) -> dict[str, str]:
        """Return, by column name, why inference excludes a column and how to keep it."""
        indices = {*self.find_columns(*EXCLUSIONS)} - self.stated_roles.keys()
        if self.time and self.roles[self.time.index] != "time":
            indices -= {*self.time.indices}  # the month of a year that is a feature is one too
        exclusions = {self.columns[i].name: EXCLUSIONS[self.roles[i]] for i in sorted(indices)}
        return {name: "{}: excluded; {}".format(*e) for name, e in exclusions.items()}

    def replace_roles(self, roles: Mapping[int, str]) -> Schema:
        """Return a copy with `roles`, by column index, except where the user has stated one.

        The stated time column may also become a feature.
        """
        roles = {i: role for i, role in roles.items() if self.stated_roles.get(i, "time") == "time"}
        return replace(self, roles=[roles.get(i, role) for i, role in enumerate(self.roles)])


def infer_schema(table: InMemoryTable, options: ColumnOptions, is_regression: bool) -> Schema:
    """Return the schema that `options` and the values imply, without the use of the labels.

    Raise `DataError` for an ambiguous value, and for a row of totals, units or descriptions.
    """
    schema = _assign_roles(table, options)
    # How to parse each column that training reads, by index. The label is last.
    types = {i: schema.roles[i] for i in schema.find_columns(*FEATURE_TYPES)}
    types |= dict.fromkeys(schema.find_columns("weight"), "number")
    types |= {i: require_time_column(schema, i).column_type for i in schema.find_columns("time")}
    types |= dict.fromkeys(schema.find_columns("label"), "number" if is_regression else "category")
    with table.add_error_location():
        # Times in a zone such as IST do not parse as dates, so their column has another role.
        for i in schema.find_columns("date", "time", "unread date", "category"):
            if schema.stated_roles.get(i) not in FEATURE_TYPES:
                schema.columns[i].require_unambiguous_zones()
        schema = _infer_locale_formats(table, schema, types)
        unparsed_notes = _validate_rows(table, schema, types)
    reader_notes = [note for part in table.parts for note in part.get_notes()]
    return replace(schema, notes=reader_notes + unparsed_notes)


def require_features(table: InMemoryTable, schema: Schema) -> None:
    """Raise `SchemaError` unless the schema has features, and scoring could find them by name."""
    names = [schema.columns[i].name for i in schema.find_columns(*FEATURE_TYPES)]
    if not names:
        pairs = zip(schema.columns[:4], schema.roles, strict=False)
        texts = STATED_ROLES | {role: text.split(",")[0] for role, (text, _) in EXCLUSIONS.items()}
        reasons = "; ".join(f"{column.name}: {texts[role]}" for column, role in pairs)
        message = f"{table.parts[0].file} has no column to learn from ({reasons})"
        raise SchemaError(f"{message}; check `sep`, `drop` and `categorical`")
    for name in [*schema.get_id_names(), *names]:
        table.parts[0].require_column(name, "")  # raises if two columns have the name


def parse_time_column(schema: Schema, index: int, allows_numbers: bool) -> TimeColumn | None:
    """Return a column as dates (202501 is one) or as period numbers, or None if it is neither."""
    column = schema.columns[index]
    sample = Column.from_converted_values(column.name, column.unique_values[:50])
    for column_type in ("date", "number") if allows_numbers else ("date",):
        if np.isfinite(sample.parse_with_format(column_type, None)).mean() < 0.5:
            continue
        # 202501 was first typed as a number, and a decimal separator is no date format.
        is_applicable = column.locale_format in LOCALE_FORMATS[column_type]
        locale_format = column.locale_format if is_applicable else None
        times = column.parse_with_format(column_type, locale_format)[column.value_indices]
        if np.isfinite(times).mean() >= MIN_TIME_FRACTION:
            column = replace(column, locale_format=locale_format)
            times = np.where(np.isfinite(times), times, -np.inf)
            return TimeColumn(index, column, column_type, times)
    return None


def require_time_column(schema: Schema, index: int) -> TimeColumn:
    """Return the column that `time_column` names, or raise `ParameterError` if it has no times."""
    if time := parse_time_column(schema, index, allows_numbers=True):
        return time
    name, expected = schema.columns[index].name, "a date such as 2024-12-31, or a period number"
    message = f"`time_column` {name!r} must hold {expected}, in nearly every row"
    raise ParameterError("time_column", name, message)


def _assign_roles(table: InMemoryTable, options: ColumnOptions) -> Schema:
    first_part, stated_roles = table.parts[0], {}
    values = vars(options) | {"label": options.label or "label"}
    for option, role in OPTION_ROLES.items():
        hint = f"correct `{option}`" + (", or pass `header=False`" if role == "label" else "")
        value = values[option] or ()
        for name in [value] if isinstance(value, str) else value:
            stated_roles[first_part.require_column(name, hint)] = role
    used_indices = [i for i in range(len(table.columns)) if stated_roles.get(i) != "drop"]
    for part in table.parts:
        part_indices = part.align_columns(first_part)
        part.require_values(part_indices[i] for i in used_indices)

    roles = [
        _infer_role(column, stated_roles.get(i), i in first_part.categorical_columns)
        for i, column in enumerate(table.columns)
    ]
    index_roles = {
        i: "index" for i in first_part.index_columns if roles[i] not in ("empty", "time")
    }
    categorical = first_part.categorical_columns
    return Schema(table.columns, roles, stated_roles, categorical).replace_roles(index_roles)


def _infer_role(column: Column, stated_role: str | None, is_categorical: bool) -> str:
    if stated_role == "number" and column_types.infer_column_type(column) == "date":
        return "date"
    if stated_role == "number" and not np.isfinite(column.parse_with_format("number", None)).any():
        message = f"`numeric` names {column.name!r}, which holds no number"
        raise ParameterError("numeric", column.name, message)
    if stated_role == "set":
        return column_types.infer_multi_valued_type(column)
    return stated_role or column_types.infer_column_type(column, is_categorical)


def _infer_locale_formats(table: InMemoryTable, schema: Schema, types: dict[int, str]) -> Schema:
    columns = list(map(copy, schema.columns))  # shallow, so the parse caches are shared
    parsed, part = [columns[i] for i in types], table.parts[0]
    fields = [Field(columns[i].name, 0, {}, column_type) for i, column_type in types.items()]
    stated_formats = part.options.locale_formats
    resolver = LocaleResolver(fields, lambda: [parsed], stated_formats, part.decimal_hint)
    resolver.infer_formats()
    resolver.apply(parsed)
    # A category such as `1,050` is ambiguous, so it follows the numeric columns.
    separators = {column.locale_format for column in parsed} & {".", ","}
    decimal = part.options.decimal or (separators.pop() if len(separators) == 1 else None)
    for column, column_type in zip(parsed, types.values(), strict=True):
        column.is_lenient = False  # as when the model scores this file
        if column_type == "category":
            column.locale_format = decimal
        elif column_type == "date":
            column.first_year = infer_first_year(column)
    return replace(schema, columns=columns, decimal=decimal)


def _validate_rows(table: InMemoryTable, schema: Schema, types: dict[int, str]) -> list[str]:
    """Reject rows that are not data, and return a note for each column with unparsed values."""
    columns, rows = [schema.columns[i] for i in types], np.arange(table.part_offsets[-1])
    fields, _ = fit_fields(columns, [*types.values()], rows, np.ones(len(rows)), PROVISIONAL_CONFIG)
    for i, field in enumerate(fields):
        if field.knots:  # a repeated header must stay unknown, however frequent it is
            vocabulary = dict(field.vocabulary)
            vocabulary.pop(normalize_text(field.name), None)
            fields[i] = replace(field, vocabulary=vocabulary)
    encoder = Encoder(fields)
    encoded = encoder.transform(columns)
    values = validation.get_field_values(encoder, columns, encoded)
    id_indices = schema.find_columns("id", "group", "index")
    id_columns = validation.select_id_columns(schema.columns, types, id_indices)
    for start, stop in pairwise(dict.fromkeys(table.part_offsets)):
        detector = validation.SummaryRowDetector()
        detector.add(values, id_columns, range(start, stop))
        detector.check_ends()
    validation.reject_description_rows(values)
    return validation.UnknownValueCounter(encoder).add(columns, encoded).get_unparsed_notes()
