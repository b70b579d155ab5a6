"""Synthetic tables whose columns are easy to misjudge. The label is `churn`.

Each generator takes a random generator and a factor on the row count, and returns the training
rows and the rows to score. A `true_mean` column is only in the latter.
"""

import numpy as np
import pandas as pd

from support.cases import sample_labels
from support.references import sigmoid

REGRESSION = {"loss_fuc": "Squared_error"}
VARIANTS = ("original", "renamed", "shuffled", "larger")
START = pd.Timestamp("2024-01-01")


def to_codes(prefix, numbers):
    return np.char.add(prefix, np.asarray(numbers).astype(str))


def split_in_half(table):
    count = len(table) // 2
    return table[:count].drop(columns="true_mean", errors="ignore"), table[count:]


def add_labels(rng, table, log_odds):
    return table.assign(churn=sample_labels(rng, log_odds), true_mean=sigmoid(np.asarray(log_odds)))


def make_variant(variant, generator, seed=0):
    """Return the two tables, and each column's name in them by its original name."""
    train, test = generator(np.random.default_rng(seed), 10 if variant == "larger" else 1)
    names = {name: name for name in train}
    if variant == "renamed":
        names |= {name: f"列{i}" for i, name in enumerate(train) if name != "churn"}
    if variant == "shuffled":
        train = train.sample(frac=1, random_state=seed)
    return train.rename(columns=names), test.rename(columns=names), names


def make_model_years(rng, scale):
    """A price for each car model and year; noise 500."""
    model, year = np.divmod(rng.permutation(4000 * scale), 20)
    prices = (
        rng.uniform(15e3, 25e3, 200 * scale)[model] + 1e3 * year + rng.normal(0, 500, len(year))
    )
    return split_in_half(
        pd.DataFrame({"model": to_codes("m", model), "year": 2005 + year, "churn": prices})
    )


def make_contract_months(rng, scale):
    """A row for each month of a contract, which mostly ends after 12 or 24."""
    contract, month = np.divmod(np.arange(800 * scale * 30), 30)
    table = pd.DataFrame({"contract": to_codes("k", contract), "month": month + 1})
    table["fee"] = rng.uniform(9, 99, len(table)).round(1)
    table = add_labels(rng, table, np.where(table.month % 12 == 0, -0.5, -4))
    return split_in_half(table[table.groupby("contract").churn.cumsum() <= table.churn])


def make_sales_ranks(rng, scale):
    """Each file ranks its own rows; noise 0.3."""

    def make_table(count):
        table = pd.DataFrame({"sales_rank": rng.permutation(count) + 1})
        table["price"] = rng.normal(size=count).round(3)
        means = 5 * table.sales_rank / count + 0.3 * table.price
        return table.assign(churn=rng.normal(means, 0.3))

    return make_table(3000 * scale), make_table(3000 * scale)


def make_renewal_tenures(rng, scale):
    tenure = rng.integers(1, 121, 6000 * scale)
    table = pd.DataFrame({"tenure": tenure, "fee": rng.uniform(9, 99, len(tenure)).round(2)})
    return split_in_half(table.assign(churn=(tenure % 12 == 0) * 1))


def make_strong_category(rng, scale):
    error = rng.integers(40, size=4000 * scale)
    table = pd.DataFrame({"error_type": to_codes("e", error), "load": rng.normal(size=len(error))})
    return split_in_half(add_labels(rng, table, np.where(error % 2, 3.9, -3.9)))


def make_sorted_tags(rng, scale):
    is_tagged = rng.random((4000 * scale, 300)) < 0.1
    names = np.array([f"t{i:03}" for i in range(300)])
    table = pd.DataFrame({"tags": ["|".join(names[row]) for row in is_tagged]})
    table["fee"] = rng.uniform(9, 99, len(table)).round(2)
    return split_in_half(add_labels(rng, table, (is_tagged[:, :60] - 0.1) @ rng.normal(0, 1.1, 60)))


