"""Solver selection and SGD on data with many features."""

from pathlib import Path

import numpy as np
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from support.commands import run_command
from support.training import record_gpu_counts

import fmchurn
from fm_graph import WIDE_FEATURE_COUNT


@pytest.mark.parametrize(("limit", "solver"), [(202, "mcmc"), (201, "sgd")])
def test_fit_selects_solver_by_used_feature_count(limit, solver, monkeypatch):
    monkeypatch.setattr("fmchurn.solvers.mcmc.MAX_USED_FEATURES", limit)
    rows = (f"{i % 2} {i % 2}:1 {WIDE_FEATURE_COUNT + i}:1\n" for i in range(200))
    Path("wide.svm").write_text("".join(rows))
    out = run_command("fit", "wide.svm", "--fm_v_size=4", "--epoches=30").out
    model = fmchurn.load("FM_churn.pb")
    assert model.training.solver == solver and ("with LazyAdam" in out) == (solver == "sgd")
    assert model.metrics["FM"]["auc"] == 1 and model.weights.w[0] < model.weights.w[1]
    assert not model.weights.v[2:WIDE_FEATURE_COUNT].any()


# Other tests fit with the solver's defaults, Adam and LazyAdam.
@pytest.mark.parametrize("optimizer", ["gd", "Momentum", "Adagrad", "Ftrl"])
def test_sgd_uses_requested_optimizer_on_cpu(optimizer):
    y = np.arange(40) % 2
    x = sparse.hstack([np.eye(2, WIDE_FEATURE_COUNT)[y], sparse.eye(40)], format="csr")
    with record_gpu_counts() as gpu_counts:
        model = fmchurn.FMClassifier(train_optimizer=optimizer, epoches=30).fit(x, y).model_
    assert model.settings.train_optimizer == optimizer and set(gpu_counts) == {0}
    assert model.weights.w[0] < 0 < model.weights.w[1]


def test_lazy_penalty_reaches_optimum_of_full_l2_penalty():
    """Each row has one feature, so the FM is a logistic regression. Most features are rare."""
    rng = np.random.default_rng(0)
    features = (500 ** rng.random(4000)).astype(int)
    x, y = np.eye(500)[features], rng.random(4000) < rng.random(500)[features]
    parameters = {"reg_param_w": 5 / 4000, "reg_param_v": 1.0, "fm_v_size": 2, "epoches": 150}
    actual = fmchurn.FMClassifier(train_optimizer="LazyAdam", batch_size=64, **parameters).fit(x, y)
    expected = LogisticRegression(tol=1e-8, max_iter=1000).fit(x, y, sample_weight=1 / 5)
    np.testing.assert_allclose(actual.predict_proba(x), expected.predict_proba(x), atol=0.02)
