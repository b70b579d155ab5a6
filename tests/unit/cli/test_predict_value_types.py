"""`predict` on label variants, sets and time zones, with models that have random weights."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from support.commands import get_command_error, parse_csv_records, parse_scores, run_command
from support.references import compute_shapley_by_enumeration, score_by_pairs, sigmoid
from support.synthetic import make_customers, make_model, write_model

from fmchurn.data.labels import Labels


@pytest.fixture
def customers():
    return make_customers(200).drop(columns="customer")


@pytest.fixture
def tags():
    rng = np.random.default_rng(0)
    names = [f"t{index}" for index in range(10)]
    values = ["|".join(rng.choice(names, size, replace=False)) for size in rng.integers(2, 7, 200)]
    return pd.DataFrame({"has": values, "plan": rng.choice(["a", "b"], 200)})


def predict_table(table, *flags):
    table.to_csv("t.csv", index=False)
    return run_command("predict", "t.csv", *flags)


def test_predict_excludes_unknown_labels_from_metrics(customers):
    write_model(make_model(customers, labels=Labels(["left"], ["stayed"])))
    labels = customers.churn.map({"Yes": "left", "No": "stayed"})
    _, out, err = predict_table(customers.assign(churn=labels + ["", "."] * 100))
    assert "100 rows with labels that training never saw" in err and "'left.'" in err
    expected = roc_auc_score(labels[::2] == "left", parse_scores(out)[::2])
    assert float(re.search(r"auc: (\S+)", err)[1]) == pytest.approx(expected, abs=1e-4)


def test_predict_accepts_any_boolean_labels(customers):
    write_model(make_model(customers, labels=Labels(["1"], ["0"])))
    typed = customers.assign(churn=customers.churn == "Yes")
    typed.to_parquet("t.parquet")
    results = [predict_table(customers), predict_table(typed.astype({"churn": int}))]
    [metrics] = {r.err.splitlines()[-1] for r in [*results, run_command("predict", "t.parquet")]}
    assert "auc: " in metrics


def test_predict_reports_line_of_ambiguous_zone(customers):
    write_model(make_model(customers))
    customers.assign(joined=customers.joined + " 10:30:00 CST").to_csv("t.csv", index=False)
    assert re.search("line 2: column 'joined'.*an offset", get_command_error("predict", "t.csv"))


@pytest.mark.parametrize("convert", [json.dumps, list, np.array])
def test_predict_accepts_lists_in_frames_and_parquet(tags, convert):
    write_model(model := make_model(tags))
    converted, expected = tags.assign(has=tags.has.str.split("|").map(convert)), model.predict(tags)
    np.testing.assert_allclose(model.predict(converted), expected, atol=1e-9)
    converted.to_parquet("t.parquet", index=False)
    np.testing.assert_allclose(
        parse_scores(run_command("predict", "t.parquet").out), expected, 1e-6
    )


NEW_TAGS = pd.DataFrame({"has": ["t0|t5|t9", "t1|new|newer", ""], "plan": ["a", "c", "b"]})


def encode_tags(encoder, table):
    """Return the dense features of `table`, computed without `Encoder.transform`."""
    x = np.zeros((len(table), encoder.feature_count))
    for field in encoder.fields:
        for row, text in zip(x, table[field.name], strict=True):
            row[[field.vocabulary.get(token, field.oov_index) for token in text.split("|")]] = 1
    return x


def test_predict_reasons_are_exact_for_sets(tags):
    write_model(model := make_model(tags))
    records = parse_csv_records(predict_table(NEW_TAGS, "--reasons=2").out)
    for record, x in zip(records, encode_tags(model.encoder, NEW_TAGS), strict=True):
        score = sigmoid(score_by_pairs(x[None], *model.weights)[0])
        assert float(record["score"]) == pytest.approx(score, abs=1e-6)
        actual = {record[f"reason_{i}"]: float(record[f"effect_{i}"]) for i in (1, 2)}
        expected = compute_shapley_by_enumeration(model, x, encode_tags(model.encoder, tags))
        assert actual == pytest.approx(expected, abs=1e-4)


def test_predict_reasons_mark_unseen_tokens(tags):
    write_model(make_model(tags))
    _, out, err = predict_table(NEW_TAGS, "--reasons=2")
    values = [{record["value_1"], record["value_2"]} for record in parse_csv_records(out)]
    unseen = {"t1|new|newer (rare or unseen)", "c (rare or unseen)"}
    assert values == [{"t0|t5|t9", "a"}, unseen, {"", "b"}]
    assert "has: 1 unseen" in err and "has: 1 of 3 blank" in err
