"""`Model` and `build_model`. test_recommender.py covers `Model.recommend`."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from support.synthetic import make_customers, make_model

from fm_graph import Weights
from fmchurn.data.dataset import NO_FIELD, SparseBatch
from fmchurn.data.labels import MulticlassLabels
from fmchurn.exceptions import ModelError, ParameterError
from fmchurn.model.metadata import TrainingInfo
from fmchurn.model.model import build_model
from fmchurn.model.shapley import MAX_EXPLAINED_FEATURES
from fmchurn.settings import Settings

TABLE = make_customers(100)[["plan", "colour", "tenure", "churn"]]


@pytest.fixture(scope="module")
def models():
    multiclass = make_model(TABLE, labels=MulticlassLabels(["a", "b", "c"]))
    return {"binary": make_model(TABLE), "multiclass": multiclass}


def make_matrix_model(n, **attributes):
    weights = Weights(np.zeros(()), np.ones(n), np.ones((n, 8)))
    batches = [SparseBatch.from_matrix(np.ones((1, n)))]
    return build_model(
        weights, Settings(n), TrainingInfo("an array", 1, 0, 1), batches, **attributes
    )


def test_multiclass_explain_has_class_as_first_column_level(models):
    values = models["multiclass"].explain(TABLE[5:8])["b"]
    assert (list(values), list(values.index)) == (["plan", "colour", "tenure"], [5, 6, 7])


@pytest.mark.parametrize("name", ["binary", "multiclass"])
def test_embeddings_are_factors_of_each_category(models, name):
    model = models[name]
    index = model.encoder.get_field("colour").vocabulary["green"]
    np.testing.assert_array_equal(
        model.embeddings("colour").loc["green"], model.weights.v[index].ravel()
    )


def test_output_index_matches_class_in_any_case(models):
    assert models["multiclass"].get_output_index("B") == 1


@pytest.mark.parametrize(
    ("name", "rank_by"), [("binary", "yes"), ("multiclass", None), ("multiclass", "d")]
)
def test_output_index_rejects_invalid_class(models, name, rank_by):
    with pytest.raises(ParameterError) as caught:
        models[name].get_output_index(rank_by)
    assert (caught.value.parameter, caught.value.value) == ("rank_by", rank_by)


@pytest.mark.parametrize("top", [0, 1.5])
def test_recommend_rejects_invalid_top(models, top):
    with pytest.raises(ParameterError) as caught:
        models["binary"].recommend(TABLE, "colour", top)
    assert (caught.value.parameter, caught.value.value) == ("top", top)


@pytest.mark.parametrize(("method", "cause"), [("predict", "its export"), ("explain", "Clipped")])
def test_model_of_subclass_without_export_rejects_scoring(models, method, cause):
    model = replace(models["binary"], training=TrainingInfo("t.csv", 1, 1, 1, subclass="Clipped"))
    with pytest.raises(ModelError, match=cause):
        getattr(model, method)(TABLE)


def test_model_without_encoder_rejects_data_frame():
    with pytest.raises(ModelError, match="no named columns"):
        make_matrix_model(2).predict(pd.DataFrame({"a": [1]}))


@pytest.mark.parametrize(
    ("libffm_fields", "expected"),
    [
        (None, ["slot 0", "slot 1", "slot 2"]),
        (np.array([7, NO_FIELD, 7]), ["field 7", "other slots", "field 7"]),
    ],
)
def test_fields_without_encoder_are_numbered(libffm_fields, expected):
    model = make_matrix_model(3, libffm_fields=libffm_fields)
    assert np.take(model.field_names, model.feature_fields).tolist() == expected


def test_wide_model_has_no_explainer():
    model = make_matrix_model(MAX_EXPLAINED_FEATURES + 1)
    assert model.means is None
    with pytest.raises(ModelError, match="at most 5,000"):
        _ = model.explainer
