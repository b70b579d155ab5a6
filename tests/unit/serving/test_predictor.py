import gzip
import json
import tracemalloc

import numpy as np
import pytest
from support.commands import parse_csv_records, run_command
from support.serving import make_record, make_record_model
from support.synthetic import make_customers, make_model, write_model

from fmchurn.data.labels import MulticlassLabels
from fmchurn.serving import limits
from fmchurn.serving.predictor import Predictor


def send_request(content):
    return json.loads(Predictor(make_record_model()).answer(json.dumps(content).encode()).body)


@pytest.fixture
def frame():
    frame = make_customers(200, seed=2).drop(columns="churn")
    frame.loc[0, "region"] = "Mars"
    return frame


@pytest.fixture
def predicted_rows(frame):
    write_model(make_record_model())
    frame.to_csv("new.csv", index=False)
    return parse_csv_records(run_command("predict", "new.csv", "--reasons=2").out)


def test_records_score_as_predict_does(frame, predicted_rows):
    reply = send_request({"signature_name": "records", "instances": frame.to_dict("records")})
    scores = [float(row["score"]) for row in predicted_rows]
    assert reply == {"predictions": scores, "unseen": {"region": 1}}


def test_columns_in_upper_case_score_as_predict_does(frame, predicted_rows):
    reply = send_request({"inputs": frame[1:3].rename(columns=str.upper).to_dict("list")})
    assert reply == {"outputs": [float(row["score"]) for row in predicted_rows[1:3]]}


def test_reasons_match_predict(frame, predicted_rows):
    reply = send_request({"instances": frame.to_dict("records"), "reasons": 2})
    for actual, row in zip(reply["predictions"], predicted_rows, strict=True):
        expected = [
            (row[f"reason_{i}"], row[f"value_{i}"], float(row[f"effect_{i}"])) for i in "12"
        ]
        assert actual["output"] == float(row["score"])
        assert [(r["field"], r["value"], r["effect"]) for r in actual["reasons"]] == expected


def test_columnar_reasons_match_row_format(frame):
    rows = send_request({"instances": frame.to_dict("records"), "reasons": 9})["predictions"]
    columns = send_request({"inputs": frame.to_dict("list"), "reasons": 9})["outputs"]
    assert columns == {key: [row[key] for row in rows] for key in ("output", "reasons")}


@pytest.fixture(scope="module")
def table():
    products = np.random.default_rng(0).choice(["tv|web", "tv", "web|sim|tv", "sim"], 200)
    return make_customers(200).drop(columns="customer").assign(products=products)


@pytest.fixture(scope="module")
def multiclass_model(table):
    return make_model(table, "colour", MulticlassLabels(["blue", "green", "red"]))


@pytest.mark.parametrize(
    ("name", "required", "message"),
    [
        ("MAX_ROWS", 2, "rows"),
        ("MAX_BRACKETS", 4, "brackets"),
        ("MAX_SCORES", 6, "scores"),
        ("MAX_VALUES", 14, "values"),
        ("MAX_REASONS", 4, "reasons"),
        ("MAX_VALUE_CHARACTERS", 18_000, "17,999 characters"),
        ("MAX_MULTI_VALUED_CHARACTERS", 18_002, "characters in lists"),
    ],
)
def test_limit_is_exact(table, multiclass_model, monkeypatch, name, required, message):
    records = table[:2].assign(products=["tv", "tv|" * 6000]).to_dict("records")
    body = json.dumps({"instances": records, "reasons": 2}).encode()
    monkeypatch.setattr(limits, name, required)
    assert Predictor(multiclass_model).answer(body).status == 200
    monkeypatch.setattr(limits, name, required - 1)
    status, reply, _ = Predictor(multiclass_model).answer(body)
    assert status == 413 and message in reply.decode()
    assert (b"record 1: column 'products'" in reply) == (name == "MAX_VALUE_CHARACTERS")


def test_small_gzip_of_too_many_rows_gets_413():
    column = "[" + "0," * 100_000 + "0]"
    content = ",".join(f'"{name}": {column}' for name in make_record())
    body = gzip.compress(f'{{"inputs": {{{content}}}}}'.encode())
    status, reply, _ = Predictor(make_record_model()).answer(body, is_gzipped=True)
    assert len(body) < limits.SMALL_BODY_BYTES and status == 413 and b"100,000 rows" in reply


def test_gzip_over_body_limit_gets_413():
    body = gzip.compress(b" " * (17 << 20), compresslevel=1)
    assert Predictor(make_record_model()).answer(body, is_gzipped=True).status == 413


def test_block_size_does_not_change_reply(table, multiclass_model, monkeypatch):
    body = json.dumps({"instances": table[:50].to_dict("records"), "reasons": 2}).encode()
    expected = Predictor(multiclass_model).answer(body)
    for module in ("serving.predictor", "model.shapley"):
        monkeypatch.setattr(f"fmchurn.{module}.MAX_BLOCK_ELEMENTS", 50)
    assert expected.status == 200 and Predictor(multiclass_model).answer(body) == expected


def test_long_values_are_not_cached(table, multiclass_model):
    predictor = Predictor(multiclass_model)

    def send_long_values(number):
        record = dict.fromkeys(table, f"{number} 12/25 " + "x" * 50_000)
        assert predictor.answer(json.dumps({"instances": [record]}).encode()).status == 200

    send_long_values(0)
    tracemalloc.start()
    for number in range(1, 11):
        send_long_values(number)
    retained_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert retained_bytes < 100_000  # one value from each request would be 500,000
