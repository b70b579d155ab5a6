"""A poor model and a failed report each cause a warning, and neither prevents the export."""

from contextlib import chdir

import jinja2
import numpy as np
import pandas as pd
import pytest
from support.commands import QUICK_TRAIN_FLAGS, run_command
from support.fitting import patch_solvers

import fmchurn


def run_with_failing_report(directory, *command):
    with pytest.MonkeyPatch.context() as patch, chdir(directory):
        patch_solvers(patch)
        patch.setattr(jinja2.Environment, "get_template", lambda *_: 1 / 0)
        return run_command(*command), fmchurn.load(directory / "FM_churn.pb")


@pytest.fixture(scope="module")
def fit_run(tmp_path_factory):
    """The result and the model of a fit that returns random weights."""
    directory, rng = tmp_path_factory.mktemp("fit"), np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(3000, 5))).add_prefix("x")
    table["label"] = table[["x0", "x1", "x2"]] @ [1.5, -1, 0.7] + rng.normal(0, 0.3, 3000)
    table.to_csv(directory / "table.csv", index=False)
    return run_with_failing_report(directory, "fit", "table.csv", "--loss_fuc=Squared_error")


@pytest.fixture
def train_run(tmp_path):
    return run_with_failing_report(tmp_path, "train", *QUICK_TRAIN_FLAGS, "--report")


def test_baseline_warning_is_printed_before_metrics(fit_run):
    output = fit_run[0].out
    assert output.index("warning: the model is clearly worse than ridge") < output.index("[FM]")


def test_baseline_warning_is_stored_in_model(fit_run):
    assert "clearly worse" in fit_run[1].warnings[0]


@pytest.mark.parametrize("fixture_name", ["fit_run", "train_run"])
def test_report_failure_does_not_prevent_export(fixture_name, request):
    result, model = request.getfixturevalue(fixture_name)
    assert "report.html" in result.err and "ZeroDivisionError" in result.err
    assert model.weights.w.any() and not (model.directory / "report.html").exists()
