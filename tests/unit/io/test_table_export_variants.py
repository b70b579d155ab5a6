"""A table gives the same values however it was exported, or an error that names the cause."""

import gzip
from datetime import date
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from fmchurn.data.values import get_canonical_key
from fmchurn.exceptions import DataError, ParameterError
from fmchurn.io.files import resolve_input_files
from fmchurn.io.readers import InMemoryTable, open_tables
from fmchurn.io.table import TableOptions
from fmchurn.preprocessing.encoder import Field
from fmchurn.preprocessing.locale import LocaleResolver

COLUMN_TYPES = {"plan": "category", "spend": "number", "joined": "date", "churn": "category"}
CSV = "plan,spend,joined,churn\ncafé,1234.5,2024-01-31,yes\n7,,2024-02-01,no\n"
AMBIGUOUS_CSV = CSV.replace(",", ";").replace("1234.5", "1,234")
ROWS = [["café", 1234.5, date(2024, 1, 31), "yes"], ["7", None, date(2024, 2, 1), "no"]]
EXPECTED = [["café", "7"], ["1234.5", ""], ["19753", "19754"], ["yes", "no"]]
LONG_CSV = "a,b\n" + "".join(f"{i},x\n" + "\n,\n" * (i % 500 == 0) for i in range(3000))


def read_keys(path="t.csv", **options):
    """Return the canonical keys of the parsed values, by column."""
    options = TableOptions(**options)
    table = InMemoryTable.read(resolve_input_files(path), options, ["churn"])
    [reader] = table.parts
    columns = [table.columns[reader.require_column(name, "")] for name in COLUMN_TYPES]
    fields = [Field(name, 0, {}, column_type) for name, column_type in COLUMN_TYPES.items()]
    resolver = LocaleResolver(
        fields, lambda: [columns], options.locale_formats, reader.decimal_hint
    )
    keys = []
    with table.add_error_location():
        resolver.apply(columns)
        for field, column in zip(fields, columns, strict=True):
            is_category = field.column_type == "category"
            values = column.unique_values if is_category else field.parse_column(column).tolist()
            keys.append([get_canonical_key(values[index]) for index in column.value_indices])
    return keys


def read_csv_table():
    return InMemoryTable.read(resolve_input_files("t.csv"), TableOptions(), [])


@pytest.fixture
def workbook():
    """A workbook whose second sheet holds the table, below a title and with empty rows."""
    book = openpyxl.Workbook()
    book.active.append(["Notes", "on this workbook"])
    sheet = book.create_sheet("data")
    for row in [["A title"], [], list(COLUMN_TYPES), ROWS[0], [], ROWS[1]]:
        sheet.append(row)
    return book


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr("fmchurn.io.csv.BLOCK_BYTES", 4096)


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        "\ufeff" + CSV.replace("\n", "\r\n"),
        CSV.replace("\n", "\r"),
        CSV.replace(",", "\t").rstrip(),
        CSV.replace(",", "|"),
        CSV.replace(",", " , ").upper(),
        CSV.replace("\n", ",\n"),
        CSV.replace(",", ";").replace("1234.5", "1.234,50"),
        CSV.replace(",", ";").replace("1234.5", "1\xa0234,5 €"),
        CSV.replace("1234.5", '"$1,234.50"').replace("café", '"café"'),
        CSV.replace("7,,", "7.0,NULL,"),
        CSV.replace("7,,", "7,?,").replace("yes\n", "yes\n\n,,,\n,\n  \n"),
        "Churn\n\nExported on Monday, by hand\n,,,\n" + CSV,
        "sep=;\n" + CSV.replace(",", ";"),
        CSV.replace("2024-01-31", "31/01/2024").replace("2024-02-01", "01/02/2024"),
        CSV.replace("2024-01-31", "1/31/24 12:00 AM").replace("2024-02-01", "2/1/24"),
        CSV.replace("2024-01-31", "31-Jan-24").replace("2024-02-01", '"February 1, 2024"'),
        'note,churn,joined,spend,plan\n"two\nlines",yes,2024-01-31,1234.5,café\n5",no,1.2.2024,,7\n',
    ],
)
def test_csv_variant_gives_same_values(text):
    Path("t.csv").write_bytes(text.encode())
    assert read_keys() == EXPECTED


