"""Synthetic tables and untrained models, for the tests of `predict` and `recommend`."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from fmchurn.data.labels import MulticlassLabels
from fmchurn.datasets import generate_monthly_tables
from fmchurn.preprocessing.encoder import Field
from support.synthetic import YES_NO, make_model, write_model

REGIONS = MulticlassLabels(["East", "North", "South", "West"])
ACCOUNT_HEADER = "amount,signup,plan,autopay\n"
ACCOUNT_RECORD = {"amount": 2.125, "signup": "2024-03-01", "plan": "plus", "autopay": "yes"}
EUROPEAN_CSV = {"sep": ";", "decimal": ",", "date_format": "%d/%m/%Y"}
# name -> the row, its line number, and a fragment of the error message
SUMMARY_ROWS = {
    "named_total": ("{total:.3f},,Total,", 202, "total"),
    "rounded_total": ("{total:.0f},,,", 202, "total"),
    "leading_total": ("{total:.3f},,,", 2, "total"),
    "average": ("4.5,Average,,", 202, "total"),
    "units": ("EUR,,,", 2, "units"),
    "descriptions": ("Amount billed,Day of signing,Tariff,Pays by itself", 2, "description"),
    "repeated_header": ("amount,signup,plan,autopay", 202, "column names"),
}


def replace_encoder(model, field_changes=None, **changes):
    """Return `model` with `changes` to its encoder, and `field_changes[name]` to each field."""
    field_changes = field_changes or {}
    fields = [replace(field, **field_changes.get(field.name, {})) for field in model.encoder.fields]
    return replace(model, encoder=replace(model.encoder, fields=fields, **changes))


def make_subscribers(size):
    """Return a DataFrame of `size` subscribers for each month of the tutorial's data."""
    tables = generate_monthly_tables(size)
    return [table.to_pandas().astype({"month": str, "joined": str}) for table in tables]


def make_subscriber_model(label="churn"):
    """Return a model of `churn` or of `region`. As in `fit`, `joined` is an age at `month`."""
    table = pd.concat(make_subscribers(100), ignore_index=True)
    table, labels = (table, YES_NO) if label == "churn" else (table.drop(columns="churn"), REGIONS)
    model = make_model(table, label, labels, ["customer_id", "month"])
    knots = np.linspace(0, 2000, len(model.encoder.get_field("joined").knots)).tolist()
    return replace_encoder(
        model,
        {"joined": {"is_age": True, "knots": knots}},
        time_column="month",
        reference_time=Field("month", 0, {}, "date", [0.0]),
    )


def make_accounts(row_count=200, seed=1):
    """Return an unlabeled DataFrame of a number, a date, a category and a yes/no column."""
    rng = np.random.default_rng(seed)
    days = pd.to_timedelta(rng.integers(0, 366, row_count), "D")
    return pd.DataFrame(
        {
            "amount": rng.uniform(0, 9, row_count).round(3),
            "signup": pd.Timestamp("2024-01-01") + days,
            "plan": rng.choice(["basic", "plus", "gold"], row_count),
            "autopay": rng.choice(["yes", "no"], row_count),
        }
    )


def make_account_model(locale="iso", labels=YES_NO):
    """Return a model of `make_accounts`. The weights are the same for "iso" and "european"."""
    decimal, date_order = {"iso": (".", None), "european": (",", "dmy")}[locale]
    formats = {"amount": {"locale_format": decimal}, "signup": {"locale_format": date_order}}
    return replace_encoder(make_model(make_accounts(2000, seed=0), labels=labels), formats)


def write_models(directory):
    """Write the models `churn`, `region`, `iso` and `european` in `directory`, and return it."""
    for label in ("churn", "region"):
        write_model(make_subscriber_model(label), directory / label / "1")
    for locale in ("iso", "european"):
        write_model(make_account_model(locale), directory / locale / "1")
    return directory


def write_with_summary_row(path, name):
    """Write labeled accounts and `SUMMARY_ROWS[name]`. Return fragments of the expected error."""
    table, (row, line, fragment) = make_accounts(), SUMMARY_ROWS[name]
    lines = table.assign(churn=table.index % 2).to_csv(index=False).splitlines()
    lines.insert(line - 1, row.format(total=table.amount.sum()) + ",")
    Path(path).write_text("\n".join(lines))
    return f"line {line}:", fragment
