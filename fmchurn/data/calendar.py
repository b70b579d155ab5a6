"""The calendar position of a time, which is in days since 1970: its month, weekday and hour."""

import numpy as np

from fmchurn.data.datetimes import SECONDS_PER_DAY

CYCLES = {"month": range(1, 13), "weekday": range(1, 8), "hour": range(24)}  # Monday is 1
MONTH_NAMES = ["january", "february", "march", "april", "may", "june", "july", "august"]
MONTH_NAMES += ["september", "october", "november", "december"]
MONTH_NUMBERS = {
    text: float(number)
    for number, name in enumerate(MONTH_NAMES, 1)
    for text in (name, name[:3], name[:4], str(number), f"{number:02}")
}
MIN_REPETITIONS = 1.5  # of each position in training, and of positions in each cycle
MAX_REQUIRED_CYCLES = 100  # beyond this many, sparse times need no more positions in each cycle


def count_units(days: np.ndarray, cycle: str) -> np.ndarray:
    """Return the months, days or hours since the start of a cycle; NaN for a non-finite time."""
    is_finite = np.isfinite(days)
    seconds = np.rint(np.where(is_finite, days, 0) * SECONDS_PER_DAY).astype(np.int64)
    if cycle == "month":
        units = seconds.astype("M8[s]").astype("M8[M]").astype(np.int64)
    else:  # 1970 began on a Thursday
        units = seconds // SECONDS_PER_DAY + 3 if cycle == "weekday" else seconds // 3600
    return np.where(is_finite, units, np.nan)


def find_covered_cycles(days: np.ndarray) -> list[str]:
    """Return the cycles whose effect `days` can separate from that of single periods."""
    covered = []
    for cycle, positions in CYCLES.items():
        units = np.unique(count_units(days[np.isfinite(days)], cycle))
        cycle_count, position_count = (len(np.unique(x)) for x in divmod(units, len(positions)))
        required_count = max(min(cycle_count, MAX_REQUIRED_CYCLES), position_count)
        if position_count > 1 and len(units) >= MIN_REPETITIONS * required_count:
            covered.append(cycle)
    return covered


def compute_month_starts(years: np.ndarray, months: np.ndarray) -> np.ndarray:
    """Return the first day of each month (1 to 12) of a year, or NaN if either is invalid."""
    is_valid = (years >= 1) & (years <= 9999) & ~np.isnan(months)
    counts = np.where(is_valid, 12 * (np.floor(years) - 1970) + months - 1, 0).astype(np.int64)
    return np.where(is_valid, counts.astype("M8[M]").astype("M8[D]").astype(np.int64), np.nan)
