"""Encoding of columns as sparse features."""

import json

import numpy as np
import pandas as pd
import pytest

from fmchurn.data.column import Column
from fmchurn.exceptions import ParameterError, RowError
from fmchurn.preprocessing.encoder import Encoder, Field

TAGS = Field("tags", 0, {"a": 1, "b": 2, "c": 3}, "set")
DATES = Field("date", 0, {}, "date", [-10_000.0, 0.0, 20_000.0])


def encode_values(field, values):
    """Return the dense feature matrix of a single field."""
    encoded = Encoder([field]).transform([Column.from_values(field.name, values)])
    return encoded.rows.to_matrix().toarray().tolist()


def test_transform_interpolates_between_knots():
    field = Field("x", 0, {}, "number", [0.0, 4.0])
    assert encode_values(field, [1, 9, "x"]) == [[0, 0.75, 0.25], [0, 0, 1], [1, 0, 0]]


def test_transform_includes_lower_edge_in_bin():
    field = Field("x", 0, {}, "number", [0.0, 4.0], is_binned=True)
    assert encode_values(field, [-1, 3.9, 4]) == [[0, 1, 0], [0, 1, 0], [0, 0, 1]]


@pytest.mark.parametrize(
    "value",
    [
        "b|a",
        "A; B; A;",
        "{a,b}",
        str(np.array(["a", "b"])),
        json.dumps(["a", "b"]),
        ["a", "b"],
        ("a", "b"),
        np.array(["a", "b"]),
    ],
)
def test_transform_ignores_order_and_syntax_of_set(value):
    assert encode_values(TAGS, [value]) == [[0, 1, 1, 0]]


def test_transform_distinguishes_unknown_from_blank():
    encoded = Encoder([TAGS]).transform([Column.from_values("tags", ["a", "a|x|y", ""])])
    assert encoded.rows.to_matrix().toarray()[:, 0].tolist() == [0, 1, 1]
    assert encoded.unknown_masks["tags"].tolist() == [False, True, False]
    assert encoded.blank_masks["tags"].tolist() == [False, False, True]


def test_transform_computes_age_at_reference_time():
    field = Field("joined", 0, {}, "date", [0.0, 10.0], is_age=True, is_binned=True)
    encoder = Encoder([field], reference_time=Field("month", 0, {}, "date", [0.0]))
    frame = pd.DataFrame({"joined": "2024-01-01", "month": ["2024-01-05", "2024-02-01", ""]})
    rows = encoder.transform([Column.from_series(name, frame[name]) for name in frame]).rows
    assert rows.to_matrix().toarray().argmax(axis=1).tolist() == [1, 2, 0]


def test_transform_uses_stored_century():
    field = Field("born", 0, {}, "date", DATES.knots, first_year=1925)
    assert encode_values(field, ["16MAR50"]) == encode_values(field, ["1950-03-16"])


@pytest.mark.parametrize("zone", ["CST", "IST", "bst"])
def test_transform_rejects_ambiguous_zone(zone):
    with pytest.raises(RowError, match="write an offset") as error:
        encode_values(DATES, ["2024-01-01", f"2024-01-02 10:30:00 {zone}"])
    assert error.value.row == 1


def test_transform_accepts_zone_name_with_offset():
    expected = encode_values(DATES, ["2024-01-02"])
    assert encode_values(DATES, ["2024-01-02 08:00:00 CST +0800"]) == expected


def test_get_field_rejects_unknown_name():
    with pytest.raises(ParameterError) as error:
        Encoder([TAGS]).get_field("plan")
    assert (error.value.parameter, error.value.value) == ("field", "plan")
