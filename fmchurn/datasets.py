"""Two synthetic churn datasets with known effects, so that the best possible AUC is known too.

Shoppers have the article's layout: 36 fields and 186 features, correlated by 3 latent variables.
Subscribers have a row for each customer and month, and about 3% churn each month. The effect of an
offer depends on the customer, and the fees increase in the last month.
"""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from fmchurn.data.dataset import SparseBatch
from fmchurn.exceptions import ResourceError
from fmchurn.preprocessing.encoder import Encoder
from fmchurn.preprocessing.feature_index import build_feature_index, format_feature_index
from fmchurn.utils.filesystem import open_atomic

DEMO_ROW_COUNT = 200_000
BATCH_SIZE = 100_000  # shoppers generated at a time; each batch has its own seed
DEPARTMENTS = "baby fish meat beauty health fruit greens pet snacks wine dairy meals rice"
MONTHS = np.arange("2025-01", "2025-12", dtype="M8[M]").astype("M8[D]")
DAY = np.timedelta64(1, "D")
PRODUCT_EFFECTS = {"TV": -0.4, "Fibre": 0.5, "Mobile": -0.3, "Sport": 0.6, "Cloud": -0.5}
REGION_EFFECTS = {"North": 0.2, "South": -0.2, "East": 0.0, "West": 0.0}
OFFERS = ["No offer", "Discount", "Upgrade", "Service call"]
LAST_MONTH_FEE_FACTOR = 1.25


def _format_bins(unit: str, *edges: int) -> list[str]:
    return [f"{a}-{b}{unit}" for a, b in itertools.pairwise((0, *edges))] + [f"{edges[-1]}+{unit}"]


DEMO_FIELDS = {
    "customer_for": _format_bins(" days", 30, 90, 180, 365),
    "last_purchase": _format_bins(" days ago", 7, 21, 45, 90),
    "total_spend": _format_bins("", 50, 150, 400, 900, 2500),
    "largest_order": _format_bins("", 15, 40, 80, 160, 500),
    "items_bought": _format_bins("", 3, 8, 16, 40),
    "loyalty_points": _format_bins("", 25, 150, 400, 800),
    "signup_channel": [
        *("app", "billboard", "call centre", "coupon", "email", "event", "flyer", "friend"),
        *("kiosk", "partner", "radio", "search", "social", "store", "website"),
    ],
    "member_for": _format_bins(" months", 2, 6, 12, 24),
    "member_tier": ["basic", "bronze", "silver", "gold", "platinum"],
    "orders": _format_bins("", 2, 4, 9, 20),
    "average_order": _format_bins("", 15, 30, 60, 120),
    "items_per_order": _format_bins("", 2, 3, 6, 12),
    "average_item_price": _format_bins("", 4, 8, 16, 32),
    "quarter_spend": _format_bins("", 25, 75, 200, 600),
    "quarter_largest_order": _format_bins("", 15, 40, 80, 160),
    "quarter_items": _format_bins("", 2, 6, 12, 24),
    "quarter_orders": _format_bins("", 1, 3, 6, 12),
    "stores_visited": ["one", "two", "three or more"],
    "discount_share": _format_bins(" percent", 10, 25, 50, 75),
    "last_app_visit": _format_bins(" days ago", 7, 21, 45, 90),
    "last_store_visit": _format_bins(" days ago", 7, 21, 45, 90),
    "usual_channel": ["store", "store and app", "app", "delivery"],
    "weekend_share": _format_bins(" percent", 10, 25, 50, 75),
} | {f"buys_{name}": ["no", "yes"] for name in DEPARTMENTS.split()}
# Coefficients of the log odds of churn, for standardized category indices and their products.
MAIN_EFFECTS = {
    "last_purchase": 0.55,
    "quarter_orders": -0.4,
    "member_tier": -0.25,
    "customer_for": -0.2,
    "signup_channel": 0.15,
    "buys_baby": -0.15,
}
INTERACTION_EFFECTS = {
    ("discount_share", "member_tier"): -0.7,
    ("last_app_visit", "usual_channel"): 0.6,
    ("weekend_share", "stores_visited"): 0.5,
    ("buys_baby", "buys_dairy"): -0.45,
    ("customer_for", "average_order"): 0.4,
}


