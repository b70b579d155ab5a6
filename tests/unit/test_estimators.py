"""The estimators' parameters, and the errors that precede training."""

import pickle

import pytest
from sklearn.base import clone
from support.paths import ROOT
from support.synthetic import make_customers

from fmchurn import FMClassifier, FMRegressor
from fmchurn.exceptions import ParameterError, SchemaError
from fmchurn.preprocessing.schema import ColumnOptions
from fmchurn.settings import HYPERPARAMETER_HELP

X = make_customers(100)
Y = X.pop("churn")


def test_parameters_mirror_flags():
    flags = HYPERPARAMETER_HELP.keys() | vars(ColumnOptions()).keys() | {"solver"}
    expected = flags - {"loss_fuc", "num_classes", "seed", "label"} | {"random_state"}
    assert FMClassifier().get_params().keys() == expected
    assert FMRegressor().get_params().keys() == expected - {"positive_label"}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_pickle_without_solver_clones_and_scores():
    stored = pickle.loads((ROOT / "tests/released/a9cc51d/estimators.pickle").read_bytes())
    estimator, expected = stored["multiclass"]
    assert "solver" not in vars(estimator) and clone(estimator).solver == "auto"
    assert estimator.predict_proba(stored["x"]) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("parameters", "x", "error_type", "message"),
    [
        ({"drop": ["absent"]}, X, ValueError, "no column 'absent'.*`drop`$"),
        ({"drop": "plan"}, X[["tenure"]].to_numpy(), ParameterError, "need a DataFrame"),
        ({}, X[:5], ValueError, "inconsistent numbers of samples"),
        ({}, X[["plan", "plan"]], ValueError, "2 columns are named 'plan'"),
        ({}, X[["customer"]], SchemaError, "no column to learn from"),
        ({"positive_label": "Maybe"}, X, ParameterError, "one of two classes"),
        ({"weight_column": "plan"}, X, ValueError, "row 0: column 'plan'.* weight"),
        ({"solver": "als"}, X, ParameterError, "`solver` must be"),
        ({"solver": "mcmc", "reg_type": "l2_reg"}, X, ParameterError, "`reg_type`"),
    ],
)
def test_fit_rejects_invalid_input(parameters, x, error_type, message):
    with pytest.raises(error_type, match=message):
        FMClassifier(**parameters).fit(x, Y)


@pytest.mark.parametrize(
    ("parameter", "argument"), [("weight_column", "sample_weight"), ("group_column", "groups")]
)
def test_fit_rejects_column_together_with_argument(parameter, argument):
    with pytest.raises(ParameterError) as raised:
        FMClassifier(**{parameter: "tenure"}).fit(X, Y, **{argument: X.tenure})
    assert (raised.value.parameter, raised.value.value) == (parameter, "tenure")
