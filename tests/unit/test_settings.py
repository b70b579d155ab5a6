"""Hyperparameters and the choice of solver."""

import pytest

from fmchurn.exceptions import ParameterError
from fmchurn.settings import SGD_PARAMETERS, Hyperparameters, Settings


@pytest.mark.parametrize("name", SGD_PARAMETERS)
def test_auto_solver_names_hyperparameter_that_selects_sgd(name):
    hyperparameters = Hyperparameters({"epoches": 3, name: 1})
    assert hyperparameters.uses_sgd
    assert f"`{name}`" in hyperparameters.describe_solver_selection()


@pytest.mark.parametrize(
    ("values", "uses_sgd"),
    [
        ({"fm_v_size": 4, "epoches": 3, "batch_size": 8, "reg_param_w": None}, False),
        ({"solver": "mcmc"}, False),
        ({"solver": "sgd"}, True),
        ({"solver": "sgd", "learning_rate": 0.1}, True),
    ],
)
def test_default_or_explicit_solver_has_no_note(values, uses_sgd):
    hyperparameters = Hyperparameters.from_mapping(values)
    assert hyperparameters.uses_sgd == uses_sgd
    assert hyperparameters.describe_solver_selection() is None


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"solver": "mcmc", "reg_param_v": 0.0}, ("reg_param_v", 0.0)),
        ({"solver": "als"}, ("solver", "als")),
        ({"solver": None}, ("solver", None)),
    ],
)
def test_hyperparameters_reject_invalid_solver(values, expected):
    with pytest.raises(ParameterError) as raised:
        Hyperparameters.from_mapping(values)
    assert (raised.value.parameter, raised.value.value) == expected


def test_user_values_override_defaults():
    settings = Hyperparameters({"fm_v_size": 3}).to_settings(feature_size=7, fm_v_size=32)
    assert (settings.feature_size, settings.fm_v_size) == (7, 3)


def test_settings_reject_negative_penalty():
    with pytest.raises(ParameterError, match="0 or more") as raised:
        Settings(1, reg_param_w=-1)
    assert (raised.value.parameter, raised.value.value) == ("reg_param_w", -1)
