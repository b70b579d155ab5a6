"""Group and time detection, and the splits that follow from it."""

import numpy as np
import pandas as pd
import pytest
from support.fitting import RANDOM_SPLIT, build_plan, load_table
from support.paths import SHARED, needs_shared

from fmchurn.exceptions import ParameterError
from fmchurn.model_selection.plan import build_split_plan, split_rows

REGRESSION = {"loss_fuc": "Squared_error"}


def is_split_by_group(data, ids):
    train, test = (set(np.asarray(ids)[rows]) for rows in split_rows(data))
    return not train & test


def is_split_by_time(data, times):
    train, test = (np.asarray(times)[rows] for rows in split_rows(data))
    return train.max() < test.min()


def describe_split(data):
    return build_split_plan(data).validation_set.description


def get_number(table):
    return table.k.str[1:].astype(int)


def get_month(table):
    return table.t.str[5:7].astype(int)


@pytest.fixture(scope="module")
def panel(case_files):
    """A quarter of the customers, shuffled, with names that give no hint: k, t and s."""
    table = pd.read_csv(case_files / "panel.csv").sample(frac=1, random_state=0)
    table = table.rename(columns={"customer_id": "k", "month": "t", "signup_date": "s"})
    return table[get_number(table) % 4 == 0].reset_index(drop=True)


