"""The description of the SavedModel's signatures, which needs no TensorFlow."""

from dataclasses import replace

import numpy as np
import pytest
from support.synthetic import make_customers, make_model

from fmchurn.model.saved_model import build_signatures, get_input_keys


@pytest.fixture(scope="module")
def model():
    return make_model(make_customers(100)[["plan", "spend", "churn"]])


@pytest.mark.parametrize(
    "expected",
    [
        {"class": "class__", "class_": "class_", "self": "self_"},
        {"area m²": "area m_"},
        {"fee ($)": "fee ($)", "fee (%)": "fee (%)_"},
        {"ids": "ids", "1": "1", "a/b:0": "a/b:0"},
    ],
)
def test_input_keys_differ_from_names_only_where_required(expected):
    assert get_input_keys(list(expected)) == expected


def test_records_signature_takes_numbers_only_for_numeric_fields(model):
    inputs = build_signatures(model)["records"].inputs
    assert {key: spec.dtype for key, spec in inputs.items()} == {
        "plan": np.str_,
        "spend": np.float64,
    }


def test_model_without_encoder_has_no_records_signature(model):
    signatures = build_signatures(replace(model, encoder=None))
    assert list(signatures) == ["serving_default", "my_signature", "sparse"]
