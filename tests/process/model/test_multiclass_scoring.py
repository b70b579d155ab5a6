"""A multiclass model in a `predict` process and in a `serve` process."""

import numpy as np
import pytest
from support.commands import parse_csv_records, run_command, run_python
from support.server import run_server
from support.synthetic import make_customers, make_model, write_model

from fmchurn.data.labels import MulticlassLabels

CLASSES = ["=<b>Left", "Paused", "stayed"]
TABLE = make_customers(100)[["plan", "region", "tenure"]]
REQUEST = {"signature_name": "records", "instances": TABLE[:5].to_dict("records")}


@pytest.fixture(scope="module")
def model():
    return make_model(TABLE, labels=MulticlassLabels(CLASSES))


@pytest.fixture(scope="module")
def directory(model, tmp_path_factory):
    """A directory with the request's rows in new.csv, and the model in models/1."""
    directory = tmp_path_factory.mktemp("multiclass")
    TABLE[:5].to_csv(directory / "new.csv", index=False)
    write_model(model, directory / "models/1")
    return directory


@pytest.fixture(scope="module")
def predict_arguments(directory):
    return [f"{directory}/new.csv", f"--model={directory}/models/1", "--reasons=1"]


@pytest.fixture(scope="module")
def predict_records(predict_arguments):
    return parse_csv_records(run_command("predict", *predict_arguments).out)


@pytest.fixture(scope="module")
def server(directory):
    with run_server(directory / "models") as server:
        yield server


def test_serve_returns_predicts_probabilities_and_class_names(server, predict_records):
    expected = [[float(row[f"score_{name}"]) for name in CLASSES] for row in predict_records]
    assert server.call(REQUEST)[1] == {"predictions": expected, "classes": CLASSES}


def test_serve_returns_predicts_reasons(server, predict_records):
    predictions = server.call(REQUEST | {"reasons": 1})[1]["predictions"]
    actual = [prediction["reasons"][0]["effect"] for prediction in predictions]
    assert actual == [float(row["effect_1"]) for row in predict_records]


def test_serve_scores_dense_rows(server, model):
    x = np.eye(model.settings.feature_size)[:3]
    actual = server.call({"instances": x.tolist()})[1]["predictions"]
    np.testing.assert_allclose(actual, model.scorer.predict(x), atol=1e-6)


def test_serve_rejects_version_with_other_classes(server, directory):
    labels = MulticlassLabels([name.replace("Paused", "Moved") for name in CLASSES])
    write_model(make_model(TABLE, labels=labels), directory / "new").rename(directory / "models/2")
    assert "classes" in server.wait_for(2)["status"]["error_message"]


def test_predict_with_reasons_and_serve_do_not_import_tensorflow(
    predict_arguments, predict_records
):
    out = run_python(f"""
        import sys
        from fmchurn.cli import predict, serve
        from fmchurn.serving import app
        predict.command.run(predict.main, {predict_arguments!r})
        assert "tensorflow" not in sys.modules
    """)
    assert parse_csv_records(out) == predict_records
