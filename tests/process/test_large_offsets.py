"""Targets and features near 1.7e9, such as timestamps, keep their precision in every scorer."""

import re
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from support.commands import fit_with_sgd, parse_scores, read_command_csv, run_command
from support.server import run_server

import fmchurn

OFFSET = 1.7e9
FIT_FLAGS = ["--fm_v_size=4", "--reg_param_w=0.01", "--reg_param_v=0.01", "--epoches=80"]


def parse_rmse(text):
    return float(re.search(r"rmse: (\S+)", text)[1])


@pytest.fixture(scope="module")
def offset_target(tmp_path_factory):
    """A regression model, its table, and the results of `fit` and `predict`."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"amount": rng.uniform(0, 9, 900).round(3), "plan": rng.choice(["a", "b"], 900)}
    )
    table["churn"] = OFFSET + 3 * table.amount + rng.normal(size=900)
    with chdir(directory := tmp_path_factory.mktemp("target")):
        table.to_csv("t.csv", index=False)
        fit_output = fit_with_sgd("t.csv", "--loss_fuc=Squared_error")
        result = run_command("predict", "t.csv")
    return fmchurn.load(directory / "FM_churn.pb"), table, fit_output, result


@pytest.fixture(scope="module")
def offset_feature(tmp_path_factory):
    """A libsvm model's directory and rows, and `predict`'s output with and without the offset."""
    rng, outputs = np.random.default_rng(0), []
    x = rng.normal(size=(600, 4)).round(2)
    x[:, 3] *= rng.random(600) < 0.3
    labels = (x[:, 0] * x[:, 1] + x[:, 2] + x[:, 3] > 0).astype(int)
    with chdir(directory := tmp_path_factory.mktemp("feature")):
        for rows in (x, x + [OFFSET, 0, 0, 0]):
            lines = (" ".join(f"{i}:{value}" for i, value in enumerate(row)) for row in rows)
            Path("rows.svm").write_text("".join(map("{} {}\n".format, labels, lines, strict=True)))
            run_command("fit", "rows.svm", *FIT_FLAGS)
            outputs.append(read_command_csv("predict", "rows.svm", "--reasons=1"))
    return directory / "FM_churn.pb" / "2", rows, outputs[1], outputs[0]


def test_predict_matches_reported_rmse_for_offset_target(offset_target):
    _, table, fit_output, result = offset_target
    rmse = np.sqrt(np.mean((parse_scores(result.out) - table.churn) ** 2))
    assert rmse < parse_rmse(fit_output) < 1.5
    assert parse_rmse(result.err) == pytest.approx(rmse, abs=1e-4)


def test_server_matches_predict_and_graph_for_offset_target(offset_target):
    model, table, _, result = offset_target
    x = np.ones((1, model.settings.feature_size), np.float32)
    with run_server(model.directory.parent) as server:
        request = {"signature_name": "records", "instances": table[:9].to_dict("records")}
        record_scores = server.call(request)[1]["predictions"]
        dense_scores = server.call({"instances": x.tolist()})[1]["predictions"]
    assert record_scores == pytest.approx(parse_scores(result.out)[:9], abs=1e-5)
    signature = tf.saved_model.load(str(model.directory)).signatures["serving_default"]
    assert signature(input_x=x)["output"].numpy() == pytest.approx(dense_scores, abs=1e-5)


def test_feature_offset_changes_no_score_or_reason(offset_feature):
    _, _, actual, expected = offset_feature
    names = ["score", "effect_1"]
    np.testing.assert_allclose(actual[names], expected[names], atol=1e-3)


def test_graph_matches_predict_for_offset_feature(offset_feature):
    directory, x, output, _ = offset_feature
    signatures = tf.saved_model.load(str(directory)).signatures
    ids = np.tile([2, 0, 1, 3, 0], (600, 1))  # the last entry is padding
    values = np.take_along_axis(x, ids, 1) * [1, 1, 1, 1, 0]
    for result in (
        signatures["serving_default"](input_x=x),
        signatures["sparse"](ids=ids, values=values),
    ):
        np.testing.assert_allclose(result["output"], output.score, atol=1e-6)


def test_server_matches_predict_for_offset_feature(offset_feature):
    directory, x, output, _ = offset_feature
    with run_server(directory.parent) as server:
        scores = server.call({"instances": x.tolist()})[1]["predictions"]
    np.testing.assert_allclose(scores, output.score, atol=1e-6)
