"""`recommend` and `Model.recommend`, against a reference that scores every candidate row."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.commands import get_command_error, parse_csv_records, read_command_csv, run_command
from support.synthetic import make_model, write_model

import fmchurn
from fmchurn.exceptions import SchemaError


def recommend_by_enumeration(predict, table, field, values, top, lowest=False, excluded=()):
    """Return each row's `top` values. `excluded` holds (row index, value) pairs."""
    pairs = table.drop(columns=field, errors="ignore").rename_axis("row").reset_index()
    pairs = pairs.merge(pd.DataFrame({field: values}), how="cross")
    pairs = pairs[~pd.MultiIndex.from_frame(pairs[["row", field]]).isin(list(excluded))]
    pairs = pairs.assign(score=predict(pairs))
    best = pairs.sort_values(["row", "score"], ascending=[True, lowest]).groupby("row").head(top)
    return best.assign(rank=best.groupby("row").cumcount() + 1)


def assert_same_recommendations(actual, expected, columns):
    assert actual[columns].to_numpy().tolist() == expected[columns].to_numpy().tolist()
    np.testing.assert_allclose(actual.score, expected.score, rtol=1e-6, atol=1e-7)


@pytest.fixture(scope="module")
def ratings(tmp_path_factory):
    """A directory with a regression model and ratings.csv, and that table. The user is a field."""
    directory, rng = tmp_path_factory.mktemp("ratings"), np.random.default_rng(0)
    users, items = rng.integers(20, size=3000) * 7, [f"SKU-{i % 600:03}" for i in range(3000)]
    table = pd.DataFrame({"user_id": users, "item": items, "rating": rng.normal(size=3000)})
    table.to_csv(directory / "ratings.csv", index=False)
    write_model(make_model(table, "rating", labels=None), directory / "1")
    return directory, table


