"""The factors behind recommendations. tests/unit/inference/test_recommend.py covers the ranking."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from support.scoring_models import REGIONS
from support.synthetic import make_model

from fmchurn.model.recommender import CandidateScorer, _prefilter_top_k, find_user_field

TABLE = pd.DataFrame(
    {"user_id": np.arange(300) % 25 * 7, "item": [f"SKU-{i % 30}" for i in range(300)]}
)


@pytest.mark.parametrize("labels", [None, REGIONS], ids=["regression", "multiclass"])
def test_candidate_scores_equal_scores_with_feature_added(labels, monkeypatch):
    monkeypatch.setattr("fmchurn.model.recommender.MAX_BLOCK_SCORES", 12)
    scorer, features = make_model(TABLE, labels=labels).scorer, [30, 41, 35]
    identity = np.eye(scorer.feature_count)
    x = identity[:9] + identity[10:19]
    blocks = CandidateScorer(scorer, features).iter_scores(sparse.csr_array(x))
    actual = np.concatenate([scores for _, scores in blocks])
    expected = np.stack([scorer.compute_raw_scores(x + identity[i]) for i in features], axis=1)
    np.testing.assert_allclose(actual, expected.reshape(actual.shape), atol=1e-12)


@pytest.mark.parametrize(("value_count", "k"), [(5, 5), (300, 1), (1000, 3), (1000, 50)])
def test_prefilter_keeps_top_k_finite_scores(value_count, k):
    scores = np.random.default_rng(0).normal(size=(20, value_count))
    scores[0], scores[1, 2:] = -np.inf, -np.inf
    is_kept = np.zeros(scores.shape, bool)
    is_kept[_prefilter_top_k(scores, k)] = True
    is_finite, is_top = np.isfinite(scores), scores >= np.sort(scores)[:, [-k]]
    assert is_kept[is_top & is_finite].all() and not is_kept[~is_finite].any()


def test_find_user_field_selects_largest_vocabulary():
    assert find_user_field(make_model(TABLE).encoder) == ["item"]


def test_find_user_field_ignores_low_cardinality_fields():
    assert find_user_field(make_model(pd.DataFrame({"plan": ["a", "b"] * 50})).encoder) == []


def test_embeddings_are_indexed_by_value():
    model = make_model(TABLE, labels=None)
    users, items = model.embeddings("user_id"), model.embeddings("ITEM")
    assert (users.shape, items.shape, items.index.name) == ((25, 4), (30, 4), "item")
    pairs = pd.DataFrame({"user_id": [7, 7, 14, 14], "item": ["SKU-1", "SKU-2"] * 2})
    interaction = (users.loc[7] - users.loc[14]) @ (items.loc["SKU-1"] - items.loc["SKU-2"])
    assert interaction == pytest.approx(model.predict(pairs) @ [1, -1, -1, 1], abs=1e-5)


def test_multiclass_embeddings_are_grouped_by_class():
    model = make_model(TABLE, labels=REGIONS)
    feature = model.encoder.get_field("item").vocabulary["sku-1"]
    factors = model.embeddings("item")[model.classes[2]].loc["SKU-1"]
    np.testing.assert_array_equal(factors, model.weights.v[feature, 2])
