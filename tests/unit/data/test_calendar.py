"""Calendar positions, compared with pandas."""

import numpy as np
import pandas as pd
import pytest

from fmchurn.data.calendar import CYCLES, compute_month_starts, count_units, find_covered_cycles


def to_days(times):
    return ((times - pd.Timestamp("1970")) / pd.Timedelta(days=1)).to_numpy()


def test_positions_match_pandas():
    seconds = np.random.default_rng(0).integers(-(2**31), 2**32, 2000)
    times = pd.to_datetime(np.append(seconds, seconds // 3600 * 3600), unit="s")
    expected = {"month": times.month, "weekday": times.day_of_week + 1, "hour": times.hour}
    for cycle, positions in CYCLES.items():
        actual = count_units(to_days(times), cycle) % len(positions) + positions[0]
        np.testing.assert_array_equal(actual, expected[cycle])


@pytest.mark.parametrize(
    ("frequency", "count", "expected"),
    [
        ("MS", 17, []),
        ("MS", 18, ["month"]),
        ("MS", 120, ["month"]),
        ("YS", 30, []),
        ("W", 100, ["month"]),
        ("D", 9, []),
        ("D", 60, ["weekday"]),
        ("h", 72, ["hour"]),
        ("31h", 900, ["month", "weekday", "hour"]),
    ],
)
def test_cycle_needs_repeated_positions(frequency, count, expected):
    assert (
        find_covered_cycles(to_days(pd.date_range("2024", periods=count, freq=frequency)))
        == expected
    )


def test_invalid_year_or_month_has_no_start():
    actual = compute_month_starts(np.array([1971, np.nan, 1e9, 1971]), np.array([2, 1, 1, np.nan]))
    np.testing.assert_array_equal(actual, [396, np.nan, np.nan, np.nan])
