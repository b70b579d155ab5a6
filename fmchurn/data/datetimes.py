"""Parsing of dates and durations into days. Dates count from 1970 in UTC, to the second."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cache, lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from fmchurn.data.values import MAX_VALUE_LENGTH, Value, format_value, normalize_text, parse_number

SECONDS_PER_DAY, SECOND = 86400, timedelta(seconds=1)
EPOCH, EPOCH_UTC = datetime(1970, 1, 1), datetime(1970, 1, 1, tzinfo=UTC)
DEFAULT_FIRST_YEAR = 1969  # of the 100 years that two-digit years map to
# Hours ahead of UTC. dateutil knows only the host's abbreviations, which must not affect results.
ZONES = {"EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
ZONES |= {"WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "MSK": 3}
ZONES |= {"HKT": 8, "SGT": 8, "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13}
DURATION_PATTERNS = [
    re.compile(r"(?:(-?\d+) days?,? ?)?(?:\+?(\d+):(\d\d):(\d\d(?:\.\d+)?))?"),  # Python, pandas
    re.compile(r"p(?:(-?\d+)d)?(?:t(?:(\d+)h)?(?:(\d+)m)?(?:(\d+(?:\.\d+)?)s)?)?"),  # ISO 8601
]
# Each names several zones. Models of formats 1 and 2 look up the first three in ZONES.
_AMBIGUOUS_ZONE = re.compile(r"(?i)(?<![a-z])(CST|CDT|BST|IST|AST|GST|SST)\b")
_UTC_OFFSET = re.compile(r"(?i)\d[:.]\d\d(?:[.,]\d+)? ?(?:[a-z]{2,4} ?)*[-+]\d")  # after a time
_ZONE_AFTER_OFFSET = re.compile(r"(:\d\d ?[-+][\d:]+) [A-Z]{3,5}$")  # as in Go; dateutil rejects it
_TIME = re.compile(r"(?<![\d+-])([01]?\d|2[0-3]):([0-5]?\d)(?::([0-5]?\d)(?:[.,]\d+)?)?(?!\d)")
_ORACLE_TIME = re.compile(r"(?<= )(\d\d?)\.(\d\d)\.(\d\d)(?:\.\d+|(?= [AP]M))")
_DAY_AND_MONTH = re.compile(r"(?<![\w/.:-])(\d\d?)([-/. ]) ?(\d\d?)\2 ?\d+(?![\d:])")
_QUARTER = re.compile(r"(?i)(\d{4})[- ]?q([1-4])|q([1-4])[- ]?(\d{4})")


def parse_dates(values: Sequence[Value], first_year: int = DEFAULT_FIRST_YEAR) -> np.ndarray:
    """Return `parse_date` of each value, shape [len(values), 2]."""
    # Fast path: Arrow converts all values at once if they are all datetimes or all ISO 8601.
    if len(values) > 100 and set(map(type, values)) - {type(None)} in ({str}, {datetime}):
        first = format_value(next(filter(None, values), None))
        with suppress(ValueError):
            data_type = pa.timestamp("us", "UTC" if datetime.fromisoformat(first).tzinfo else None)
            timestamps = pa.array([value or None for value in values]).cast(data_type)
            seconds = timestamps.to_numpy(zero_copy_only=False).astype("M8[s]")
            days = (seconds - np.datetime64(EPOCH, "s")) / np.timedelta64(SECONDS_PER_DAY, "s")
            return np.column_stack([days, days])
    return np.array([parse_date(value, first_year) for value in values])


def parse_date(value: Value, first_year: int = DEFAULT_FIRST_YEAR) -> tuple[float, float]:
    """Return the days since 1970 in day-first and in month-first order, with NaN if invalid."""
    if isinstance(value, datetime):
        days = _to_epoch_seconds(value) / SECONDS_PER_DAY
        return days, days
    text = format_value(value)
    if text[4:5] == "-" or text[8:9] in ("", "T"):  # fast path for ISO 8601
        try:
            return parse_date(datetime.fromisoformat(text))
        except ValueError:
            pass
    if len(text) > MAX_VALUE_LENGTH:
        return math.nan, math.nan
    if len(text) < 10 and (start := _get_period_start(text.strip())):
        return parse_date(start)
    # Without the time of day, a column has few distinct values, so dateutil's results are cached.
    seconds = 0
    if match := _TIME.search(text) or _ORACLE_TIME.search(text):
        hour, minute, second = map(int, match.groups("0"))
        prefix, suffix = text[: match.start()].removesuffix(":"), text[match.end() :]
        if suffix.lstrip()[:2].upper() in ("AM", "PM", "A.", "P."):
            hour %= 12
        seconds, text = 3600 * hour + 60 * minute + second, f"{prefix} 00:00{suffix}"
    day_first, month_first = _parse_both_orders(text, first_year)
    return (day_first + seconds) / SECONDS_PER_DAY, (month_first + seconds) / SECONDS_PER_DAY


def has_ambiguous_zone(value: Value) -> bool:
    """Return whether `value` is a date and time with an ambiguous zone name and no UTC offset."""
    if not isinstance(value, str) or len(value) > MAX_VALUE_LENGTH:
        return False
    text, match_count = _AMBIGUOUS_ZONE.subn("UTC", value)
    return match_count > 0 and not (_UTC_OFFSET.search(value) or np.isnan(parse_date(text)).all())


def parse_duration(value: Value) -> float:
    """Return the days in a timedelta, `3 days 04:00:00` or `P3DT4H`. A bare number gives NaN."""
    if isinstance(value, timedelta):
        return value.total_seconds() / SECONDS_PER_DAY
    text = normalize_text(format_value(value))
    for pattern in DURATION_PATTERNS:
        if (match := pattern.fullmatch(text)) and any(match.groups()):
            days, hours, minutes, seconds = map(float, match.groups("0"))
            total_seconds = SECONDS_PER_DAY * days + 3600 * hours + 60 * minutes + seconds
            return total_seconds / SECONDS_PER_DAY
    return _parse_infinity(value)


def _get_period_start(text: str) -> str | None:
    """Return the first day of `202412`, `2024Q4` or `Q4 2024`, in ISO 8601."""
    if match := _QUARTER.fullmatch(text):
        quarter, year = sorted(filter(None, match.groups()), key=len)
        return f"{year}-{3 * int(quarter) - 2:02}-01"
    return f"{text}01" if re.fullmatch(r"(19|20)\d{4}", text) else None


@lru_cache(1 << 16)
def _parse_both_orders(text: str, first_year: int) -> tuple[float, float]:
    """Return the seconds since 1970 in day-first and in month-first order."""
    if not math.isnan(parse_number(text)) or not re.search(r"\d\d", text):
        return (_parse_infinity(text),) * 2
    text = re.sub("[年月]", "/", normalize_text(text)).replace("日", " ").upper().rstrip("/")
    text = re.sub(r"(GMT|UTC)(?=[-+])| ?[(\[].*[)\]]$", "", text)  # dateutil reads GMT+1 as -1
    text = _ZONE_AFTER_OFFSET.sub(r"\1", text)
    if not (match := _DAY_AND_MONTH.search(text)):  # the year is first, or the month is named
        return (_parse_seconds(text, first_year),) * 2
    first, second = int(match[1]), int(match[3])
    day_first = _parse_seconds(text, first_year, True) if first <= 31 and second <= 12 else math.nan
    if match[2] == ".":  # dotted dates are always day-first
        return day_first, day_first
    return day_first, _parse_seconds(text, first_year) if first <= 12 else math.nan


def _parse_seconds(text: str, first_year: int, dayfirst: bool = False) -> float:
    try:
        parsed, reparsed = (  # these differ if `text` lacks the year or the month
            _get_parser(first_year).parse(text, default, dayfirst=dayfirst, tzinfos=_get_utc_offset)
            for default in (datetime(4, 1, 1), datetime(8, 3, 1))
        )
        seconds = _to_epoch_seconds(parsed)
    except ValueError, ArithmeticError, KeyError:
        return math.nan
    # Reject `may`, `1-5`, `1.2.3` and `7590-12`, which dateutil accepts.
    numbers = re.findall(r"\d+", text)
    is_complete = parsed == reparsed and any(number.endswith(f"{parsed:%y}") for number in numbers)
    return seconds if is_complete and (len(numbers) > 2 or 1900 <= parsed.year < 2200) else math.nan


@cache
def _get_parser(first_year: int) -> Any:
    from dateutil import parser  # imported late, as most tables do not need it

    class FixedCenturyInfo(parser.parserinfo):  # dateutil's own century depends on today's date
        def convertyear(self, year: int, century_specified: bool = False) -> int:
            has_century = year >= 100 or century_specified
            return year if has_century else first_year + (year - first_year) % 100

    return parser.parser(FixedCenturyInfo())


def _get_utc_offset(zone: str | None, offset: int | None) -> int:
    return 3600 * ZONES[zone] if zone and offset is None else offset or 0


def _to_epoch_seconds(timestamp: datetime) -> int:
    return (timestamp - (EPOCH_UTC if timestamp.tzinfo else EPOCH)) // SECOND


def _parse_infinity(value: Value) -> float:
    return number if math.isinf(number := parse_number(value)) else math.nan
