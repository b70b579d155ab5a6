"""A subclass's `forward` or an edit of `FM` is what is trained, evaluated, exported and scored."""

import json
import re
from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from sklearn.metrics import log_loss
from support.commands import (
    ONE_HOT_FLAGS,
    QUICK_TRAIN_FLAGS,
    get_command_error,
    parse_logged_metrics,
    predict_scores,
    run_command,
)
from support.files import read_dense_libsvm, read_exported_weights
from support.graphs import score_exported_graphs
from support.paths import GOLDEN, ROOT
from support.references import score_by_pairs, sigmoid

import fmchurn
from fm_graph import FM
from fmchurn.utils.tf_runtime import assign_variables

TRAIN_X, TRAIN_Y = read_dense_libsvm(GOLDEN / "onehot_train.svm", 186)
TEST_X, TEST_Y = read_dense_libsvm(GOLDEN / "onehot_test.svm", 186)


class TanhFM(FM):
    """No pair term, and a TensorFlow op that `FM` does not use."""

    def forward(self, x, weights):
        return weights.b + x.dot(weights.w) + x.sum_factors(tf.tanh(x.dot(weights.v)))


def predict_with_numpy(x, b, w, v):
    return sigmoid(b + x @ w + np.tanh(x @ v).sum(axis=1))


@pytest.fixture(scope="module")
def reference():
    """The weights and the losses of 20 steps of gradient descent in NumPy."""
    initial, x, y = np.load(GOLDEN / "onehot_init.npz"), TRAIN_X, TRAIN_Y
    b, w, v, losses = initial["b"].item(), np.float64(initial["w"]), np.float64(initial["v"]), []
    for _ in range(20):
        predictions = predict_with_numpy(x, b, w, v)
        losses.append(log_loss(y, predictions))
        step = 0.1 * (predictions - y) / len(y)
        b, w, v = b - step.sum(), w - step @ x, v - x.T @ (step[:, None] / np.cosh(x @ v) ** 2)
    predictions = predict_with_numpy(TEST_X, b, w, v)
    return SimpleNamespace(weights=(b, w, v), losses=losses, predictions=predictions)


@pytest.fixture(scope="module")
def training_run(tmp_path_factory):
    """The output and the export of the same steps in train.py."""
    flags = ["--train_optimizer=gd", "--decaylearning_rate=1", "--epoches=20", "--log_every=1"]
    flags += [f"--warm_start={GOLDEN}/onehot_init.npz", "--report"]
    with pytest.MonkeyPatch.context() as patch, chdir(path := tmp_path_factory.mktemp("subclass")):
        patch.setattr("train.FM", TanhFM)
        output = run_command("train", *ONE_HOT_FLAGS, *flags).out
    return SimpleNamespace(output=output, directory=path / "FM_churn.pb")


def test_placeholder_graph_uses_overridden_forward(reference):
    with tf.Graph().as_default(), tf.Session() as session:
        fm = TanhFM(186)
        assign_variables(session, fm.weights, reference.weights)
        predictions = session.run(fm.logit, {fm.input_x: TEST_X})
    np.testing.assert_allclose(predictions, reference.predictions, atol=1e-6)


def test_training_uses_overridden_forward(training_run, reference):
    losses = parse_logged_metrics(training_run.output)[:, 0]
    np.testing.assert_allclose(losses, reference.losses, rtol=1e-4)
    _, _, v = read_exported_weights(1, training_run.directory)
    np.testing.assert_allclose(v, reference.weights[2], atol=1e-5)


def test_evaluation_uses_overridden_forward(training_run, reference):
    [(loss, _)] = parse_logged_metrics(training_run.output, "[evaluation]")
    assert loss == pytest.approx(log_loss(TEST_Y, reference.predictions), rel=1e-4)


def test_exported_graphs_use_overridden_forward(training_run, reference):
    for predictions in score_exported_graphs(training_run.directory / "1", TEST_X):
        np.testing.assert_allclose(predictions, reference.predictions, atol=1e-5)


def test_predict_uses_overridden_forward(training_run, reference):
    scores = predict_scores(GOLDEN / "onehot_test.svm", f"--model={training_run.directory}")
    np.testing.assert_allclose(scores, reference.predictions, atol=1e-5)


def test_subclass_model_without_probes_scores_through_saved_model(training_run, reference):
    """Earlier releases stored only the name of the class."""
    model = replace(fmchurn.load(training_run.directory), probes=None)
    np.testing.assert_allclose(model.scorer.predict(TEST_X), reference.predictions, atol=1e-5)


def test_term_that_probes_miss_is_found_on_training_rows(monkeypatch):
    class ProductFM(FM):
        def forward(self, x, weights):
            indicators = [x.dot(tf.one_hot(i, 186)) for i in np.flatnonzero(TRAIN_X[0])[-4:]]
            return super().forward(x, weights) + tf.reduce_prod(indicators, 0)

    monkeypatch.setattr("train.FM", ProductFM)
    run_command("train", *QUICK_TRAIN_FLAGS, "--nocompile")
    assert fmchurn.load("FM_churn.pb").training.subclass == "ProductFM"


def clip_scores(self, x, weights, forward=FM.forward):
    """A change that no training row shows."""
    return tf.clip_by_value(forward(self, x, weights), -500, 500)


