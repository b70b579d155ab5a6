"""The request formats that are accepted, and the error for each that is not."""

import json

import numpy as np
import pytest
from support.serving import (
    compute_expected_scores,
    make_dense_row,
    make_feature_model,
    make_record,
    make_record_model,
)
from support.synthetic import make_customers

from fmchurn.serving.predictor import Predictor

MODEL, RECORD = make_feature_model(), make_record()
ROW = make_dense_row(MODEL)
SPARSE, RECORDS = {"signature_name": "sparse"}, {"signature_name": "records"}


def send_request(body, model=None):
    body = json.dumps(body) if isinstance(body, dict) else body
    predictor = Predictor(model or make_record_model())
    reply = predictor.answer(body.encode() if isinstance(body, str) else body)
    return reply.status, json.loads(reply.body)


def make_sparse_body(ids, values):
    return SPARSE | {"instances": [{"ids": ids, "values": values}]}


@pytest.mark.parametrize(
    ("key", "body"),
    [
        ("predictions", {"instances": [ROW]}),
        (
            "predictions",
            {"instances": [{"input_x": ROW}], "signature_name": "my_signature", "x": 1},
        ),
        ("predictions", make_sparse_body([1, 0, 0], [0.5, 1, 0])),
        ("predictions", json.dumps({"instances": [ROW]}).encode("utf-8-sig")),
        ("outputs", {"inputs": [ROW], "signature_name": ""}),
        ("outputs", {"inputs": {"input_x": [ROW], "extra": 1}}),
        ("outputs", SPARSE | {"inputs": {"ids": [[0, 1]], "values": [[1, 0.5]]}}),
    ],
    ids=["rows", "named_rows", "sparse_rows", "bom", "columns", "named_columns", "sparse_columns"],
)
def test_tensor_formats_give_same_score(key, body):
    assert send_request(body, MODEL) == (200, {key: compute_expected_scores(MODEL, [ROW])})


INVALID_TENSOR_BODIES = [
    ("", "JSON Parse error"),
    ("[1]", "Is not object"),
    (b'{"instances": "\xff"}', "JSON Parse error"),
    ('{"instances": [[NaN]]}', "NaN"),
    ('{"instances": [[1], [-Infinity]]}', "record 1: a value of input_x"),
    ('{"instances": [[NaN, "\\ud800"]]}', "JSON Parse error"),
    ('{"instances": ' + "[" * 1010 + "NaN" + "]" * 1010 + "}", "not of expected type"),
    ('{"instances": ' + "[" * 100_000 + "]" * 100_000 + "}", "JSON Parse error"),
    ('{"instances": ' + "[" * 500 + "]" * 500 + "}", "not of expected type"),
    ({}, "Missing 'inputs' or 'instances' key"),
    ({"inputs": [ROW], "instances": [ROW]}, "expecting only one of"),
    ({"instances": 1}, "to be an list/array"),
    ({"instances": []}, "No values in 'instances' array"),
    ({"instances": ROW}, "list of rows"),
    ({"instances": [ROW, 1]}, "record 1: input_x must be a list"),
    ({"instances": [ROW[1:]]}, f"{len(ROW)} values in a row, not {len(ROW) - 1}"),
    ({"instances": [ROW, ROW[1:]]}, "record 1: input_x has an unexpected size. Expecting tensor"),
    ({"instances": [ROW, ROW, ["1", *ROW[1:]]]}, "record 2: a value of input_x"),
    *(({"inputs": [[x, *ROW[1:]]]}, "expected type: float") for x in ["1", True, None, 1e39]),
    ({"instances": [{"x": ROW}]}, "does not have named input"),
    ({"instances": [{"input_x": ROW}, {"x": ROW}]}, "record 1: the signature does not have"),
    ({"instances": [{"input_x": ROW}, ROW]}, "keys must be equal to"),
    ({"inputs": {"x": [ROW]}}, "Missing named input"),
    ({"instances": [ROW], "signature_name": 1}, "must be a string value"),
    ({"instances": [ROW], "reasons": 1}, "'records' only"),
    (RECORDS | {"instances": [ROW]}, "not found in signature def"),
    (SPARSE | {"instances": [ROW]}, "instances is a plain list"),
    (SPARSE | {"inputs": [ROW]}, "inputs is a plain value/list"),
    (SPARSE | {"inputs": {"ids": [[1], [200]], "values": [[1], [1]]}}, "record 1: id 200"),
    (SPARSE | {"inputs": {"ids": [[1, 2], [3, 3]], "values": [[1, 1]] * 2}}, "record 1: id 3"),
    (make_sparse_body([len(ROW)], [1]), f"{len(ROW)} is out of range"),
    (make_sparse_body([-1], [0]), "-1 is out of range"),
    (make_sparse_body([3, 4, 3], [1, 1, 1]), "3 is repeated"),
    (make_sparse_body([1.0], [1]), "expected type: int64"),
    (make_sparse_body([1, 2], [1]), "shape"),
]


