"""Inference of locale formats and of the century of two-digit years."""

from datetime import date

import numpy as np
import pytest

from fmchurn.data.column import Column
from fmchurn.preprocessing.encoder import Field
from fmchurn.preprocessing.locale import LocaleResolver, infer_first_year


@pytest.mark.parametrize(
    ("first", "last"),
    [(1935, 1979), (1930, 1955), (1928, 2027), (1995, 2026), (2028, 2034), (2026, 2056)],
)
def test_infer_first_year_recovers_range(first, last):
    years = np.arange(first, last + 1)
    column = Column.from_values("x", [f"16-Mar-{year % 100:02}" for year in years])
    days = column.parse("date", first_year=infer_first_year(column, current_year=2027))
    assert days.astype(int).astype("M8[D]").tolist() == [date(year, 3, 16) for year in years]


@pytest.mark.parametrize("date_format", ["%Y-%m-%d", "%d%b%y"])
def test_infer_first_year_adds_margin(date_format):
    texts = [date(year, 3, 16).strftime(date_format) for year in range(1935, 1980)]
    assert infer_first_year(Column.from_values("x", texts), current_year=2027) == 1925


@pytest.mark.parametrize(
    ("other_values", "expected", "note_count"),
    [(["2.5", "3.5", "4.5"], 1234, 0), (["2,5", "3,5", "4,5"], 1.234, 1), (["2,5"], 1234, 0)],
)
def test_resolver_changes_format_only_if_later_blocks_support_it(
    other_values, expected, note_count
):
    field = Field("x", 0, {}, "number", locale_format=".")
    blocks = [[Column.from_values("x", values)] for values in (["1,234"], other_values)]
    resolver = LocaleResolver([field], lambda: blocks)
    resolver.apply(blocks[0])
    assert field.parse_column(blocks[0][0]).tolist() == [expected]
    assert len(resolver.get_notes()) == note_count
