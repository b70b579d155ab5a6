"""The accuracy of `fit_model` on data with a known answer."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import r2_score, root_mean_squared_error
from support.fitting import SGD_PARAMETERS, fit_table
from support.synthetic import make_customers

REGRESSION = {"loss_fuc": "Squared_error"}


def read_without_hints(path):
    """Return a table with neutral column names and shuffled rows."""
    table = pd.read_csv(path, dtype=str).sample(frac=1, random_state=0)
    return table.rename(columns={"customer_id": "客户", "user": "a", "item": "b"})


def test_shuffled_labels_give_auc_of_one_half():
    table = make_customers(6000)
    table["churn"] = np.random.default_rng(0).permutation(table.churn)
    assert fit_table(table, fm_v_size=4).metrics["FM"]["auc"] == pytest.approx(0.5, abs=0.04)


@pytest.mark.filterwarnings("ignore:.*unseen")
@pytest.mark.parametrize(("name", "group_count"), [("oversampled.csv", 300), ("repeated.csv", 120)])
def test_repeated_noise_is_not_memorized(case_files, name, group_count):
    model = fit_table(read_without_hints(case_files / name))
    assert abs(model.metrics["FM"]["auc"] - 0.5) < model.validation.split.ci_half_width < 0.13
    assert model.validation.split.group_count == group_count
    assert any("no better than the base rate" in warning for warning in model.warnings)
    assert model.predict(pd.read_csv(case_files / "noise_new.csv")).std() < 0.06


def test_ratings_with_integer_codes_are_learned(case_files):
    model = fit_table(read_without_hints(case_files / "ratings.csv"), "rating", **REGRESSION)
    test = read_without_hints(case_files / "ratings_next.csv")
    assert root_mean_squared_error(test.rating.astype(float), model.predict(test)) < 0.32
    assert not model.warnings


def test_rare_positives_are_calibrated():
    table = make_customers(8000)
    is_at_risk = (table.plan == "Gold") & (table.colour == "red")
    labels = np.random.default_rng(1).random(8000) < np.where(is_at_risk, 0.05, 0.002)
    predictions = fit_table(table.assign(churn=labels), fm_v_size=4, epoches=100).predict(table)
    assert predictions[is_at_risk].mean() == pytest.approx(0.05, abs=0.012)
    assert predictions[~is_at_risk].mean() == pytest.approx(0.002, abs=0.002)


def test_label_and_column_near_one_million_are_learned():
    table = make_customers()
    table["churn"] = 5 * table.spend + 4000 * ((table.plan == "Gold") == (table.region == "North"))
    model = fit_table(table, **SGD_PARAMETERS | {"epoches": 150, "batch_size": None}, **REGRESSION)
    assert r2_score(table.churn, model.predict(table)) > 0.97


def test_sgd_weight_of_three_equals_three_duplicates():
    table = make_customers(300).assign(weight=[3, 1, 0] * 100)
    parameters = SGD_PARAMETERS | {"epoches": 150, "batch_size": 1000, "id_column": "customer"}
    parameters["validates"] = False
    weighted = fit_table(table, **parameters, weight_column="weight")
    repeated = fit_table(table.loc[table.index.repeat(table.weight)], **parameters, drop=["weight"])
    np.testing.assert_allclose(weighted.predict(table), repeated.predict(table), atol=1e-4)
    assert weighted.predict(table).std() > 0.2
    assert (weighted.weights.v.shape[1], weighted.settings.reg_param_v) == (4, 0.002)
    assert weighted.training.step_count == 150
