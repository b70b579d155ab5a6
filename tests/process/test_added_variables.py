"""A subclass's variables, dropout and summaries, from train.py to every way of scoring."""

import json
import pickle
import re
import shutil
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf2
import tensorflow.compat.v1 as tf
from sklearn.metrics import log_loss, roc_auc_score
from support.commands import get_command_error, parse_logged_metrics, predict_scores, run_command
from support.files import read_dense_libsvm
from support.graphs import score_exported_graphs
from support.references import score_by_pairs, sigmoid
from support.server import run_server

import fmchurn
from fm_graph import FM
from fmchurn.exceptions import ModelError

NAMES = {"gain", "table", "fm_layers/mixture", "loss/scale"}


class ExtendedFM(FM):
    """It creates a variable in each way, and a summary before and after `FM.build` merges them."""

    def build(self):
        self.gain = tf.get_variable("gain", initializer=1.0)
        super().build()
        tf.summary.scalar("mean_prediction", tf.reduce_mean(self.logit))

    def forward(self, x, weights):
        table = tf.get_variable("table", [self.feature_size, 3])  # without a seed
        mixture = tf.Variable([0.5, -0.5, 0.25], name="mixture")
        hidden = self.apply_dropout(tf.tanh(x.dot(table)), 0.5)
        scores = self.gain * super().forward(x, weights) + x.sum_factors(hidden * mixture)
        tf.summary.histogram("scores", scores)
        return scores

    def compute_loss(self, *arguments):
        return super().compute_loss(*arguments) + tf.square(tf.Variable(1e-2, name="scale"))


