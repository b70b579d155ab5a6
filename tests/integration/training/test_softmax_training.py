"""Multiclass training by `FM` and by train.py, compared with the formulas."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from scipy.special import softmax
from sklearn.metrics import log_loss
from support.commands import get_command_error, parse_logged_metrics, read_command_csv, run_command
from support.files import read_exported_weights, write_libsvm
from support.graphs import score_exported_graphs
from support.references import compute_gradients, score_by_pairs

from fm_graph import FM
from fmchurn.utils.tf_runtime import assign_variables

v1 = tf.compat.v1
THREE_CLASSES = "0 0:1\n1 1:1\n2 2:1\n" * 2


def compute_probabilities(x, b, w, v):
    scores = [score_by_pairs(x, b[c], w[:, c], v[:, c]) for c in range(len(b))]
    return softmax(np.column_stack(scores), axis=1)


def apply_gradient_step(x, y, weights, rate, penalty):
    """Return the loss, with an L2 `penalty` on w and V, and the weights after one step."""
    (b, w, v), probabilities = weights, compute_probabilities(x, *weights)
    classes, errors = range(len(b)), (probabilities - np.eye(len(b))[y]) / len(y)
    loss = log_loss(y, probabilities, labels=classes) + penalty / 2 * ((w**2).sum() + (v**2).sum())
    by_class = [compute_gradients(x, y, b[c], w[:, c], v[:, c], errors[:, c]) for c in classes]
    db, dw, dv = (np.stack(parts, min(i, 1)) for i, parts in enumerate(zip(*by_class, strict=True)))
    return loss, (b - rate * db, w - rate * (dw + penalty * w), v - rate * (dv + penalty * v))


def make_problem(seed, is_one_hot=False):
    """Return random rows [64, 9], their classes, and weights."""
    rng = np.random.default_rng(seed)
    n, k, class_count = 9, *rng.integers(3, 7, 2)
    x = rng.normal(size=(64, n)).round(2) * (rng.random((64, n)) < rng.random((64, 1)))
    if is_one_hot:
        x = np.eye(3)[rng.integers(3, size=(64, 3))].reshape(64, n)
    shapes = [(class_count,), (n, class_count), (n, class_count, k)]
    return x, rng.integers(class_count, size=64), [rng.normal(size=shape) / 3 for shape in shapes]


@pytest.mark.parametrize("is_sparse", [False, True])
def test_fm_step_follows_formulas(is_sparse):
    x, y, weights = make_problem(int(is_sparse))
    n, class_count, k = weights[2].shape
    options = {"num_classes": class_count, "sparse": is_sparse}
    with tf.Graph().as_default(), v1.Session() as session:
        model = FM(n, k, "Cross_entropy", "gd", 1, "l2_reg", 0.1, 0.1, **options)
        session.run([v1.global_variables_initializer(), v1.local_variables_initializer()])
        assign_variables(session, model.weights, weights)
        input_x = v1.SparseTensorValue(np.argwhere(x), x[x != 0], x.shape) if is_sparse else x
        fetches = [model.logit, model.loss, model.auc_score[1], model.train_step]
        feed = {model.input_x: input_x, model.input_y: y[:, None]}
        probabilities, loss, accuracy, _ = session.run(fetches, feed)
        actual_weights = session.run(model.weights)
    np.testing.assert_allclose(probabilities, compute_probabilities(x, *weights), atol=1e-6)
    expected_loss, expected_weights = apply_gradient_step(x, y, weights, 1, 0.1)
    assert (loss, accuracy) == pytest.approx((expected_loss, (probabilities.argmax(1) == y).mean()))
    for actual, expected in zip(actual_weights, expected_weights, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("layout", ["ragged", "one-hot", "row-wise"])
def test_train_logs_and_export_follow_formulas(layout, monkeypatch):
    x, y, weights = make_problem(7, is_one_hot=layout == "one-hot")
    n, class_count, k = weights[2].shape
    penalty = 0.0 if layout == "row-wise" else 0.01
    monkeypatch.setattr("fm_graph.WIDE_FEATURE_COUNT", 1)
    write_libsvm("churn_train.svm", x, y + 1)  # labels need not start at 0
    shutil.copy("churn_train.svm", "churn_test.svm")
    np.savez("initial.npz", **dict(zip("bwv", weights, strict=True)))
    out = run_command(
        "train",
        *f"--feature_size={n} --fm_v_size={k} --num_classes={class_count} --epoches=5".split(),
        *f"--reg_param_w={penalty} --reg_param_v={penalty} --decaylearning_rate=1".split(),
        *["--train_optimizer=gd", "--warm_start=initial.npz", "--log_every=1", "--report"],
    ).out

    losses, accuracies = [], []
    for _ in range(6):
        final_weights, probabilities = weights, compute_probabilities(x, *weights)
        loss, weights = apply_gradient_step(x, y, weights, 0.1, penalty)
        losses.append(loss)
        accuracies.append((probabilities.argmax(axis=1) == y).mean())
    streamed = np.column_stack([losses, np.cumsum(accuracies) / np.arange(1, 7)])
    np.testing.assert_allclose(parse_logged_metrics(out), streamed[:5], rtol=1e-5)
    evaluation = parse_logged_metrics(out, "[evaluation]")
    np.testing.assert_allclose(evaluation, [[losses[5], accuracies[5]]], rtol=1e-5)
    for actual, expected in zip(read_exported_weights(), final_weights, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)

    output = read_command_csv("predict", "churn_test.svm")
    assert list(output) == ["prediction", *(f"score_{c + 1}" for c in range(class_count))]
    assert (output.pop("prediction") == probabilities.argmax(axis=1) + 1).all()
    for actual in [output, *score_exported_graphs("FM_churn.pb/1", x)]:
        np.testing.assert_allclose(actual, probabilities, atol=1e-5)


@pytest.mark.parametrize(
    ("text", "flags", "fragments"),
    [
        (THREE_CLASSES, "", ["--num_classes=3"]),
        (THREE_CLASSES + "7 1:1\n", "--num_classes=3", ["4 labels"]),
        (THREE_CLASSES, "--num_classes=3 --test_file=other.svm", ["other.svm, line 1", "'5'"]),
        (
            THREE_CLASSES,
            "--num_classes=3 --positive_label=1",
            ["--positive_label", "--num_classes"],
        ),
        (
            THREE_CLASSES,
            "--num_classes=3 --loss_fuc=Squared_error",
            ["num_classes", "Squared_error"],
        ),
        (THREE_CLASSES, "--num_classes=5000", ["999"]),
        (THREE_CLASSES, "--num_classes=3 --warm_start=binary.npz", ["--num_classes=2"]),
        (None, "--num_classes=3", ["--train_file"]),
    ],
)
def test_train_rejects_conflicting_class_count(text, flags, fragments):
    if text:
        Path("churn_train.svm").write_text(text)
    Path("other.svm").write_text("5 0:1\n")
    np.savez("binary.npz", b=0, w=np.zeros(186), v=np.zeros((186, 8)))
    error = get_command_error("train", *flags.split())
    assert all(fragment in error for fragment in fragments), error
