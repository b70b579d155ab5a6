from dataclasses import replace

import numpy as np
import pytest
from support.synthetic import make_customers, make_model

from fmchurn.evaluation.inspection import build_inspector
from fmchurn.preprocessing.batches import encode_frame


@pytest.fixture(scope="module")
def table():
    rng, table = np.random.default_rng(0), make_customers(300)[["plan", "region", "churn"]]
    products = rng.choice(["tv|web", "tv|sim", "web|sim", "sim", "tv|web|sim"], 300)
    return table.assign(calls=rng.integers(0, 5, 300), products=products)


@pytest.fixture(scope="module")
def model(table):
    return make_model(table)


def compute_dependence(model, table, name):
    inspector = build_inspector(model, encode_frame(model.encoder, table))
    return {dependence.name: dependence for dependence in inspector.compute_dependences(9)}[name]


def test_category_effect_is_change_in_mean_prediction(model, table):
    effects = compute_dependence(model, table, "plan").category_effects
    gold, basic = (model.predict(table.assign(plan=plan)).mean() for plan in ("Gold", "Basic"))
    assert effects["Gold"] - effects["Basic"] == pytest.approx([gold - basic], rel=0.1)


def test_curve_is_change_in_mean_prediction(model, table):
    values, effects = compute_dependence(model, table, "calls").curve
    means = np.array([model.predict(table.assign(calls=value)).mean() for value in values])
    assert list(values) == [0, 1, 2, 3, 4]
    assert effects[:, 0] - effects[0] == pytest.approx(means - means[0], rel=0.1)


def test_token_effect_is_change_from_removing_it(model, table):
    rows = table[table.products.str.contains("tv")]
    without = rows.assign(products=rows.products.str.replace("tv|", ""))
    expected = (model.predict(rows) - model.predict(without)).mean()
    effects = compute_dependence(model, rows, "products").category_effects
    assert effects["tv"] == pytest.approx([expected])


def find_interactions(model, table, v):
    model = replace(model, weights=model.weights._replace(v=v))
    return build_inspector(model, encode_frame(model.encoder, table)).find_interactions()


def test_additive_model_has_no_interactions(model, table):
    assert find_interactions(model, table, 0 * model.weights.v) == ([], {})


def test_only_interaction_is_found_with_its_example(model, table):
    v = 0 * model.weights.v
    for name, value in [("plan", "Gold"), ("region", "North")]:
        v[model.encoder.get_field(name).get_categories()[value], 0] = 2
    [interaction] = find_interactions(model, table, v).interactions
    assert set(interaction[:2]) == {"plan", "region"} and interaction.example.effect > 0
    assert set(interaction.example[:2]) in ({"Gold", "North"}, {"Basic", "South"})
