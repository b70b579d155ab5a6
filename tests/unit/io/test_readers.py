"""The same rows give the same scores in every format, and corrupt files give one error line."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.commands import parse_scores, predict_scores, try_command
from support.synthetic import make_model, write_model

from fmchurn.exceptions import SchemaError
from fmchurn.io.files import resolve_input_files
from fmchurn.io.readers import InMemoryTable
from fmchurn.io.table import TableOptions

FIELDS = ["amount", "signup", "plan", "autopay"]


@pytest.fixture(scope="module")
def table(case_files):
    """The 600 rows that the container files of support/cases.py share."""
    return pd.read_parquet(case_files / "spark.parquet")


@pytest.fixture(scope="module")
def model_flag(table, tmp_path_factory):
    return f"--model={write_model(make_model(table), tmp_path_factory.mktemp('model') / '1')}"


@pytest.fixture(scope="module")
def expected(table, model_flag, tmp_path_factory):
    """The scores of `table`, read from one CSV file."""
    table.to_csv(path := tmp_path_factory.mktemp("table") / "t.csv", index=False)
    return predict_scores(path, model_flag)


@pytest.fixture
def csv_parts(table):
    """`table` as a directory with a header-only part, a reordered part and a zero-byte part."""
    Path("parts").mkdir()
    table[:0].to_csv("parts/0.csv", index=False)
    table[:250].to_csv("parts/1.csv", index=False)
    table[250:].iloc[:, ::-1].to_csv("parts/2.csv.gz", index=False)
    Path("parts/3.csv").touch()
    return "parts"


def read_table(pattern):
    return InMemoryTable.read(resolve_input_files(str(pattern)), TableOptions(), ["churn"])


@pytest.mark.parametrize(
    "name",
    [
        "spark.parquet",
        "spark.parquet/*",
        "chunks.parquet",
        "one.csv.zip",
        "r_names.csv",
        "big_cell.csv",
        "glossary.xlsx",
    ],
)
def test_container_has_same_rows_as_csv(case_files, model_flag, expected, name):
    np.testing.assert_array_equal(predict_scores(case_files / name, model_flag), expected)
    table = read_table(case_files / name)
    first = table.parts[0]
    assert table.part_offsets[-1] == 600
    assert [name for i, name in enumerate(first.names) if i not in first.index_columns][
        :4
    ] == FIELDS
    assert bool(first.get_notes()) == (name == "glossary.xlsx")


def test_parquet_index_is_detected(case_files):
    [reader] = read_table(case_files / "indexed.parquet").parts
    assert reader.index_columns == [5] and reader.names[:5] == [*FIELDS, "churn"]


def test_partition_directories_become_column(table, model_flag, expected):
    table.to_parquet("by_plan", partition_cols=["plan"], index=False)
    order = np.argsort(table.plan, kind="stable")
    np.testing.assert_array_equal(predict_scores("by_plan", model_flag), expected[order])


def test_csv_parts_are_scored_in_order(csv_parts, model_flag, expected):
    np.testing.assert_array_equal(predict_scores(csv_parts, model_flag), expected)


def test_parts_are_aligned_to_first_part(csv_parts, table):
    plan = read_table(csv_parts).columns[2]
    assert [plan.unique_values[i] for i in plan.value_indices] == table.plan.tolist()


def test_locate_row_names_part_and_line(csv_parts):
    table = read_table(csv_parts)
    assert table.locate_row(249) == "parts/1.csv, line 251"
    assert table.locate_row(253) == "parts/2.csv.gz, line 5"


def test_part_without_column_is_rejected(csv_parts, table):
    table.drop(columns="plan").to_csv("parts/3.csv", index=False)
    with pytest.raises(SchemaError, match="3.csv has no column 'plan'"):
        read_table(csv_parts)


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz", "t.csv.zip", "t.parquet", "t.xlsx"])
def test_corrupt_file_gives_valid_scores_or_one_error_line(table, model_flag, expected, name):
    rows, expected = table[:30], expected[:30]
    writers = {"t.parquet": rows.to_parquet, "t.xlsx": rows.to_excel}
    writers.get(name, rows.to_csv)(name, index=False)
    content, rng, failure_count = Path(name).read_bytes(), np.random.default_rng(0), 0
    for _ in range(60):
        offset = rng.integers(len(content))
        corrupt = content[:offset] + rng.bytes(4) + content[offset + 4 :] * rng.integers(2)
        Path(name).write_bytes(corrupt)
        status, out, err = try_command("predict", name, model_flag)
        failure_count += status
        if status:
            _model_description, error = err.splitlines()
            assert (status, out) == (1, "") and error.startswith(f"error: {name}")
        elif name == "t.csv":  # no checksum, but the rows before the corruption are intact
            row_count = max(content[:offset].count(b"\n") - 1, 0)
            np.testing.assert_array_equal(parse_scores(out)[:row_count], expected[:row_count])
        elif name == "t.parquet":  # no checksum, but the footer has the row count
            assert np.isfinite(parse_scores(out)).sum() == len(expected)
        else:
            np.testing.assert_array_equal(parse_scores(out), expected)
    assert failure_count > 20
