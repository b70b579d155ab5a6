"""Small synthetic input files that are easily misread."""

import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq


def sample_labels(rng, log_odds):
    """Return a Bernoulli sample, 0 or 1, for each of `log_odds`."""
    return (rng.random(len(log_odds)) < 1 / (1 + np.exp(-np.asarray(log_odds, float)))).astype(int)


def write_csv(name, table, **options):
    """Write `table` as CSV, without its index."""
    table.to_csv(name, index=False, **options)


def make_billing_table(rng, row_count):
    """Return a table of four inputs and the binary label `churn`."""
    table = pd.DataFrame(
        {
            "amount": rng.uniform(0, 9, row_count).round(3),
            "signup": pd.Timestamp("2024-01-01")
            + pd.to_timedelta(rng.integers(0, 366, row_count), "D"),
            "plan": rng.choice(["basic", "plus", "gold"], row_count),
            "autopay": rng.choice(["yes", "no"], row_count),
        }
    )
    log_odds = (table.amount - 5) / 2 + (table.signup.dt.month - 6) / 4 + (table.plan == "basic")
    return table.assign(churn=sample_labels(rng, log_odds - (table.autopay == "yes")))


def write_clean_table(rng):
    """Write a table that has no defect."""
    write_csv("clean.csv", make_billing_table(rng, 2000))


def write_container_cases(rng):
    """Write the same 600 rows in each container format, and a truncated workbook."""
    table = make_billing_table(rng, 600)
    table.sort_values("churn").reset_index(drop=True).sample(frac=0.3, random_state=0).to_parquet(
        "indexed.parquet"
    )
    Path("spark.parquet").mkdir(exist_ok=True)
    Path("spark.parquet/_SUCCESS").touch()
    for part in range(3):
        table[part * 200 :][:200].to_parquet(f"spark.parquet/part-{part}.parquet", index=False)
    cities = [
        pd.Categorical([f"city{part * 50 + i % 100}" for i in range(200)]) for part in range(3)
    ]
    parts = [
        pa.Table.from_pandas(table[i * 200 :][:200].assign(city=c), preserve_index=False)
        for i, c in enumerate(cities)
    ]
    with pq.ParquetWriter("chunks.parquet", parts[0].schema) as writer:
        for part in parts:
            writer.write_table(part)
    text = table.to_csv(index=False)
    with zipfile.ZipFile("one.csv.zip", "w") as archive:
        archive.writestr("one.csv", text)
    header, *lines = text.splitlines()
    Path("r_names.csv").write_text(
        "\n".join([header] + [f'"{i}",{x}' for i, x in enumerate(lines, 1)])
    )
    write_csv("big_cell.csv", table.assign(note=["x" * 200_000 * (i == 10) for i in range(600)]))
    with pd.ExcelWriter("glossary.xlsx") as book:
        pd.DataFrame({"column": table.columns, "meaning": "see the wiki"}).to_excel(
            book, sheet_name="about", index=False
        )
        table.to_excel(book, sheet_name="data", index=False)
    with zipfile.ZipFile("glossary.xlsx") as source, zipfile.ZipFile("broken.xlsx", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name)[: -300 if "sheet2" in name else None])


def write_duplicate_cases(rng):
    """Write tables of noise with duplicate rows or repeated customers."""

    def make_noise(row_count, rate):
        return (
            pd.DataFrame(rng.normal(size=(row_count, 8)).round(3))
            .add_prefix("x")
            .assign(churn=(rng.random(row_count) < rate) * 1)
        )

    table = make_noise(1500, 0.15)
    write_csv("oversampled.csv", table.loc[table.index.repeat(1 + 5 * table.churn)])
    table = make_noise(600, 0.5).assign(customer_id=[f"C{i}" for i in range(600)])
    table = table.loc[table.index.repeat(6)]
    write_csv("repeated.csv", table.assign(x0=rng.normal(size=len(table)).round(3)))
    write_csv(
        "noise_new.csv", make_noise(3000, 0.5).assign(customer_id=[f"D{i}" for i in range(3000)])
    )


