"""The estimators on arrays and DataFrames. Tests that take `plans` use random weights."""

import logging
import pickle
import re

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import estimator_checks_generator, parametrize_with_checks
from support.commands import fit_with_sgd, run_command
from support.fitting import SGD_PARAMETERS, assert_batches_equal
from support.synthetic import make_customers

import fmchurn
from fmchurn import FMClassifier, FMRegressor

pytestmark = pytest.mark.filterwarnings("ignore:the model is (clearly worse|no better)")

X = make_customers(600)
Y = X.pop("churn")
PENALTIES = {"fm_v_size": 4, "reg_param_w": 0.01, "reg_param_v": 0.01}
ESTIMATOR_TYPES = [FMClassifier, FMRegressor]
EXPECTED_FAILURES = dict.fromkeys(
    [f"check_sample_weight_equivalence_on_{layout}_data" for layout in ("dense", "sparse")],
    "duplicates change the batches and the step count, and MCMC treats weights as proportions; "
    "test_sample_weight_equals_duplicates covers SGD with one batch",
)
# These test validation, conversion and attributes, which precede the solver. They use `plans`.
SOLVER_INDEPENDENT_CHECKS = re.compile(
    "dtype|sparse_(tag|matrix|array)|overwrite|overwritten|n_features_in|takes_y|returns_self"
    "|sample_weights_(pandas|shape|list|not_an)|dict_unchanged|is_fitted|memmap|positive_only"
    "|nan_inf|f_contiguous|not_an_array|y_2d|regressors_int|pipeline_consistency"
)
# The other checks run with SGD, and those on degenerate data also with MCMC, whose accuracy and
# determinism are tested in solvers/.
MCMC_CHECKS = {
    FMClassifier: {"check_classifiers_one_label_sample_weights", "check_fit2d_1feature"},
    FMRegressor: {"check_fit2d_1sample"},
}


@parametrize_with_checks([cls(**PENALTIES, batch_size=10, epoches=40) for cls in ESTIMATOR_TYPES])
def test_sgd_passes_sklearn_check(estimator, check, request):
    if check.func.__name__ in EXPECTED_FAILURES:
        pytest.xfail(EXPECTED_FAILURES[check.func.__name__])
    if SOLVER_INDEPENDENT_CHECKS.search(check.func.__name__):
        request.getfixturevalue("plans")
    check(estimator)


@pytest.mark.parametrize(
    ("cls", "name"), [(cls, name) for cls, names in MCMC_CHECKS.items() for name in sorted(names)]
)
def test_mcmc_passes_sklearn_check(cls, name):
    pairs = estimator_checks_generator(cls(fm_v_size=4, batch_size=10, epoches=100))
    estimator, check = next(pair for pair in pairs if pair[1].func.__name__ == name)
    check(estimator)


def make_unscaled_matrix(row_count):
    """One column is near a million, one is sparse, and the target has an interaction."""
    rng = np.random.default_rng(0)
    z = rng.normal(size=(row_count, 4))
    z[:, 3] *= rng.random(row_count) < 0.2
    return z * [1, 50, 1e5, 1e6] + [0, 100, 1e6, 0], z[:, 0] * z[:, 1] + z[:, 2] + z[:, 3]


@pytest.mark.parametrize("cls", ESTIMATOR_TYPES)
def test_sample_weight_equals_duplicates(cls):
    x, y = make_unscaled_matrix(200)
    y, weights = (y > 0).astype(int), np.arange(200) % 4
    estimator = cls(**PENALTIES, epoches=200, batch_size=1000)
    weighted = estimator.fit(x, y, weights).model_.scorer.predict(x)
    repeated = estimator.fit(x.repeat(weights, 0), y.repeat(weights)).model_.scorer.predict(x)
    np.testing.assert_allclose(weighted, repeated, atol=1e-4)


def test_mcmc_on_unscaled_matrix_survives_pickle_and_export():
    x, y = make_unscaled_matrix(600)
    estimator = FMRegressor(fm_v_size=4, epoches=500).fit(sparse.csr_matrix(x[:500]), y[:500])
    assert estimator.score(x[500:], y[500:]) > 0.98
    expected = estimator.predict(x)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(estimator)).predict(x), expected)
    np.testing.assert_array_equal(fmchurn.load(estimator.export()).scorer.predict(x), expected)


