"""The columns that may hold the rows' time, and the evidence that one does."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from fmchurn.data.calendar import compute_month_starts, count_units
from fmchurn.model_selection.keys import combine_keys, is_sorted
from fmchurn.preprocessing.column_types import are_years
from fmchurn.preprocessing.schema import Schema, TimeColumn, parse_time_column, require_time_column

TIME_NAME = r"(?i)(period|week|month|quarter|year|date|timestamp)[\W_]?(no|number|index|id)?"


def find_time_candidates(schema: Schema) -> list[TimeColumn]:
    """Return the pairs of a year and a month, then dates and period numbers, coarsest first."""
    indices = schema.find_columns("date", "number", "category", "time", "drop")
    columns = {i: schema.columns[i] for i in indices}
    short = [i for i in indices if len(columns[i].counts) <= 200]
    years = [i for i in short if are_years(columns[i].parse_with_format("number", None))]
    named = [i for i in indices if re.fullmatch(TIME_NAME, columns[i].name)]
    times = [t for i in indices if (t := parse_time_column(schema, i, i in years or i in named))]
    for year, i in product([time for time in times if time.index in years], short):
        days = compute_month_starts(year.times, columns[i].parse("month")[columns[i].value_indices])
        if np.ptp(units := np.unique(count_units(days, "month"))) < 1.1 * len(units):  # no gaps
            times.append(replace(year, column_type="date", times=days, month=(i, columns[i].name)))
    for i in schema.find_stated_columns("time"):
        pairs = [t for t in times if t.month and i in t.indices and {*t.indices} <= {i, *named}]
        return [pairs[0] if pairs else require_time_column(schema, i)]
    return sorted(times, key=lambda time: (not time.month, time.periods.max()))


def find_time_order(schema: Schema, candidates: Sequence[TimeColumn]) -> TimeColumn | None:
    """Return a candidate that plausibly is the time of the rows, in a table that is no panel."""
    for time in candidates:
        is_date = time.column_type == "date"
        if is_sorted(time.periods):
            return replace(time, reason="the rows are in that order")
        if is_date and all(re.fullmatch(TIME_NAME, schema.columns[i].name) for i in time.indices):
            return replace(time, reason="that is named as the time")
        for column in (schema.columns[i] for i in schema.find_columns("category") if is_date):
            if _has_turnover(column.value_indices, time.periods):
                return replace(time, reason=f"later rows have new values of {column.name!r}")
    return None


def _has_turnover(key: np.ndarray, periods: np.ndarray) -> bool:
    """Return whether many of the latest rows have a frequent value that no earlier row has."""
    counts, is_late = np.bincount(key), periods > np.quantile(periods, 0.7)
    is_new = (np.bincount(key, is_late) == counts) & (counts >= 5)
    # A date that is constant for each value, such as a user's signup, orders no rows.
    return is_new[key].sum() > is_late.sum() / 3 and combine_keys(key, periods).max() > key.max()