class Shoppers(NamedTuple):
    """A batch of synthetic shoppers."""

    category_indices: np.ndarray  # [row_count, field_count], into the lists in DEMO_FIELDS
    labels: np.ndarray  # [row_count], 0 or 1
    probabilities: np.ndarray  # [row_count], the true probability of label 1


def build_demo_index() -> Encoder:
    """Return the feature index of the shoppers."""
    return build_feature_index(DEMO_FIELDS, "customer_id", "label")


def generate_demo_split(row_count: int = DEMO_ROW_COUNT) -> dict[str, Iterator[Shoppers]]:
    """Return batches of shoppers: 80% of `row_count` under "train", and 20% under "test"."""

    def iter_batches(count: int, seed: int) -> Iterator[Shoppers]:
        for start in range(0, count, BATCH_SIZE):
            rng = np.random.default_rng([seed, start])
            yield _generate_shoppers(min(BATCH_SIZE, count - start), rng)

    test_count = row_count // 5
    return {"train": iter_batches(row_count - test_count, 1), "test": iter_batches(test_count, 2)}


def encode_shoppers(shoppers: Shoppers) -> SparseBatch:
    """Return the labeled one-hot rows of `shoppers`, as `build_demo_index` numbers the features."""
    encoder = build_demo_index()
    features = [
        np.array([field.vocabulary[value] for value in DEMO_FIELDS[field.name]], np.uint8)[indices]
        for field, indices in zip(encoder.fields, shoppers.category_indices.T, strict=True)
    ]
    offsets = np.arange(len(shoppers.labels) + 1, dtype=np.int32) * len(features)
    feature_indices, labels = np.stack(features, axis=1).ravel(), shoppers.labels.astype(np.float32)
    return SparseBatch(offsets, feature_indices, None, encoder.feature_count, labels)


def write_demo_split(row_count: int) -> str:
    """Write the shoppers and their feature index to the working directory. Return a summary."""
    encoder, index_path = build_demo_index(), Path("churn_featindex.txt")
    index_text = format_feature_index(encoder)
    _require_absent("churn_train.csv", "churn_test.csv")
    if not (index_path.is_file() and index_path.read_text("utf-8", "replace") == index_text):
        _require_absent(index_path)
        with open_atomic(index_path) as file:
            file.write(index_text.encode())
    names = [*encoder.id_columns, *encoder.field_names, str(encoder.label)]
    id_counter = itertools.count(1)

    def build_table(shoppers: Shoppers) -> pa.Table:
        ids = np.fromiter(id_counter, int, len(shoppers.labels))
        pairs = zip(DEMO_FIELDS.values(), shoppers.category_indices.T, strict=True)
        fields = [pa.array(values).take(indices) for values, indices in pairs]
        return pa.table([ids, *fields, shoppers.labels], names)

    for name, batches in generate_demo_split(row_count).items():
        _write_csv(f"churn_{name}.csv", map(build_table, batches))
    paths = f"churn_train.csv and churn_test.csv, and {index_path}"
    return f"wrote {row_count:,} synthetic rows to {paths}"


def generate_monthly_tables(size: int) -> Iterator[pa.Table]:
    """Yield a table of `size` subscribers for each of MONTHS. Those who churn are replaced."""
    rng = np.random.default_rng(0)
    customers, next_id = _generate_subscribers(rng, 1, size, MONTHS[0], 2000), size + 1
    for month in MONTHS:
        calls, offer = rng.poisson(0.5, size), rng.choice(OFFERS, size)
        fee = (customers["fee"] * (LAST_MONTH_FEE_FACTOR if month == MONTHS[-1] else 1)).round(2)
        days, is_monthly = (month - customers["joined"]).astype(int), customers["is_monthly"]
        logit = -4.3 + customers["effect"] + 1.3 * np.exp(-days / 150) + 0.8 * np.log(fee / 40)
        logit += 0.35 * calls + is_monthly * (0.6 + 0.4 * calls)
        logit -= 1.0 * (offer == "Discount") * is_monthly + 1.0 * (offer == "Upgrade") * ~is_monthly
        logit -= 0.7 * (offer == "Service call") * calls
        churned = rng.random(size) < 1 / (1 + np.exp(-logit))
        yield pa.table(
            {
                "customer_id": [f"C{number:07}" for number in customers["id"]],
                "month": np.full(size, month),
                "joined": customers["joined"],
                "region": customers["region"],
                "contract": np.where(is_monthly, "Monthly", "Yearly"),
                "products": customers["products"],
                "fee": fee,
                "support_calls": calls,
                "offer": offer,
                "churn": np.where(churned, "yes", "no"),
            }
        )
        new = _generate_subscribers(rng, next_id, int(churned.sum()), month + 28 * DAY, 28)
        customers = {name: np.append(customers[name][~churned], new[name]) for name in new}
        next_id += int(churned.sum())


