"""The validation of `FM`'s arguments, and its choice of row-wise updates."""

import pytest

from fm_graph import FM, WIDE_FEATURE_COUNT


class UnbuiltFM(FM):
    def build(self):
        pass


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("reg_type", "l2", "l2_reg, l1_reg"),
        ("learning_rate", -0.1, "above 0"),
        ("learning_rate", float("nan"), "a finite number"),
        ("decaylearning_rate", 1.5, r"in \(0, 1\]"),
        ("reg_param_v", -1, "0 or more"),
        ("fm_v_size", 0, "an integer from 1"),
    ],
)
def test_invalid_argument_error_has_its_name(name, value, expected):
    with pytest.raises(ValueError, match=f"^`{name}` must be .*{expected}") as raised:
        FM(4, **{name: value})
    assert raised.value.name == name


def test_string_arguments_accept_any_letter_case():
    fm = UnbuiltFM(3, reg_type="L1_REG", train_optimizer="adam")
    assert (fm.reg_type, fm.train_optimizer) == ("l1_reg", "Adam")


@pytest.mark.parametrize(
    ("optimizer", "rate", "decay"), [("Adam", 0.1, 0.9), ("LazyAdam", 0.001, 0.9), ("Ftrl", 0.1, 1)]
)
def test_default_rates_depend_on_optimizer(optimizer, rate, decay):
    fm = UnbuiltFM(3, train_optimizer=optimizer)
    assert (fm.learning_rate, fm.decaylearning_rate) == (rate, decay)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"train_optimizer": "Adagrad"}, True),
        ({"train_optimizer": "Adagrad", "feature_size": WIDE_FEATURE_COUNT}, False),
        ({"train_optimizer": "Adagrad", "reg_param_v": 0.1}, False),
        ({"train_optimizer": "Adagrad", "reg_param_v": 0.1, "reg_type": "l2_activation"}, True),
        ({"train_optimizer": "Momentum"}, False),
        ({"train_optimizer": "LazyAdam", "reg_param_v": 0.1, "feature_size": 3}, True),
    ],
)
def test_row_updates_depend_on_optimizer_penalty_and_feature_count(arguments, expected):
    assert UnbuiltFM(**{"feature_size": WIDE_FEATURE_COUNT + 1} | arguments).is_row_wise == expected
