"""A fitted model stores rare values only if they affect its predictions."""

from contextlib import chdir
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import root_mean_squared_error
from support.commands import run_command

import fmchurn

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def fit_table(directory, table, *flags):
    with chdir(directory):
        table.to_csv("table.csv", index=False)
        run_command("fit", "table.csv", *flags)
    return fmchurn.load(directory / "FM_churn.pb")


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    """A table whose columns are independent of its label, and its model."""
    rng, format_name = np.random.default_rng(0), "Secret{}".format
    surnames = list(map(format_name, rng.integers(600, size=2000)))
    hobbies = ["|".join(map(format_name, rng.integers(900, size=2))) for _ in range(2000)]
    table = pd.DataFrame({"surname": surnames, "hobbies": hobbies})
    table["x"], table["label"] = rng.normal(size=2000).round(2), (rng.random(2000) < 0.3) * 1
    model = fit_table(tmp_path_factory.mktemp("noise"), table, "--fm_v_size=4")
    return SimpleNamespace(table=table, model=model)


@pytest.fixture(scope="module")
def signal(tmp_path_factory):
    """A table whose label depends on 150 rare values and 2 frequent ones, and its model."""
    rng = np.random.default_rng(0)
    agents = np.append(np.arange(600) // 4, np.arange(100) % 2 + 150)
    means = rng.normal(size=152)[agents]
    table = pd.DataFrame({"agent": [f"agent{index}" for index in agents]})
    table["label"] = means + rng.normal(0, 0.3, 700)
    model = fit_table(tmp_path_factory.mktemp("signal"), table, "--loss_fuc=Squared_error")
    return SimpleNamespace(table=table, model=model, means=means)


def test_noise_model_predicts_base_rate(noise):
    expected = np.full(2000, noise.table.label.mean())
    assert root_mean_squared_error(expected, noise.model.predict(noise.table)) < 0.02


def test_uninformative_rare_categories_are_pruned(noise):
    counts = noise.table.surname.str.lower().value_counts()
    assert set(noise.model.encoder.fields[0].vocabulary) == set(counts[counts >= 10].index)


def test_uninformative_rare_tokens_are_pruned(noise):
    field = noise.model.encoder.fields[1]
    assert len(field.vocabulary) < 50 and field.is_high_cardinality


def test_pruned_arrays_match_encoder(noise):
    with np.load(noise.model.directory / "weights.npz") as arrays:
        assert len(arrays["w"]) == len(arrays["slot_means"]) == noise.model.encoder.feature_count


def test_informative_rare_values_are_kept(signal):
    assert root_mean_squared_error(signal.means, signal.model.predict(signal.table)) < 0.2


def test_report_omits_kept_rare_values(signal):
    page = (signal.model.directory / "report.html").read_text()
    assert {name for name in signal.table.agent if f">{name}<" in page} == {"agent150", "agent151"}
