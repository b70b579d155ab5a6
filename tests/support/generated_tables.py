"""Random synthetic tables with known column roles, each with fresh rows from the same process."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from support.cases import sample_labels
from support.role_cases import START, to_codes


class GeneratedTable(NamedTuple):
    structure: str
    train: pd.DataFrame
    fresh: pd.DataFrame
    predictive_columns: list[str]


def generate_table(seed):
    """Return a table of one of STRUCTURES, with random features, ID, names and row order."""
    rng, structure = np.random.default_rng(seed), list(STRUCTURES)[seed % len(STRUCTURES)]
    count = int(rng.choice([1500, 3000, 6000]))
    features = [_make_feature(rng, kind) for kind in rng.choice(8, 4, replace=False)]
    make_ids = [lambda n: to_codes("C", n), lambda n: n + 1, lambda n: 10**9 + 7919 * n][
        seed // 6 % 3
    ]

    def draw_entities(first_id):
        table, log_odds = pd.DataFrame({"customer_id": make_ids(first_id + np.arange(count))}), 0
        for name, draw in features:
            table[name], effects = draw(count)
            log_odds = log_odds + effects
        table["balance"] = rng.lognormal(5, 1, count).round(2)
        return table, log_odds

    train, fresh = STRUCTURES[structure](rng, draw_entities)
    names = {name: name for name in train}
    if rng.random() < 0.5:
        names |= {name: f"v{i}" for i, name in enumerate(train) if name != "churn"}
    if rng.random() < 0.5:
        train = train.sample(frac=1, random_state=seed)
    predictive = [names[name] for name, _ in features]
    return GeneratedTable(
        structure, train.rename(columns=names), fresh.rename(columns=names), predictive
    )


def _make_feature(rng, kind):
    """Return a name, and a function from a row count to values and their effects."""
    effects = rng.normal(0, 0.7, 400)

    def draw(count):
        codes, u = rng.integers(30, size=count), (rng.permutation(count) + 0.5) / count
        is_tagged = rng.random((count, 25)) < 0.25
        return [
            lambda: ((20 + 60 * u).round(2), 2 * u - 1),
            lambda: (to_codes("r", codes), effects[codes]),
            lambda: (np.ceil(u * count).astype(int), 2 * u - 1),
            lambda: (2000 + (20 * u).astype(int), 2 * u - 1),
            lambda: (1000 + 37 * codes, effects[codes]),
            lambda: ((1e4 + 9e4 * u**2 + 99 * codes).astype(int), 2 * u - 1),
            lambda: (START - (2000 * u).astype("m8[D]"), 2 * u - 1),
            lambda: (
                ["|".join(to_codes("t", np.flatnonzero(row))) for row in is_tagged],
                (is_tagged - 0.25) @ effects[:25] / 2,
            ),
        ][kind]()

    return ["fee", "region", "rank", "year", "branch", "income", "joined", "tags"][kind], draw


def _expand_independent(rng, draw_entities):
    pairs = draw_entities(0), draw_entities(10**5)
    return [table.assign(churn=sample_labels(rng, log_odds - 1.5)) for table, log_odds in pairs]


def _expand_oversampled(rng, draw_entities):
    train, fresh = _expand_independent(rng, draw_entities)
    return train.loc[train.index.repeat(1 + 3 * train.churn)], fresh


def _expand_repeated(rng, draw_entities):
    """Several transactions of each customer, with the customer's label."""
    tables = [
        t.loc[t.index.repeat(rng.integers(1, 6, len(t)))]
        for t in _expand_independent(rng, draw_entities)
    ]
    return [table.assign(amount=rng.normal(size=len(table)).round(2)) for table in tables]


def _expand_near_duplicates(rng, draw_entities):
    train, fresh = _expand_oversampled(rng, draw_entities)
    train = train.assign(customer_id=to_codes("N", np.arange(len(train))))
    return [table.assign(state=rng.choice(list("abcdef"), len(table))) for table in (train, fresh)]


def _expand_panel(rng, draw_entities):
    """Seven months to train on and three later ones. A customer leaves at most once."""
    table, log_odds = draw_entities(0)
    customer, month = np.divmod(np.arange(10 * len(table)), 10)
    table = table.iloc[customer].assign(month=(np.datetime64("2024-02") + month).astype(str))
    table["churn"] = sample_labels(rng, log_odds[customer] - 4)
    is_active = table.groupby(level=0).churn.cumsum().to_numpy() <= table.churn.to_numpy()
    return table[is_active & (month < 7)], table[is_active & (month >= 7)]


def _expand_log(rng, draw_entities):
    """Events of short campaigns, whose effects do not carry over to later rows."""
    tables, effects = [], rng.normal(0, 0.7, 200)
    for part in range(2):
        (table, log_odds), first_day = draw_entities(part * 10**5), 50 * part
        days = first_day + np.sort(rng.uniform(0, 50, len(table)))
        table["shown_at"] = START + (days * 86400).astype("m8[s]")
        table["campaign"] = to_codes("c", campaign := (2 * days).astype(int))
        tables.append(table.assign(churn=sample_labels(rng, log_odds + effects[campaign] - 1.5)))
    return tables


STRUCTURES = {
    "independent": _expand_independent,
    "oversampled": _expand_oversampled,
    "repeated": _expand_repeated,
    "near_duplicates": _expand_near_duplicates,
    "panel": _expand_panel,
    "log": _expand_log,
}