@pytest.fixture(autouse=True)
def use_subclass(monkeypatch):
    monkeypatch.setattr("train.FM", ExtendedFM)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A compiled run with row-wise updates, and the scores of its test rows according to NumPy."""
    with pytest.MonkeyPatch.context() as patch, chdir(path := tmp_path_factory.mktemp("added")):
        patch.setattr("train.FM", ExtendedFM)
        run_command("demo", "--rows=1000")
        run_command("transform")
        flags = [f"--{name}_file={path}/churn_{name}.svm" for name in ("train", "test")]
        flags += [f"--featindex={path}/churn_featindex.txt", "--train_optimizer=LazyAdam"]
        flags += ["--batch_size=100", "--epoches=5", "--learning_rate=0.003"]
        flags += ["--log_every=10", "--summary_every=10", "--checkpoint_every=25"]
        output = run_command("train", *flags, "--report").out
    model, (x, y) = (
        fmchurn.load(path / "FM_churn.pb"),
        read_dense_libsvm(path / "churn_test.svm", 186),
    )
    added = model.added_variables
    scores = added["gain"] * score_by_pairs(x, *model.weights)
    scores = sigmoid(scores + np.tanh(x @ added["table"]) @ added["fm_layers/mixture"])
    return SimpleNamespace(
        path=path, flags=flags, output=output, model=model, x=x, y=y, scores=scores
    )


def read_summaries(log_directory):
    """Return the training summaries by (step, tag). A histogram is reduced to its sum."""
    [path] = Path(log_directory, "1").glob("events*")
    return {
        (event.step, value.tag): value.simple_value + value.histo.sum
        for event in tf.train.summary_iterator(str(path))
        for value in event.summary.value
        if not re.match("test/|summaries/FM_", value.tag)
    }


def assert_variables_close(actual, expected, tolerance=0.0):
    assert actual.keys() == expected.keys() == NAMES
    for name in NAMES:
        np.testing.assert_allclose(actual[name], expected[name], rtol=0, atol=tolerance)


def test_every_added_variable_moves(run):
    with np.load(run.path / "FM_churn.log/1/checkpoint.npz") as checkpoint:
        assert run.model.added_variables.keys() == NAMES
        for name, array in run.model.added_variables.items():
            assert np.abs(array - checkpoint[name]).max() > 1e-3, name


def test_article_loop_gives_same_lines_summaries_and_variables(run):
    output = run_command("train", *run.flags, "--nocompile").out
    for prefix in "step:", "[evaluation]":
        expected = parse_logged_metrics(run.output, prefix)
        np.testing.assert_allclose(parse_logged_metrics(output, prefix), expected, rtol=1e-4)
    summaries = read_summaries(run.path / "FM_churn.log")
    assert {(40, "fm_layers/scores"), (40, "mean_prediction")} < summaries.keys()
    assert read_summaries("FM_churn.log") == pytest.approx(summaries, rel=1e-3)
    variables = fmchurn.load("FM_churn.pb").added_variables
    assert_variables_close(variables, run.model.added_variables, 1e-4)


def test_resume_restores_added_variables(run):
    shutil.copytree(run.path / "FM_churn.log", "FM_churn.log")
    assert "after step 25" in run_command("train", *run.flags, "--resume").out
    assert_variables_close(fmchurn.load("FM_churn.pb").added_variables, run.model.added_variables)


def test_warm_start_copies_added_variables(run):
    flags = [f"--warm_start={run.model.directory}", "--learning_rate=1e-9", "--epoches=1"]
    run_command("train", *run.flags, *flags, "--nocompile")
    variables = fmchurn.load("FM_churn.pb").added_variables
    assert_variables_close(variables, run.model.added_variables, 1e-7)


def test_replicas_average_added_variables(run, monkeypatch):
    """Without dropout, the mean of two steps of gd on halves is one step on all the rows."""
    monkeypatch.setattr(ExtendedFM, "apply_dropout", lambda self, tensor, rate: tensor)
    flags = [*run.flags, "--nocompile", "--train_optimizer=gd", "--learning_rate=1", "--epoches=1"]
    run_command("train", *flags, "--batch_size=800")
    run_command("train", *flags, "--batch_size=400", "--replicas=2")
    expected, actual = (fmchurn.load(f"FM_churn.pb/{n}").added_variables for n in (1, 2))
    assert_variables_close(actual, expected, 1e-6)


def test_early_stopping_restores_added_variables(run):
    flags = ["--nocompile", "--learning_rate=0.1", "--early_stopping=2", "--eval_every=2"]
    output = run_command("train", *run.flags, *flags).out
    losses = parse_logged_metrics(output, "[evaluation]")[:, 0]
    scale = fmchurn.load("FM_churn.pb").added_variables["loss/scale"]
    loss = log_loss(run.y, predict_scores(run.path / "churn_test.svm")) + scale**2
    assert loss == pytest.approx(losses[-3], rel=1e-5)


def test_dropout_applies_only_if_is_training():
    with tf.Graph().as_default(), tf.Session() as session:
        fm = ExtendedFM(4)
        dropped = fm.apply_dropout(tf.ones([1000]), 0.25)
        session.run(tf.global_variables_initializer())
        assert (session.run(dropped) == 1).all()
        masks = [session.run(dropped, {fm.is_training: True, fm.global_step: n}) for n in (0, 0, 1)]
    assert np.mean(masks[0] == 0) == pytest.approx(0.25, abs=0.05)
    assert masks[0].max() == pytest.approx(4 / 3)
    assert (masks[0] == masks[1]).all() and (masks[0] != masks[2]).any()


def test_commands_and_library_match_numpy(run):
    csv, flag = run.path / "churn_test.csv", f"--model={run.model.directory}"
    frame, unpickled = pd.read_csv(csv, dtype=str), pickle.loads(pickle.dumps(run.model))
    for scores in predict_scores(csv, flag), run.model.predict(frame), unpickled.predict(frame):
        np.testing.assert_allclose(scores, run.scores, atol=1e-5)
    auc = f"{roc_auc_score(run.y, run.scores):.4f}"
    assert auc in run.output and auc in run_command("evaluate", csv, flag).out


def test_exported_graphs_match_numpy(run):
    frame = pd.read_csv(run.path / "churn_test.csv", dtype=str)
    records = tf2.saved_model.load(str(run.model.directory)).signatures["records"]
    columns = {name: tf2.constant(frame[name]) for name in run.model.field_names}
    for scores in records(**columns)["output"], *score_exported_graphs(run.model.directory, run.x):
        np.testing.assert_allclose(scores, run.scores, atol=1e-5)


def test_server_matches_numpy_and_rejects_reasons(run):
    records = json.loads(
        pd.read_csv(run.path / "churn_test.csv", dtype=str).to_json(orient="records")
    )
    with run_server(run.model.directory) as server:
        for instances in records[:1], records, run.x.tolist():  # a large request goes to a worker
            _, reply = server.call({"instances": instances})
            np.testing.assert_allclose(
                reply["predictions"], run.scores[: len(instances)], atol=1e-5
            )
        status, reply = server.call({"instances": records[:1], "reasons": 1})
    assert status == 400 and "ExtendedFM" in reply["error"]


def test_reasons_and_recommendations_are_rejected(run):
    arguments = run.path / "churn_test.csv", f"--model={run.model.directory}"
    assert "reasons need the article's" in get_command_error("predict", *arguments, "--reasons=1")
    field = f"--field={run.model.field_names[0]}"
    assert "ExtendedFM" in get_command_error("recommend", *arguments, field)


@pytest.mark.parametrize("defect", ["damaged", "another model"])
def test_scorer_rejects_changed_directory(run, quick_run, defect):
    model = fmchurn.load(shutil.copytree(run.model.directory, "copy"))
    if defect == "damaged":
        Path("copy/saved_model.pb").write_bytes(b"")
    else:
        shutil.copytree(quick_run / "1", "copy", dirs_exist_ok=True)
    with pytest.raises(ModelError, match=defect):
        model.scorer.predict(run.x)
