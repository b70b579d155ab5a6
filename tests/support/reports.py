"""Checks on the HTML report."""

import re

import numpy as np


def assert_valid_page(page, min_chart_count=1):
    """Assert that every chart has a line within its plot area, and that the page is static."""
    assert not re.search(r"<script|src=|href=|\bnan\b|\binf\b|near \d", page)
    charts = re.findall(r"(?s)<svg.*?</svg>", page)
    assert len(charts) >= min_chart_count
    for chart in charts:
        assert '<polyline fill="none"' in chart
        for line in re.findall(r'points="(.*?)"', chart):
            points = np.array([point.split(",") for point in line.split()], float)
            assert len(points) and (points >= (22, 7.9)).all() and (points <= (268.1, 168.1)).all()
