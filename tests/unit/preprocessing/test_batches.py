from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.scoring_models import make_subscriber_model, make_subscribers

from fmchurn.data.column import Column
from fmchurn.exceptions import DataError, ModelError, SchemaError
from fmchurn.io.files import resolve_input_files
from fmchurn.io.table import DataFrameReader
from fmchurn.preprocessing.batches import (
    FileSource,
    InputReport,
    InputSpec,
    encode_frame,
    iter_encoded_batches,
    match_columns,
)


@pytest.fixture(scope="module")
def encoder():
    return make_subscriber_model().encoder


@pytest.fixture(scope="module")
def table():
    """Numbers, dates, categories and sets, with unknown and blank values."""
    table = make_subscribers(200)[-1]
    table.loc[[3, 150], "offer"] = "Gift"
    table.loc[5, "products"] = "TV|Radio"
    table.loc[7, "fee"] = np.nan
    return table


def read_batches(source, spec):
    if isinstance(source, str):
        source = FileSource(resolve_input_files(source))
    report = InputReport(spec.encoder)
    return list(iter_encoded_batches(source, spec, report)), report


def to_dense(batches):
    return np.concatenate([batch.rows.to_matrix().toarray() for batch in batches])


@pytest.mark.parametrize("source_type", ["csv", "parquet", "frame", "records"])
def test_every_source_gives_same_encoded_rows(encoder, table, source_type, monkeypatch):
    monkeypatch.setattr("fmchurn.io.csv.BLOCK_BYTES", 4096)
    table.to_csv("input.csv", index=False)
    table.to_parquet("input.parquet")
    records = table.astype(object).where(table.notna(), None).to_dict("list")
    sources = {
        "csv": "input.csv",
        "parquet": "input.parquet",
        "frame": DataFrameReader(table),
        "records": [Column.from_values(name, records[name]) for name in encoder.input_names],
    }
    batches, report = read_batches(sources[source_type], InputSpec(encoder))
    expected = encoder.transform([Column.from_series(n, table[n]) for n in encoder.input_names])
    np.testing.assert_array_equal(to_dense(batches), to_dense([expected]))
    assert report.unknown_values.unknown_counts == {"offer": 2, "products": 1}
    assert report.unknown_values.blank_counts == {"fee": 1}


def test_file_batches_carry_position_ids_and_label(encoder, table, monkeypatch):
    monkeypatch.setattr("fmchurn.io.csv.BLOCK_BYTES", 4096)
    table.to_csv("input.csv", index=False)
    (first, second, *_), _ = read_batches("input.csv", InputSpec(encoder))
    assert (first.first_row, second.first_row) == (0, len(first.rows))
    assert [column.name for column in second.id_columns] == ["customer_id", "month"]
    assert second.require_label(encoder) is second.get_column("CHURN")


def test_require_label_rejects_unlabeled_file(encoder, table):
    table.drop(columns="churn").to_csv("input.csv", index=False)
    [batch], _ = read_batches("input.csv", InputSpec(encoder))
    with pytest.raises(SchemaError, match="no label column churn"):
        batch.require_label(encoder)


def test_file_without_rows_is_rejected(encoder, table):
    table[:0].to_csv("input.csv", index=False)
    with pytest.raises(DataError, match="input.csv"):
        read_batches("input.csv", InputSpec(encoder))


def test_table_is_rejected_without_encoder(table):
    table.to_csv("input.csv", index=False)
    with pytest.raises(ModelError, match="libsvm files only"):
        read_batches("input.csv", InputSpec(None, libsvm_feature_count=10))


def test_libsvm_batches_keep_their_own_file_lines():
    Path("a.svm").write_text("# comment\n1 3:1\n")
    Path("b.svm").write_text("0 1:1\n\n1 2:1\n")
    (first, second), _ = read_batches("*.svm", InputSpec(None, libsvm_feature_count=10))
    assert first.get_line_numbers(np.arange(1)).tolist() == [2]
    assert second.get_line_numbers(np.arange(2)).tolist() == [1, 3]


def test_encode_frame_accepts_empty_frame(encoder, table):
    assert encode_frame(encoder, table[:0]).to_matrix().shape == (0, encoder.feature_count)


def test_match_columns_ignores_order_and_case(encoder):
    names = ["CHURN", *(name.upper() for name in reversed(encoder.input_names))]
    indices = match_columns(encoder, names, "input.csv")
    assert indices.fields == list(range(len(names) - 1, 0, -1))
    assert (indices.ids, indices.label) == ([names.index("MONTH")], 0)


def test_match_columns_rejects_missing_field(encoder):
    names = [name for name in encoder.input_names if name != "fee"]
    with pytest.raises(SchemaError, match="input.csv has no column 'fee'"):
        match_columns(encoder, names, "input.csv")


@pytest.mark.parametrize(("column_count", "label"), [(3, None), (4, 3)])
def test_match_columns_by_position(encoder, column_count, label):
    positional = replace(encoder, fields=encoder.fields[:2], is_positional=True)
    assert match_columns(positional, ["x"] * column_count, "input.csv") == ([1, 2], [0], label)


def test_match_columns_by_position_rejects_other_column_count(encoder):
    positional = replace(encoder, fields=encoder.fields[:2], is_positional=True)
    with pytest.raises(SchemaError, match="has 5 columns"):
        match_columns(positional, ["x"] * 5, "input.csv")
