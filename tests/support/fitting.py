"""Running the stages of `fit_model` on test tables, with or without a real solver."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression, Ridge

from fm_graph import Weights
from fmchurn import pipeline
from fmchurn.io.files import resolve_input_files
from fmchurn.io.table import TableOptions
from fmchurn.model_selection.plan import build_split_plan
from fmchurn.pipeline import FileInput, FitConfig, fit_model, load_training_data
from fmchurn.preprocessing.schema import ColumnOptions
from fmchurn.settings import Hyperparameters
from fmchurn.solvers.base import SolverResult
from support.commands import run_command

RANDOM_SPLIT = "at random, as nothing ties"
SGD_PARAMETERS = {"fm_v_size": 4, "reg_param_w": 0.002, "reg_param_v": 0.002}
SGD_PARAMETERS |= {"epoches": 40, "batch_size": 64}  # as in `commands.fit_with_sgd`


def resolve_table(table, name):
    """Return the files of a path, or of a DataFrame after writing it to `name`."""
    if isinstance(table, pd.DataFrame):
        table.to_csv(name, index=False)
        table = name
    return resolve_input_files(str(table))


def make_arguments(table, label="churn", test=None, header=True, **parameters):
    """Return the arguments of `fit_model`. `parameters` are column options and hyperparameters."""
    test_files = [] if test is None else resolve_table(test, "test.csv")
    files = resolve_table(table, "train.csv")
    options = {name: value for name, value in parameters.items() if hasattr(ColumnOptions, name)}
    config = FitConfig(Hyperparameters.from_mapping(parameters), ColumnOptions(label, **options))
    return FileInput(files, "train.csv", TableOptions(header=header), test_files), config


def load_table(table, label="churn", **parameters):
    return load_training_data(*make_arguments(table, label, **parameters))


def build_plan(table, label="churn", **parameters):
    return build_split_plan(load_table(table, label, **parameters))


def fit_table(table, label="churn", validates=True, **parameters):
    data, config = make_arguments(table, label, **parameters)
    return fit_model(data, replace(config, validates=validates)).model


def patch_solvers(monkeypatch):
    """Make both solvers return seeded random weights. Return the list of their future plans."""
    plans = []

    def draw_weights(plan, *_):
        plans.append(plan)
        rng, feature_count = np.random.default_rng(0), plan.full_set.train.feature_count
        settings = plan.hyperparameters.to_settings(feature_size=feature_count, fm_v_size=4)
        shape = (feature_count, *settings.class_axis)
        sizes = shape[1:], shape, (*shape, settings.fm_v_size)
        weights = Weights(*(rng.normal(0, 0.1, size).astype(np.float32) for size in sizes))
        return [SolverResult(weights, settings, 1, 1)] * len(plan.training_sets)

    for name in pipeline.SOLVERS:
        monkeypatch.setitem(pipeline.SOLVERS, name, draw_weights)
    return plans


def patch_linear_solver(monkeypatch):
    """Replace the MCMC solver by a linear model, which learns main effects without TensorFlow."""

    def fit_linear(plan, *_):
        results, is_regression = [], plan.task.primary_metric == "rmse"
        for rows in plan.training_sets:
            model = Ridge() if is_regression else LogisticRegression(C=0.1, solver="newton-cg")
            weights = rows.weights * plan.inverse_design_effect
            model.fit(rows.to_matrix(dtype=float), rows.labels, weights)
            n = rows.feature_count
            arrays = np.reshape(model.intercept_, ()), model.coef_.ravel(), np.zeros((n, 1))
            settings = plan.hyperparameters.to_settings(feature_size=n, fm_v_size=1)
            results.append(SolverResult(Weights(*map(np.float32, arrays)), settings, 1, 1))
        return results

    monkeypatch.setitem(pipeline.SOLVERS, "mcmc", fit_linear)


def fit_random_weights(*arguments):
    """Run `fit` with `patch_solvers`, so that every feature affects scores. Return its output."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        patch_solvers(monkeypatch)
        return run_command("fit", *arguments).out


def assert_batches_equal(actual, expected):
    for name in ("offsets", "feature_indices", "values", "labels", "weights"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name), name)
