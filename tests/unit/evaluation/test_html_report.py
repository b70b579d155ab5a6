from dataclasses import replace

import numpy as np
import pytest
from support.reports import assert_valid_page
from support.synthetic import make_customers, make_model

from fmchurn.evaluation.html_report import build_axis, render_html_report, try_render_pages
from fmchurn.preprocessing.batches import encode_frame


def test_build_axis_gives_distinct_ticks_within_any_range():
    rng = np.random.default_rng(0)
    for _ in range(300):
        low = rng.normal() * 10.0 ** rng.integers(-9, 12)
        high = low + abs(low) * rng.choice([0, 1e-6, 0.01, 1, 1000])
        axis = build_axis("", [np.array([low, high])], "{:.12g}".format)
        positions, labels = zip(*axis.ticks, strict=True)
        assert len(set(labels)) == len(labels)
        assert -1e-6 <= min(positions) <= max(positions) <= 1 + 1e-6


def test_warning_is_escaped_and_shows_parameters_as_code():
    table = make_customers(100)[["plan", "tenure", "churn"]]
    model = replace(make_model(table), warnings=("'<a`b>' leaks; use `drop` or `seed=1`",))
    page = render_html_report(model, encode_frame(model.encoder, table), None)
    assert "&lt;a`b&gt;&#39; leaks; use <code>drop</code> or <code>seed=1</code>." in page
    assert "untested" in page


@pytest.mark.parametrize("points", [None, "", "30,9 269,9", "30,7", "21,9", "30,169"])
def test_page_check_rejects_missing_or_overflowing_line(points):
    chart = '<svg><polyline fill="none" points="{}"/></svg>'
    assert_valid_page(chart.format("30,9 268,168"))
    with pytest.raises(AssertionError):
        assert_valid_page("" if points is None else chart.format(points))


def test_try_render_pages_warns_of_failure(capsys):
    assert try_render_pages(lambda: 1 / 0) == {}
    assert "report.html could not be written (ZeroDivisionError" in capsys.readouterr().err
