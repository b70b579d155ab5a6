"""What a table's time and its dates contribute to the encoder: ages and cyclic features."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fmchurn.data.calendar import count_units, find_covered_cycles
from fmchurn.preprocessing.encoder import Field
from fmchurn.preprocessing.schema import Schema


class TimeFeatures(NamedTuple):
    reference_time: Field | None  # the first three are as in `Encoder`
    reference_month: Field | None
    is_shared: bool
    reference_times: dict[str, np.ndarray]  # [row_count], for each date that becomes an age
    cycles: list[tuple[str, str]]  # a column's name, and a key of `CYCLES`


def select_time_features(schema: Schema, rows: np.ndarray) -> TimeFeatures:
    """Return the features for the training `rows`. A date is either an age, or has cycles."""
    time, (time_field, month_field) = schema.time, _build_time_fields(schema)
    dates = [schema.columns[i] for i in schema.find_columns("date")]
    days = {column.name: column.parse("date")[column.value_indices[rows]] for column in dates}
    is_shared, reference_times, cycles = False, {}, []
    if time and time_field and time.column_type == "date":
        times = np.where(np.isfinite(time.times[rows]), time.times[rows], np.nan)
        unique_times = np.unique(times)
        is_monthly = len(unique_times) == len(np.unique(count_units(unique_times, "month")))
        is_shared = time.is_snapshot or is_monthly
        if time.is_snapshot:
            reference_times, days = {name: times for name in days if name != time_field.name}, {}
        if month_field and schema.roles[time.index] == "number":
            cycles = [(month_field.name, "month")]  # with the year's bins, it gives the period
        else:
            days[(month_field or time_field).name] = unique_times
    cycles += [(name, cycle) for name in days for cycle in find_covered_cycles(days[name])]
    return TimeFeatures(time_field, month_field, is_shared, reference_times, cycles)


def _build_time_fields(schema: Schema) -> tuple[Field | None, Field | None]:
    """Return how to parse the time and any month, unless the user gave either another role."""
    if not (time := schema.time):
        return None, None
    column, column_type = time.column, "number" if time.month else time.column_type
    role, *month_roles = (schema.roles[index] for index in time.indices)
    if role not in ("time", column_type) or month_roles not in ([], ["time"]):
        return None, None
    field = Field(column.name, 0, {}, column_type, [0.0], locale_format=column.locale_format)
    month_field = Field(time.month[1], 0, {}, "month", [0.0]) if time.month else None
    return replace(field, first_year=column.first_year), month_field
