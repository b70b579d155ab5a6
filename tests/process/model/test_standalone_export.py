"""A SavedModel in a process that cannot import this package."""

import pickle

import numpy as np
import pytest
from support.commands import ENVIRONMENT, run_python
from support.synthetic import make_customers, make_model

from fmchurn.model.saved_model import export_model

TABLE = make_customers(200).drop(columns="customer")
TABLE["tags"] = np.resize(["tv|Crème", "tv|手机|7", "7|Crème", "手机"], len(TABLE))
# It scores columns.pickle with `records`, and converts another signature to ONNX.
PROGRAM = """
    import pickle, runpy, sys
    sys.modules["fmchurn"] = sys.modules["fm_graph"] = None
    import numpy as np
    import tensorflow as tf

    loaded = tf.saved_model.load("1")
    records, columns = loaded.signatures["records"], pickle.load(open("columns.pickle", "rb"))
    specs = records.structured_input_signature[1]
    tensors = {key: tf.constant(columns[key], spec.dtype) for key, spec in specs.items()}
    np.save("scores.npy", records(**tensors)["output"])

    sys.argv[1:] = ["--saved-model=1", "--signature_def=my_signature", "--output=model.onnx"]
    runpy.run_module("tf2onnx.convert", run_name="__main__")
"""


@pytest.fixture(scope="module")
def model():
    return make_model(TABLE)


@pytest.fixture(scope="module")
def output_directory(model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("standalone")
    export_model(model, directory)
    (directory / "columns.pickle").write_bytes(pickle.dumps(TABLE.to_dict("list")))
    run_python(PROGRAM, cwd=directory, env=ENVIRONMENT | {"PYTHONPATH": ""})
    return directory


def test_records_signature_scores_without_package(model, output_directory):
    actual = np.load(output_directory / "scores.npy")
    np.testing.assert_allclose(actual, model.predict(TABLE), rtol=0, atol=1e-6)


def test_lookup_tables_do_not_prevent_conversion_of_other_signature(model, output_directory):
    import onnxruntime

    x = np.eye(model.settings.feature_size, dtype=np.float32)
    session = onnxruntime.InferenceSession(output_directory / "model.onnx")
    [actual] = session.run(None, {"input_x": x})
    np.testing.assert_allclose(actual, model.scorer.predict(x), rtol=0, atol=1e-6)