@pytest.mark.parametrize(
    ("body", "message"), INVALID_TENSOR_BODIES, ids=[case[1] for case in INVALID_TENSOR_BODIES]
)
def test_invalid_tensor_request_gets_400(body, message):
    status, reply = send_request(body, MODEL)
    assert status == 400 and message in reply["error"]


@pytest.mark.parametrize(
    ("instances", "message"),
    [
        ([{"plan": "Gold"}], "Missing named input: 'region'"),
        ([RECORD, {"plan": "Gold"}], "record 1: Missing named input: 'region'"),
        ([RECORD, RECORD | {"tenure": [3]}], "record 1: field 'tenure' must be text"),
        ([RECORD | {"joined": "01/02/2024"}], "'01/02/2024'"),
        ([RECORD, RECORD | {"joined": "01/02/2024"}], "record 1: column 'joined'"),
        ([RECORD, 1], "record 1: the signature 'records' takes objects"),
        ([RECORD, RECORD | {"plan": {"b64": "/w=="}}], "record 1: field 'plan': b64"),
    ],
)
def test_invalid_record_gets_400(instances, message):
    status, reply = send_request(RECORDS | {"instances": instances})
    assert status == 400 and message in reply["error"]


def test_non_integer_reason_count_gets_400():
    status, reply = send_request({"instances": [RECORD], "reasons": "all"})
    assert status == 400 and "whole number" in reply["error"]


def test_columns_of_unequal_length_get_400():
    columns = {name: [value] for name, value in RECORD.items()} | {"spend": [1, 2]}
    status, reply = send_request({"inputs": columns})
    assert status == 400 and "'spend' has an unexpected size" in reply["error"]


@pytest.mark.parametrize(
    ("instance", "message"),
    [({"PLAN": ""}, "Missing named input: 'region'"), ({"x": 1}, "does not have named input: x")],
)
def test_signature_is_inferred_from_keys(instance, message):
    assert message in send_request({"instances": [instance]})[1]["error"]


def test_input_x_takes_precedence_over_field_name():
    body = {"inputs": {"input_x": [make_dense_row(make_record_model())], "plan": ["Gold"]}}
    assert send_request(body)[0] == 200


def test_base64_string_scores_as_its_text():
    reply = send_request({"instances": [RECORD | {"plan": {"b64": "R29sZA=="}}]})
    assert reply == send_request({"instances": [RECORD | {"plan": "Gold"}]}) and reply[0] == 200


def test_inf_is_infinity_except_in_strings():
    frame = make_customers(2).assign(spend=[np.inf, -np.inf], plan='a" Inf')
    body = json.dumps({"instances": frame.to_dict("records"), "reasons": 9})
    reply = send_request(body.replace("Infinity", "Inf"))
    assert reply == send_request(body) and reply[0] == 200
