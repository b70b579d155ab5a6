"""Closed-form Shapley values, compared with an enumeration of the coalitions."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from support.commands import read_command_csv
from support.references import compute_shapley_by_enumeration
from support.synthetic import make_customers, make_model, write_model

from fm_graph import Weights
from fmchurn.data.labels import MulticlassLabels
from fmchurn.model import shapley
from fmchurn.preprocessing.batches import encode_frame

TABLE = make_customers(100)[["plan", "region", "colour", "tenure", "churn"]]


@pytest.fixture(scope="module")
def model():
    return make_model(TABLE)


@pytest.fixture(scope="module")
def batch(model):
    return encode_frame(model.encoder, TABLE)


@pytest.mark.parametrize("row", [0, 99])
def test_attributions_equal_enumeration(model, batch, row):
    x = batch.to_matrix().toarray()
    expected = compute_shapley_by_enumeration(model, x[row], x)
    assert dict(model.explain(TABLE).iloc[row]) == pytest.approx(expected, abs=1e-5)


def test_attributions_sum_to_raw_score_less_training_mean(model, batch):
    scores = model.scorer.compute_raw_scores(batch)
    sums = model.explainer.compute_attributions(batch).sum(axis=(1, 2))
    np.testing.assert_allclose(sums, scores - scores.mean(), atol=1e-9)


def test_attributions_do_not_depend_on_block_size(model, batch, monkeypatch):
    expected = model.explainer.compute_attributions(batch)
    monkeypatch.setattr(shapley, "MAX_BLOCK_ELEMENTS", 50)
    np.testing.assert_allclose(model.explainer.compute_attributions(batch), expected, atol=1e-12)


def test_training_means_count_weight_as_copies(model, batch):
    weights = np.arange(len(batch)) % 3
    copies = batch.take(np.repeat(np.arange(len(batch)), weights))
    actual, expected = (
        shapley.compute_training_means([rows], model.weights, model.feature_fields)
        for rows in (replace(batch, weights=weights), copies)
    )
    np.testing.assert_allclose(actual.feature_means, expected.feature_means)
    np.testing.assert_allclose(actual.field_means, expected.field_means)


def test_importances_are_normalized_mean_magnitudes(model, batch):
    magnitudes = model.explain(TABLE).abs().mean()
    actual = model.explainer.compute_importances(batch)
    np.testing.assert_allclose(actual, magnitudes / magnitudes.sum())


@pytest.mark.parametrize(("is_signed", "get_key"), [(False, np.abs), (True, np.positive)])
def test_top_attributions_are_sorted_by_magnitude_or_value(model, batch, is_signed, get_key):
    values, outputs = model.explain(TABLE).to_numpy(), np.zeros(len(batch), int)
    fields, amounts = model.explainer.select_top_attributions(batch, outputs, 2, is_signed)
    np.testing.assert_array_equal(fields, np.argsort(-get_key(values))[:, :2])
    np.testing.assert_array_equal(amounts, np.take_along_axis(values, fields, 1))


def test_multiclass_reasons_explain_predicted_class_relative_to_mean_class(batch):
    model = make_model(TABLE, labels=MulticlassLabels(["a", "b", "c"]))
    write_model(model)
    TABLE.drop(columns="churn").to_csv("t.csv", index=False)
    output = read_command_csv("predict", "t.csv", "--reasons=4")
    x, (b, w, v) = batch.to_matrix().toarray(), model.weights
    by_class = [replace(model, weights=Weights(b[c], w[:, c], v[:, c])) for c in range(3)]
    for index, name in enumerate(model.classes):
        row = output.prediction.tolist().index(name)
        values = pd.DataFrame([compute_shapley_by_enumeration(m, x[row], x) for m in by_class])
        actual = {output[f"reason_{i}"][row]: output[f"effect_{i}"][row] for i in range(1, 5)}
        assert actual == pytest.approx(dict(values.loc[index] - values.mean()), abs=1e-4)
