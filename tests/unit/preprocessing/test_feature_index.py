"""The feature index, and the transform from tables to libsvm."""

import os
from pathlib import Path

import numpy as np
import pytest
from support.commands import get_command_error, run_command
from support.files import read_dense_libsvm
from support.paths import ROOT, SHARED, needs_shared

from fmchurn import datasets
from fmchurn.exceptions import DataError, ParameterError
from fmchurn.io.table import TableOptions
from fmchurn.preprocessing.feature_index import (
    TransformConfig,
    read_feature_index,
    transform_tables,
)

INDEX_PATH = Path("churn_featindex.txt")
TABLE = "id,plan,time,label\n1,basic plan,10:30,0\n2,gold,9:00,1\n3,gold,10:30,0\n"
INDEX = """\
# columns: id,plan,time,label
0:other 0
0:basic plan 1
0:gold 2
1:other 3
1:9:00 4
1:10:30 5
"""


@pytest.fixture(autouse=True)
def index_file(empty_working_directory):
    INDEX_PATH.write_text(INDEX)


def transform_text(table, **parameters):
    """Return the libsvm text of a CSV text."""
    Path("in.csv").write_text(table)
    config = TransformConfig(str(INDEX_PATH), **parameters)
    [result] = transform_tables([("in.csv", "out.svm")], config, TableOptions())
    return result.output.read_text()


def test_built_index_has_values_with_spaces_and_colons():
    INDEX_PATH.unlink()
    assert transform_text(TABLE, build_featindex=True) == "0 1:1 5:1\n1 2:1 4:1\n0 2:1 5:1\n"
    assert INDEX_PATH.read_text() == INDEX


def test_built_index_without_id_distinguishes_blank_from_na():
    table = "a,y\nx,Yes\n,No\nx,No\nNA,Yes\nother,No\nx,No\n"
    expected = "1 3:1\n0 1:1\n0 3:1\n1 2:1\n0 0:1\n0 3:1\n"
    assert transform_text(table, build_featindex=True) == expected
    assert transform_text(table) == expected


def test_columns_match_by_name():
    assert transform_text("Label,time,extra,PLAN\n1,9:00,x,Gold\n") == "1 2:1 4:1\n"


def test_columns_match_by_position_without_columns_line():
    INDEX_PATH.write_text(INDEX.split("\n", 1)[1])
    assert transform_text("a,b,c,d\n7,gold,9:00,1\n") == "1 2:1 4:1\n"


def test_unseen_value_maps_to_oov_index_and_is_counted():
    Path("in.csv").write_text(TABLE + "4,silver,9:00,1\n")
    note, summary = run_command("transform", "in.csv", "out.svm").out.splitlines()
    assert Path("out.svm").read_text().endswith("1 0:1 4:1\n")
    assert note.startswith("in.csv: plan: 1 unseen")
    assert summary == "wrote out.svm; train on it with --feature_size=6"


def test_positive_label_is_stored_and_cannot_be_contradicted():
    expected = "1 1:1 5:1\n0 2:1 4:1\n1 2:1 5:1\n"
    assert transform_text(TABLE, positive_label=["0"]) == expected
    assert transform_text(TABLE) == expected
    with pytest.raises(ParameterError) as caught:
        transform_text(TABLE, positive_label=["1"])
    assert (caught.value.parameter, caught.value.value) == ("positive_label", ["1"])


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (TABLE + "4,gold,noon,1\n" * 9, "column 'time' are unknown"),
        (TABLE.replace("plan,time", "tier,time"), "no column 'plan'"),
        (TABLE + "4,gold,9:00,\n", "line 5: column 'label': the label is blank"),
        (TABLE + "4,gold,9:00,maybe\n", "line 5: column 'label': the label 'maybe'"),
    ],
)
def test_failure_keeps_previous_output(table, cause):
    previous = transform_text(TABLE)
    with pytest.raises(DataError, match=cause):
        transform_text(table)
    assert Path("out.svm").read_text() == previous
    assert sorted(os.listdir()) == [INDEX_PATH.name, "in.csv", "out.svm"]


def test_input_is_never_overwritten():
    Path("in.csv").write_text(TABLE)
    assert "also an input" in get_command_error("transform", "in.csv", "in.csv")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1:noon", "line 8: expected FIELD:VALUE INDEX"),
        ("1:noon 5", "line 8: an index or a value is repeated"),
        ("1:9:00 6", "line 8: an index or a value is repeated"),
        ('# labels: {"positive"', "line 8: the labels are malformed"),
        ("2:a 6", "field 2 has no `2:other INDEX` line"),
        ("2:other 6", "has 4 names, expected an ID, 3 fields and a label"),
    ],
)
def test_read_feature_index_rejects_invalid_line(line, cause):
    INDEX_PATH.write_text(INDEX + line)
    with pytest.raises(DataError, match=cause):
        read_feature_index(INDEX_PATH)


def test_committed_index_has_article_field_sizes():
    fields = read_feature_index(ROOT / INDEX_PATH).fields
    expected = [6, 6, 7, 7, 6, 6, 16, *[6] * 10, 4, 6, 6, 6, 5, 6, *[3] * 13]
    assert [len(set(field.feature_indices)) for field in fields] == expected


def test_demo_and_transform_reproduce_committed_index():
    INDEX_PATH.unlink()
    run_command("demo", "--rows=2000")
    expected = (ROOT / INDEX_PATH).read_bytes()
    assert INDEX_PATH.read_bytes() == expected
    INDEX_PATH.unlink()
    run_command("transform", "--build_featindex")
    assert INDEX_PATH.read_bytes() == expected
    rows = datasets.encode_shoppers(next(datasets.generate_demo_split(2000)["test"]))
    x, _ = read_dense_libsvm("churn_test.svm", 186)
    np.testing.assert_array_equal(x, rows.to_matrix().toarray())


def test_demo_does_not_overwrite_existing_files():
    INDEX_PATH.unlink()
    run_command("demo", "--rows=100")
    assert "exists" in get_command_error("demo")


@needs_shared
def test_transform_reproduces_article_sample():
    original = SHARED / "original"
    flag = f"--featindex={original / INDEX_PATH}"
    run_command("transform", original / "sample.csv", "out.svm", flag)
    assert Path("out.svm").read_bytes() == (original / "sample.svm").read_bytes()
