from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from support.synthetic import make_customers, make_model

from fmchurn.evaluation.buckets import build_buckets
from fmchurn.evaluation.drift import DriftMonitor
from fmchurn.preprocessing.batches import encode_frame
from fmchurn.preprocessing.encoder import Field

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # for unseen values


def make_table(row_count, seed):
    products = np.random.default_rng(seed).choice(["tv|web", "tv", "web|sim|tv", "sim"], row_count)
    return make_customers(row_count, seed).drop(columns="customer").assign(products=products)


@pytest.fixture(scope="module")
def training():
    return make_table(600, 0)


@pytest.fixture(scope="module")
def model(training):
    return make_model(training)


def build_monitor(model, table):
    monitor = DriftMonitor(model)
    monitor.add(encode_frame(model.encoder, table))
    return monitor


@pytest.fixture(scope="module")
def shifted():
    table = make_table(500, 1)
    table.loc[:349, "region"], table.loc[:19, "colour"] = "North", "never seen"
    return table


@pytest.fixture(scope="module")
def drifts(model, shifted):
    return {drift.field_name: drift for drift in build_monitor(model, shifted).compute_drifts()}


@pytest.mark.parametrize("name", ["spend", "products", "region", "plan", "colour"])
def test_psi_matches_definition(model, training, shifted, drifts, name):
    edges = model.encoder.get_field("spend").knots[1:]
    fractions = np.bincount(np.digitize(training.spend, edges)) / len(training)
    deciles = np.floor(10 * (fractions.cumsum() - fractions / 2))  # of each bin's midpoint

    def get_buckets(table):
        if name == "spend":
            return pd.Series(deciles[np.digitize(table.spend, edges)])
        return table[name].str.split("|").explode()

    counts = [get_buckets(table).value_counts(normalize=True) for table in (training, shifted)]
    old, new = pd.concat(counts, axis=1).fillna(0).clip(lower=0.001).to_numpy().T
    assert drifts[name].psi == pytest.approx(((new - old) * np.log(new / old)).sum(), abs=1e-6)


def test_drifts_cover_all_fields_in_descending_psi(drifts):
    values = [drift.psi for drift in drifts.values()]
    assert len(values) == 7 and values == sorted(values, reverse=True)


def test_severity_follows_psi(drifts):
    assert (drifts["region"].severity, drifts["plan"].severity) == ("moved a lot", "steady")


def test_description_names_largest_increase(training, shifted, drifts):
    old, new = ((table.region == "North").mean() for table in (training, shifted))
    assert drifts["region"].describe() == f"{new:.0%} of rows are North, up from {old:.0%}"


def test_small_sample_is_not_drift(model, training):
    drifts = build_monitor(model, training[:20]).compute_drifts()
    assert drifts[0].severity == "could be chance"
    assert not any(drift.has_drifted for drift in drifts)


def test_notes_name_extreme_drift_but_not_unknown_values(model, training):
    [note] = build_monitor(model, training.assign(tenure=1000, plan="unseen")).get_notes()
    assert note.startswith("tenure has moved far from training")


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ["under 10", "10 to 11", "11 to 25,000", "25,000 or more"]),
        ({"is_integer": True}, ["9 or less", "10", "11 to 24,999", "25,000 or more"]),
        ({"is_binned": False}, ["under 5", "5 to 10.5", "10.5 to 10,000", "10,000 or more"]),
        ({"column_type": "duration"}, ["under 10 days", "10 to 11 days"]),
        ({"column_type": "date", "is_age": True}, ["under 10 days ago", "10 to 11 days ago"]),
        ({"column_type": "date", "is_integer": True}, ["before 1970-01-11", "1970-01-11"]),
    ],
)
def test_build_buckets_names_ranges(changes, expected):
    field = Field("x", 0, {}, "number", [0.0, 10.0, 11.0, 25000.0], is_binned=True)
    buckets = build_buckets(replace(field, **changes), np.full(5, 0.25), np.ones(5, bool), 4)
    assert [bucket.name for bucket in buckets][: len(expected)] == expected
