"""The estimators beside the commands and the server, and in a forked process."""

import pickle

import numpy as np
import pandas as pd
import pytest
from support.commands import read_command_csv, run_python
from support.files import are_weights_equal
from support.server import run_server

import fmchurn
from fmchurn import FMClassifier


def convert_types(table):
    return table.assign(
        month=pd.to_datetime(table.month),
        joined=pd.to_datetime(table.joined),
        region=table.region.astype("category"),
        products=table.products.str.split("|"),
        support_calls=table.support_calls.astype("Int64"),
    )


@pytest.fixture(scope="module")
def history(monthly):
    return convert_types(pd.concat(map(pd.read_csv, sorted(monthly.glob("history/*.csv")))))


@pytest.fixture(scope="module")
def estimator(history):
    """Fitted as the command's model `monthly/churn` is."""
    return FMClassifier(fm_v_size=4, epoches=40).fit(history.drop(columns="churn"), history.churn)


@pytest.fixture(scope="module")
def exported(estimator, tmp_path_factory):
    return estimator.export(tmp_path_factory.mktemp("estimator"))


@pytest.fixture
def new_rows(monthly):
    """Rows with blank and unseen values, also written to new.csv."""
    table = pd.read_csv(monthly / "november.csv")[:200]
    table.loc[::7, "fee"], table.loc[::11, "offer"] = np.nan, "Never seen"
    table.to_csv("new.csv", index=False)
    return table


@pytest.fixture
def expected(new_rows, churn):
    return read_command_csv("predict", "new.csv", churn, "--reasons=1")


def assert_scores_and_effects(scores, effects, expected):
    np.testing.assert_allclose(scores, expected.score, atol=1e-6, rtol=0)
    np.testing.assert_allclose(effects, expected.effect_1, atol=1e-6, rtol=0)


def test_estimator_exports_model_of_command(monthly, exported, expected):
    model, command_model = fmchurn.load(exported), fmchurn.load(monthly / "churn")
    assert are_weights_equal(model.weights, command_model.weights)
    assert model.metrics == command_model.metrics
    actual = read_command_csv("predict", "new.csv", f"--model={exported}", "--reasons=1")
    pd.testing.assert_frame_equal(actual, expected)


def test_pickled_estimator_and_loaded_model_match_predict(monthly, estimator, new_rows, expected):
    restored, model = pickle.loads(pickle.dumps(estimator)), fmchurn.load(monthly / "churn")
    typed = convert_types(new_rows)
    with pytest.warns(UserWarning, match="offer: 19 unseen|fee: 29 of 200 blank"):
        results = [(restored.predict_proba(typed)[:, 1], restored.explain(typed))]
        results.append((model.predict(new_rows), model.explain(new_rows)))
    for scores, attributions in results:
        effects = [attributions.at[key] for key in expected.reason_1.items()]
        assert_scores_and_effects(scores, effects, expected)


def test_server_matches_predict_with_shifted_dates(exported, new_rows, expected):
    typed, shift = convert_types(new_rows), pd.Timedelta(days=1000)
    dates = {name: (typed[name] + shift).dt.strftime("%F") for name in ("month", "joined")}
    tables = new_rows, new_rows.assign(products=typed.products, **dates)
    with run_server(exported) as server:
        for table in tables:
            instances = table.astype(object).where(table.notna(), None).to_dict("records")
            request = {"signature_name": "records", "instances": instances, "reasons": 7}
            rows = server.call(request)[1]["predictions"]
            effects = [row["reasons"][0]["effect"] for row in rows]
            assert_scores_and_effects([row["output"] for row in rows], effects, expected)
    assert "Never seen (rare or unseen)" in [reason["value"] for reason in rows[0]["reasons"]]


def test_attributions_sum_to_centered_scores_and_give_importances(estimator, history):
    x = history.drop(columns="churn")
    scores, attributions = estimator.decision_function(x), estimator.explain(x)
    assert attributions.index.equals(x.index)
    np.testing.assert_allclose(attributions.sum(axis=1), scores - scores.mean(), atol=1e-9)
    sizes = attributions.abs().mean().reindex(x.columns, fill_value=0)
    np.testing.assert_allclose(estimator.feature_importances_, sizes / sizes.sum(), atol=0.01)


def test_fit_under_tensorflow_1_behavior_and_then_in_forked_child():
    out = run_python("""
        import gc, multiprocessing
        import numpy as np
        import pandas as pd
        import tensorflow.compat.v1 as tf
        from fmchurn import FMClassifier

        def fit_classifier(solver, class_count, as_input):
            x = np.random.default_rng(0).normal(size=(200, 5))
            y = x[:, :class_count].argmax(axis=1)
            x[1:, 4] = 0
            x = as_input(x)
            model = FMClassifier(solver=solver, fm_v_size=4, epoches=200).fit(x, y)
            print(model.score(x, y), model.predict_proba(x)[0, 0], model.export(), flush=True)

        def to_frame(x):
            return pd.DataFrame(x).add_prefix("x")

        tf.disable_v2_behavior()
        fit_classifier("mcmc", 3, to_frame)
        fit_classifier("sgd", 2, np.asarray)
        assert all(item._closed for item in gc.get_objects() if type(item) is tf.Session)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(fit_classifier, ["sgd", 2, np.asarray])
    """)
    mcmc, sgd, forked = (line.split() for line in out.splitlines())
    assert min(float(mcmc[0]), float(sgd[0])) > 0.9
    assert forked == [*sgd[:2], "FM_churn.pb/3"]