def write_panel_cases(rng, size=6000):
    """Write one row per customer and month until churn: 10 training months and 4 test months."""
    products = np.array(["tv", "fibre", "mobile", "landline", "sport", "cloud", "kids", "roaming"])
    effects = dict(zip(products, [-0.5, 0.6, -0.3, -0.4, 0.7, -0.6, -0.4, 0.3], strict=True))
    region_effects, serial_numbers = rng.normal(0, 0.4, 200), iter(range(10**5, 10**6))

    def make_signups(row_count, month, days):
        return pd.DataFrame(
            {
                "customer_id": [f"C{next(serial_numbers)}" for _ in range(row_count)],
                "signup_date": month - pd.to_timedelta(rng.integers(1, days, row_count), "D"),
                "region": rng.zipf(1.2, row_count) % 200,
                "frailty": rng.normal(0, 0.5, row_count),
                "contract": rng.choice(["monthly", "yearly"], row_count),
                "fee": rng.lognormal(3.7, 0.4, row_count).round(2),
                "products": [
                    "|".join(rng.permutation(products)[:k]) for k in rng.integers(1, 5, row_count)
                ],
            }
        )

    months = pd.date_range("2025-01-01", periods=14, freq="MS")
    active, rows = make_signups(size, months[0], 2500), []
    for month in months:
        calls, tenure = rng.poisson(0.5, len(active)), (month - active.signup_date).dt.days
        log_odds = (
            -4
            + active.frailty
            + region_effects[active.region]
            + 1.2 * np.exp(-tenure / 120)
            + (0.3 + 0.5 * calls) * (active.contract == "monthly")
            + 0.3 * calls
            + 0.6 * np.log(active.fee / 40)
            + active.products.map(lambda text: sum(effects[p] for p in text.split("|")))
        )
        churned = sample_labels(rng, log_odds)
        rows.append(
            active.drop(columns="frailty").assign(
                region="R" + active.region.astype(str), month=month, calls=calls, churn=churned
            )
        )
        active = pd.concat(
            [
                active[churned == 0],
                make_signups(churned.sum(), month + pd.offsets.MonthBegin(), 30),
            ],
            ignore_index=True,
        )
    write_csv("panel.csv", pd.concat(rows[:10]))
    write_csv("panel_next.csv", pd.concat(rows[10:]))


def write_code_cases(rng):
    """Write tables of high-cardinality integer codes, tags and rare positives."""

    def make_interactions(user_count, item_count, row_count):
        user, item = rng.integers(0, user_count, row_count), rng.integers(0, item_count, row_count)
        p, q = rng.normal(size=(user_count, 3)), rng.normal(size=(item_count, 3)) * 0.7
        return user, item, p[user, 0] + q[item, 0] + (p[user, 1:] * q[item, 1:]).sum(1)

    user, item, affinity = make_interactions(150, 150, 8000)
    table = pd.DataFrame(
        {
            "user": user + 1,
            "item": item + 1,
            "rating": (3 + affinity / 2 + rng.normal(0, 0.3, 8000)).round(1),
        }
    )
    write_csv("ratings.csv", table[:6500])
    write_csv("ratings_next.csv", table[6500:])
    user, item, affinity = make_interactions(8000, 200, 80_000)
    table = pd.DataFrame(
        {"user_id": user, "item_id": item, "click": sample_labels(rng, affinity - 1)}
    )
    write_csv("clicks.csv", table[:64_000])
    write_csv("clicks_next.csv", table[64_000:])
    tags = [
        rng.choice([f"t{i}" for i in range(15)], k, replace=False) for k in rng.integers(2, 7, 1500)
    ]
    churn = sample_labels(rng, [4 * ("t0" in t) + 4 * ("t1" in t) - 3 for t in tags])
    write_csv(
        "tags.csv",
        pd.DataFrame(
            {"tags": map("|".join, tags), "plan": rng.choice(["a", "b"], 1500), "churn": churn}
        ),
    )
    apps = rng.integers(0, 100, 8000)
    bought = (apps < 3) & (rng.random(8000) < 0.3)
    write_csv("no_leak.csv", pd.DataFrame({"app": [f"app{a}" for a in apps], "bought": bought * 1}))


def write(seed=0):
    """Write all the files to the working directory."""
    for write_files in (
        write_clean_table,
        write_container_cases,
        write_duplicate_cases,
        write_panel_cases,
        write_code_cases,
    ):
        write_files(np.random.default_rng(seed))
