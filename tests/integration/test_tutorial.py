"""The commands of docs/tutorial.md, and what its text says of their results."""

import re
import shlex
import shutil
from contextlib import chdir
from types import SimpleNamespace

import pandas as pd
import pytest
from support.commands import run_command
from support.paths import ROOT

import fmchurn

TEXT = (ROOT / "docs" / "tutorial.md").read_text("utf-8")


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    """The directory after all the commands, each command's first output, and November's rows."""
    outputs = {}
    with chdir(directory := tmp_path_factory.mktemp("tutorial")):
        for line in "".join(re.findall(r"(?s)```sh\n(.*?)```", TEXT)).splitlines():
            program, *arguments = shlex.split(line)
            if program == "cp":
                shutil.copy(*arguments)
            elif arguments[0] == "fit" and "fit" in outputs:  # no test needs the refit's accuracy
                run_command(*arguments, "--fm_v_size=4", "--epoches=4", "--batch_size=1024")
            else:
                outputs.setdefault(arguments[0], run_command(*arguments).out)
    outcomes = pd.read_csv(directory / "november_outcomes.csv", index_col=0)
    return SimpleNamespace(directory=directory, outputs=outputs, outcomes=outcomes)


def test_sample_rows_match_demo_file(tutorial):
    sample = re.search(r"(?s)```text\n(.*?)```", TEXT)[1]
    assert (tutorial.directory / "november.csv").read_text().startswith(sample)


def test_fit_validates_on_last_three_months_without_warning(tutorial):
    assert "from 'month' 2025-08-01 on" in tutorial.outputs["fit"]
    assert "warning" not in tutorial.outputs["fit"]


def test_top_rows_have_three_times_the_churn_rate(tutorial):
    is_positive = tutorial.outcomes.churn == "yes"
    customer_ids = pd.read_csv(tutorial.directory / "calls.csv").customer_id
    assert len(customer_ids) == 300
    assert is_positive[customer_ids].mean() > 3 * is_positive.mean()


def test_recommend_finds_effective_offers(tutorial):
    outcomes = tutorial.outcomes
    offers = pd.read_csv(tutorial.directory / "offers.csv", index_col=0).offer
    expected = outcomes.contract.map({"Monthly": "Discount", "Yearly": "Upgrade"})
    assert (offers == expected)[outcomes.support_calls == 0].mean() > 0.9


def test_evaluate_reports_stable_auc_and_drift_of_fee(tutorial):
    assert "within sampling error" in tutorial.outputs["evaluate"]
    assert "led by fee" in tutorial.outputs["evaluate"]
    assert "Drift from training" in (tutorial.directory / "november.html").read_text()


def test_evaluate_advises_longer_list(tutorial):
    assert float(re.search(r"takes the top ([\d.]+)%", tutorial.outputs["evaluate"])[1]) > 5


def test_refit_becomes_version_2(tutorial):
    model = fmchurn.load(tutorial.directory / "FM_churn.pb")
    assert (model.directory.name, model.training.row_count) == ("2", 66_000)
