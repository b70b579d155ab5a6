"""The SGD solver's reuse of graphs."""

import threading

import pytest
from support.fitting import build_plan
from support.synthetic import make_customers

from fmchurn.solvers import sgd
from fmchurn.utils.resources import THREAD_COUNT


@pytest.mark.skipif(THREAD_COUNT < 2, reason="the two models train concurrently only on two cores")
def test_final_and_validation_models_share_one_graph(monkeypatch):
    barrier, graphs = threading.Barrier(2, timeout=60), []

    def record_graph(steps, session):
        graphs.append(steps.graph)
        barrier.wait()
        raise InterruptedError  # before the compilation

    monkeypatch.setattr(sgd, "Trainer", record_graph)
    with pytest.raises(InterruptedError):
        sgd.fit_sgd(build_plan(make_customers(600), solver="sgd", fm_v_size=13), lambda _: None)
    assert len(graphs) == 2 and graphs[0] is graphs[1]