def test_column_options_groups_and_weights_match_command(plans):
    x = X.assign(household=np.arange(600) // 3, note="a b", size=np.arange(600) % 4 + 0.5)
    x.loc[::5, "spend"], x.loc[::3, "note"] = np.nan, "b c"
    x.assign(churn=Y).to_csv("t.csv", index=False)
    flags = ["--drop=colour", "--categorical=tenure", "--multi_valued=note"]
    fit_with_sgd("t.csv", *flags, "--group_column=household", "--weight_column=size")
    options = {"drop": "colour", "categorical": ["tenure"], "multi_valued": ("note",)}
    options |= SGD_PARAMETERS
    by_name = FMClassifier(**options, group_column="household", weight_column="size").fit(x, Y)
    by_argument = FMClassifier(**options).fit(x.drop(columns="size"), Y, x["size"], x.household)
    expected = fmchurn.load("FM_churn.pb")
    for model, plan in zip((by_name.model_, by_argument.model_), plans[1:], strict=True):
        for batches in zip(plan.training_sets, plans[0].training_sets, strict=True):
            assert_batches_equal(*batches)
        assert model.settings == expected.settings
        assert model.encoder.get_feature_layout() == expected.encoder.get_feature_layout()
        assert model.encoder.id_columns == ["customer", "household"]
        assert model.validation.split == expected.validation.split


def test_cross_validation_of_sklearn_pipeline():
    transformer = FunctionTransformer(lambda frame: frame.drop(columns="colour"))
    pipeline = make_pipeline(transformer, FMClassifier(**SGD_PARAMETERS))
    assert cross_val_score(pipeline, X, Y, cv=2, scoring="roc_auc").min() > 0.8


@pytest.fixture(scope="module")
def regressor():
    y = X.tenure + 50 * (X.plan == "Gold")
    return FMRegressor(**SGD_PARAMETERS).fit(X.drop(columns="tenure"), y.to_numpy())


def test_regressor_attributions_sum_to_centered_prediction(regressor):
    predictions = regressor.predict(X)
    expected = predictions - predictions.mean()
    np.testing.assert_allclose(regressor.explain(X).sum(axis=1), expected, atol=1e-4)
    assert regressor.feature_names_in_[regressor.feature_importances_.argmax()] == "plan"


def test_array_is_scored_by_column_position(regressor):
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        actual = regressor.predict(X.drop(columns="tenure").to_numpy())
    np.testing.assert_array_equal(actual, regressor.predict(X))


def test_multiclass_attributions_sum_to_centered_scores(plans):
    x = X.drop(columns="tenure")
    classifier = FMClassifier(**SGD_PARAMETERS).fit(x, X.tenure // 20)
    scores = classifier.decision_function(x)
    scores -= scores.mean(axis=1, keepdims=True)
    for name, expected in zip(classifier.classes_, (scores - scores.mean(axis=0)).T, strict=True):
        np.testing.assert_allclose(classifier.explain(x)[name].sum(axis=1), expected, atol=1e-6)
    assert classifier.predict(x[:0]).shape == (0,) and classifier.explain(x[:0]).shape == (0, 15)


def test_export_scores_positive_label():
    y = Y.map({"Yes": "left", "No": "stayed"})
    estimator = FMClassifier(**SGD_PARAMETERS, positive_label="left").fit(X, y)
    assert list(estimator.classes_) == ["left", "stayed"] and estimator.score(X, y) > 0.75
    exported = fmchurn.load(estimator.export())
    np.testing.assert_allclose(estimator.predict_proba(X)[:, 0], exported.predict(X))
    scores = estimator.decision_function(X)
    np.testing.assert_allclose(estimator.explain(X).sum(axis=1), scores - scores.mean(), atol=1e-6)
    X.assign(churn=y).to_csv("t.csv", index=False)
    assert "churn is left" in run_command("evaluate", "t.csv").out


def test_matrix_with_offset_has_exact_attributions_and_importances(plans):
    z = np.random.default_rng(0).normal(size=(600, 4))
    z[:, 1] += z[:, 0]
    x, y = z * [1, 50, 1, 1] + [0, 100, 1e9, 0], z[:, 0] * z[:, 1] + z[:, 2]
    estimator = FMRegressor(**SGD_PARAMETERS).fit(x, y, groups=np.arange(600) // 2)
    predictions, values = estimator.predict(x), estimator.explain(x)
    np.testing.assert_allclose(values.sum(axis=1), predictions - predictions.mean(), atol=1e-5)
    np.testing.assert_allclose(estimator.explain(sparse.csr_array(x)), values, atol=1e-9)
    sizes = np.abs(values).mean(axis=0)
    np.testing.assert_allclose(estimator.feature_importances_, sizes / sizes.sum(), atol=1e-5)


def test_numeric_frame_is_table_only_with_column_names(plans):
    x, y = make_unscaled_matrix(100)
    expected = FMRegressor().fit(x, y).predict(x)
    np.testing.assert_array_equal(FMRegressor().fit(pd.DataFrame(x), y).predict(x), expected)
    encoder = FMRegressor().fit(pd.DataFrame(x, columns=list("abcd")), y).model_.encoder
    assert [field.column_type for field in encoder.fields] == ["number"] * 4


def test_fit_warns_of_unparsed_column_and_leak(plans):
    x = X.assign(churn=Y, note=[f"rang us on day {day} to ask" for day in range(600)])
    with pytest.warns(UserWarning) as caught:
        FMClassifier(**SGD_PARAMETERS).fit(x, Y == "Yes")
    identifier, note, *_, leak = (
        str(warning.message) for warning in caught if warning.filename == __file__
    )
    assert identifier.startswith("customer: an ID") and note.startswith("note: free text")
    assert leak.startswith("column 'churn' alone") and leak.endswith("`drop`")


@pytest.mark.parametrize(
    ("parameters", "solver", "record_count"),
    [({}, "mcmc", 0), ({"solver": "sgd"}, "sgd", 0), ({"learning_rate": 0.1}, "sgd", 1)],
)
def test_hyperparameter_that_selects_sgd_is_logged(plans, caplog, parameters, solver, record_count):
    with caplog.at_level(logging.INFO, "fmchurn"):
        assert FMClassifier(**parameters).fit(X[:40], Y[:40]).model_.training.solver == solver
    assert caplog.text.count("selects the SGD solver") == record_count