def write_monthly_tables(row_count: int) -> str:
    """Write about `row_count` rows of subscribers to the working directory. Return a summary."""
    _require_absent("history", "november.csv", "november_outcomes.csv")
    size = max(row_count // len(MONTHS), 1)
    *history, last_month = generate_monthly_tables(size)
    for table in history:
        _write_csv(f"history/{table['month'][0].as_py():%Y-%m}.csv", [table])
    _write_csv("november.csv", [last_month.drop_columns("churn")])
    _write_csv("november_outcomes.csv", [last_month])
    paths = "history/, november.csv and november_outcomes.csv"
    return f"wrote {size:,} synthetic customers a month to {paths}"


def _generate_shoppers(count: int, rng: np.random.Generator) -> Shoppers:
    loadings = np.random.default_rng(0).uniform(-0.5, 0.5, (len(DEMO_FIELDS), 3))
    latents = rng.standard_normal((3, count))
    columns, z_scores = [], {}
    for (name, values), loading in zip(DEMO_FIELDS.items(), loadings, strict=True):
        noise = np.sqrt(1 - loading @ loading) * rng.standard_normal(count)
        bin_edges = [NormalDist().inv_cdf(i / len(values)) for i in range(1, len(values))]
        indices = np.searchsorted(bin_edges, (loading[:, None] * latents).sum(axis=0) + noise)
        ranks = np.arange(len(values))
        z_scores[name] = ((ranks - ranks.mean()) / ranks.std())[indices]
        columns.append(indices.astype(np.uint8))
    logit = -0.9 + sum(effect * z_scores[name] for name, effect in MAIN_EFFECTS.items())
    logit += sum(w * z_scores[a] * z_scores[b] for (a, b), w in INTERACTION_EFFECTS.items())
    probabilities = 1 / (1 + np.exp(-np.asarray(logit)))
    labels = (rng.random(count) < probabilities).astype(int)
    return Shoppers(np.stack(columns, axis=1), labels, probabilities)


def _generate_subscribers(
    rng: np.random.Generator, first_id: int, count: int, last_day: np.datetime64, day_count: int
) -> dict[str, np.ndarray]:
    """Return the attributes of subscribers who joined in the `day_count` days up to `last_day`."""
    products, regions = np.array(list(PRODUCT_EFFECTS)), np.array(list(REGION_EFFECTS))
    has_product = rng.random((count, len(products))) < 0.35
    has_product[np.arange(count), rng.integers(len(products), size=count)] = True
    region = rng.integers(len(regions), size=count)
    effect = has_product @ [*PRODUCT_EFFECTS.values()] + np.take([*REGION_EFFECTS.values()], region)
    return {
        "id": first_id + np.arange(count),
        "joined": last_day - rng.integers(day_count, size=count) * DAY,
        "region": regions[region],
        "is_monthly": rng.random(count) < 0.55,
        "products": np.array(["|".join(products[mask]) for mask in has_product], str),
        "fee": rng.lognormal(3.7, 0.35, count),
        "effect": effect + rng.normal(0, 0.4, count),  # on the logit; the noise is unobserved
    }


def _require_absent(*paths: str | Path) -> None:
    for path in paths:
        if Path(path).exists():
            raise ResourceError(f"{path} exists already; move it, or use another directory")


def _write_csv(name: str, tables: Iterable[pa.Table]) -> None:
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
    with open_atomic(Path(name)) as file:
        for index, table in enumerate(tables):
            if index == 0:
                file.write(",".join(table.column_names).encode() + b"\n")
            pyarrow.csv.write_csv(table, file, options)