PANEL_VARIANTS = {
    "unchanged": lambda t: t,
    "consecutive_ids": lambda t: t.assign(k=get_number(t) // 4),
    "scattered_ids": lambda t: t.assign(k=get_number(t) ** 2 * 7919 % 1_000_003),
    "long_ids": lambda t: t.assign(k=get_number(t) + 10**18),
    "placeholder_id": lambda t: t.assign(k=t.k.where(t.index % 5 > 0, "guest")),
    "months_as_202501": lambda t: t.assign(t=t.t.str[:7].str.replace("-", "")),
    "billing_days": lambda t: t.assign(t=t.t.str[:8] + (10 + get_number(t) % 19).astype(str)),
    "two_months": lambda t: t[t.t < "2025-03"],
    "inverted_label": lambda t: t.assign(churn=1 - t.churn),
    "oversampled": lambda t: t.loc[t.index.repeat(1 + 4 * t.churn)],
}


@pytest.mark.parametrize("variant", PANEL_VARIANTS)
def test_panel_is_detected_and_split_by_time(panel, variant):
    table = PANEL_VARIANTS[variant](panel)
    data = load_table(table)
    assert (data.summary.roles["k"], data.summary.roles["t"]) == ("group", "time")
    assert data.full_set.encoder.id_columns == ["k", "t"] and data.full_set.encoder.fields[0].is_age
    assert is_split_by_time(data, table.t)
    train, test = split_rows(data)
    assert sorted([*train, *test]) == list(range(len(table)))
    expected_fraction = 0.5 if variant == "two_months" else 0.3
    assert len(test) / len(table) == pytest.approx(expected_fraction, abs=0.02)


@pytest.mark.parametrize("pattern", ["stays changed", "keeps one label"])
def test_panel_with_persistent_labels_is_split_by_time_and_group(panel, pattern):
    churn_months = get_month(panel[panel.churn == 1].set_index("k"))
    months_left = panel.k.map(churn_months) - get_month(panel)
    data = load_table(panel.assign(churn=months_left < (3 if "changed" in pattern else 99)))
    assert is_split_by_group(data, panel.k) and is_split_by_time(data, panel.t)
    assert pattern in describe_split(data)


def test_period_numbers_without_name_hint_are_a_feature(panel):
    data = load_table(panel.assign(t=get_month(panel)))
    assert data.summary.roles["t"] == "number" and is_split_by_group(data, panel.k)


def test_period_numbers_with_name_hint_are_the_time(panel):
    data = load_table(panel.drop(columns="t").assign(Month=get_month(panel)))
    assert is_split_by_time(data, panel.t)


def test_period_numbers_that_wrap_around_are_not_the_time(panel):
    data = load_table(panel.drop(columns="t").assign(month=(get_month(panel) + 5) % 12 + 1))
    assert data.summary.roles["month"] != "time" and is_split_by_group(data, panel.k)


def test_panel_without_late_positives_is_split_by_group(panel):
    data = load_table(panel.assign(churn=panel.churn * (panel.t < "2025-02")))
    assert is_split_by_group(data, panel.k) and "too few rows of a class" in describe_split(data)


def test_text_that_identifies_group_is_excluded_but_number_is_not(panel):
    table = panel.assign(mail=panel.k + "@example.org", income=get_number(panel) ** 2 % 99_991)
    roles = load_table(table).summary.roles
    assert (roles["mail"], roles["income"]) == ("group", "number")


def test_value_of_one_group_is_rare(panel):
    is_first_group = panel.k == panel.k.value_counts().index[0]
    full_set = load_table(panel.assign(region=panel.region.mask(is_first_group, "own"))).full_set
    assert is_first_group.sum() == 10
    assert full_set.encoder.fields[1].vocabulary["own"] in full_set.rare_features


def test_dropped_columns_still_define_split(panel):
    data = load_table(panel, drop=["k", "t"])
    assert is_split_by_time(data, panel.t)
    assert not data.full_set.encoder.id_columns and not data.full_set.encoder.reference_time


def test_categorical_option_keeps_id_as_feature(panel):
    assert load_table(panel, categorical=["k"]).summary.roles["k"] == "category"


def test_group_column_of_panel_is_split_by_time(panel):
    assert is_split_by_time(load_table(panel, group_column="k"), panel.t)


def test_time_column_needs_no_id(panel):
    data = load_table(panel.drop(columns="k"), time_column="t")
    assert is_split_by_time(data, panel.t) and "`time_column`" in describe_split(data)


def test_group_column_with_many_rows_per_period_is_split_by_group(panel):
    table = panel.assign(branch=get_number(panel) // 4 % 15)
    data = load_table(table, group_column="branch")
    assert is_split_by_group(data, table.branch)
    assert "branch" not in data.full_set.encoder.field_names


def test_empty_group_column_is_rejected(panel):
    with pytest.raises(ParameterError, match="is empty") as raised:
        load_table(panel[:500].assign(blank=None), group_column="blank")
    assert (raised.value.parameter, raised.value.value) == ("group_column", "blank")


def test_ids_with_varying_labels_are_features(case_files):
    data = load_table(case_files / "clicks.csv", "click")
    assert data.full_set.encoder.field_names == ["user_id", "item_id"]
    assert data.groups is None and data.time is None


def test_panel_id_with_varying_labels_is_a_feature(panel):
    data = load_table(panel.assign(churn=np.random.default_rng(0).random(len(panel)) < 0.2))
    assert data.summary.roles["k"] == "category" and is_split_by_time(data, panel.t)


def test_multiclass_panel_is_detected(case_files):
    table = pd.read_csv(case_files / "panel.csv").rename(columns={"customer_id": "k"})
    is_paused = np.random.default_rng(0).random(len(table)) < 0.2
    table["churn"] = np.select([table.churn == 1, is_paused], ["left", "paused"], "stayed")
    data = load_table(table)
    assert data.summary.roles["k"] == "group" and is_split_by_time(data, table.month)


def test_time_is_detected_with_more_periods_than_groups():
    shop, day = np.divmod(np.arange(60 * 120), 120)
    table = pd.DataFrame({"shop": [f"s{i}" for i in shop]})
    table["day"] = np.datetime64("2025-01-01") + day
    labels = np.random.default_rng(0).random(len(table)) < 0.3
    data = load_table(table.assign(opened=np.datetime64("2019-01-01") + shop, churn=labels))
    names = [field.display_name for field in data.full_set.encoder.fields]
    assert is_split_by_time(data, day) and names == ["shop", "opened", "day (weekday)"]


@pytest.mark.parametrize("id_style", ["named", "unnamed", "numeric", "absent"])
def test_group_with_constant_label_stays_on_one_side(case_files, id_style):
    table = pd.read_csv(case_files / "repeated.csv")
    ids = table.pop("customer_id")
    columns = {"named": {"AccountNo": ids}, "unnamed": {"k": ids}, "numeric": {"k": ids.str[1:]}}
    data = load_table(table.assign(**columns.get(id_style, {})))
    assert is_split_by_group(data, ids)
    assert data.full_set.encoder.field_names == [f"x{i}" for i in range(8)]


@pytest.mark.parametrize("id_style", ["absent", "duplicated", "unique"])
def test_duplicates_stay_on_one_side(case_files, id_style):
    table = pd.read_csv(case_files / "oversampled.csv")
    originals = table.groupby(list(table)).ngroup()
    columns = {"duplicated": {"k": "K" + originals.astype(str)}, "unique": {"k": table.index}}
    data = load_table(table.assign(**columns.get(id_style, {})))
    assert is_split_by_group(data, originals) and "k" not in data.full_set.encoder.field_names
    assert "1,140 rows are copies" in describe_split(data)


@pytest.mark.parametrize("seed", range(4))
def test_independent_rows_are_not_grouped(seed):
    rng, row_count = np.random.default_rng(seed), 3000
    few = pd.DataFrame({name: rng.choice(list("abcd"), row_count) for name in "pqrs"})
    many = pd.DataFrame(
        {
            "store_id": rng.integers(0, 100, row_count),
            "city": "c" + (rng.zipf(1.3, row_count) % 500).astype(str).astype(object),
            "age": rng.integers(18, 90, row_count),
            "calls": rng.poisson(3, row_count),
            "seen": pd.Timestamp("2025") - pd.to_timedelta(rng.integers(0, 10**8, row_count), "s"),
        }
    )
    for table in [
        few.assign(churn=rng.random(row_count) < 0.2 + 0.5 * (few.p == "a")),
        few.assign(churn=few.p == few.q),
        few.assign(p2=few.p, q2=few.q, churn=rng.random(row_count) < 0.2 + 0.5 * (few.p == "a")),
        many.assign(churn=rng.random(row_count) < 0.04),
        many.assign(
            churn=rng.random(row_count) < (many.age - 50) ** 2 / 2000 + (many.calls > 4) / 5
        ),
        many.assign(churn=many.age > 70),
        many.assign(churn=many.seen < "2023"),
    ]:
        data = load_table(table)
        assert data.groups is None and data.time is None
        assert data.full_set.encoder.field_names == list(table)[:-1]
        assert {data.summary.roles.get(name, "number") for name in ("age", "calls")} == {"number"}


@pytest.mark.parametrize(("numeric", "expected"), [([], "category"), (["user"], "number")])
def test_integer_codes_are_categories_unless_stated_numeric(case_files, numeric, expected):
    data = load_table(case_files / "ratings.csv", "rating", numeric=numeric, **REGRESSION)
    assert (data.summary.roles["user"], data.summary.roles["item"]) == (expected, "category")


def test_postcodes_and_irregular_frequencies_are_categories():
    rng = np.random.default_rng(0)
    postcodes, rates = rng.choice(np.arange(10_000, 99_999), 80), rng.uniform(0.05, 0.5, 80)
    indices = rng.integers(0, 80, 4000)
    browsers = rng.choice(9, 4000, p=np.array([8, 30, 2, 15, 1, 20, 4, 14, 6]) / 100)
    labels = rng.random(4000) < rates[indices]
    data = load_table(pd.DataFrame({"a": postcodes[indices], "b": browsers, "churn": labels}))
    assert data.summary.roles == {"a": "category", "b": "category", "churn": "label"}


def test_multiclass_labels_reveal_integer_codes_and_leak():
    rng = np.random.default_rng(0)
    branch, age = rng.integers(100, 160, 6000), rng.integers(18, 78, 6000)
    scores = np.column_stack([rng.normal(size=200)[branch], (age - 48) / 20, np.zeros(6000)])
    labels = np.array(["b", "a", "c"])[(scores + rng.gumbel(size=(6000, 3))).argmax(axis=1)]
    table = pd.DataFrame({"branch": branch, "age": age, "why": labels == "b", "churn": labels})
    summary = build_plan(table).summary
    assert (summary.roles["branch"], summary.roles["age"]) == ("category", "number")
    assert len(summary.warnings) == 1 and "'why' alone" in summary.warnings[0]


def get_numeric_names(data):
    return {name for name, role in data.summary.roles.items() if role == "number"}


@needs_shared
def test_adult_table_keeps_its_quantities():
    path = SHARED / "tables/adult.data.gz"
    data = load_table(path, "c14", header=False, positive_label=[">50K"])
    assert get_numeric_names(data) == {"c0", "c2", "c4", "c10", "c11", "c12"}
    assert RANDOM_SPLIT in describe_split(data)


@needs_shared
def test_shoppers_table_has_integer_codes():
    data = load_table(SHARED / "tables/shoppers.csv.gz", "Revenue")
    assert not get_numeric_names(data) & {"OperatingSystems", "Browser", "Region", "TrafficType"}
    assert len(get_numeric_names(data)) == 10 and build_split_plan(data).inverse_design_effect > 0.9


@needs_shared
def test_iranian_table_has_duplicates():
    assert "copies" in describe_split(load_table(SHARED / "tables/iranian.csv", "Churn"))
