"""Conversion, normalization and number parsing of single table values."""

import math
import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

import numpy as np

from fmchurn.data.labels import format_number

# None is missing, and a datetime is naive and in UTC. Only strings are ever parsed.
type Value = None | bool | int | float | str | datetime | timedelta

# Do not extend: in a stored model that has a new word as a category, blanks would map to it.
MISSING_WORDS = {"", "na", "n/a", "nan", "null", "?"}
MISSING_WORDS |= {"#n/a", "#div/0!", "#value!", "#ref!", "#num!"}  # Excel's errors
CURRENCY_SYMBOLS = "$€£¥₹"
MAX_VALUE_LENGTH = 100  # characters of a formatted number or date

_CURRENCY_PATTERN = re.compile(f" ?[{CURRENCY_SYMBOLS}] ?")
_NUMBER_PATTERNS = {
    decimal: re.compile(
        rf"[-+]?(?=[{decimal}]?\d)"
        rf"([1-9]\d?\d?([{thousands} ']\d\d\d?)*[{thousands} ']\d\d\d|\d*)"  # grouped or not
        rf"([{decimal}]\d*)?(e[-+]?\d+)?"
    )
    for decimal, thousands in (".,", ",.")
}


def to_value(value: Any) -> Value:
    """Return a Python, NumPy or pandas object as a `Value`. A collection becomes a string."""
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, np.datetime64 | np.timedelta64):
        return to_value(value.astype(f"{value.dtype.kind}8[us]").item())
    if isinstance(value, np.bool_ | np.integer):
        return value.item()
    if isinstance(value, float):
        return None if math.isnan(value) else float(value)
    if isinstance(value, Decimal) and value.is_finite() and value == int(value):
        return int(value)
    if isinstance(value, Decimal | np.floating):
        return to_value(float(str(value)))  # so that float32 2.1 gives 2.1, not 2.0999999
    if isinstance(value, datetime):
        with suppress(OverflowError):  # 9999-12-31 may be out of range in UTC
            value = value.astimezone(UTC) if value.tzinfo else value
        return value.replace(tzinfo=None)
    if isinstance(value, date):
        return datetime.combine(value, time())
    if isinstance(value, set | frozenset):
        return format_list(sorted(value, key=str))
    if isinstance(value, list | tuple | np.ndarray):
        return format_list(value.flat if isinstance(value, np.ndarray) else value)
    return value if isinstance(value, timedelta) else str(value)


def format_list(items: Iterable[Any]) -> str:
    """Return the text of a Python list of the items, converted to built-in scalar types."""
    scalar_types = (str, int, float, bool, type(None))
    return str([item if type(item) in scalar_types else _to_scalar(item) for item in items])


def _to_scalar(item: Any) -> Any:
    if str(item) in ("nan", "NaT", "<NA>"):  # NumPy's and pandas' missing values
        return math.nan
    value = to_value(item)
    return format_value(value) if isinstance(value, datetime | timedelta) else value


def format_value(value: Value) -> str:
    """Return the text of `value`, such as `true`, `7` for 7.0, `2024-01-31`, or "" for None."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return format_number(value)
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value)


def normalize_text(text: str) -> str:
    """Return `text` in NFKC and casefolded, without extra whitespace or outer double quotes."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).strip('"')


def normalize_value(value: Value) -> str:
    """Return the normalized text of `value`, with `7` for `7.0`, and "" for a missing value."""
    text = normalize_text(format_value(value))
    if text.endswith("0") and (match := re.fullmatch(r"(-?\d+)\.0+", text)):
        return match[1]
    return "" if text in MISSING_WORDS else text


def get_canonical_key(value: Value, decimal: str | None = None) -> str:
    """Return one key for all representations of a value: `1.5` for `1,50`, `yes` for ` Yes`."""
    text = normalize_value(value)
    if not isinstance(value, str) or text[:1].isalpha():
        return text
    if abs(number := parse_number(value, decimal)) < 1e15:  # longer codes would lose digits
        return format_number(number)
    if re.match(r"\d{4}-\d\d-\d\d", text):
        with suppress(ValueError, OverflowError):
            return format_value(to_value(datetime.fromisoformat(text.upper())))
    return text


def parse_number(value: Value, decimal: str | None = None) -> float:
    """Return `value` as a number, or NaN. With no `decimal` separator, try "." and then ","."""
    if isinstance(value, float):
        return value
    if isinstance(value, int):
        return float(Decimal(value))  # infinite where `float(value)` would raise OverflowError
    if not isinstance(value, str):
        return math.nan
    if decimal is None:
        number = parse_number(value, ".")
        return parse_number(value, ",") if math.isnan(number) else number
    if "_" not in value and (decimal == "." or "." not in value):
        try:
            return float(value.replace(decimal, "."))
        except ValueError:
            pass
    return _parse_formatted_number(value, decimal) if len(value) <= MAX_VALUE_LENGTH else math.nan


def _parse_formatted_number(text: str, decimal: str) -> float:
    """Parse `1,234.5`, `1 234`, `$5`, `5%`, and the accounting negatives `(5)` and `5-`."""
    text = _CURRENCY_PATTERN.sub("", normalize_text(text)).replace("−", "-").replace("’", "'")
    if text.startswith("(") and text.endswith(")"):
        text = "-" + text[1:-1]
    elif text.endswith("-"):
        text = "-" + text[:-1]
    scale = 100 if text.endswith("%") else 1
    text = text.removesuffix("%").strip()
    if text in ("∞", "-∞", "inf", "-inf"):
        return float(text.replace("∞", "inf"))
    if not _NUMBER_PATTERNS[decimal].fullmatch(text):
        return math.nan
    return float(re.sub(rf"[^-+\de{decimal}]", "", text).replace(decimal, ".")) / scale
