"""Encoded features keep the signal of split categories, words and dates. All data is synthetic.

A logistic regression stands in for the FM, as every effect here is additive.
"""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from support.references import sigmoid

from fmchurn.data.column import Column
from fmchurn.preprocessing.column_types import infer_column_type
from fmchurn.preprocessing.encoder import Encoder
from fmchurn.preprocessing.locale import infer_first_year
from fmchurn.preprocessing.vocabulary import EncoderConfig, fit_fields

CATEGORY_EFFECTS = {
    "region": {"NA": -1.5, "EU": 0, "": 2},
    "voucher": {"$10": 0, "€10": 1.5, "none": 0},
    "code": {"aB3x": 1, "Ab3X": -1, "zz9": 0},
    "markets": {"NA|EU": 1, "EU": 0, "EU|APAC": 0, "APAC|EU": 0, "": 0},
}


def get_columns(table):
    return [Column.from_series(name, table[name]) for name in table]


def fit_predictor(columns, column_types, labels):
    """Return a function from a DataFrame to probabilities."""
    rows, weights, config = (
        np.arange(len(labels)),
        np.ones(len(labels)),
        EncoderConfig(10, True, True),
    )
    encoder = Encoder(fit_fields(columns, column_types, rows, weights, config).fields)
    model = LogisticRegression().fit(encoder.transform(columns).rows.to_matrix().toarray(), labels)

    def predict(table):
        x = encoder.transform(get_columns(table)).rows.to_matrix().toarray()
        return model.predict_proba(x)[:, 1]

    return predict


@pytest.fixture(scope="module")
def split_categories():
    """A predictor, its table and the true probabilities."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({n: rng.choice(list(e), 6000) for n, e in CATEGORY_EFFECTS.items()})
    expected = sigmoid(sum(table[n].map(e) for n, e in CATEGORY_EFFECTS.items()) - 1)
    columns = get_columns(table)
    column_types = [*map(infer_column_type, columns[:3]), "set"]
    return fit_predictor(columns, column_types, rng.random(6000) < expected), table, expected


def test_split_categories_have_separate_effects(split_categories):
    predict, table, expected = split_categories
    assert np.sqrt(np.mean((predict(table) - expected) ** 2)) < 0.04


def test_letter_case_is_ignored_except_in_codes(split_categories):
    predict, table, _ = split_categories
    changed = table.assign(**{n: table[n].str.title() for n in ("region", "voucher", "markets")})
    np.testing.assert_array_equal(predict(changed), predict(table))


def test_words_generalize_to_new_text():
    rng = np.random.default_rng(0)
    words = ["the", "bill,", "was", "Fine.", "SLOW!", "router", "again", "thanks", "网速很慢", "ok"]
    table = pd.DataFrame({"note": [" ".join(rng.choice(words, 7)) for _ in range(600)]})
    predict = fit_predictor(get_columns(table), ["words"], table.note.str.contains("SLOW|慢"))
    notes = ["the router was slow", "the router was fine", "ok网速很慢"]
    slow, fine, chinese = predict(pd.DataFrame({"note": notes}))
    assert min(slow, chinese) > 0.5 > fine


@pytest.mark.parametrize("training_format", ["%d%b%y", "%Y-%m-%d"])
def test_two_digit_years_follow_training_dates(training_format):
    rng = np.random.default_rng(0)
    born = pd.Timestamp("1935-01-01") + pd.to_timedelta(rng.integers(0, 45 * 365, 2000), "D")
    labels = rng.random(2000) < sigmoid((born.year.to_numpy() - 1965) / 10)
    column = Column.from_values("born", born.strftime(training_format))
    column.first_year = infer_first_year(column, current_year=2027)
    predict = fit_predictor([column], ["date"], labels)
    short, iso = (predict(pd.DataFrame({"born": born.strftime(f)})) for f in ("%d%b%y", "%Y-%m-%d"))
    np.testing.assert_array_equal(short, iso)
    assert roc_auc_score(labels, iso) > 0.76