@pytest.mark.parametrize(("top", "lowest"), [(1, False), (3, True), (50, False), (1000, True)])
def test_recommend_ranks_items_that_user_has_not_rated(ratings, monkeypatch, top, lowest):
    monkeypatch.setattr("fmchurn.model.recommender.MAX_BLOCK_SCORES", 4000)
    monkeypatch.setattr("fmchurn.model.recommender.MAX_RESULT_SIZE", 700)
    directory, table = ratings
    model, users = fmchurn.load(directory), pd.DataFrame({"user_id": np.arange(20) * 7})
    users.to_csv("users.csv", index=False)
    rated, items = zip(table.user_id // 7, table.item, strict=True), table.item.unique()
    expected = recommend_by_enumeration(model.predict, users, "item", items, top, lowest, rated)

    flags = [f"--model={directory}", f"--exclude={directory}/ratings.csv", f"--top={top}"]
    actual = read_command_csv(
        "recommend", "users.csv", "--field=item", *flags, f"--lowest={lowest}"
    )
    assert list(actual) == ["line", "user_id", "rank", "item", "score"]
    assert_same_recommendations(actual, expected.assign(line=expected.row + 2), list(actual)[:-1])

    actual = model.recommend(users, "item", top, lowest=lowest, exclude=table)
    assert_same_recommendations(actual, expected, ["user_id", "rank", "item"])
    assert list(actual.index) == list(expected.row)


@pytest.mark.parametrize(("name", "rank_by"), [("churn", None), ("region", "West")])
def test_recommend_matches_exclusions_by_id(models, subscribers, name, rank_by):
    model, table = fmchurn.load(models / name), subscribers

    def predict(pairs):
        probabilities = model.predict(pairs)
        return probabilities[:, model.classes.index(rank_by)] if rank_by else probabilities

    table[["offer", "month", "customer_id"]].assign(month="2020-01-01").to_csv("exclude.csv")
    table.drop(columns="offer").to_csv("input.csv", index=False)
    flags = [f"--model={model.directory}", "--exclude=exclude.csv", "--keep=fee", "--lowest"]
    flags += [f"--rank_by={rank_by}"] if rank_by else []
    actual = read_command_csv("recommend", "input.csv", "--field=offer", "--top=2", *flags)
    offers, excluded = table.offer.unique(), table.offer.items()
    expected = recommend_by_enumeration(predict, table, "offer", offers, 2, True, excluded)
    assert list(actual) == ["customer_id", "month", "fee", "rank", "offer", "score"]
    assert_same_recommendations(actual, expected, list(actual)[:-1])


@pytest.mark.filterwarnings("ignore:products")
def test_recommend_adds_value_to_set_that_lacks_it(models, subscribers):
    model, table = fmchurn.load(models / "churn"), subscribers[:100].copy()
    products = table.products.str.split("|").explode()
    table.loc[[0, 1], "products"] = ["", "Never seen"]
    current = [(row, name) for row, name in products.items() if row > 1]

    def predict(pairs):
        return model.predict(pairs.assign(products=pairs.products + "|" + pairs.new))

    expected = recommend_by_enumeration(predict, table, "new", products.unique(), 2, False, current)
    expected = expected.assign(products=expected.new)
    table.to_csv("input.csv", index=False)
    flags = [f"--model={model.directory}", "--field=products", "--top=2"]
    from_command = read_command_csv("recommend", "input.csv", *flags)
    for actual in (from_command, model.recommend(table, "products", 2)):
        assert_same_recommendations(actual, expected, ["customer_id", "products"])


@pytest.mark.parametrize(
    ("exclude", "expected"),
    [
        ({"offer": ["discount", "Unknown"]}, {"Monthly": 3, "Yearly": 3}),
        ({"contract": ["yearly"], "offer": ["Discount"]}, {"Monthly": 4, "Yearly": 3}),
        ({"customer_id": [], "offer": []}, {"Monthly": 4, "Yearly": 4}),
        ({"offer": ["No offer", "Discount", "Upgrade", "Service call"]}, {}),
    ],
    ids=["no_key", "field_as_key", "no_rows", "all_values"],
)
def test_exclusions_apply_to_rows_with_matching_key(models, subscribers, exclude, expected):
    model = fmchurn.load(models / "churn")
    actual = model.recommend(subscribers, "offer", 4, exclude=pd.DataFrame(exclude))
    offer_counts = actual.join(subscribers.contract).groupby("contract").offer.nunique()
    assert offer_counts.to_dict() == expected


def test_exclusions_reject_key_that_input_lacks(models, subscribers):
    exclude = pd.DataFrame({"client": ["C0000002"], "offer": ["Discount"]})
    with pytest.raises(SchemaError, match="'client'"):
        fmchurn.load(models / "churn").recommend(subscribers, "offer", exclude=exclude)


def test_recommend_accepts_empty_frame(models, subscribers):
    assert fmchurn.load(models / "churn").recommend(subscribers[:0], "offer").shape == (0, 5)


def test_recommend_reports_counts(models, subscribers):
    subscribers[["customer_id", "offer"]][:7].to_csv("exclude.csv", index=False)
    flags = [f"--model={models}/churn", "--field=offer", "--exclude=exclude.csv"]
    assert run_command("recommend", "subscribers.csv", *flags).err.splitlines()[-2:] == [
        "excluded 7 pairs listed in exclude.csv, matched by 'customer_id'",
        "ranked 4 values of 'offer' for 150 rows",
    ]


def test_recommended_values_are_written_as_text():
    table = pd.DataFrame({"score": ["=1+1", "007"] * 50, "plan": ["a"] * 50 + ["b"] * 50})
    table.to_csv("input.csv", index=False)
    write_model(make_model(table))
    rows = parse_csv_records(run_command("recommend", "input.csv", "--field=score").out)
    assert {row["input_score"] for row in rows} == {"'=1+1", "007"}


@pytest.mark.parametrize(
    ("flags", "fragment"),
    [
        ([], "--field"),
        (["--field=color"], "no field 'color'"),
        (["--field=fee"], "--categorical"),
        (["--field=offer", "--top=0"], "--top"),
        (["--field=offer", "--exclude=exclude.csv"], "exclude.csv has no column 'offer'"),
        (["--field=products", "--exclude=exclude.csv", "--output=exclude.csv"], "an input"),
    ],
)
def test_recommend_rejects_invalid_flag(models, subscribers, flags, fragment):
    Path("exclude.csv").write_text("customer_id,products\nC0000002,TV\n")
    arguments = "subscribers.csv", f"--model={models}/churn"
    assert fragment in get_command_error("recommend", *arguments, *flags)


def test_recommend_rejects_libsvm(models):
    Path("input.svm").write_text("1 3:1\n")
    flags = [f"--model={models}/churn", "--field=offer"]
    assert "input.svm is libsvm" in get_command_error("recommend", "input.svm", *flags)
