"""Parsing of dates and durations."""

from datetime import UTC, datetime
from math import isnan, nan

import numpy as np
import pandas as pd
import pytest

from fmchurn.data.datetimes import has_ambiguous_zone, parse_date, parse_dates, parse_duration


@pytest.mark.parametrize(
    "date_format",
    [
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%M:%S.%fZ",
        "%Y%m%dT%H%M%SZ",
        "%Y-%m-%d %H:%M:%S UTC",
        "%Y/%-m/%-d %-H:%-M:%-S",
        "%Y年%-m月%-d日 %H:%M:%S",
        "%d-%b-%Y %H:%M:%S",
        "%d-%b-%y %I.%M.%S.000000 %p",
        "%d%b%Y:%H:%M:%S",
        "%d.%m.%Y, %H:%M:%S",
        "%B %-d, %Y at %-I:%M:%S %p",
        "%a, %d %b %Y %H:%M:%S GMT",
        "%a %b %d %H:%M:%S %Y",
        "%d/%m/%Y %H:%M:%S",
        "%-d-%-m-%y %I:%M:%S%p",
        "%H:%M:%S %d/%m/%Y",
        "%m/%d/%Y %I:%M:%S %p",
        "%a %-m/%-d/%y %H:%M:%S",
    ],
)
def test_parse_dates_inverts_strftime(date_format):
    seconds = np.random.default_rng(0).integers(-(10**7), 2 * 10**9, 200)
    texts = [datetime.fromtimestamp(s + 0.5, UTC).strftime(date_format) for s in seconds.tolist()]
    is_month_first = "%m/%d/%" in date_format.replace("-", "")
    days = np.array([parse_date(text) for text in ["", *texts]])
    np.testing.assert_array_equal(days[1:, int(is_month_first)], seconds / 86400)
    np.testing.assert_array_equal(parse_dates(["", *texts]), days)


@pytest.mark.parametrize(
    "text",
    [
        "1970年1月2日",
        "19700102",
        "2nd January 1970",
        "1970-01-02T01:00:00+01:00",
        "1970-01-01 16:00:00.000 -0800",
        "1970-01-02 05:30 +05:30",
        "1970-01-01 16:00:00 PST",
        "1970-01-02 08:00:00 +0800 CST",
        "1970-01-02 00:00:00.123456789 +0000 UTC",
        "1970-01-02 05:30 +05:30 IST",
        "Fri Jan 02 1970 01:00:00 GMT+0100 (Central European Standard Time)",
        "1970-01-02T09:00:00+09:00[Asia/Tokyo]",
    ],
)
def test_parse_date_converts_to_utc(text):
    assert parse_date(text) == (1, 1)


@pytest.mark.parametrize(
    ("text", "day_first", "month_first"),
    [
        ("02/03/1970", 60, 33),
        ("13/01/70", 12, nan),
        ("1/13/1970", nan, 12),
        ("02.03.1970", 60, 60),
        *((month, 31, 31) for month in ["1970-02", "Feb 1970", "02/1970", "1970年2月"]),
        *((period, 90, 90) for period in ["197004", "19700401", "1970Q2", "q2 1970"]),
        *((text, nan, nan) for text in ["197013", "123401"]),
        *((text, nan, nan) for text in ["may", "10:30", "1-5", "1.2.3", "7590-12", "2024", "1.10"]),
        *((text, nan, nan) for text in ["2024-02-30", "2024-13-01", "30-60", "2024 x", "Q5 2024"]),
        *((text, nan, nan) for text in ["2024-01-02 03:04 XYZ", "2024 10:00", "Mon 2024", ""]),
    ],
)
def test_parse_date_returns_each_valid_order(text, day_first, month_first):
    np.testing.assert_equal(parse_date(text), (day_first, month_first))


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        ("CST", True),
        ("IST", True),
        ("bst", True),
        ("+0800 CST", False),
        ("CST +0800", False),
        ("PST", False),
    ],
)
def test_has_ambiguous_zone_requires_no_offset(suffix, expected):
    assert has_ambiguous_zone(f"2024-01-02 10:30:00 {suffix}") == expected


@pytest.mark.parametrize("seconds", [0, 59, 86400, 900_000, -4000])
def test_parse_duration_accepts_python_pandas_and_iso_formats(seconds):
    duration = pd.Timedelta(seconds=seconds)
    builtin = duration.to_pytimedelta()
    for value in [builtin, str(builtin), str(duration), duration.isoformat()]:
        assert parse_duration(value) == seconds / 86400


@pytest.mark.parametrize("value", [5, "5"])
def test_parse_duration_rejects_number_without_unit(value):
    assert isnan(parse_duration(value))
