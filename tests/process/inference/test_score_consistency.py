"""In `predict`, `serve` and `load`, a score depends only on its own row and on the model."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.commands import predict_scores
from support.scoring_models import ACCOUNT_RECORD, write_models
from support.server import run_server

import fmchurn

ROW_COUNT = 24
# The first two of `amount` and of `signup` are in opposite locale formats.
UNUSUAL_VALUES = {
    "amount": ["2,5", "2.5", "1.234,5", "1,234.5", 2.125, 7, "inf", "$5", "5%", "abc", True, "1_0"],
    "signup": ["25/12/2024", "12/25/2024", "3 Mar 2024", "2024-06-01T12:00+02:00", 45000, "soon"],
    "plan": ["new", " GOLD", 1, 1.5, True, "1,5"],
    "autopay": [True, False, 1, 0, "Y", "maybe"],
}


@pytest.fixture(scope="module")
def models(build_once):
    return build_once("scoring_models", lambda: write_models(Path()))


@pytest.fixture(scope="module")
def servers(models):
    with run_server(models / "iso") as iso, run_server(models / "european") as european:
        yield {"iso": iso, "european": european}


def post_records(server, *records):
    status, reply = server.call({"signature_name": "records", "instances": list(records)})
    assert status == 200, reply
    return reply


def predict_records(model_directory, *records, separator=","):
    pd.DataFrame(records, dtype=object).to_csv("rows.csv", index=False, sep=separator)
    return predict_scores("rows.csv", f"--model={model_directory}").tolist()


def generate_records(rng, locale):
    """Return records in the formats of `locale`, in which a tenth of the values are unusual."""
    decimal, date_format = {"iso": (".", "%Y-%m-%d"), "european": (",", "%d/%m/%Y")}[locale]
    records = []
    for _ in range(ROW_COUNT):
        day = pd.Timestamp("2024-01-01") + pd.Timedelta(days=int(rng.integers(366)))
        record = {
            "amount": f"{rng.uniform(0, 9):.{rng.choice([1, 3, 3])}f}".replace(".", decimal),
            "signup": day.strftime(date_format),
            "plan": str(rng.choice(["basic", "plus", "gold"])),
            "autopay": str(rng.choice(["yes", "no"])),
        }
        for name, values in UNUSUAL_VALUES.items():
            if rng.random() < 0.1:
                choices = [*values, None, "", "n/a"]
                record[name] = choices[rng.integers(len(choices))]
        records.append(record)
    for name in ("amount", "signup"):
        for value, row in zip(UNUSUAL_VALUES[name][:2], rng.permutation(ROW_COUNT), strict=False):
            records[row][name] = value
    return records


def test_serve_reads_ambiguous_record_in_training_locale(models, servers):
    record = {"amount": "1,050", "signup": "01/12/2024", "plan": "plus", "autopay": "no"}
    expected = predict_records(models / "iso", record | {"amount": 1.05, "signup": "2024-12-01"})
    assert post_records(servers["european"], record) == {"predictions": expected}


@pytest.mark.parametrize("locale", ["iso", "european"])
def test_serve_does_not_reparse_typed_number(models, servers, locale):
    reply = post_records(servers[locale], ACCOUNT_RECORD, ACCOUNT_RECORD | {"amount": "2,5"})
    assert reply["predictions"][:1] == predict_records(models / "iso", ACCOUNT_RECORD)


def test_serve_reads_booleans_as_yes_and_no(servers):
    yes, no, true, false = (
        post_records(servers["iso"], ACCOUNT_RECORD | {"autopay": value})
        for value in ("yes", "no", True, False)
    )
    assert true == yes != no == false


@pytest.mark.parametrize("row_count", [3, 100])
@pytest.mark.parametrize(
    ("name", "value", "key"), [("amount", None, "missing"), ("plan", "new", "unseen")]
)
def test_serve_scores_and_counts_blank_or_unknown_values(servers, name, value, key, row_count):
    record = ACCOUNT_RECORD | {name: value}
    predictions = post_records(servers["iso"], record)["predictions"] * row_count
    expected = {"predictions": predictions, key: {name: row_count}}
    assert post_records(servers["iso"], *[record] * row_count) == expected


@pytest.mark.parametrize("locale", ["iso", "european"])
@pytest.mark.parametrize("seed", range(3))
def test_score_is_independent_of_other_rows(models, servers, locale, seed):
    rng, model = np.random.default_rng(seed), fmchurn.load(models / locale)
    records = generate_records(rng, locale)

    def score_by_command(*rows):
        return predict_records(models / locale, *rows, separator=",;\t"[seed])

    def score_by_server(*rows):
        return post_records(servers[locale], *rows)["predictions"]

    def score_by_model(*rows):
        with warnings.catch_warnings(action="ignore"):
            return model.predict(pd.DataFrame(rows, dtype=object)).tolist()

    for score_rows in (score_by_command, score_by_server, score_by_model):
        expected = np.array([score_rows(record)[0] for record in records])
        for size in (ROW_COUNT, ROW_COUNT // 2, 2):
            indices = rng.permutation(ROW_COUNT)[:size]
            actual = score_rows(*(records[i] for i in indices))
            assert actual == pytest.approx(expected[indices], abs=1e-12)
    assert score_by_server(*records) == pytest.approx(score_by_model(*records), abs=1e-7)