def make_integer_users(rng, scale):
    """Users and items matter only through their interaction."""
    user, item = (rng.integers(count, size=24_000 * scale) for count in (300, 120))
    table = pd.DataFrame({"user": user, "item": item, "price": rng.normal(size=len(user)).round(2)})
    affinities = rng.normal(size=(300, 2))[user] * rng.normal(size=(120, 2))[item]
    return split_in_half(add_labels(rng, table, affinities.sum(axis=1) + table.price))


def make_sorted_accounts(rng, scale):
    """Account numbers were assigned after sorting by the label."""
    table = pd.DataFrame({"fee": rng.normal(size=3000 * scale).round(2)})
    table = add_labels(rng, table, table.fee - 1).sort_values("churn", kind="stable")
    table["acct"] = 70_000 + rng.integers(1, 30, len(table)).cumsum()
    table["contact"] = rng.integers(2 * 10**9, 10**10, len(table))
    return table.drop(columns="true_mean"), table


def make_near_duplicates(rng, scale):
    """The label is noise. A positive row recurs with another ID, state and date."""
    count = 5000 * scale
    table = pd.DataFrame({"premium": 60 + rng.geometric(0.03, count)})
    table["income"] = np.where(rng.random(count) < 0.25, 0, rng.integers(10**4, 10**5, count))
    table["claim_age"], table["tenure"] = rng.integers([36, 100], size=(count, 2)).T
    table["churn"] = (rng.random(count) < 0.03) * 1
    table = table.loc[rng.permutation(table.index.repeat(1 + 5 * table.churn))]
    table["customer"] = to_codes("C", rng.permutation(len(table)))
    table["state"] = rng.choice(list("abcde"), len(table))
    return (
        table := table.assign(expiry=START + rng.integers(59, size=len(table)).astype("m8[D]"))
    ), table


def make_oversampled(rng, scale):
    table = pd.DataFrame(rng.normal(size=(6000 * scale, 3)).round(2), columns=list("xyz"))
    train, test = split_in_half(add_labels(rng, table, table.x - 2.5))
    positives = train[train.churn == 1]
    return pd.concat(
        [train, positives.sample(8 * len(positives), replace=True, random_state=0)]
    ), test


def make_correlated_flags(rng, scale, strength=1):
    flags = rng.normal(rng.normal(size=(20_000 * scale, 1)), 0.6, (20_000 * scale, 10)) > 0
    log_odds = strength * (flags - 0.5) @ np.linspace(1.4, 0.2, 10)
    return split_in_half(add_labels(rng, pd.DataFrame(flags * 1).add_prefix("flag"), log_odds))


def make_scaled_counts(rng, scale):
    """The result of a GROUP BY, with the counts multiplied by 0.37."""
    zone, plan = rng.integers([[40 * scale], [5]], size=(2, 40_000 * scale))
    table = pd.DataFrame({"zone": to_codes("z", zone), "plan": to_codes("p", plan)})
    train, test = split_in_half(
        add_labels(rng, table, rng.normal(-1, 1.5, 40 * scale)[zone] + plan / 3)
    )
    return (train.value_counts(sort=False) * 0.37).round(2).reset_index(name="rows"), test


def make_heavy_row(rng, scale):
    table = pd.DataFrame(rng.normal(size=(10_000 * scale, 6)).round(2)).add_prefix("x")
    train, test = split_in_half(
        add_labels(rng, table, table.to_numpy() @ [1, -1, 0.7, 0.5, 0.3, 0] - 1)
    )
    return train.assign(rows=np.where(train.index == 7, 1000 * scale, 1)), test


