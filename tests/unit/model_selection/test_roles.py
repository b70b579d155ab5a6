"""Column roles, splits and warnings do not depend on the names, the row order or the row count."""

import numpy as np
import pandas as pd
import pytest
from support import role_cases as cases
from support.fitting import RANDOM_SPLIT, build_plan, fit_table, load_table, patch_linear_solver
from support.generated_tables import generate_table
from support.role_cases import REGRESSION, make_variant
from support.role_checks import check_generated_table

from fmchurn.exceptions import InputError
from fmchurn.model_selection.plan import build_split_plan, split_rows

BY_TIME, WEIGHTED = "of the latest periods", {"weight_column": "rows"}


@pytest.fixture(params=cases.VARIANTS)
def variant(request):
    return request.param


def build_variant_plan(variant, generator, **options):
    """Return the plan, the training table and each column's role, under the original names."""
    train, _, names = make_variant(variant, generator)
    options |= {"weight_column": names["rows"]} if "rows" in names else {}
    train.to_parquet("train.parquet", index=False)
    plan = build_plan("train.parquet", **options)
    roles = {name: plan.summary.roles[names[name]] for name in names}
    return plan, train.set_axis(list(names), axis=1), roles


def get_cycles(plan):
    return [field.cycle for field in plan.full_set.encoder.fields if field.cycle]


