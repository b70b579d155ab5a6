"""Conversion of pandas, Arrow and Parquet columns."""

from datetime import date, datetime, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fmchurn.data.column import Column
from fmchurn.exceptions import RowError
from fmchurn.io.files import resolve_input_files
from fmchurn.io.readers import InMemoryTable
from fmchurn.io.table import TableOptions
from fmchurn.preprocessing.vocabulary import EncoderConfig, fit_fields


def get_values(column):
    return [column.unique_values[index] for index in column.value_indices]


def read_parquet_column(array):
    pq.write_table(pa.table({"x": array}), "t.parquet")
    return InMemoryTable.read(resolve_input_files("t.parquet"), TableOptions(), []).columns[0]


def test_from_series_keeps_types_of_objects():
    noon = datetime(2024, 1, 2, 12)
    values = [date(2024, 1, 2), noon, pd.Timestamp("2024-01-02 21:00", tz="Asia/Tokyo"), pd.NaT]
    values += [True, 1, np.float32(2.1), Decimal("2.50"), np.timedelta64(10**9, "ns"), "2,5", pd.NA]
    expected = [datetime(2024, 1, 2), noon, noon, None, True, 1, 2.1, 2.5, timedelta(seconds=1)]
    actual = get_values(Column.from_series("x", pd.Series(values, dtype=object)))
    assert actual == [*expected, "2,5", None]
    assert list(map(type, actual[4:6])) == [bool, int]


@pytest.mark.parametrize(
    "dtype", ["float32", "Float64", "category", "Sparse[float]", "double[pyarrow]"]
)
def test_from_series_converts_float_dtypes(dtype):
    assert get_values(Column.from_series("x", pd.Series([2.1, None]).astype(dtype))) == [2.1, None]


@pytest.mark.parametrize(
    ("items", "expected"),
    [
        ([np.str_("tv"), np.str_("fiber")], {"tv", "fiber"}),
        ([Decimal("1.50"), Decimal("2.00")], {"1.5", "2"}),
        ([date(2024, 1, 2), date(2024, 3, 4)], {"2024-01-02", "2024-03-04"}),
        ([np.float32(2.1), np.float32(3)], {"2.1", "3"}),
        ([np.int64(7), np.int64(8)], {"7", "8"}),
    ],
)
def test_list_items_keep_values_in_any_container(items, expected):
    array = pa.array([items, items[:1]])
    series = [pd.Series([make(items), make(items[:1])]) for make in (list, tuple, set, np.array)]
    series.append(pd.Series(array, dtype=pd.ArrowDtype(array.type)))
    config = EncoderConfig(bin_count=10, is_binned=True, pools_rare=False)
    for column in [read_parquet_column(array), *(Column.from_series("x", s) for s in series)]:
        [field] = fit_fields([column], ["set"], np.arange(2), np.ones(2), config).fields
        assert set(field.vocabulary) == expected


@pytest.mark.parametrize("frequency", ["Y", "Q", "Q-MAR", "M", "W", "W-TUE", "D", "h", "min", "s"])
def test_parquet_periods_become_text(frequency):
    periods = pd.Series([pd.Period(day, frequency) for day in ("1965-03-04", "2024-11-30", None)])
    assert get_values(read_parquet_column(pa.array(periods))) == [*map(str, periods[:2]), None]


@pytest.mark.parametrize(
    ("data_type", "limit"), [(pa.date32(), 2**31 - 1), (pa.timestamp("ms"), 2**63 - 1)]
)
def test_parquet_infinite_dates_are_clipped(data_type, limit):
    column = read_parquet_column(pa.array([limit, -limit, 0, None], data_type))
    assert get_values(column) == [datetime.max, datetime.min, datetime(1970, 1, 1), None]


@pytest.mark.parametrize("last_value", ["c", 1])
def test_concatenate_merges_unique_values(last_value):
    blocks = [Column.from_values("x", values) for values in (["a", "b"], ["b", last_value, "a"])]
    column = Column.concatenate(blocks)
    assert get_values(column) == ["a", "b", "b", last_value, "a"]
    assert len(column.unique_values) == 3


def test_take_does_not_share_parsed_values():
    column = Column.from_values("x", ["1", "2", "3"])
    column.parse("number")
    assert column.take(np.array([2])).parse("number").tolist() == [3]


def test_parse_reports_table_row_of_ambiguous_date():
    column = Column("x", ["2024-01-31", "01/02/2024"], np.array([0, 0, 1]), first_row=100)
    with pytest.raises(RowError, match="'01/02/2024'") as error:
        column.parse("date")
    assert error.value.row == 102
