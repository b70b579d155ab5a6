"""Fitting of vocabularies and bins."""

import numpy as np
import pytest

from fmchurn.data.column import Column
from fmchurn.preprocessing import vocabulary

PLANS = ["Gold"] * 200 + ["basic"] * 95 + ["trial"] * 5


def fit_column(values, column_type="category", pools_rare=True, group_ids=None):
    rows, config = np.arange(len(values)), vocabulary.EncoderConfig(10, True, pools_rare)
    columns, weights = [Column.from_values("x", values)], np.ones(len(values))
    return vocabulary.fit_fields(columns, [column_type], rows, weights, config, group_ids)


def test_fit_fields_pools_rare_categories():
    [field] = fit_column(PLANS).fields
    assert field.get_categories() == {"basic": 1, "Gold": 2}
    assert field.oov_fraction == pytest.approx(5 / 300)


def test_fit_fields_reports_unpooled_rare_categories():
    [field], rare_features = fit_column(PLANS, pools_rare=False)
    assert rare_features.tolist() == [field.vocabulary["trial"]]


def test_fit_fields_pools_category_of_one_group():
    [field] = fit_column(PLANS, group_ids=np.minimum(np.arange(300), 200)).fields
    assert set(field.vocabulary) == {"gold"}


def test_fit_fields_keeps_frequent_word_in_numeric_column():
    [field] = fit_column([*range(200), *["pending"] * 20, "typo"], "number", False).fields
    assert field.is_integer and field.is_binned
    assert field.vocabulary == {"pending": len(field.knots) + 1}


def test_fit_fields_splits_chinese_text_into_characters():
    [field] = fit_column(["ok网速", "SLOW! ok"], "words").fields
    assert set(field.vocabulary) == {"ok", "slow", "网", "速"}
