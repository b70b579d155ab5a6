"""Scoring rejects rows of totals, and accepts categories that only resemble them."""

from pathlib import Path

import pytest

from fmchurn.exceptions import DataError
from fmchurn.io.files import resolve_input_files
from fmchurn.preprocessing.batches import FileSource, InputReport, InputSpec, iter_encoded_batches
from fmchurn.preprocessing.encoder import Encoder, Field

CATEGORIES = {"rating": ["good", "poor"], "plan": ["a", "b"]}  # other columns are numeric
TEXT = "rating,plan,fee\nGood,a,10.5\nPoor,b,31\nGood,a,7.25\n"


def count_encoded_rows(text):
    fields = []
    for name in text.split("\n")[0].split(","):
        oov_index = 10 * len(fields)
        if name in CATEGORIES:
            fields.append(Field(name, oov_index, dict.fromkeys(CATEGORIES[name], oov_index + 1)))
        else:
            fields.append(Field(name, oov_index, {}, "number", [0.0, 1.0], locale_format="."))
    Path("t.csv").write_text(text)
    encoder, source = Encoder(fields, ["id"]), FileSource(resolve_input_files("t.csv"))
    batches = iter_encoded_batches(source, InputSpec(encoder), InputReport(encoder))
    return sum(len(batch.rows) for batch in batches)


@pytest.mark.parametrize(
    "row", ["Average,a,", "Total,b,", "Mean,a,3", "Average,,4\nGood,,2\nPoor,,1"]
)
def test_category_named_like_summary_is_scored(row):
    assert count_encoded_rows(f"{TEXT}{row}\nGood,a,1\n") == 5 + row.count("\n")


@pytest.mark.parametrize(
    "row", ["Total,,48.75", "Total,,", "Total,a,48.75", "Average,,16.25", "Average,a,16.3"]
)
def test_summary_row_is_rejected(row):
    with pytest.raises(DataError, match=f"line 5: column 'rating'.*'{row.split(',')[0]}'"):
        count_encoded_rows(f"{TEXT}{row}\n")


def test_subtotal_of_group_is_rejected():
    with pytest.raises(DataError, match="line 5: .*'Good Total'"):
        count_encoded_rows(f"{TEXT}Good Total,a,48.75\nPoor,a,3\n")


def test_single_category_column_requires_matching_aggregate():
    text = "rating,fee\nGood,1\nPoor,8\n"
    assert count_encoded_rows(text + "Average,2\n") == 3
    with pytest.raises(DataError, match="line 4: .*'Average'"):
        count_encoded_rows(text + "Average,4.5\n")


def test_unlabeled_last_row_is_rejected_only_if_every_number_is_total():
    text = "plan,fee,calls\na,10,1\nb,20,5\n"
    assert count_encoded_rows(text + ",30,\n") == 3
    with pytest.raises(DataError, match="line 4: .*total"):
        count_encoded_rows(text + ",30,6\n")
