"""Sheets, merged ranges and formulas in workbooks."""

import re
import zipfile

import openpyxl
import pandas as pd
import pytest

from fmchurn.exceptions import DataError
from fmchurn.io.files import resolve_input_files
from fmchurn.io.readers import InMemoryTable
from fmchurn.io.table import TableOptions

COLUMNS = {"plan": ["a", "a", "b"], "fee": [1.5, 2.5, 3.5], "churn": ["yes", "no", "no"]}


def read_table(name, **options):
    return InMemoryTable.read(resolve_input_files(str(name)), TableOptions(**options), ["churn"])


def read_columns(name):
    return {
        column.name: [column.unique_values[i] for i in column.value_indices]
        for column in read_table(name).columns
    }


def test_merged_range_repeats_its_value():
    pd.DataFrame(COLUMNS).set_index(["plan", "fee"]).to_excel("t.xlsx")
    assert read_columns("t.xlsx") == COLUMNS


def test_merged_title_and_two_row_header_are_detected():
    book = openpyxl.Workbook()
    for row in [["Customers"], ["Contract", "Money", "churn"], ["plan", "fee"]]:
        book.active.append(row)
    for merged_range in ("A1:C1", "C2:C3"):
        book.active.merge_cells(merged_range)
    for row in zip(*COLUMNS.values(), strict=True):
        book.active.append(row)
    book.save("t.xlsx")
    assert read_columns("t.xlsx") == COLUMNS


def test_ods_workbook_is_read():
    pd.DataFrame(COLUMNS).to_excel("t.ods", index=False)
    assert read_columns("t.ods") == COLUMNS
    read_table("t.ods").parts[0].require_values([0, 1, 2])


def test_ods_workbook_with_merged_rows_is_rejected():
    pd.DataFrame(COLUMNS).set_index(["plan", "fee"]).to_excel("t.ods")
    with pytest.raises(DataError, match="merged rows"):
        read_table("t.ods").parts[0].require_values([0])


def test_data_sheet_is_preferred_to_glossary(case_files):
    [reader] = read_table(case_files / "glossary.xlsx").parts
    assert reader.get_notes() == [f"{reader.file}: read the sheet 'data'"]


def test_corrupt_sheet_raises_data_error(case_files):
    with pytest.raises(DataError, match="broken.xlsx cannot be read"):
        read_table(case_files / "broken.xlsx", sheet="data")


def add_namespace_prefix(xml):
    return re.sub(rb"<(/?)(?=\w)", rb"<\1x:", xml).replace(b"xmlns=", b"xmlns:x=")


def remove_references(xml):
    return re.sub(rb' r="\w+"', b"", xml)


@pytest.mark.parametrize("rewrite_xml", [bytes, add_namespace_prefix, remove_references])
@pytest.mark.parametrize("placeholder", [b"<v>0</v>", b"<v/>", b""])
def test_uncomputed_formulas_are_detected_per_column(rewrite_xml, placeholder):
    book = openpyxl.Workbook()
    book.calculation.fullCalcOnLoad = True
    for row in [["fee", "computed", "uncomputed"], [1, "=A2*2", "=A2*3"], [2, "=A3*2", "=A3*3"]]:
        book.active.append(row)
    book.save("source.xlsx")
    with zipfile.ZipFile("source.xlsx") as source, zipfile.ZipFile("t.xlsx", "w") as target:
        for name in source.namelist():
            xml = re.sub(rb"(\*2</f>)<v ?(/>|></v>)", rb"\1<v>4</v>", source.read(name))
            xml = re.sub(rb"<v ?(/>|></v>)", placeholder, xml)
            target.writestr(name, rewrite_xml(xml) if name.endswith("sheet1.xml") else xml)
    [reader] = read_table("t.xlsx").parts
    reader.require_values([0, 1])
    with pytest.raises(DataError, match="row 2: column 'uncomputed' has formulas.*save it again"):
        reader.require_values([2])
