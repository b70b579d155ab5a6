"""`map_in_threads` and `prefetch`."""

import threading
import time
from itertools import count

import pytest

from fmchurn.utils.resources import map_in_threads, prefetch


def test_map_in_threads_preserves_order():
    def return_after_delay(number):
        time.sleep(0.002 * (4 - number))
        return number

    assert list(map_in_threads(return_after_delay, range(4), 4)) == [0, 1, 2, 3]


def test_map_in_threads_consumes_nothing_before_iteration():
    items = count()
    map_in_threads(str, items)
    assert next(items) == 0


@pytest.mark.parametrize(("thread_count", "lookahead"), [(1, 0), (2, 3)])
def test_map_in_threads_bounds_pending_results(thread_count, lookahead):
    items = count()
    assert next(map_in_threads(str, items, thread_count, lookahead)) == "0"
    assert next(items) == 1 + thread_count + lookahead


def test_map_in_threads_yields_earlier_results_before_first_error():
    results = map_in_threads(int, ["1", "first", "second"], 3)
    assert next(results) == 1
    with pytest.raises(ValueError, match="first"):
        next(results)


def test_closing_map_in_threads_cancels_without_waiting():
    started, release, finished = threading.Event(), threading.Event(), []

    def wait_for_release(number):
        if number:
            started.set()
            release.wait(5)
        finished.append(number)

    results = map_in_threads(wait_for_release, range(9), 1, 3)
    next(results)
    assert started.wait(5)
    results.close()
    assert finished == [0]
    release.set()
    time.sleep(0.02)
    assert max(finished) <= 1


def test_prefetch_yields_same_items():
    assert list(prefetch(iter([0, "", 2]), 2)) == [0, "", 2]
