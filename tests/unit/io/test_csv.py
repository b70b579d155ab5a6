"""Header detection, and long values in delimited text."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fmchurn.exceptions import DataError, ParameterError, SchemaError
from fmchurn.io.files import resolve_input_files
from fmchurn.io.readers import InMemoryTable
from fmchurn.io.table import TableOptions


def read_table(name="t.csv", text=None, **options):
    if text is not None:
        Path(name).write_text(text)
    return InMemoryTable.read(resolve_input_files(name), TableOptions(**options), ["churn"])


@pytest.mark.parametrize("first_row", [0, 1, 40])
@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_data_row_containing_label_name_is_not_header(first_row, suffix):
    status = ["stay"] * first_row + ["churn", "stay"] * 50
    rows = range(len(status))
    table = pd.DataFrame({"id": [f"C{i}" for i in rows], "fee": np.sqrt(rows), "status": status})
    (table.to_csv if suffix == "csv" else table.to_excel)(f"t.{suffix}", index=False)
    [reader] = read_table(f"t.{suffix}").parts
    with pytest.raises(SchemaError, match=r"no column 'churn' \(it has 'id', 'fee', 'status'\)"):
        reader.require_column("churn", "")


def test_label_equal_to_its_column_name_is_data():
    pd.DataFrame({"fee": np.sqrt(range(20)), "churn": ["churn", "stay"] * 10}).to_csv("t.csv")
    table = read_table()
    assert table.parts[0].names == ["c0", "fee", "churn"] and table.part_offsets == [0, 20]


def test_data_row_above_header_is_rejected():
    with pytest.raises(DataError, match="line 1: a data row is above the header in line 3"):
        read_table(text="a,1.5,yes\nb,2.5,no\nplan,fee,churn\na,3.5,yes\nb,4.5,no\n")


def test_comment_above_headerless_table_is_skipped():
    table = read_table(text="# exported by billing\na,1.5,yes\nb,2.5,no\n", header=False)
    [reader] = table.parts
    assert reader.names == ["c0", "c1", "c2"] and table.part_offsets == [0, 2]
    assert reader.get_notes() == ["t.csv: skipped 1 line above the table"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (",fee,churn\n0,2.5,no\n", [0]),
        (",Unnamed: 0,fee,churn\n0,0,2.5,no\n", [0, 1]),
        ('fee,churn\n"1",2.5,no\n', [0]),
        ("fee,,churn\n2.5,0,no\n", []),
    ],
    ids=["pandas", "pandas_twice", "r_row_names", "unnamed_input"],
)
def test_index_columns_are_detected(text, expected):
    assert read_table(text=text).parts[0].index_columns == expected


@pytest.mark.parametrize(("parameter", "value"), [("sep", "::"), ("encoding", "latin-99")])
def test_invalid_option_raises_parameter_error(parameter, value):
    with pytest.raises(ParameterError) as caught:
        read_table(text="a,b\n1,2\n", **{parameter: value})
    assert (caught.value.parameter, caught.value.value) == (parameter, value)


def test_long_value_is_read_without_changing_field_size_limit():
    default_limit = 128 << 10
    value = "x" * 2 * default_limit
    assert read_table(text=f"note,churn\n{value},no\n").columns[0].get_value(0) == value
    assert csv.field_size_limit() == default_limit