def compute_linear_scores(self, x, weights):
    """A change that NumPy can compute, but whose attributions would be wrong."""
    return weights.b + x.dot(weights.w)


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("forward", clip_scores),
        ("forward", compute_linear_scores),
        ("compute_predictions", lambda _, scores: tf.sigmoid(scores) ** 2),
    ],
)
def test_model_of_edited_class_keeps_its_scores(name, method, monkeypatch):
    reasons = ["predict", GOLDEN / "onehot_test.svm", "--reasons=1"]
    with monkeypatch.context() as patch:
        patch.setattr(FM, name, method)
        run_command("train", *QUICK_TRAIN_FLAGS, "--nocompile", "--record_trace=trace.json")
        assert "an edited fm_graph.py" in get_command_error(*reasons)
    expected = json.loads(Path("trace.json").read_text())["test_scores"]
    np.testing.assert_allclose(predict_scores(GOLDEN / "onehot_test.svm"), expected, atol=1e-6)
    assert "an edited fm_graph.py" in get_command_error(*reasons)


def test_edit_after_training_does_not_change_scores(quick_run, monkeypatch):
    arguments = GOLDEN / "onehot_test.svm", f"--model={quick_run}"
    expected = predict_scores(*arguments)
    monkeypatch.setattr(FM, "forward", compute_linear_scores)
    np.testing.assert_allclose(predict_scores(*arguments), expected, atol=1e-6)
    assert "has been edited" in get_command_error("predict", *arguments, "--reasons=1")


def test_subclass_with_article_equation_keeps_reasons(monkeypatch):
    class DropoutFM(FM):
        def forward(self, x, weights):
            return super().forward(x, weights._replace(v=self.apply_dropout(weights.v, 0.5)))

    monkeypatch.setattr("train.FM", DropoutFM)
    run_command("train", *QUICK_TRAIN_FLAGS, "--nocompile")
    assert "effect_1" in run_command("predict", GOLDEN / "onehot_test.svm", "--reasons=1").out


@pytest.mark.parametrize("name", ["input_x", "scale"])
def test_tensor_from_outside_forward_is_rejected(name, monkeypatch):
    class StaleFM(FM):
        def build(self):
            self.scale = tf.exp(tf.Variable([[0.0]]))
            super().build()

        def forward(self, x, weights):
            return super().forward(x, weights) * getattr(self, name)[:, 0]

    monkeypatch.setattr("train.FM", StaleFM)
    assert "computed outside it" in get_command_error("train", *QUICK_TRAIN_FLAGS)


def test_variable_added_after_build_is_rejected(monkeypatch):
    class LateFM(FM):
        def build(self):
            super().build()
            self.loss += tf.Variable(1.0, name="late") ** 2

    monkeypatch.setattr("train.FM", LateFM)
    assert "late, which would have no effect" in get_command_error("train", *QUICK_TRAIN_FLAGS)


def test_export_reads_step_and_omits_training_branch(monkeypatch):
    class CenteredFM(FM):
        def forward(self, x, weights):
            scores = super().forward(x, weights) * tf.cast(self.global_step, tf.float32) / 16
            mean = tf.get_variable("mean", initializer=0.0, trainable=False)
            update = lambda: mean.assign(tf.reduce_mean(scores)).read_value()  # noqa: E731
            return scores - tf.stop_gradient(tf.cond(self.is_training, update, mean.read_value))

    monkeypatch.setattr("train.FM", CenteredFM)
    run_command("train", *QUICK_TRAIN_FLAGS, "--nocompile")  # 16 steps
    model = fmchurn.load("FM_churn.pb")
    mean = model.added_variables["mean"]
    expected = sigmoid(score_by_pairs(TEST_X, *model.weights) - mean)
    for predictions in score_exported_graphs(model.directory, TEST_X):
        np.testing.assert_allclose(predictions, expected, atol=1e-5)
    assert abs(mean) > 0.01


def load_documented_class(name):
    manual, namespace = (ROOT / "docs" / "extending.md").read_text("utf-8"), {}
    examples = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    exec(next(code for code in examples if f"class {name}" in code), namespace)
    return namespace[name]


def test_documented_subclass_trains_added_variable(monkeypatch):
    monkeypatch.setattr("train.FM", load_documented_class("Gated"))
    run_command("train", *QUICK_TRAIN_FLAGS, "--nocompile")
    assert np.abs(fmchurn.load("FM_churn.pb").added_variables["gate"]).max() > 0.01


def test_documented_subclass_trains_without_using_factors(monkeypatch):
    monkeypatch.setattr("train.FM", load_documented_class("Linear"))
    run_command("train", *ONE_HOT_FLAGS, "--train_optimizer=LazyAdam")
    b, w, _ = read_exported_weights()
    for predictions in score_exported_graphs("FM_churn.pb/1", TEST_X):
        np.testing.assert_allclose(predictions, sigmoid(b + TEST_X @ w), atol=1e-5)
    # Without the flag, train.py leaves the rate to `FM`, whose default depends on the optimizer.
    assert re.search(r'"learning_rate": 0.001\b', Path("FM_churn.pb/1/model.json").read_text())
