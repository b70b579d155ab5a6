import io

import pandas as pd
import pyarrow as pa
import pytest
from support.commands import parse_csv_records, run_command
from support.scoring_models import make_accounts

from fmchurn.exceptions import SchemaError
from fmchurn.inference.output import escape_formula, join_columns, write_csv, write_parquet

SAFE_TEXTS = ["-1e-05", "-1,234.50", "-.5", "+7", "-5%", "-€5", "a;-5", "a-b;c", "e@mail"]
ESCAPED_TEXTS = {
    "x;=1+1;": "x;'=1+1;",
    "＝1+1": "'＝1+1",
    "a\n@SUM(1)": "a\n'@SUM(1)",
    'a;"=1': "a;'\"=1",
    " -1+2": "' -1+2",
    "+44 20 7946": "'+44 20 7946",
}


@pytest.fixture
def typed_table():
    """Rows with every text above and a nullable integer, which are also in input.parquet."""
    notes = [*SAFE_TEXTS, *ESCAPED_TEXTS]
    numbers = pd.array([None, *range(1, len(notes))], "Int64")
    table = make_accounts(len(notes)).assign(note=notes, number=numbers)
    table.to_parquet("input.parquet")
    return table


@pytest.mark.parametrize("text", SAFE_TEXTS)
def test_escape_formula_keeps_numbers_and_text(text):
    assert escape_formula(text) == text


@pytest.mark.parametrize(("text", "expected"), ESCAPED_TEXTS.items())
def test_write_csv_escapes_formula(text, expected):
    write_csv([pa.table({"note": ["a", text]})], file := io.BytesIO())
    assert parse_csv_records(file.getvalue().decode()) == [{"note": "a"}, {"note": expected}]


def test_write_csv_escapes_header():
    write_csv([pa.table({"score": [1], '="a"': [2]})], file := io.BytesIO())
    assert file.getvalue() == b'score,"\'=""a"""\n1,2\n'


@pytest.mark.parametrize("write_tables", [write_csv, write_parquet])
def test_writers_reject_parts_with_different_columns(write_tables):
    with pytest.raises(SchemaError, match="ID columns"):
        write_tables([pa.table({"id": [1]}), pa.table({"key": [1]})], io.BytesIO())


def test_write_parquet_rejects_parts_with_incompatible_types():
    with pytest.raises(SchemaError, match="type"):
        write_parquet([pa.table({"id": [1]}), pa.table({"id": ["a"]})], io.BytesIO())


def test_join_columns_renames_colliding_input_column():
    table = join_columns({"id": [1], "score": [2]}, {"score": [3]})
    assert table.to_pydict() == {"id": [1], "input_score": [2], "score": [3]}


def test_csv_output_reports_escaped_count(models, typed_table):
    _, out, err = run_command("predict", "input.parquet", f"--model={models}/iso", "--keep=note")
    assert [row["note"] for row in parse_csv_records(out)] == [*SAFE_TEXTS, *ESCAPED_TEXTS.values()]
    assert f"escaped {len(ESCAPED_TEXTS)} values" in err and "--output=NAME.parquet" in err


@pytest.mark.parametrize(
    "command", [["predict"], ["predict", "--top=99"], ["recommend", "--field=plan", "--top=1"]]
)
def test_parquet_output_keeps_values_and_types(models, typed_table, command):
    flags = [f"--model={models}/iso", "--keep=note,number", "--output=out.parquet"]
    assert "escaped" not in run_command(*command, "input.parquet", *flags).err
    actual = pd.read_parquet("out.parquet", dtype_backend="numpy_nullable")
    actual = actual.sort_values("number", na_position="first", ignore_index=True)
    assert actual.note.tolist() == typed_table.note.tolist()
    pd.testing.assert_series_equal(actual.number, typed_table.number)


@pytest.mark.parametrize("flags", [[], ["--top=3"]])
def test_kept_column_is_copied_as_text(models, flags):
    make_accounts(3).assign(score=["=1+1", "007", "a,b"]).to_csv("input.csv", index=False)
    out = run_command("predict", "input.csv", f"--model={models}/iso", "--keep=score", *flags).out
    assert {row["input_score"] for row in parse_csv_records(out)} == {"'=1+1", "007", "a,b"}
