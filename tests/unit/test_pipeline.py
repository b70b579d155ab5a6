"""`fit_model`, with solvers that return random weights."""

import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import sparse
from support.fitting import fit_table, make_arguments
from support.synthetic import make_customers

from fmchurn.exceptions import ParameterError
from fmchurn.io.readers import InMemoryTable
from fmchurn.pipeline import FitConfig, MatrixInput, fit_model
from fmchurn.settings import Hyperparameters

pytestmark = pytest.mark.usefixtures("plans")

CUSTOMERS = make_customers(200)


def make_wide_input():
    rng = np.random.default_rng(0)
    return MatrixInput(sparse.csr_array(np.ones((2, 140_000))), rng.normal(size=2))


def test_fit_model_returns_complete_model():
    model = fit_table(CUSTOMERS.assign(leak=CUSTOMERS.churn))
    assert model.labels.positive == ["yes"] and model.means is not None
    assert (model.training.row_count, model.validation.split.row_count) == (200, 40)
    assert "'leak' alone" in model.warnings[-1] and "clearly worse" in model.warnings[0]


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({}, "mcmc"),
        ({"solver": "mcmc"}, "mcmc"),
        ({"solver": "sgd"}, "sgd"),
        ({"learning_rate": 0.1}, "sgd"),
    ],
)
def test_fit_model_records_selected_solver(parameters, expected):
    assert fit_table(CUSTOMERS[:20], **parameters).training.solver == expected


def test_auto_solver_uses_sgd_for_wide_data():
    config = FitConfig(Hyperparameters({"loss_fuc": "Squared_error"}))
    assert fit_model(make_wide_input(), config).model.training.solver == "sgd"


def test_mcmc_solver_rejects_wide_data(plans):
    config = FitConfig(Hyperparameters({"loss_fuc": "Squared_error"}, "mcmc"))
    with pytest.raises(ParameterError) as raised:
        fit_model(make_wide_input(), config)
    assert (raised.value.parameter, raised.value.value) == ("solver", "mcmc") and not plans


def test_table_is_freed_before_monitor_and_solver_start(monkeypatch, plans):
    read_table, references, states = InMemoryTable.read, [], []

    def read_and_track(*arguments):
        table = read_table(*arguments)
        references.extend(weakref.ref(column.value_indices) for column in table.columns)
        return table

    def record_state(_):
        states.append((sum(reference() is not None for reference in references), len(plans)))
        return nullcontext()

    monkeypatch.setattr(InMemoryTable, "read", read_and_track)
    fit_model(*make_arguments(CUSTOMERS[:40]), record_state)
    assert references and states == [(0, 0)]


def test_unused_linear_baseline_is_not_fitted(monkeypatch):
    calls = []
    pool = SimpleNamespace(submit=lambda *arguments: calls.append(arguments))
    monkeypatch.setattr("fmchurn.pipeline.ThreadPoolExecutor", lambda _: pool)
    assert fit_table(CUSTOMERS[:40]).validation is None and not calls
