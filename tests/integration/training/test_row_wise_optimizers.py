"""The optimizers that can update only a batch's rows of w and V, against references."""

from contextlib import chdir
from functools import cache

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from support.commands import parse_logged_metrics, run_command
from support.files import read_dense_libsvm, read_exported_weights
from support.paths import GOLDEN
from support.references import compute_gradients

from fm_graph import FM
from fmchurn.settings import Settings
from fmchurn.utils.tf_runtime import assign_variables

FLAGS = [f"--{name}_file={GOLDEN}/rare_{name}.svm" for name in ("train", "test")]
FLAGS += [f"--warm_start={GOLDEN}/onehot_init.npz", "--batch_size=32", "--epoches=1"]
FLAGS += ["--noshuffle", "--log_every=1"]
X, Y = read_dense_libsvm(GOLDEN / "rare_train.svm", 186)
BATCH_ROWS = np.arange(len(X)).reshape(-1, 32)
INITIAL_WEIGHTS = [np.load(GOLDEN / "onehot_init.npz")[name].squeeze() for name in "bwv"]
CONSTANT_RATE = {"decaylearning_rate": 1}


def set_row_wise(patch, is_row_wise):
    patch.setattr("fm_graph.WIDE_FEATURE_COUNT", 10 if is_row_wise else 1000)


@pytest.fixture(scope="module")
def run_epoch(tmp_path_factory):
    """A cached function that returns train.py's weights and logged metrics after one epoch."""

    @cache
    def run_training(is_row_wise, **arguments):
        with chdir(tmp_path_factory.mktemp("epoch")), pytest.MonkeyPatch.context() as patch:
            set_row_wise(patch, is_row_wise)
            assert Settings(186, **arguments).formulas.is_row_wise == is_row_wise
            flags = (f"--{name}={value}" for name, value in arguments.items())
            out = run_command("train", *FLAGS, *flags).out
            return read_exported_weights(), parse_logged_metrics(out)

    return run_training


def train_with_feeds(is_sparse, **arguments):
    """Return the weights after one epoch of `FM.train_step`."""
    with tf.Graph().as_default(), tf.Session() as session:
        model = FM(186, **arguments, sparse=is_sparse)
        session.run(tf.global_variables_initializer())
        assign_variables(session, model.weights, INITIAL_WEIGHTS)
        for rows in BATCH_ROWS:
            x = X[rows]
            x = tf.SparseTensorValue(np.argwhere(x), x[x != 0], x.shape) if is_sparse else x
            session.run(model.train_step, {model.input_x: x, model.input_y: Y[rows, None]})
        return session.run(model.weights)


def train_numpy_lazy_adam(penalty, rate):
    weights = [array.astype(float) for array in INITIAL_WEIGHTS]
    means, squares = ([np.zeros_like(array) for array in weights] for _ in range(2))
    for step, rows in enumerate(BATCH_ROWS):
        gradients, t = compute_gradients(X[rows], Y[rows], *weights), step + 1
        step_size = rate * 0.9 ** (step / 100) * np.sqrt(1 - 0.999**t) / (1 - 0.9**t)
        for i, mask in enumerate([..., X[rows].any(axis=0), X[rows].any(axis=0)]):
            gradient = (gradients[i] + penalty * weights[i] * (i > 0))[mask]
            means[i][mask] = 0.9 * means[i][mask] + 0.1 * gradient
            squares[i][mask] = 0.999 * squares[i][mask] + 0.001 * gradient**2
            weights[i][mask] -= step_size * means[i][mask] / (np.sqrt(squares[i][mask]) + 1e-8)
    return weights


