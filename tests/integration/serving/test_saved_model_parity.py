"""The server against the SavedModel that TensorFlow Serving would load."""

import json

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf.json_format import MessageToDict
from support.serving import make_feature_model, make_record_model
from support.synthetic import make_customers
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import fmchurn
from fmchurn.model.saved_model import export_model
from fmchurn.serving.app import build_metadata_reply
from fmchurn.serving.predictor import Predictor
from fmchurn.serving.servable import Servable


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    models = {"features": make_feature_model(), "records": make_record_model()}
    return {
        key: export_model(model, tmp_path_factory.mktemp(key), {}) for key, model in models.items()
    }


@pytest.fixture(scope="module")
def graph(exports):
    return tf.saved_model.load(str(exports["records"])).signatures["records"]


@pytest.mark.parametrize("name", ["features", "records"])
def test_metadata_equals_exported_signatures(exports, name):
    [graph] = SavedModel.FromString((exports[name] / "saved_model.pb").read_bytes()).meta_graphs
    options = {"preserving_proto_field_name": True, "always_print_fields_with_no_presence": True}
    expected = {key: MessageToDict(value, **options) for key, value in graph.signature_def.items()}
    reply = build_metadata_reply("FM", Servable(fmchurn.load(exports[name])))
    assert list(graph.meta_info_def.tags) == [tf.saved_model.SERVING]
    assert json.loads(reply.body) == {
        "model_spec": {"name": "FM", "signature_name": "", "version": "1"},
        "metadata": {"signature_def": {"signature_def": expected}},
    }


@pytest.mark.parametrize("signature", ["records", ""])
@pytest.mark.parametrize(
    ("key", "orient", "reply_key"),
    [("instances", "records", "predictions"), ("inputs", "list", "outputs")],
)
def test_records_score_as_graph_does(graph, signature, key, orient, reply_key):
    frame = make_customers(4, seed=3).astype({"tenure": float})
    frame = frame[[*graph.structured_input_signature[1]]]
    frame["spend"], frame["plan"] = [np.nan, np.inf, -np.inf, 1e6], ["NaN", " GOLD", "", "BaNaNa"]
    expected = graph(**{name: tf.constant(frame[name].to_numpy()) for name in frame})["output"]
    body = json.dumps({"signature_name": signature, key: frame.to_dict(orient)}).encode()
    reply = json.loads(Predictor(make_record_model()).answer(body).body)
    assert reply[reply_key] == pytest.approx(expected, abs=1e-6) and reply["unseen"] == {"plan": 1}