def test_gzip_gives_same_values():
    Path("t.csv.gz").write_bytes(gzip.compress(CSV.encode()))
    assert read_keys("t.csv.gz") == EXPECTED


def test_parquet_gives_same_values():
    frame = pd.DataFrame(ROWS, columns=list(COLUMN_TYPES))
    frame.astype({"churn": "category"}).to_parquet("t.parquet")
    assert read_keys("t.parquet") == EXPECTED


def test_workbook_gives_same_values(workbook):
    workbook.save("t.xlsx")
    assert read_keys("t.xlsx") == EXPECTED


def test_workbook_with_two_matching_sheets_requires_sheet(workbook):
    workbook.copy_worksheet(workbook["data"])
    workbook.save("t.xlsx")
    with pytest.raises(ParameterError, match="'Sheet', 'data', 'data Copy'") as error:
        read_keys("t.xlsx")
    assert error.value.parameter == "sheet"
    assert read_keys("t.xlsx", sheet="Data") == EXPECTED


@pytest.mark.parametrize(
    ("content", "message", "options"),
    [
        (CSV.encode("cp1252"), "line 2: .*utf-8 .*`encoding", {"encoding": "cp1252"}),
        (CSV.encode("utf-16"), "line 1: .*`encoding", {"encoding": "utf-16"}),
        (
            CSV.replace("2024-02-01", "02/01/2024").encode(),
            "line 3: .*`date_order",
            {"date_order": "mdy"},
        ),
    ],
)
def test_ambiguous_csv_requires_option(content, message, options):
    Path("t.csv").write_bytes(content)
    with pytest.raises(DataError, match=message):
        read_keys()
    assert read_keys(**options) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV + "a,1,2024-01-01\n", r"line 4: .*\b3 "),
        (CSV.replace("café", '"café",x'), r"line 2: .*\b5 "),
        # The extra value comes from an unquoted separator, and is not one of R's row names.
        ("spend,plan,joined,churn\n2,5,gold,2024-01-31,no\n", r"line 2: .*\b5 "),
        (CSV + 'a,1,2024-01-01,"no\n' + "a,1,2024-01-01,no\n", "line 4: a quote is not"),
        (CSV + '"a,1,2024-01-01,no\n' + "a,1,2024-01-01,no\n", "line 4: a quote is not"),
        (CSV.replace("joined", "plan"), "2 columns are named 'plan'"),
        ("", "is empty"),
        (CSV.split("\n")[0], "has no data rows"),
    ],
)
def test_malformed_csv_is_rejected(text, message):
    Path("t.csv").write_text(text)
    with pytest.raises(DataError, match=message):
        read_keys()


def test_comma_before_three_digits_requires_decimal():
    Path("t.csv").write_text(AMBIGUOUS_CSV)
    with pytest.raises(DataError, match="line 2: column 'spend': '1,234' .*`decimal"):
        read_keys()
    assert read_keys(decimal=".")[1][0] == "1234"


def test_comma_before_three_digits_follows_other_rows():
    Path("t.csv").write_text(AMBIGUOUS_CSV.replace("\n7;;", "\n7;7,5;"))
    assert read_keys()[1][0] == "1.234"


def test_iter_blocks_yields_every_row(small_blocks):
    Path("t.csv").write_text(LONG_CSV)
    [reader] = open_tables(resolve_input_files("t.csv"), TableOptions())
    blocks = [column.parse("number")[column.value_indices] for column, _ in reader.iter_blocks()]
    assert len(blocks) > 3
    assert np.concatenate(blocks).tolist() == list(range(3000))


def test_error_in_later_block_has_line_number(small_blocks):
    Path("t.csv").write_bytes(LONG_CSV.encode() + b"1,\xff\n")
    with pytest.raises(DataError, match="line 3014: .*`encoding"):
        read_csv_table()


def test_row_longer_than_block_is_complete(small_blocks):
    notes = ["é" * 20_000 if row == 2000 else "x" for row in range(3000)]
    Path("t.csv").write_text("a,b\n" + "".join(f"{i},{note}\n" for i, note in enumerate(notes)))
    a, b = read_csv_table().columns
    assert a.parse("number")[a.value_indices].tolist() == list(range(3000))
    assert list(map(b.get_value, range(3000))) == notes