def train_tensorflow_ftrl(rate, decay, is_row_wise):
    """Return the weights from `tf.train.FtrlOptimizer`, with sparse gradients if `is_row_wise`."""
    with tf.Graph().as_default(), tf.Session() as session:
        weights = [tf.Variable(array, use_resource=True) for array in INITIAL_WEIGHTS]
        gradients = inputs = tuple(tf.placeholder(tf.float32) for _ in weights)
        indices, current_rate = tf.placeholder(tf.int64, [None]), tf.placeholder(tf.float32, [])
        if is_row_wise:
            slices = (tf.IndexedSlices(tf.gather(table, indices), indices) for table in inputs[1:])
            gradients = [inputs[0], *slices]
        optimizer = tf.train.FtrlOptimizer(current_rate)
        update = optimizer.apply_gradients(zip(gradients, weights, strict=True))
        session.run(tf.global_variables_initializer())
        # Start the linear accumulators at the values that imply the initial weights.
        accumulators = [optimizer.get_slot(variable, "linear") for variable in weights]
        assign_variables(session, accumulators, [-w * 0.1**0.5 / rate for w in INITIAL_WEIGHTS])
        for step, rows in enumerate(BATCH_ROWS):
            feed = {
                inputs: tuple(compute_gradients(X[rows], Y[rows], *session.run(weights))),
                indices: np.flatnonzero(X[rows].any(axis=0)),
                current_rate: rate * decay ** (step / 100),
            }
            session.run(update, feed)
        return session.run(weights)


def assert_weights_close(actual, expected, tolerance):
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_array, expected_array, atol=tolerance)


def test_row_wise_adagrad_matches_dense_update(run_epoch):
    """test_trainer.py compares both forms of gd with NumPy."""
    dense_weights, dense_metrics = run_epoch(False, train_optimizer="Adagrad", **CONSTANT_RATE)
    weights, logged_metrics = run_epoch(True, train_optimizer="Adagrad", **CONSTANT_RATE)
    np.testing.assert_allclose(logged_metrics, dense_metrics, rtol=1e-5)
    assert_weights_close(weights, dense_weights, 1e-6)


@pytest.mark.parametrize("optimizer", ["gd", "Adagrad"])
def test_penalty_disables_row_wise_update(optimizer):
    assert not Settings(10**6, train_optimizer=optimizer, reg_param_v=0.1).formulas.is_row_wise


@pytest.mark.parametrize("is_row_wise", [False, True])
def test_ftrl_at_constant_rate_matches_adagrad(is_row_wise, run_epoch):
    actual, _ = run_epoch(is_row_wise, train_optimizer="Ftrl")
    expected, _ = run_epoch(is_row_wise, train_optimizer="Adagrad", **CONSTANT_RATE)
    assert_weights_close(actual, expected, 1e-5)


@pytest.mark.parametrize(
    ("is_row_wise", "arguments"),
    [(False, {}), (True, {"learning_rate": 0.5, "decaylearning_rate": 0.5})],
)
def test_ftrl_matches_tensorflow_in_every_interface(is_row_wise, arguments, run_epoch, monkeypatch):
    set_row_wise(monkeypatch, is_row_wise)
    rate, decay = arguments.get("learning_rate", 0.1), arguments.get("decaylearning_rate", 1)
    expected = train_tensorflow_ftrl(rate, decay, is_row_wise)
    assert np.abs(expected[2] - INITIAL_WEIGHTS[2]).max() > 0.01
    arguments = {"train_optimizer": "Ftrl"} | arguments
    assert_weights_close(run_epoch(is_row_wise, **arguments)[0], expected, 2e-5)
    for is_sparse in (False, True):
        assert_weights_close(train_with_feeds(is_sparse, **arguments), expected, 2e-5)


def test_lazy_adam_matches_numpy_in_every_interface(run_epoch):
    arguments = {"train_optimizer": "LazyAdam", "learning_rate": 0.01}
    arguments |= {"reg_param_w": 0.01, "reg_param_v": 0.01}
    expected = train_numpy_lazy_adam(penalty=0.01, rate=0.01)
    assert_weights_close(run_epoch(True, **arguments)[0], expected, 1e-4)
    for is_sparse in (False, True):
        assert_weights_close(train_with_feeds(is_sparse, **arguments), expected, 1e-4)