@pytest.mark.parametrize(
    ("generator", "options", "expected"),
    [
        (cases.make_model_years, REGRESSION, {"model": "category", "year": "number"}),
        (cases.make_sales_ranks, REGRESSION, {"sales_rank": "number"}),
        (cases.make_renewal_tenures, {}, {"tenure": "category"}),
        (cases.make_sorted_tags, {}, {"tags": "set"}),
        (cases.make_integer_users, {}, {"user": "category", "item": "category"}),
        (cases.make_sorted_accounts, {}, {"acct": "id", "contact": "id", "fee": "number"}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_column_has_expected_role(variant, generator, options, expected):
    _, _, roles = build_variant_plan(variant, generator, **options)
    assert {name: roles[name] for name in expected} == expected


def test_contract_month_is_a_feature(variant):
    plan, table, roles = build_variant_plan(variant, cases.make_contract_months)
    assert roles["month"] in ("number", "category") and roles["contract"] == "group"
    assert len(plan.full_set.train) == len(table) and not plan.validation_set.is_by_time


def test_strong_category_is_kept_with_leak_warning(variant):
    plan, _, roles = build_variant_plan(variant, cases.make_strong_category)
    assert roles["error_type"] == "category" and RANDOM_SPLIT in plan.validation_set.description
    assert list(plan.summary.leak_columns) == plan.full_set.encoder.field_names[:1]


@pytest.mark.parametrize("name", ["error_id", "item"])
def test_id_name_alone_does_not_exclude_strong_category(name):
    train, _ = cases.make_strong_category(np.random.default_rng(0), 1)
    assert load_table(train.rename(columns={"error_type": name})).summary.roles[name] == "category"


def test_near_duplicates_stay_on_one_side_and_keep_their_columns(variant):
    train, _, names = make_variant(variant, cases.make_near_duplicates)
    data, copied = (
        load_table(train),
        [names[n] for n in ("premium", "income", "claim_age", "tenure")],
    )
    originals = train.groupby(copied).ngroup().to_numpy()
    assert not np.intersect1d(*(originals[rows] for rows in split_rows(data))).size
    assert list(data.summary.exclusions) == [names["customer"]]


def test_oversampled_rows_are_weighted_to_rate_of_distinct_rows(variant):
    plan, table, _ = build_variant_plan(variant, cases.make_oversampled)
    rows = plan.full_set.train
    rate = np.average(rows.labels, weights=rows.weights)
    assert (
        rate == pytest.approx(table.drop_duplicates().churn.mean())
        and table.churn.mean() > 4 * rate
    )
    assert "oversampled" in plan.summary.notes[0]


@pytest.mark.parametrize("strength", [1, 4])
def test_correlated_flags_are_independent_rows(variant, strength):
    plan, _, _ = build_variant_plan(variant, lambda *x: cases.make_correlated_flags(*x, strength))
    assert plan.inverse_design_effect == pytest.approx(1)
    assert RANDOM_SPLIT in plan.validation_set.description


def test_scaled_counts_are_restored(variant):
    plan, table, _ = build_variant_plan(variant, cases.make_scaled_counts)
    assert plan.has_count_weights
    np.testing.assert_allclose(plan.full_set.train.weights, table.rows / 0.37)


def test_one_heavy_row_leaves_large_effective_sample(variant):
    plan, table, _ = build_variant_plan(variant, cases.make_heavy_row)
    assert plan.get_effective_sample_size(plan.full_set.train) > len(table) / 4
    assert "limited the extreme weight of 1 row" in plan.summary.notes


def test_class_weights_are_not_limited():
    table, _ = cases.make_heavy_row(np.random.default_rng(0), 1)
    table["churn"] = table.index < 15
    plan = build_plan(table.assign(rows=1 + 999 * table.churn), **WEIGHTED)
    assert plan.full_set.train.weights.max() == 1000


def test_event_log_is_split_by_time(variant):
    plan, _, roles = build_variant_plan(variant, cases.make_event_log)
    assert BY_TIME in plan.validation_set.description
    assert (roles["shown_at"], roles["campaign"]) == ("date", "category")


@pytest.mark.parametrize("is_sorted", [False, True])
def test_unnamed_timestamps_split_by_time_only_if_sorted(is_sorted):
    table, _ = cases.make_hourly_events(np.random.default_rng(0), 1)
    plan = build_plan(table.sort_values("shown_at") if is_sorted else table)
    assert plan.validation_set.is_by_time == is_sorted


def test_timestamp_gives_weekday_and_hour_but_one_year_no_month(variant):
    assert get_cycles(build_variant_plan(variant, cases.make_hourly_events)[0]) == [
        "weekday",
        "hour",
    ]


@pytest.mark.parametrize("generator", [cases.make_seasonal_panel, cases.make_year_month_panel])
def test_panel_of_two_years_gives_month(variant, generator):
    plan, _, roles = build_variant_plan(variant, generator)
    assert get_cycles(plan) == ["month"] and roles["month"] == roles.get("year", "time") == "time"
    assert BY_TIME in plan.validation_set.description and not plan.summary.warnings


@pytest.mark.parametrize("month_format", ["%m", "%b", "%B"])
def test_year_and_month_encode_as_one_date_does(month_format):
    table, _ = cases.make_seasonal_panel(np.random.default_rng(0), 1)
    table = table[table.customer_id < "K2"].assign(
        joined=lambda t: cases.START - pd.to_timedelta(t.customer_id.str[1:].astype(int), "D")
    )
    dates = pd.to_datetime(table.month)
    split = table.assign(month=dates.dt.strftime(month_format), year=dates.dt.year)
    actual, expected = (load_table(t).full_set for t in (split, table))
    assert actual.encoder.get_field("joined").is_age
    np.testing.assert_array_equal(actual.train.feature_indices, expected.train.feature_indices)


def test_two_years_split_by_time_and_accept_next_year(variant, plans):
    train, test, names = make_variant(variant, cases.make_yearly_panel)
    model = fit_table(train)
    assert model.validation.split.is_by_time and model.encoder.get_field(names["Year"]).knots
    np.testing.assert_array_equal(model.predict(test), model.predict(test.replace(2025, 2024)))


@pytest.mark.parametrize(
    ("growth", "options", "expected"),
    [
        (0, {}, "time"),
        (0, {"numeric": ["day"]}, "date"),
        (0.05, {}, "date"),
        (0.05, {"time_column": "day"}, "date"),
    ],
)
def test_snapshot_date_is_kept_for_lasting_trend_or_on_request(growth, options, expected):
    shop, day = np.divmod(np.arange(30 * 60), 60)
    table = pd.DataFrame(
        {"shop": cases.to_codes("s", shop), "day": cases.START + day.astype("m8[D]")}
    )
    table["churn"] = np.random.default_rng(0).normal(shop / 10 + growth * day)
    data = load_table(table, **REGRESSION, **options)
    assert data.summary.roles["day"] == expected and "day" in data.full_set.encoder.id_columns
    assert build_split_plan(data).validation_set.is_by_time


@pytest.mark.parametrize("options", [{}, {"time_column": "month"}])
def test_year_of_birth_beside_month_is_a_feature(options):
    table, _ = cases.make_year_month_panel(np.random.default_rng(0), 1)
    table = table[table.pop("year") == 2024]
    data = load_table(
        table.assign(born=1950 + table.customer_id.str[1:].astype(int) % 50), **options
    )
    assert data.summary.roles["born"] == "number" and data.time.name == "'month'"


def test_months_in_which_no_contract_can_end_are_kept():
    table, _ = cases.make_contract_months(np.random.default_rng(0), 1)
    data = load_table(table.assign(churn=table.churn * (table.month % 12 == 0)))
    assert len(data.full_set.train) == len(table)


def test_row_number_of_sorted_log_is_an_id():
    table, _ = cases.make_event_log(np.random.default_rng(0), 1)
    table = table.assign(n=range(len(table))).sample(frac=1, random_state=0)
    assert load_table(table).summary.roles["n"] == "id"


def test_period_without_outcomes_is_excluded_and_named(variant):
    plan, table, _ = build_variant_plan(variant, cases.make_unrecorded_panel)
    [note], count = plan.summary.notes, (table.month == "2025-12").sum()
    assert f"excluded the {count:,} rows from" in note and "2025-12 on" in note
    assert len(plan.full_set.train) == len(table) - count


def test_blank_labels_are_accepted_only_in_trailing_periods():
    table, _ = cases.make_seasonal_panel(np.random.default_rng(0), 1)
    table["churn"] = table.churn.astype(str).mask(table.month > "2025-10", "")
    plan = build_plan(table)
    assert (
        "2025-11 on" in plan.summary.notes[0]
        and len(plan.full_set.train) == (table.churn != "").sum()
    )
    with pytest.raises(InputError, match="blank"):
        build_plan(table.assign(churn=table.churn.mask(table.month == "2024-03", "")))


def test_outcome_columns_are_leaks(variant):
    plan, _, _ = build_variant_plan(variant, cases.make_leaky_panel)
    names = list(plan.summary.roles)[-2:]
    assert list(plan.summary.leak_columns) == names
    assert all(repr(name) in text for name, text in zip(names, plan.summary.warnings, strict=True))


@pytest.mark.parametrize("reason", ["one class only", "nearly ranks"])
def test_rare_refund_and_continuous_score_are_leaks(reason):
    rng = np.random.default_rng(0)
    labels = rng.random(20_000) < 0.03
    refunds = labels * (rng.random(20_000) < 0.1) * rng.uniform(1, 99, 20_000)
    usage = rng.random(20_000) + ~(labels | (rng.random(20_000) < 0.03))
    values = refunds if "class" in reason else usage
    [warning] = build_plan(pd.DataFrame({"x": values, "churn": labels})).summary.warnings
    assert reason in warning


def test_generated_tables_keep_predictive_columns_and_print_honest_auc(monkeypatch):
    """benchmarks/roles.py measures the same with the MCMC solver."""
    patch_linear_solver(monkeypatch)
    results = [check_generated_table(generate_table(seed)) for seed in range(48)]
    excluded, is_covered = zip(*results, strict=True)
    assert not any(excluded) and np.mean(is_covered) >= 0.85
