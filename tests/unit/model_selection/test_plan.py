"""The train/validation split."""

import numpy as np
import pandas as pd
import pytest
from support.fitting import RANDOM_SPLIT, assert_batches_equal, build_plan, load_table
from support.synthetic import make_customers

from fmchurn.model_selection.plan import build_split_plan, split_rows

CUSTOMERS = make_customers(300)


def test_random_split_holds_out_stratified_fifth():
    plan = build_plan(CUSTOMERS)
    train, test = plan.inner_split.train, plan.inner_split.test
    assert (len(train), len(test)) == (240, 60) and RANDOM_SPLIT in plan.validation_set.description
    assert test.labels.sum() == pytest.approx(plan.full_set.train.labels.sum() / 5, abs=1)


def test_inner_split_holds_rows_of_split_rows_without_zero_weights():
    data = load_table(CUSTOMERS.assign(weight=[0.5, 1, 0] * 100), weight_column="weight")
    split = build_split_plan(data).inner_split
    for batch, rows in zip((split.train, split.test), split_rows(data), strict=True):
        assert (rows % 3 < 2).all()
        assert_batches_equal(batch, data.full_set.train.take(data.targets.rows.searchsorted(rows)))


def test_count_weights_are_split_within_rows():
    table = pd.DataFrame({"zone": np.repeat([f"z{i}" for i in range(200)], 2)})
    table = table.assign(churn=[0, 1] * 200, count=20 + table.index % 50)
    plan = build_plan(table, weight_column="count")
    train, test = plan.inner_split.train, plan.inner_split.test
    assert len(plan.full_set.encoder.fields[0].vocabulary) == 200 and plan.has_count_weights
    assert len(train) == 400 and train.total_weight + test.total_weight == table["count"].sum()
    assert "counted customers" in plan.validation_set.description


@pytest.mark.parametrize(("row_count", "is_validated"), [(49, False), (50, True)])
def test_validation_needs_50_rows(row_count, is_validated):
    assert (build_plan(CUSTOMERS[:row_count]).validation_set is not None) == is_validated


@pytest.mark.parametrize(
    ("solver", "validates", "expected"),
    [("mcmc", False, [300, 240]), ("sgd", True, [300, 240]), ("sgd", False, [300])],
)
def test_validation_model_is_planned_only_if_used(solver, validates, expected):
    plan = build_split_plan(load_table(CUSTOMERS, solver=solver), validates)
    assert list(map(len, plan.training_sets)) == expected
