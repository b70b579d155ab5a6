"""The bins and the vocabulary that the MCMC solver's encoder gets."""

import numpy as np
import pandas as pd
import pytest
from support.synthetic import make_model

from fmchurn.preprocessing import vocabulary


@pytest.fixture(params=range(10))
def binned_values(request):
    """Values, the bin of each, and the number of bins. The first value is a frequent one."""
    seed = request.param
    rng = np.random.default_rng(seed)
    values = rng.lognormal(size=2000).round(seed % 4) * 10.0 ** rng.integers(-9, 9)
    values[: 200 + 100 * seed] = np.median(values)
    edges = vocabulary.fit_knots(values, np.ones(2000), 30, True)
    return values, np.searchsorted(edges, values, "right") - 1, len(edges)


def test_fit_knots_leaves_no_bin_empty(binned_values):
    _, bins, bin_count = binned_values
    assert set(bins) == set(range(bin_count)) and bin_count <= 40


def test_fit_knots_gives_frequent_value_its_own_bin(binned_values):
    values, bins, _ = binned_values
    assert (values[bins == bins[0]] == values[0]).all()


def test_vocabulary_above_size_limit_keeps_only_frequent_values(monkeypatch):
    monkeypatch.setattr(vocabulary, "MAX_VOCABULARY_SIZE", 100)
    agents = np.append(np.arange(600) // 4, np.arange(100) % 2 + 150)
    model = make_model(pd.DataFrame({"agent": [f"agent{index}" for index in agents]}))
    assert set(model.encoder.fields[0].vocabulary) == {"agent150", "agent151"}
