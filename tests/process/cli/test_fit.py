"""A default `fit` in its own process."""

import html
import re

import pytest
from support.commands import start_command, wait_for_process
from support.synthetic import make_customers

import fmchurn

UNSAFE_NAME = "=套餐<script>"


@pytest.fixture(scope="module")
def default_fit(tmp_path_factory):
    """The version directory and the command's result."""
    directory = tmp_path_factory.mktemp("fit")
    make_customers().rename(columns={"plan": UNSAFE_NAME}).to_csv(directory / "t.csv", index=False)
    result = wait_for_process(start_command("fit", "t.csv", "--label=Churn", cwd=directory))
    return directory / "FM_churn.pb" / "1", result


def test_fit_prints_column_roles_and_nothing_to_stderr(default_fit):
    status, out, err = default_fit[1]
    assert (status, err) == (0, "") and "leak" not in out
    for line in ["customer +an ID", "region +category: 2", "spend +number", "joined +date"]:
        assert re.search(line, out)


def test_fit_beats_logistic_regression_on_interaction(default_fit):
    metrics = fmchurn.load(default_fit[0]).metrics
    assert metrics["FM"]["auc"] > metrics["logistic regression"]["auc"] + 0.08


def test_report_ranks_interaction_first_and_escapes_names(default_fit):
    page = (default_fit[0] / "report.html").read_text()
    first_pair = re.search(r'id="pairs".*?<td>(.*?)</td><td>(.*?)</td>', page, re.DOTALL)
    assert set(first_pair.groups()) == {html.escape(UNSAFE_NAME), "region"}
    assert page.count("<svg") == 8 and not re.search("<script|src=|href=|nan", page)
