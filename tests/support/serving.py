"""Untrained models for the server's tests, and their expected scores."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from fmchurn.data.labels import Labels
from support.references import score_by_pairs, sigmoid
from support.synthetic import make_customers, make_model


@cache
def make_record_model(seed=0):
    """Return a model of `make_customers`. The seed sets its weights and feature layout."""
    return make_model(make_customers(200, seed), id_columns=["customer"], seed=seed)


@cache
def make_feature_model(seed=0):
    """Return a model without an encoder, as train.py exports. Each seed has other weights."""
    model = make_model(make_customers(200), id_columns=["customer"], seed=seed)
    return replace(model, encoder=None, means=None, labels=Labels(["1"], ["0"]))


def make_dense_row(model):
    return [1, 0.5] + [0] * (model.settings.feature_size - 2)


def make_record():
    return make_customers(1).drop(columns=["customer", "churn"]).to_dict("records")[0]


def compute_expected_scores(model, rows):
    scores = sigmoid(score_by_pairs(np.array(rows), *model.weights))
    return pytest.approx(scores.tolist(), abs=1e-6)
