"""Detection of description rows, summary rows and unknown values."""

import pytest

from fmchurn.data.column import Column
from fmchurn.exceptions import RowError, SchemaError
from fmchurn.preprocessing import validation
from fmchurn.preprocessing.encoder import Encoder, Field

ENCODER = Encoder([Field("plan", 0, {"a": 1}), Field("fee", 2, {}, "number", [0.0, 20.0])])
ROWS = [("a", fee) for fee in range(1, 21)]  # the sum is 210, and the mean is 10.5


def encode_rows(rows):
    columns = [
        Column.from_values(name, [row[i] for row in rows])
        for i, name in enumerate(ENCODER.input_names)
    ]
    return columns, ENCODER.transform(columns)


def validate_rows(rows):
    fields = validation.get_field_values(ENCODER, *encode_rows(rows))
    detector = validation.SummaryRowDetector()
    detector.add(fields, [])
    detector.check_ends()
    validation.reject_description_rows(fields)


@pytest.mark.parametrize("index", [0, 20])
@pytest.mark.parametrize(
    "row", [("Tariff", "Amount billed"), ("Total", 210), ("Average", 10.5), ("", 210)]
)
def test_description_or_summary_row_is_rejected(row, index):
    with pytest.raises(RowError) as error:
        validate_rows([*ROWS[:index], row, *ROWS[index:]])
    assert error.value.row == index


@pytest.mark.parametrize("row", [("Total", 7), ("a", "pending")])
def test_data_row_with_unknown_value_is_accepted(row):
    validate_rows([*ROWS, row])


def test_counter_accumulates_blocks():
    counter = validation.UnknownValueCounter(ENCODER)
    for rows in (ROWS, [("b", 1), ("c", "")]):
        counter.add(*encode_rows(rows))
    assert counter.row_count == 22
    assert (counter.unknown_counts, counter.blank_counts) == ({"plan": 2}, {"fee": 1})


def test_require_mostly_known_applies_min_count():
    counter = validation.UnknownValueCounter(ENCODER).add(*encode_rows([("b", 1)] * 3))
    counter.require_mostly_known("t.csv", 4, "")
    with pytest.raises(SchemaError, match="3 of 3 values in column 'plan'"):
        counter.require_mostly_known("t.csv", 3, "")
