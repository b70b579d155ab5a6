"""Matching column names."""

import numpy as np
import pytest
from support.commands import predict_scores
from support.synthetic import make_customers, make_model, write_model

import fmchurn
from fmchurn.exceptions import SchemaError
from fmchurn.io.table import find_column, find_columns


@pytest.mark.parametrize("name", ["Senior Citizen", "senior_citizen", "SENIOR-CITIZEN"])
def test_find_columns_matches_across_separators(name):
    assert find_columns(["fee", name], ["SeniorCitizen", "fee"]) == [1, 0]


@pytest.mark.parametrize(("name", "candidate"), [("x11", "x1_1"), ("id", "_id")])
def test_find_column_keeps_significant_separators(name, candidate):
    assert find_column([candidate], name) is None


def test_find_column_rejects_several_matches():
    with pytest.raises(SchemaError, match="2 columns are named 'ab'"):
        find_column(["a b", "a_b"], "ab")


def test_find_columns_assigns_shared_match_only_to_equal_name():
    assert find_columns(["ab"], ["a_b", "ab"]) == [None, 0]


def test_predict_matches_renamed_column_in_file_and_data_frame():
    table = make_customers(50).drop(columns="customer").rename(columns={"plan": "rateplan"})
    write_model(make_model(table))
    renamed = table.rename(columns={"rateplan": "Rate Plan"})
    table.to_csv("original.csv", index=False)
    renamed.to_csv("renamed.csv", index=False)
    expected = predict_scores("original.csv")
    np.testing.assert_array_equal(predict_scores("renamed.csv"), expected)
    np.testing.assert_allclose(fmchurn.load("FM_churn.pb").predict(renamed), expected, atol=1e-6)
