"""The reader of workbooks: xlsx, xlsm, xlsb, xls and ods."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple
from xml.etree import ElementTree
from zipfile import ZipFile

import python_calamine as calamine

from fmchurn.data.column import Column
from fmchurn.data.values import normalize_text, to_value
from fmchurn.exceptions import DataError, ParameterError, format_names
from fmchurn.io.csv import HeaderDetectingReader, Record, format_values
from fmchurn.io.files import translate_read_errors
from fmchurn.io.table import normalize_name


class Sheet(NamedTuple):
    title: str
    rows: list[list[Any]]  # from A1, with a merged range's value repeated throughout the range
    merge_ends: dict[int, int]  # first line of a vertically merged range -> its last line


class Formula(NamedTuple):
    line: int
    column: int
    result: str  # as stored
    is_text: bool


class WorkbookReader(HeaderDetectingReader):
    """The sheet that `sheet` names, or else the one that best matches the expected columns."""

    def require_values(self, indices: Iterable[int]) -> None:
        if self.file.suffix not in (".xlsx", ".xlsm", ".ods"):
            return
        required = set(indices)
        with translate_read_errors(self.file), self.file.open() as stream, ZipFile(stream) as book:
            if self.file.suffix == ".ods":  # calamine does not report merged ranges for this format
                if re.search(rb'rows-spanned="(?!1")', book.read("content.xml")):
                    raise DataError(f"{self.file}: merged rows are not supported; save it as .xlsx")
                return
            for formula in _iter_uncomputed_formulas(book, self._sheet.title, self._first_line):
                if formula.column in required:
                    message = f"column {self.names[formula.column]!r} has formulas without results"
                    hint = "open the file in a spreadsheet application, and save it again"
                    raise self._make_error(formula.line, f"{message}; {hint}")

    def _read_header(self, expected: Sequence[str]) -> list[str]:
        with self.file.open() as stream:
            book = calamine.CalamineWorkbook.from_filelike(stream)
        sheets = [s for s in book.sheets_metadata if s.typ == calamine.SheetTypeEnum.WorkSheet]
        requested, by_score = self.options.sheet, defaultdict(list)
        for metadata in sheets:
            if normalize_text(requested or metadata.name) == normalize_text(metadata.name):
                self._sheet = _read_sheet(book, metadata.name, self.file.suffix != ".ods")
                is_visible = metadata.visible == calamine.SheetVisibleEnum.Visible
                with suppress(DataError):  # the sheet is empty
                    by_score[*self._score_sheet(expected), is_visible].append(self._sheet)
        if not by_score and not requested:
            raise DataError(f"{self.file} is empty; check that it is the right file")
        if len(best := by_score[max(by_score)] if by_score else []) != 1:
            titles = format_names(book.sheet_names, 20)
            message = f"{self.file}: specify with `sheet` which of {titles} contains the table"
            raise ParameterError("sheet", requested, message)
        self._sheet, self._notes = best[0], []
        values, line = self._find_header(expected)
        if self.options.header and line in self._sheet.merge_ends:
            line = self._sheet.merge_ends[line]  # a multi-row header has the names in its last row
            values = format_values(dict(self._iter_records())[line])
        if len(sheets) > 1 and not requested:
            self._notes.append(f"read the sheet {self._sheet.title!r}")
        self._first_line = line + 1
        return self._parse_header(values)

    def _score_sheet(self, expected: Sequence[str]) -> tuple[int, bool]:
        """Return the count of expected columns, and whether one has data rather than glossary
        entries, which are all distinct strings."""
        header, line = self._find_header(expected)
        names = set(map(normalize_name, expected))
        indices = [i for i, name in enumerate(header) if normalize_name(name) in names]
        columns = [[row[i] for row in self._sheet.rows[line:] if row[i] != ""] for i in indices]
        has_data = any(len({v for v in c if isinstance(v, str)}) < len(c) for c in columns)
        return len(indices), has_data

    def _iter_records(self) -> Iterator[Record]:
        for line, row in enumerate(self._sheet.rows, 1):
            end = len(row)
            while end and isinstance(row[end - 1], str) and not row[end - 1].strip():
                end -= 1
            if end:
                yield line, row[:end]

    def _read_blocks(self) -> Iterator[list[Column]]:
        rows = []
        for line, values in self._iter_data_records():
            if len(values) > len(self._header):
                raise self._make_error(line, "a value is beyond the last column; name or clear it")
            rows.append(self._sheet.rows[line - 1])
        self._empty_row_count = len(self._sheet.rows) - (self._first_line - 1) - len(rows)
        if rows:
            by_column = zip(*rows, strict=True)
            columns = list(map(Column.from_converted_values, self._header, by_column, strict=True))
            for column in columns:
                raw_values = column.unique_values
                column.unique_values = [None if v == "" else to_value(v) for v in raw_values]
            yield columns


def _read_sheet(book: calamine.CalamineWorkbook, title: str, reads_merges: bool) -> Sheet:
    sheet = book.get_sheet_by_name(title, load_merged_cells=reads_merges)
    rows: list[list[Any]] = sheet.to_python(skip_empty_area=False)
    merge_ends = {}
    for (top, left), (bottom, right) in sheet.merged_cell_ranges if reads_merges and rows else []:
        row_range = range(len(rows))[top : bottom + 1]
        column_range = range(len(rows[0]))[left : right + 1]
        for row, column in product(row_range, column_range):
            rows[row][column] = rows[top][left]
        if len(row_range) > 1 and column_range and rows[top][left] != "":
            merge_ends[top + 1] = row_range[-1] + 1
    return Sheet(title, rows, merge_ends)


def _iter_uncomputed_formulas(book: ZipFile, title: str, first_line: int) -> Iterator[Formula]:
    """Yield the formulas from `first_line` on that have no stored result, so read as blank or 0."""
    workbook = ElementTree.fromstring(book.read("xl/workbook.xml"))
    links = ElementTree.fromstring(book.read("xl/_rels/workbook.xml.rels"))
    [sheet] = (node for node in workbook.iterfind(".//{*}sheet") if node.get("name") == title)
    [link_id] = (value for name, value in sheet.attrib.items() if name.endswith("}id"))
    [target] = (link.attrib["Target"] for link in links if link.get("Id") == link_id)
    path = "xl/" + target.removeprefix("/xl/")
    if not re.search(rb"f>(?<=[/:]f>)", book.read(path)):  # an end tag; far faster than parsing
        return
    by_column = defaultdict(list)
    for formula in _iter_formulas(book, path):
        if formula.line >= first_line:
            by_column[formula.column].append(formula)
    # XlsxWriter stores 0 for a formula that it was given no result for, and sets this attribute.
    needs_calculation = workbook.find("{*}calcPr[@fullCalcOnLoad]") is not None
    for formulas in by_column.values():
        are_placeholders = needs_calculation and all(f.result == "0" for f in formulas)
        # A text formula may have the empty string as its result.
        yield from (f for f in formulas if are_placeholders or not (f.result or f.is_text))


def _iter_formulas(book: ZipFile, path: str) -> Iterator[Formula]:
    """Yield a sheet's formulas. An element without the attribute `r` follows the previous one."""
    line = 0
    with book.open(path) as stream:
        for _, row in ElementTree.iterparse(stream):
            if not row.tag.endswith("}row"):
                continue
            line, namespace = int(row.get("r", line + 1)), row.tag.removesuffix("row")
            reference, offset = "A", -1
            for node in row:
                reference = node.get("r", reference)
                offset = 0 if "r" in node.attrib else offset + 1
                if node.find(f"{namespace}f") is not None:
                    result, is_text = node.findtext(f"{namespace}v", ""), node.get("t") == "str"
                    yield Formula(line, _parse_column(reference) + offset, result, is_text)
            row.clear()


def _parse_column(reference: str) -> int:
    """Return 0 for `A7`, and 26 for `AA7`."""
    letters = reference.rstrip("0123456789")[::-1]
    return sum(26**power * (ord(letter) - ord("@")) for power, letter in enumerate(letters)) - 1
