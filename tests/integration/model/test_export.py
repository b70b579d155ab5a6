"""The exported graphs, in TensorFlow and in ONNX Runtime."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from support.commands import ONE_HOT_FLAGS, get_command_error, predict_scores, run_command
from support.files import read_dense_libsvm, read_exported_weights, write_libsvm
from support.graphs import score_exported_graphs
from support.paths import GOLDEN, ROOT
from support.references import score_by_pairs

import fmchurn
from fm_graph import FM
from fmchurn.utils.tf_runtime import assign_variables

TRAIN_FILE = GOLDEN / "onehot_train.svm"
RELEASED = ROOT / "tests" / "released"
ignore_sklearn_version = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.InconsistentVersionWarning"
)


@pytest.fixture(scope="module")
def directory(build_once):
    """A version of an overfitted model, whose large weights amplify rounding errors."""
    return build_once("overfitted", lambda: run_command("train", *ONE_HOT_FLAGS)) / "FM_churn.pb/1"


@pytest.fixture(scope="module")
def x():
    return read_dense_libsvm(TRAIN_FILE, 186)[0]


@pytest.fixture(scope="module")
def expected(directory, x):
    """The predictions of the training graph."""
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        model = FM(186)
        assign_variables(session, model.weights, read_exported_weights(1, directory.parent))
        predictions = session.run(model.logit, {model.input_x: x})
    assert predictions.std() > 0.1
    return predictions


@pytest.fixture(scope="module")
def saved_model(directory):
    return tf.saved_model.load(str(directory))


@pytest.fixture
def frozen_graph(directory):
    return tf.compat.v1.GraphDef.FromString((directory / "frozen_graph.pb").read_bytes())


def test_exported_graphs_equal_training_graph(directory, x, expected):
    for actual in score_exported_graphs(directory, x):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6)


def test_predict_equals_training_graph(directory, expected):
    actual = predict_scores(TRAIN_FILE, f"--model={directory}")
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6)


def test_sparse_signature_ignores_padding(saved_model, x, expected):
    ids = np.pad(np.nonzero(x)[1].reshape(len(x), 36), [(0, 0), (0, 2)])
    values = np.tile(np.float32([1] * 36 + [0, 0]), (len(x), 1))
    actual = saved_model.signatures["sparse"](ids=ids, values=values)["output"]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("index", [-1, 186])
def test_sparse_signature_rejects_index_out_of_range(saved_model, index):
    with pytest.raises(tf.errors.InvalidArgumentError):
        saved_model.signatures["sparse"](ids=np.array([[index]]), values=np.float32([[1]]))


def test_frozen_graph_has_no_variable_training_or_xla_op(frozen_graph):
    op_names = {node.op for node in frozen_graph.node}
    assert not [name for name in op_names if any(s in name for s in ("Var", "Apply", "Xla"))]


def test_frozen_graph_in_onnx_runtime_equals_predict(directory, frozen_graph, x):
    import onnxruntime
    import tf2onnx

    names = {"input_names": ["input_x:0"], "output_names": ["predict/logit:0"]}
    converted = tf2onnx.convert.from_graph_def(frozen_graph, **names)[0].SerializeToString()
    session = onnxruntime.InferenceSession(converted, providers=["CPUExecutionProvider"])
    expected = predict_scores(TRAIN_FILE, f"--model={directory}")
    np.testing.assert_allclose(session.run(None, {"input_x:0": x})[0], expected, rtol=0, atol=1e-6)


def test_regression_graphs_have_no_sigmoid():
    x = np.random.default_rng(0).normal(size=(200, 3)).round(2)
    y = 5 * x[:, 0] * x[:, 1] - 3 * x[:, 2] + 10
    write_libsvm("churn_train.svm", x, y)
    run_command("train", "--feature_size=3", "--loss_fuc=Squared_error", "--epoches=600")
    for actual in score_exported_graphs("FM_churn.pb/1", x):
        np.testing.assert_allclose(actual, score_by_pairs(x, *read_exported_weights()), atol=1e-4)
        np.testing.assert_allclose(actual, y, atol=0.1)


def test_model_trained_without_featindex_rejects_csv(directory):
    run_command("demo", "--rows=50")
    error = get_command_error("predict", "churn_test.csv", f"--model={directory}")
    assert "no feature index" in error


def test_demo_model_scores_csv_like_its_libsvm():
    run_command("train", "--epoches=1")
    run_command("demo", "--rows=500")
    run_command("transform")
    _, out, err = run_command("predict", "churn_test.csv")
    assert out.startswith('customer_id,score\n"401",')
    assert "FM_churn.pb/1, trained on 160,000 rows of synthetic demo data" in err
    assert "auc: 0." in err
    lines = Path("churn_test.svm").read_text().splitlines(keepends=True)
    Path("unlabeled.svm").write_text("".join(line[2:] for line in lines))
    for name in ("churn_test.svm", "unlabeled.svm"):
        np.testing.assert_array_equal(predict_scores(name), predict_scores("churn_test.csv"))


@ignore_sklearn_version
@pytest.mark.parametrize("name", ["format_1", "format_2"])
def test_released_classifier_exports_its_probabilities_and_labels(name):
    stored = pickle.loads((RELEASED / name / "estimators.pickle").read_bytes())
    model = fmchurn.load(stored["classifier"].export())
    actual = model.scorer.predict(stored["x"])
    np.testing.assert_allclose(actual, stored["probabilities"][:, 1], atol=1e-9)
    assert (model.labels.positive, model.labels.negative) == (["stayed"], ["left"])


@ignore_sklearn_version
@pytest.mark.parametrize("name", ["classifier", "regressor", "multiclass"])
def test_a9cc51d_estimator_exports_its_weights(name):
    estimator = pickle.loads((RELEASED / "a9cc51d/estimators.pickle").read_bytes())[name][0]
    actual = fmchurn.load(estimator.export()).weights.v
    np.testing.assert_array_equal(actual, estimator.model_.weights.v)
