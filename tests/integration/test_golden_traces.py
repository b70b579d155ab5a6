"""Each step's loss and AUC, against traces that were recorded on TensorFlow 1.15."""

import json

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from support.commands import parse_logged_metrics, predict_scores, run_command
from support.files import read_dense_libsvm
from support.paths import GOLDEN

from fm_graph import FM
from fmchurn.utils.tf_runtime import assign_variables

TRACE_NAMES = sorted(path.stem for path in GOLDEN.glob("*.json"))


@pytest.fixture(params=TRACE_NAMES)
def trace(request):
    return json.loads((GOLDEN / f"{request.param}.json").read_text())


def assert_matches_trace(trace, losses, aucs, test_loss, test_predictions):
    np.testing.assert_allclose(losses, trace["loss"], rtol=1e-4)
    if trace["auc"]:
        np.testing.assert_allclose(aucs, trace["auc"], rtol=0, atol=2e-4)
    np.testing.assert_allclose(test_loss, trace["test_loss"], rtol=1e-4)
    np.testing.assert_allclose(test_predictions, trace["test_scores"], rtol=0, atol=1e-3)


def make_feed(fm, x, y):
    if fm.sparse:
        x = tf.SparseTensorValue(np.argwhere(x), x[x != 0], x.shape)
    return {fm.input_x: x, fm.input_y: y[:, None]}


def test_all_seven_traces_exist():
    assert len(TRACE_NAMES) == 7


@pytest.mark.parametrize("is_sparse", [False, True])
def test_session_loop_matches_trace(trace, is_sparse):
    arguments, initial = trace["flags"], np.load(GOLDEN / trace["init"])
    size, epoch_count = arguments.pop("batch_size"), arguments.pop("epoches")
    x, y = read_dense_libsvm(GOLDEN / trace["train"], arguments["feature_size"])
    test_x, test_y = read_dense_libsvm(GOLDEN / trace["test"], arguments["feature_size"])
    batches = [slice(start, start + size) for start in range(0, len(y), size)] * epoch_count

    with tf.Graph().as_default(), tf.Session() as session:
        fm = FM(**arguments, sparse=is_sparse)
        session.run([tf.global_variables_initializer(), tf.local_variables_initializer()])
        assign_variables(session, fm.weights, [initial["b"].item(), initial["w"], initial["v"]])
        fetches = [fm.global_step, fm.loss, *fm.auc_score, fm.train_step, fm.summary_op]
        results = [session.run(fetches, make_feed(fm, x[rows], y[rows])) for rows in batches]
        test_results = session.run([fm.loss, fm.logit], make_feed(fm, test_x, test_y))
        final_auc = session.run(fm.auc_score[0])

    steps, losses, aucs, updated_aucs, *_ = zip(*results, strict=True)
    assert list(steps) == list(range(1, len(batches) + 1))
    assert aucs == updated_aucs and final_auc == aucs[-1]  # reading the value has no side effect
    assert_matches_trace(trace, losses, aucs, *test_results)


@pytest.mark.parametrize("loop", ["--compile", "--nocompile"])
def test_train_script_matches_trace(trace, loop):
    flags = [loop, *(f"--{name}={value}" for name, value in trace["flags"].items())]
    flags += [f"--{name}_file={GOLDEN / trace[name]}" for name in ("train", "test")]
    flags += [f"--warm_start={GOLDEN / trace['init']}", "--noshuffle", "--log_every=1"]
    output = run_command("train", *flags).out
    losses, metrics = parse_logged_metrics(output).T
    [(test_loss, test_auc)] = parse_logged_metrics(output, "[evaluation]")
    assert_matches_trace(trace, losses, metrics, test_loss, predict_scores(GOLDEN / trace["test"]))
    if trace["test_auc"]:
        assert test_auc == pytest.approx(trace["test_auc"], abs=2e-4)
    else:  # without a penalty, the streaming RMSE is the root of the mean loss so far
        expected = np.sqrt(np.cumsum(trace["loss"]) / np.arange(1, len(losses) + 1))
        np.testing.assert_allclose(metrics, expected, rtol=1e-4)