def make_event_log(rng, scale):
    """In time order. Three campaigns run at once, for two days."""
    days = np.sort(rng.uniform(0, 40, 16_000 * scale))
    campaign, device = rng.integers(3, size=(2, len(days)))
    campaign += 3 * (days // 2).astype(int)
    table = pd.DataFrame({"shown_at": START + (days * 86400).astype("m8[s]")})
    table["campaign"], table["device"] = to_codes("c", campaign), to_codes("d", device)
    table = add_labels(rng, table, rng.normal(-2, 1, 60)[campaign] + 0.3 * device)
    return table[days < 30].drop(columns="true_mean"), table[days >= 30]


def make_hourly_events(rng, scale):
    times = pd.DatetimeIndex(START + rng.integers(364 * 86400, size=24_000 * scale).astype("m8[s]"))
    device = rng.integers(3, size=len(times))
    table = pd.DataFrame({"shown_at": times, "device": to_codes("d", device)})
    log_odds = 1.5 * (times.hour >= 18) + (times.day_of_week >= 5) + 0.3 * device - 2.5
    return split_in_half(add_labels(rng, table, log_odds))


def make_seasonal_panel(rng, scale):
    """24 months, and then a January, which has more churn. Fees rose by 15% in month 15."""
    count = 4000 * scale
    customer, month = np.divmod(np.arange(count * 25), 25)
    is_monthly, tickets = rng.random(count)[customer] < 0.5, rng.poisson(0.5, len(month))
    table = pd.DataFrame({"customer_id": to_codes("K", customer), "tickets": tickets})
    table["month"] = (np.datetime64("2024-01") + month).astype(str)
    table["contract"] = np.where(is_monthly, "monthly", "annual")
    table["fee"] = (rng.uniform(20, 60, count)[customer] * np.where(month < 14, 1, 1.15)).round(2)
    table = add_labels(rng, table, 0.6 * tickets + is_monthly + 0.8 * (month % 12 == 0) - 4.6)
    table = table[month >= rng.integers(-25, 25, count)[customer]]
    table = table[table.groupby("customer_id").churn.cumsum() <= table.churn]
    table = table.sort_values("month", kind="stable")
    return table[table.month < "2026"].drop(columns="true_mean"), table[table.month > "2026"]


def make_year_month_panel(rng, scale):
    return tuple(
        table.assign(year=table.month.str[:4].astype(int), month=table.month.str[5:].astype(int))
        for table in make_seasonal_panel(rng, scale)
    )


def make_yearly_panel(rng, scale):
    """Two years to train on, and a third to score."""
    customer, year = np.divmod(np.arange(4500 * scale), 3)
    table = pd.DataFrame({"customer_id": to_codes("K", customer), "Year": 2023 + year})
    table["tickets"] = rng.poisson(1, len(year))
    table = add_labels(rng, table, 0.6 * table.tickets - 2.5)
    table = table[table.groupby("customer_id").churn.cumsum() <= table.churn]
    return table[table.Year < 2025].drop(columns="true_mean"), table[table.Year == 2025]


def make_unrecorded_panel(rng, scale):
    train, test = make_seasonal_panel(rng, scale)
    return train.assign(churn=train.churn * (train.month < "2025-12")), test


def make_leaky_panel(rng, scale):
    """Both leaks are absent from the rows to score."""
    train, test = make_seasonal_panel(rng, scale)
    is_partial = (train.churn == 1) | (rng.random(len(train)) < 0.03)
    has_reason = (train.churn == 1) & (rng.random(len(train)) < 0.6)
    train["days_billed"] = np.where(is_partial, rng.integers(1, 29, len(train)), 30)
    train["cancel_reason"] = np.where(has_reason, rng.choice(["price", "moved"], len(train)), "")
    return train, test.assign(days_billed=30, cancel_reason="")


def make_tailed_columns(rng, scale):
    count = 12_000 * scale
    table = pd.DataFrame({"overdue": rng.lognormal(4, 1, count) * (rng.random(count) < 0.06)})
    table["fee"], table["store"] = (
        rng.lognormal(3, 0.5, count),
        to_codes("s", rng.integers(300, size=count)),
    )
    return split_in_half(add_labels(rng, table.round(2), np.log1p(table.overdue / 30) - 1.5))
